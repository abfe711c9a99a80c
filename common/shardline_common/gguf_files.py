"""What GGUF files hold: their metadata, and where each tensor lies."""

import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, quants

from shardline_common.process.errors import LaunchError

PLAIN_TYPES = ("F32", "F16", "BF16", "I32")
KEPT_TYPES = (
    *("Q8_0", "Q4_0", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
"""These keep their size in memory. All others become floats."""

BLOCK = re.compile(r"blk\.(\d+)\.")
"""The start of the name of a layer's tensor."""
ROTARY_TABLES = ROTARY_TABLE, SHORT_TABLE, LONG_TABLE = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
"""Frequency factors, which go into the config."""
CLASSIFIER = "cls.output.weight"

_LENGTH = struct.Struct("<Q")
_ARRAY = struct.Struct("<IQ")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size


class Metadata(Mapping[str, Any]):
    """A value is decoded when it is asked for."""

    def __init__(self, path: Path, fields: Mapping[str, ReaderField]) -> None:
        self.path, self._fields = path, fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __getitem__(self, key: str) -> Any:
        field = self._fields.get(key)
        if field is None:
            raise LaunchError(f"{self.path} has no `{key}` in its metadata.")
        if field.types[-1] != GGUFValueType.STRING:
            return field.contents()
        # Some vocabularies hold a token that is not UTF-8.
        if field.types[0] == GGUFValueType.STRING:
            return field.parts[-1].tobytes().decode(errors="replace")
        packed = field.parts[-1].tobytes()
        return [packed[start:stop].decode(errors="replace") for start, stop in _strings(packed, 0)]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _Reader(GGUFReader):
    """Reads an array in one call. The base class reads each element, which takes seconds for a large vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        code, count = _ARRAY.unpack_from(self.data.data, orig_offs)
        kind, start = GGUFValueType(code), orig_offs + _ARRAY.size
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its metadata has nested arrays")
        if kind != GGUFValueType.STRING:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            return _ARRAY.size + numbers.nbytes, [numbers], [0], [GGUFValueType.ARRAY, kind]
        stop = max((stop for _, stop in _strings(self.data.data, start, count)), default=start)
        return stop - orig_offs, [np.asarray(self.data[start:stop])], [0], [GGUFValueType.ARRAY, kind]


def _strings(memory: bytes | memoryview, start: int, count: int | None = None) -> Iterator[tuple[int, int]]:
    """Yield where each of a series of strings starts and stops. Without a `count`, they fill `memory`."""
    done = 0
    while done != count and (count is not None or start < len(memory)):
        (length,) = _LENGTH.unpack_from(memory, start)
        first = start + _LENGTH.size
        start = first + length
        done += 1
        yield first, start


def read_gguf(paths: Sequence[Path]) -> tuple[Metadata, dict[str, GgufTensor]]:
    """Read the headers of a model's files, of which the first has the metadata."""
    metadata, tensors = read_header(paths[0])
    for path in paths[1:]:
        for name, tensor in read_header(path)[1].items():
            if name in tensors:
                raise LaunchError(f"The tensor `{name}` is in both {tensors[name].path} and {path}.")
            tensors[name] = tensor
    expected = metadata.get("split.tensors.count", len(tensors))
    if len(tensors) != expected:
        raise LaunchError(f"{paths[0]} is a part of a model of {expected} tensors, and its parts hold {len(tensors)}.")
    for kind in {tensor.type for tensor in tensors.values()}:
        if kind not in PLAIN_TYPES and not hasattr(quants, kind):
            raise LaunchError(f"{paths[0]} has tensors of the type {kind}, which is not supported.")
    return metadata, tensors


def read_header(path: Path) -> tuple[Metadata, dict[str, GgufTensor]]:
    reader = _open(path)
    tensors = {
        tensor.name: GgufTensor(path, tensor.data_offset, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]))
        for tensor in reader.tensors
    }
    return Metadata(path, reader.fields), tensors


def _open(path: Path) -> GGUFReader:
    try:
        with path.open("rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                hint = " It is a Git LFS pointer: run `git lfs pull`." if magic == b"vers" else ""
                raise LaunchError(f"{path} is not a GGUF file.{hint}")
        return _Reader(path)
    except OSError as error:
        raise LaunchError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise LaunchError(f"{path} has a type of tensor that the gguf package does not know: {error}.") from error
        raise LaunchError(f"Cannot read {path}: {error}. If it is incomplete, download it again.") from error
