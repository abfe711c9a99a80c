"""Walks over the arguments and results of ops, which are tensors and plain values in records, lists and tuples."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

PLAIN_TYPES = (bool, int, float, str, range, torch.dtype, type(None))


def members(value: Any) -> list[Any] | None:
    """Return what a record or a container holds, or None for anything else."""
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return None


def signature(value: Any) -> Any:
    """A key for all that can select a kernel: everything but the contents of tensors."""
    if isinstance(value, PLAIN_TYPES):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    held = members(value)
    if held is not None:
        return type(value), *map(signature, held)
    constant = getattr(value, "value", None)  # of Triton's `constexpr`
    return type(value), constant if isinstance(constant, PLAIN_TYPES) else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for member in members(value) or ():
        yield from tensors_in(member)


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, so that it gets the same kernel."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def describe(value: Any) -> str:
    """A short text for a message."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, PLAIN_TYPES):
        return repr(value)
    if is_dataclass(value):
        own = {field.name: getattr(value, field.name) for field in fields(value)}
        return f"{type(value).__name__}({describe(own)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, list | tuple) and value:
        return f"{len(value)} x {describe(value[0])}"
    return type(value).__name__
