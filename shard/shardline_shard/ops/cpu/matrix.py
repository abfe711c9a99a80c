"""Packing a `Weight` into the panels that `kernels/matrix.h` describes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.cpu.native import TYPES, Kernels, Type
from shardline_shard.ops.interface import FP4, Weight

PADDING = 64
BITS = {Type.F32: 32, Type.BF16: 16, Type.F16: 16, Type.BF12: 12, Type.E4M3: 8, Type.INT8: 8, Type.INT4: 4}
MOST_STRAYS = 0.002
"""The share of a matrix that may fall outside 12 bits before correcting for it costs more than the bits save."""


class BlockFormat(NamedTuple):
    """One of the formats in `kernels/blocks.h`."""

    type: Type
    span: int
    """Inputs that share a scale."""
    bits: float
    """For each weight in a panel, scales and mins included."""
    super_type: torch.dtype


# By the type and the bits of the values, and the type of the scales. Those with unsigned scales have mins.
BLOCK_FORMATS = {
    (torch.int8, 4, torch.float16): BlockFormat(Type.Q4_0, 32, 4.5, torch.float32),
    (torch.int8, 5, torch.float16): BlockFormat(Type.Q5_0, 32, 5.5, torch.float32),
    (torch.int8, 4, torch.uint8): BlockFormat(Type.Q4_K, 32, 4.5, torch.float16),
    (torch.int8, 5, torch.uint8): BlockFormat(Type.Q5_K, 32, 5.5, torch.float16),
    (torch.int8, 6, torch.int8): BlockFormat(Type.Q6_K, 16, 6.5, torch.float16),
    (FP4, 8, torch.float8_e8m0fnu): BlockFormat(Type.MXFP4, 32, 4.25, torch.float32),
    (FP4, 8, torch.float8_e4m3fn): BlockFormat(Type.NVFP4, 16, 4.5, torch.float32),
}
TABLES = ("scales", "zeros", "super_scales", "super_mins", "stray_starts", "strays")


@dataclass(frozen=True, slots=True)
class Matrix:
    type: Type
    outputs: int
    inputs: int
    """The columns of `x` that it reads, which an `order` may repeat."""
    reordered: bool
    record: Record
    memory: tuple[Tensor | None, ...]
    """What `record` points to."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.memory if tensor is not None)


class Packer:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._arena = Arena()

    def pack(self, weight: Weight) -> Matrix:
        if weight.scales is None:
            return self._pack_floats(weight, weight.values.to(self._dtype).contiguous())
        inputs, groups = weight.shape[1], weight.scales.shape[1]
        if inputs % groups:
            raise ValueError(f"{inputs} inputs do not fall into {groups} equal groups")
        if blocks := BLOCK_FORMATS.get((weight.values.dtype, weight.bits, weight.scales.dtype)):
            return self._pack_blocks(weight, weight.scales, blocks)
        if weight.values.dtype == FP4 or weight.mins is not None or weight.super_scales is not None:
            raise ValueError(f"no kernel takes blocks of {weight.values.dtype} with {weight.scales.dtype} scales")
        kind, zeros = TYPES[weight.values.dtype], weight.zeros
        if kind is Type.INT4:  # the kernels centre four-bit values on 8
            zeros = (torch.zeros(weight.scales.shape) if zeros is None else zeros) - 8
        tables = {"scales": self._by_panel(weight.scales.float())}
        if zeros is not None and zeros.any():
            tables["zeros"] = self._by_panel(zeros.float())
        return self._fill(weight, kind, BITS[kind], groups, tables, weight.values)

    def _pack_floats(self, weight: Weight, values: Tensor) -> Matrix:
        kind = TYPES[values.dtype]
        if kind is Type.BF16 and (survey := self._survey(values)):
            scales, stray_starts = survey
            strays = torch.empty(int(stray_starts[-1]), dtype=torch.int64)
            tables = {"scales": self._by_panel(scales), "stray_starts": stray_starts, "strays": strays}
            return self._fill(weight, Type.BF12, BITS[Type.BF12], 1, tables, values)
        return self._fill(weight, kind, BITS[kind], 0, {}, values)

    def _pack_blocks(self, weight: Weight, scales: Tensor, blocks: BlockFormat) -> Matrix:
        outputs, inputs = weight.shape
        supers = torch.ones(outputs, 1, dtype=blocks.super_type) if weight.super_scales is None else weight.super_scales
        groups, has_mins = supers.shape[1], weight.mins is not None and weight.super_mins is not None
        fits = inputs == blocks.span * scales.shape[1] and (groups == 1 or inputs % (32 * groups) == 0)
        if not fits or supers.dtype != blocks.super_type or has_mins != (scales.dtype == torch.uint8):
            raise ValueError(f"the scales and mins of these weights are not those of {blocks.type}")
        tables = {"super_scales": self._by_panel(supers)}
        if weight.super_mins is not None:
            tables["super_mins"] = self._by_panel(weight.super_mins)
        return self._fill(weight, blocks.type, blocks.bits, groups, tables, weight.values, scales, weight.mins)

    def _fill(
        self,
        weight: Weight,
        kind: Type,
        bits: float,
        groups: int,
        tables: dict[str, Tensor],
        values: Tensor,
        scales: Tensor | None = None,
        mins: Tensor | None = None,
    ) -> Matrix:
        """Make panels of `values`, `scales` and `mins`. The `tables` stay beside them."""
        outputs, inputs = weight.shape
        size = int((outputs + -outputs % self._kernels.panel_width) * (inputs + -inputs % PADDING) * bits) // 8
        memory = {name: tables.get(name) for name in TABLES} | {
            "panels": torch.from_numpy(self._arena.take(size)),
            "bias": None if weight.bias is None else weight.bias.to(torch.float32, copy=True).contiguous(),
            "order": None if weight.order is None else weight.order.to(torch.int32, copy=True).contiguous(),
        }
        exact = self._dtype is torch.float32
        record = self._kernels.record(
            "Matrix", type=kind, outputs=outputs, inputs=inputs, groups=groups, exact=exact, **memory
        )
        values = values.contiguous()
        scales, mins = (None if table is None else table.contiguous() for table in (scales, mins))
        self._kernels.call("Pack", matrix=record, values=values, scales=scales, mins=mins)
        columns = inputs if weight.order is None else int(weight.order.max()) + 1
        return Matrix(kind, outputs, columns, weight.order is not None, record, tuple(memory.values()))

    def _survey(self, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the scales and where each panel's strays start, if these values are worth packing in 12 bits."""
        outputs, inputs = values.shape
        scales, counts = torch.empty(outputs, 1), torch.empty(outputs, 1, dtype=torch.int32)
        self._kernels.call("Survey", values=values, outputs=outputs, inputs=inputs, scales=scales, strays=counts)
        if counts.sum() > MOST_STRAYS * values.numel() or not scales.isfinite().all():
            return None
        return scales, functional.pad(self._by_panel(counts).sum(dim=(1, 2)).cumsum(0), (1, 0)).int()

    def _by_panel(self, table: Tensor) -> Tensor:
        """Map `[outputs, groups]` to a new `[panels, groups, panel width]`."""
        width = self._kernels.panel_width
        padded = functional.pad(table, (0, 0, 0, -len(table) % width)) if len(table) % width else table
        return padded.reshape(-1, width, table.shape[1]).transpose(1, 2).clone(memory_format=torch.contiguous_format)
