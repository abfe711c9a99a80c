"""Packing a `Weight` into the panels that `kernels/matrix.h` describes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.cpu.native import TYPES, Kernels, Type
from shardline_shard.ops.interface import Weight

PADDING = 64
BITS = {Type.F32: 32, Type.BF16: 16, Type.F16: 16, Type.BF12: 12, Type.E4M3: 8, Type.INT8: 8, Type.INT4: 4}
MOST_STRAYS = 0.002
"""The share of a matrix that may fall outside 12 bits before correcting for it costs more than the bits save."""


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
        values = (weight.values.to(self._dtype) if weight.scales is None else weight.values).contiguous()
        kind = TYPES[values.dtype]
        outputs, inputs = len(values), values.shape[1] * (2 if kind is Type.INT4 else 1)
        scales, zeros, stray_starts, strays = weight.scales, weight.zeros, None, None
        if scales is not None and inputs % scales.shape[1]:
            raise ValueError(f"{inputs} inputs do not fall into {scales.shape[1]} equal groups")
        if scales is not None and kind is Type.INT4:  # the kernels centre four-bit values on 8
            zeros = (torch.zeros_like(scales) if zeros is None else zeros) - 8
        if kind is Type.BF16 and (survey := self._survey(values)):
            kind, (scales, stray_starts) = Type.BF12, survey
            strays = torch.empty(int(stray_starts[-1]), dtype=torch.int64)

        width = self._kernels.panel_width
        size = (outputs + -outputs % width) * (inputs + -inputs % PADDING) * BITS[kind] // 8
        memory = {
            "panels": torch.from_numpy(self._arena.take(size)),
            "scales": None if scales is None else self._by_panel(scales.float()),
            "zeros": None if zeros is None or not zeros.any() else self._by_panel(zeros.float()),
            "bias": None if weight.bias is None else weight.bias.to(torch.float32, copy=True).contiguous(),
            "order": None if weight.order is None else weight.order.to(torch.int32, copy=True).contiguous(),
            "stray_starts": stray_starts,
            "strays": strays,
        }
        record = self._kernels.record(
            "Matrix",
            type=kind,
            outputs=outputs,
            inputs=inputs,
            groups=0 if scales is None else scales.shape[1],
            exact=self._dtype is torch.float32,
            **memory,
        )
        self._kernels.call("Pack", matrix=record, values=values)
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
        padded = functional.pad(table, (0, 0, 0, -len(table) % width))
        return padded.reshape(-1, width, table.shape[1]).transpose(1, 2).clone(memory_format=torch.contiguous_format)
