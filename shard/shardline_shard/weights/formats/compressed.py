"""Checkpoints that keep `[outputs, inputs]` values beside a grid of scales: compressed-tensors, and plain fp8.

One checkpoint may mix schemes, so each module's is worked out from its own tensors.
"""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.weights.formats.groups import Grouped, consecutive_groups, to_bytes, to_signed, unpack
from shardline_shard.weights.formats.plain import FLOAT_TYPES, Rows, Tensors, WeightFormat

logger = logging.getLogger(__name__)

LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
TYPES = (("int", 4), ("int", 8), ("float", 8))


class CompressedTensors(WeightFormat):
    name = "compressed-tensors"

    def __init__(self, config: Mapping[str, Any]) -> None:
        schemes = list((config.get("config_groups") or {}).values())
        _check(config, schemes)
        if config.get("kv_cache_scheme") or any(scheme.get("input_activations") for scheme in schemes):
            logger.info("The checkpoint's scales for activations and the KV cache are not needed, and are not used")
        weights = [scheme["weights"] for scheme in schemes if scheme.get("weights")]
        self._cells = {(1, each["group_size"]) for each in weights if (each.get("group_size") or 0) > 0}
        self._cells |= {tuple(each["block_structure"]) for each in weights if each.get("block_structure")}
        self.granule = math.lcm(*(width for _, width in self._cells))

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Grouped | None:
        def optional(name: str) -> Tensor | None:
            return tensors.view(f"{module}.{name}") if f"{module}.{name}" in tensors else None

        if (scales := optional("weight_scale")) is None:
            return None
        zeros = optional("weight_zero_point")
        if (words := optional("weight_packed")) is not None:
            outputs, inputs = tensors.view(f"{module}.weight_shape").tolist()
            values, zeros = _unpack(words, zeros, rows, inputs, scales)
        else:
            matrix = tensors.view(f"{module}.weight")
            (outputs, inputs), values = matrix.shape, _bytes(module, matrix, rows)
            if values.is_floating_point():
                zeros = None
        height, width = _cell(module, (outputs, inputs), scales, self._cells)
        order = optional("weight_g_idx")
        return Grouped(
            values=values,
            scales=_by_output(scales, height, outputs, rows),
            zeros=None if zeros is None else _by_output(zeros, height, outputs, rows),
            # An order that was never set is all -1.
            group_of=consecutive_groups(inputs, width) if order is None or order.min() < 0 else order.long(),
        )


class FineGrainedFp8(WeightFormat):
    """`quant_method: fp8`: a scale for each block in `weight_scale_inv`, or one for the matrix in `weight_scale`."""

    name = "fp8"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._cells = {tuple(size)} if (size := config.get("weight_block_size")) else set()
        self.granule = math.lcm(*(width for _, width in self._cells))

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Grouped | None:
        for name in (f"{module}.weight_scale_inv", f"{module}.weight_scale"):
            if name in tensors:
                matrix, scales = tensors.view(f"{module}.weight"), tensors.view(name)
                outputs, inputs = matrix.shape
                height, width = _cell(module, (outputs, inputs), scales, self._cells)
                scales = _by_output(scales, height, outputs, rows)
                return Grouped(_bytes(module, matrix, rows), scales, None, consecutive_groups(inputs, width))
        return None


def _check(config: Mapping[str, Any], schemes: list[Mapping[str, Any]]) -> None:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise LaunchError(f"compressed-tensors weights in the sparse layout {sparsity} are not supported")
    if config.get("transform_config"):
        raise LaunchError("compressed-tensors checkpoints with transforms, such as rotations, are not supported")
    for scheme in schemes:
        if weights := scheme.get("weights"):
            layout = scheme.get("format") or config.get("format")
            kind = (weights.get("type", "int"), weights.get("num_bits", 8))
            if layout not in LAYOUTS or kind not in TYPES:
                raise LaunchError(
                    f"compressed-tensors weights of {kind[0]}{kind[1]} in the layout {layout} are not supported; "
                    f"int4, int8 and float8 are, in {', '.join(LAYOUTS)}"
                )


def _bytes(module: str, matrix: Tensor, rows: Rows) -> Tensor:
    if matrix.dtype not in (torch.int8, torch.float8_e4m3fn):
        raise LaunchError(f"{module}.weight has scales but is {matrix.dtype}; int8 and float8_e4m3fn are supported")
    return matrix.view(torch.int8)[rows].view(matrix.dtype)


def _unpack(
    words: Tensor, zeros: Tensor | None, rows: Rows, inputs: int, scales: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the values of `rows` and all zero points. Words hold signed numbers with half their range added."""
    bits = 4 if words.shape[1] == math.ceil(inputs / 8) else 8
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(zeros.T, bits).T[: len(scales)].float() - 2 ** (bits - 1)
    if bits == 8:
        return to_signed(to_bytes(words[rows])), zeros
    return to_bytes(words[rows]), torch.full(scales.shape, 8.0) if zeros is None else zeros.float() + 8


def _cell(module: str, shape: tuple[int, int], scales: Tensor, cells: Collection[tuple[int, ...]]) -> tuple[int, int]:
    """Return how many outputs and inputs share one scale."""
    outputs, inputs = shape
    grid = tuple(scales.shape) if scales.ndim == 2 else (scales.numel(), 1)
    if scales.dtype in FLOAT_TYPES:
        # One that divides the matrix goes first, in case another would fit with a short last cell.
        for height, width in sorted([*cells, (1, inputs), shape], key=lambda cell: inputs % cell[1]):
            if grid == (math.ceil(outputs / height), math.ceil(inputs / width)):
                return height, width
    raise LaunchError(f"{module} is {shape}, and no scheme in the config explains its {scales.dtype} scales of {grid}")


def _by_output(grid: Tensor, height: int, outputs: int, rows: Rows) -> Tensor:
    """Give each of `rows` its own line of a grid whose lines cover `height` outputs."""
    return grid.float().reshape(math.ceil(outputs / height), -1)[torch.arange(outputs)[rows] // height]
