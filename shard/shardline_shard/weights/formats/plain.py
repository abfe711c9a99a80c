"""Floating-point weights, kept as they are or quantized on load; and what all formats share."""

from typing import Protocol

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.interface import Weight
from shardline_shard.weights.formats.groups import Grouped

ALL = slice(None)
FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ELEMENTS_AT_ONCE = 1 << 20
"""Bounds the float32 copy that quantizing a matrix needs."""

Rows = slice | Tensor


class Tensors(Protocol):
    def __contains__(self, name: str, /) -> bool: ...

    def view(self, name: str, /) -> Tensor:
        """Return a tensor whose bytes are read only when they are used."""


class WeightFormat:
    """Unquantized weights. A quantized checkpoint has some of these too, so its format extends this one."""

    name = ""
    granule = 1
    """Slices of columns that start on multiples of this take no extra memory. Any slice is correct."""

    def read(
        self, tensors: Tensors, module: str, rows: Rows = ALL, columns: slice = ALL, transposed: bool = False
    ) -> Weight:
        """Return some outputs and inputs of a module's matrix, without its bias.

        `transposed` says that the module keeps unquantized weights as `[inputs, outputs]`.
        """
        if (grouped := self._read_quantized(tensors, module, rows)) is not None:
            return grouped.to_weight(columns)
        packed = any(f"{module}.{name}" in tensors for name in ("qweight", "weight_packed"))
        if packed or (matrix := tensors.view(f"{module}.weight")).dtype not in FLOAT_TYPES:
            raise LaunchError(f"{module} is quantized, but config.json has no quantization_config that says how")
        return self.convert((matrix.T if transposed else matrix)[rows], columns)

    def convert(self, matrix: Tensor, columns: slice = ALL) -> Weight:
        """Return some inputs of an unquantized matrix."""
        return Weight(matrix[:, columns])

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Grouped | None:
        """Return these rows with all their inputs, or None if the checkpoint left the module unquantized."""
        return None


class Int8OnLoad(WeightFormat):
    """Symmetric, with one scale for each output. It comes from the whole row, so no shard count changes it."""

    name = "int8"

    def convert(self, matrix: Tensor, columns: slice = ALL) -> Weight:
        values = torch.empty(matrix[:, columns].shape, dtype=torch.int8)
        scales = torch.empty(len(matrix), 1)
        step = max(1, ELEMENTS_AT_ONCE // matrix.shape[1])
        for start in range(0, len(matrix), step):
            rows = slice(start, start + step)
            wide = matrix[rows].float()
            scales[rows] = (wide.abs().amax(dim=1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
            values[rows] = (wide[:, columns] / scales[rows]).round_()
        return Weight(values, scales=scales)
