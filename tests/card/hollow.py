"""Results that have a shape and no contents, so that a model of real width costs neither time nor memory."""

import mmap
from functools import cache
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

LARGE = 2**14
LARGE_INDICES = 2**22
"""Block tables and token ids keep their values up to this size, since the host's control flow depends on them."""
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
PLAIN_TYPES = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
SEQUENCES = (list, tuple)


def mapped(function, tree, kind=torch.Tensor):
    """Apply `function` to the leaves of this kind. torch's own pytrees would be most of the cost of an operator."""
    if type(tree) in PLAIN_TYPES:
        return tree
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, value, kind) for key, value in tree.items()}
    if isinstance(tree, SEQUENCES):
        items = [item if type(item) in PLAIN_TYPES else mapped(function, item, kind) for item in tree]
        if hasattr(tree, "_fields"):
            return type(tree)(*items)
        return items if isinstance(tree, list) else tuple(items)
    return tree


def tensors_in(tree):
    found, waiting = [], [tree]
    for item in waiting:
        if type(item) in PLAIN_TYPES:
            continue
        if isinstance(item, SEQUENCES):
            waiting += item
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found


def is_large(tensor):
    return tensor.numel() >= (LARGE_INDICES if tensor.dtype in (torch.int32, torch.int64) else LARGE)


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def on_meta(self):
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    def zeros(self):
        """Return a tensor whose pages exist only once they are touched."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        size = 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize
        if size < LARGE:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype).zero_()
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        memory = torch.frombuffer(pages, dtype=self.dtype)
        return memory.set_(memory.untyped_storage(), 0, self.shape, self.strides)


@cache
def _known_forms(operator):
    return {}


def result_forms(operator, args, kwargs):
    """Ask torch's meta kernel, which also checks shapes and types. Return None if the forms depend on values."""
    forms = mapped(Form.of, (args, kwargs))
    known, key = _known_forms(operator), repr(forms)
    if key not in known:
        args, kwargs = mapped(Form.on_meta, forms, Form)
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        try:
            known[key] = mapped(Form.of, operator(*args, **kwargs))
        except NotImplementedError:
            known[key] = None
    return known[key]


def blank_result(operator, args, kwargs):
    """Return zeros in the form of the operator's result, or None if that form depends on values."""
    return mapped(Form.zeros, result_forms(operator, args, kwargs), Form)


@cache
def is_view(operator):
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default


def written_tensors(operator, args, kwargs):
    """Return what an operator that works in place returns."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    written = [given[a.name] for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write]
    if not operator._schema.returns:
        return None
    return written[0] if len(operator._schema.returns) == 1 else tuple(written)


@cache
def reads_values(operator):
    """Whether the host gets a value from the operator, if only the size of its result."""
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class HollowHost(TorchDispatchMode):
    """Skips the host's work on large tensors too, such as slicing and repacking the weights of a sparse file."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        stays_on_host = not types and kwargs.get("device") in (None, torch.device("cpu"))
        if stays_on_host and not is_view(operator) and any(is_large(x) and x.is_cpu for x in tensors):
            if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
                return written_tensors(operator, args, kwargs)
            if not reads_values(operator) and (result := blank_result(operator, args, kwargs)) is not None:
                return result
        return operator(*args, **kwargs)
