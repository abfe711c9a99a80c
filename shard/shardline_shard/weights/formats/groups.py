"""Slicing and joining quantized matrices without changing any value that they stand for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.interface import Weight

MIN_GROUP = 16
"""Kernels take one group of any width, or groups whose width is a multiple of this."""
PADDED_GROUP = 32
"""The width that uneven groups are cut and padded to: narrower ones waste less padding but need more scales."""


def split_nibbles(packed: Tensor) -> Tensor:
    """Map uint8 `[..., n]` to `[..., 2 * n]`, low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def to_bytes(words: Tensor) -> Tensor:
    """Map int32 `[..., n]` to uint8 `[..., 4 * n]`, least significant first."""
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned fields of 4 or 8 bits that int32 words hold along the last dimension, lowest first."""
    if bits == 4:
        return split_nibbles(to_bytes(words))
    return to_bytes(words)


def to_signed(values: Tensor) -> Tensor:
    """Subtract 128 from uint8."""
    return (values ^ 128).view(torch.int8)


def consecutive_groups(inputs: int, width: int) -> Tensor:
    """Return the group index of each input. A width that is not positive means one group."""
    if width <= 0:
        width = inputs
    return torch.arange(inputs) // width


@dataclass(frozen=True, slots=True)
class GroupQuantized:
    """A quantized matrix whose groups may be of any size, and need not be contiguous, as with GPTQ's act-order."""

    values: Tensor
    """As in `Weight`."""
    scales: Tensor
    """`[outputs, groups]`"""
    zeros: Tensor | None
    """`[outputs, groups]`; whole numbers that `values` can hold."""
    group_of: Tensor
    """int64 `[inputs]`"""

    def to_weight(self, columns: slice) -> Weight:
        """Slice the inputs, and arrange them in the equal, consecutive groups that the kernels need."""
        start, stop, _ = columns.indices(len(self.group_of))
        members, order = self.group_of[start:stop].sort(stable=True)
        groups, sizes = members.unique_consecutive(return_counts=True)
        per_byte = 2 if self.values.dtype == torch.uint8 else 1
        width = math.gcd(*sizes.tolist())
        alignment = MIN_GROUP if len(groups) > 1 else per_byte
        if width % alignment:
            width = PADDED_GROUP
        subgroups = (sizes + width - 1) // width
        chosen = groups.repeat_interleave(subgroups)
        scales = self.scales[:, chosen].float()
        zeros = None if self.zeros is None else self.zeros[:, chosen].float()

        padded = len(chosen) * width
        if padded == len(order) and start % per_byte == 0 and torch.equal(order, torch.arange(padded)):
            return Weight(self.values[:, start // per_byte : stop // per_byte], scales=scales, zeros=zeros)

        padding = subgroups * width - sizes
        places = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(sizes)
        values = self._spread(start + order, places, padded, zeros)
        gather = torch.zeros(padded, dtype=torch.int32)
        gather[places] = order.int()
        return Weight(values, scales=scales, zeros=zeros, order=gather)

    def _spread(self, inputs: Tensor, places: Tensor, width: int, zeros: Tensor | None) -> Tensor:
        """Move `inputs` to `places` in a matrix that is `width` wide, and whose other columns stand for 0."""
        nibbles = self.values.dtype == torch.uint8
        # fp8 has few operations, so it moves as bytes. Its 0 is the byte 0.
        source = split_nibbles(self.values) if nibbles else self.values.view(torch.int8)
        if zeros is None:
            spread = source.new_zeros(len(source), width)
        else:
            spread = zeros.to(source.dtype).repeat_interleave(width // zeros.shape[1], dim=1)
        spread[:, places] = source[:, inputs]
        return join_nibbles(spread) if nibbles else spread.view(self.values.dtype)


def runs(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Split a list into runs of neighbours that can be concatenated."""
    found = [[weights[0]]]
    for weight in weights[1:]:
        if _same_layout(found[-1][0], weight):
            found[-1].append(weight)
        else:
            found.append([weight])
    return found


def concatenate(weights: Sequence[Weight]) -> Weight:
    """Stack the outputs of matrices that take the same input."""
    if len(weights) == 1:
        return weights[0]
    if len(runs(weights)) > 1:
        raise LaunchError(
            "the checkpoint quantizes projections that must be one matrix to different types or in different "
            "orders, which is not supported"
        )
    held = [weight.tensors() for weight in weights]
    joined: dict[str, Any] = {"values": torch.cat([weight.values for weight in weights])}
    for name in set().union(*held) - {"values"}:
        groups = 1
        if name in ("scales", "zeros"):  # Zero points must have the same groups as the scales.
            groups = math.lcm(*(tensors["scales"].shape[1] for tensors in held))
        neutral = 1.0 if name == "super_scales" else 0.0
        joined[name] = _stack(weights, [tensors.get(name) for tensors in held], groups, neutral)
    return replace(weights[0], **joined)


def _stack(weights: Sequence[Weight], tables: Sequence[Tensor | None], groups: int, neutral: float) -> Tensor:
    """Concatenate tables, with a multiple of `groups` columns. A missing table is filled with `neutral`."""
    given = [table for table in tables if table is not None]
    groups = math.lcm(groups, *(table[0].numel() for table in given if len(table)))
    dtype = given[0].dtype
    if any(table.dtype != dtype for table in given):
        dtype = torch.float32
    parts = []
    for weight, table in zip(weights, tables, strict=True):
        if table is None:
            table = torch.full((len(weight.values), groups), neutral)
        if table.ndim == 1:
            table = table[:, None]
        table = table.to(dtype)
        if table.shape[1] != groups:
            table = table.repeat_interleave(groups // table.shape[1], dim=1)
        parts.append(table)
    if given[0].ndim == 1:  # biases
        return torch.cat(parts)[:, 0]
    return torch.cat(parts)


def _same_layout(first: Weight, second: Weight) -> bool:
    if _layout(first) != _layout(second):
        return False
    if first.order is None or second.order is None:
        return first.order is second.order
    return torch.equal(first.order, second.order)


def _layout(weight: Weight) -> tuple[object, ...]:
    if weight.scales is None:
        return ()
    if weight.codebook is not None:
        return weight.codebook, weight.scales.shape[1]
    if weight.scales.dtype == torch.float32:  # of any group size, since scales can be repeated
        return (weight.values.dtype,)
    return weight.values.dtype, weight.bits, weight.scales.dtype, weight.scales.shape[1], weight.mins is None
