"""Filling in the kernels' structs by name, from the declarations that `kernels/declarations.h` keeps in the library.

| Field | Takes |
|---|---|
| `Index`, `double` | a number |
| `T*` | a dense tensor of T, or None. `char*` takes any dense tensor, and `void*` any tensor at all |
| `Rows<T>` | a matrix of T whose rows are dense, or None. The stride of `Rows<char>` is in bytes |
| an `ENUMERATION` | a member's name in lower case |
| a `RECORD` | a `Record` of that name, or None for all zeros |
"""

import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

INDEX, DOUBLE, POINTER, ROWS = map(struct.Struct, ("q", "d", "Q", "Qq"))
ELEMENTS = {
    "float": (torch.float32,),
    "int8_t": (torch.int8,),
    "uint8_t": (torch.uint8,),
    "uint16_t": (torch.bfloat16, torch.float16),
    "int32_t": (torch.int32,),
    "uint32_t": (torch.int32,),
    "int64_t": (torch.int64,),
}
"""The tensors that a pointer may point to. A pointer to any other type takes any tensor, as bytes."""

Writer = Callable[[Any], bytes]


class Declaration(NamedTuple):
    kind: str
    name: str
    text: str
    bytes: int
    entry: int | None


class Record(NamedTuple):
    """A struct that has been filled in. It holds addresses, and keeps no tensor alive."""

    name: str
    words: bytes


class Structs:
    """The structs of one library."""

    def __init__(self, declarations: Iterable[Declaration]) -> None:
        self.declarations = {declaration.name: declaration for declaration in declarations}
        self._writers = {
            name: {field: self._writer(kind) for kind, field in _fields(declaration.text)}
            for name, declaration in self.declarations.items()
            if declaration.kind != "enumeration"
        }

    def pack(self, name: str, values: Mapping[str, object]) -> bytes:
        """Return the struct's bytes. Every field must be given, and no other."""
        writers = self._writers[name]
        if values.keys() != writers.keys():
            missing, unknown = sorted(writers.keys() - values.keys()), sorted(values.keys() - writers.keys())
            raise TypeError(f"{name}, as the CPU kernels were built, needs {missing} and has no {unknown}")
        words = []
        for field, write in writers.items():
            try:
                words.append(write(values[field]))
            except (TypeError, struct.error) as error:
                raise TypeError(f"{name}.{field}: {error}") from None
        packed = b"".join(words)
        assert len(packed) == self.declarations[name].bytes, f"the compiler laid {name} out otherwise"
        return packed

    def _writer(self, kind: str) -> Writer:
        if kind == "Index":
            return INDEX.pack
        if kind == "double":
            return DOUBLE.pack
        if kind == "void*":
            return _address
        if kind.endswith("*"):
            return partial(_dense, ELEMENTS.get(kind.removesuffix("*")))
        if kind == "Rows<char>":
            return partial(_rows, None)
        rows = re.fullmatch(r"Rows<(\w+)>", kind)
        if rows:
            return partial(_rows, ELEMENTS[rows[1]])
        if kind not in self.declarations:
            raise TypeError(f"a field of a kernel cannot be {kind}; see kernels/declarations.h")
        declaration = self.declarations[kind]
        if declaration.kind == "enumeration":
            members = re.findall(r"\w+", declaration.text.lower())
            return partial(_member, {member: INDEX.pack(value) for value, member in enumerate(members)})
        return partial(_record, declaration)


def _fields(text: str) -> Iterator[tuple[str, str]]:
    """Yield each field's type, without `const`, and its name."""
    for statement in re.sub(r"\bconst ", "", text).split(";")[:-1]:
        kind, names = statement.split(maxsplit=1)
        for name in names.split(","):
            yield kind, name.strip()


def address_of(tensor: Tensor) -> int:
    """Every pointer that a kernel gets comes from here."""
    return tensor.data_ptr()


def _address(tensor: Tensor | None) -> bytes:
    return POINTER.pack(0 if tensor is None else address_of(tensor))


def _dense(dtypes: tuple[torch.dtype, ...] | None, tensor: Tensor | None) -> bytes:
    if tensor is None:
        return POINTER.pack(0)
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"expected {dtypes[0]}, got {tensor.dtype}")
    if not tensor.is_contiguous():
        raise TypeError(f"expected a dense tensor, got strides {tensor.stride()}")
    return POINTER.pack(address_of(tensor))


def _rows(dtypes: tuple[torch.dtype, ...] | None, tensor: Tensor | None) -> bytes:
    if tensor is None:
        return ROWS.pack(0, 0)
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"expected {dtypes[0]}, got {tensor.dtype}")
    stride, step = tensor.stride()
    if step != 1 and tensor.shape[1] > 1 and len(tensor):
        raise TypeError(f"expected dense rows, got strides {tensor.stride()}")
    if dtypes is None:
        stride *= tensor.itemsize
    return ROWS.pack(address_of(tensor), stride)


def _member(members: Mapping[str, bytes], name: str) -> bytes:
    if name not in members:
        raise TypeError(f"expected one of {list(members)}, got {name!r}")
    return members[name]


def _record(declaration: Declaration, record: Record | None) -> bytes:
    if record is None:
        return bytes(declaration.bytes)
    if not isinstance(record, Record) or record.name != declaration.name:
        raise TypeError(f"expected a record of {declaration.name}, got {record!r}")
    return record.words
