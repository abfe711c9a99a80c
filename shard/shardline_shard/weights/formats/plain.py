"""Floating-point weights, and what all formats share."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.interface import Weight
from shardline_shard.ops.reference import dequantize
from shardline_shard.weights.stacks import Expert, Stacks, Tensors, count_experts

ALL = slice(None)
FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ELEMENTS_AT_ONCE = 1 << 20
"""Bounds the copies that converting a matrix needs."""

Rows = slice | Tensor


class Quantized(Protocol):
    def to_weight(self, columns: slice) -> Weight:
        """Slice the inputs."""


class WeightFormat:
    """Unquantized weights. A quantized checkpoint has some of these too, so its format extends this one."""

    name = ""
    granule = 1
    """Ranks should split the inputs at multiples of this. Other splits are correct, but take more memory."""

    def shape(self, tensors: Tensors, module: str, transposed: bool = False) -> tuple[int, ...]:
        """Return the outputs and inputs of a module's matrix."""
        shape = self._shape(tensors, module)
        if shape is not None:
            return shape
        packed = any(f"{module}.{name}" in tensors for name in ("qweight", "weight_packed", "blocks"))
        if packed or tensors.dtype(f"{module}.weight") not in FLOAT_TYPES:
            raise LaunchError(f"{module} is quantized, but config.json has no quantization_config that says how")
        shape = tensors.shape(f"{module}.weight")
        return shape[::-1] if transposed else shape

    def read(
        self, tensors: Tensors, module: str, rows: Rows = ALL, columns: slice = ALL, transposed: bool = False
    ) -> Weight:
        """Return some outputs and inputs of a module's matrix, without its bias.

        `transposed` says that the module keeps unquantized weights as `[inputs, outputs]`.
        """
        if self._shape(tensors, module) is not None:
            return self._read_quantized(tensors, module, rows).to_weight(columns)
        shape = self.shape(tensors, module)
        if len(shape) != 2:
            raise LaunchError(f"`{module}.weight` has shape {list(shape)}, but a matrix is needed.")
        matrix = tensors.view(f"{module}.weight")
        if transposed:
            matrix = matrix.T
        return self.convert(matrix, rows, columns)

    def floats(self, tensors: Stacks, module: str, transposed: bool = False) -> Tensor:
        """Return the float32 `[outputs, inputs]` that a module stands for, or all that a stack of experts holds.

        With `transposed`, a stack is `[experts, inputs, outputs]`, in the checkpoint and in the result.
        """
        count = count_experts(tensors, module)
        if count == 0:
            return self._floats(tensors, module)
        stack = torch.stack([self._floats(Expert(tensors, index, transposed), module) for index in range(count)])
        return stack.mT if transposed else stack

    def _floats(self, tensors: Tensors, module: str) -> Tensor:
        weight = self.read(tensors, module)
        if weight.order is None:
            return dequantize(weight)
        return torch.zeros(self.shape(tensors, module)).index_add_(1, weight.order, dequantize(weight))

    def convert(self, matrix: Tensor, rows: Rows = ALL, columns: slice = ALL) -> Weight:
        """Return some outputs and inputs of an unquantized matrix."""
        return Weight(matrix[rows][:, columns])

    def for_routers(self) -> "WeightFormat":
        """The format of small and sensitive matrices."""
        return self

    def for_vocabulary(self) -> "WeightFormat":
        """The format of the token embedding and the output head."""
        return self

    def _shape(self, tensors: Tensors, module: str) -> tuple[int, ...] | None:
        """Return the outputs and inputs of a quantized module, or None if the checkpoint left it unquantized."""
        return None

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Quantized:
        """Return these rows with all their inputs."""
        raise NotImplementedError


def convert_in_chunks(convert: Callable[[Tensor], Weight], rows: Tensor) -> Weight:
    """Apply `convert` to a few rows at a time, to bound its temporary memory."""
    step = max(1, ELEMENTS_AT_ONCE // rows.shape[1:].numel())
    chunk = convert(rows[:step])
    if len(rows) <= step:
        return chunk
    whole = chunk.map(lambda tensor: tensor.new_empty(len(rows), *tensor.shape[1:]))
    for start in range(0, len(rows), step):
        if start > 0:
            chunk = convert(rows[start : start + step])
        for target, tensor in zip(whole.tensors().values(), chunk.tensors().values(), strict=True):
            target.view(torch.uint8)[start : start + step] = tensor.contiguous().view(torch.uint8)
    return whole
