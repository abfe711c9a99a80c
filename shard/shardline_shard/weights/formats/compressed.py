"""compressed-tensors checkpoints, which keep `[outputs, inputs]` values beside a grid of scales.

One checkpoint may mix schemes, so each module's is worked out from its own tensors.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.weights.formats.blocks import fp4_blocks
from shardline_shard.weights.formats.grids import by_output, find_cell, read_bytes
from shardline_shard.weights.formats.groups import GroupQuantized, consecutive_groups, to_bytes, to_signed, unpack
from shardline_shard.weights.formats.plain import Quantized, Rows, WeightFormat
from shardline_shard.weights.stacks import Tensors

logger = logging.getLogger(__name__)

LAYOUTS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
TYPES = (("int", 4), ("int", 8), ("float", 4), ("float", 8))


class CompressedTensors(WeightFormat):
    name = "compressed-tensors"

    def __init__(self, config: Mapping[str, Any]) -> None:
        schemes = list((config.get("config_groups") or {}).values())
        _check(config, schemes)
        if any(scheme.get("input_activations") for scheme in schemes):
            logger.info("The checkpoint's scales for activations are not needed, and are not used")
        weights = [scheme["weights"] for scheme in schemes if scheme.get("weights")]
        self._cells = {(1, each["group_size"]) for each in weights if (each.get("group_size") or 0) > 0}
        self._cells |= {tuple(each["block_structure"]) for each in weights if each.get("block_structure")}
        self.granule = math.lcm(*(width for _, width in self._cells))

    def _shape(self, tensors: Tensors, module: str) -> tuple[int, ...] | None:
        if f"{module}.weight_scale" not in tensors:
            return None
        if f"{module}.weight_packed" not in tensors:
            return tensors.shape(f"{module}.weight")
        if tensors.dtype(f"{module}.weight_packed") == torch.uint8:
            outputs, pairs = tensors.shape(f"{module}.weight_packed")
            return outputs, 2 * pairs
        return tuple(tensors.view(f"{module}.weight_shape").tolist())

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Quantized:
        def optional(name: str) -> Tensor | None:
            return tensors.view(f"{module}.{name}") if f"{module}.{name}" in tensors else None

        scales, zeros = tensors.view(f"{module}.weight_scale"), optional("weight_zero_point")
        words = optional("weight_packed")
        if words is not None and words.dtype == torch.uint8:
            divisor = optional("weight_global_scale")
            global_scale = None if divisor is None else 1 / divisor.float()
            return fp4_blocks(module, words, scales, rows, global_scale)
        outputs, inputs = self.shape(tensors, module)
        if words is not None:
            values, zeros = _unpack(words, zeros, rows, inputs, scales)
        else:
            values = read_bytes(module, tensors.view(f"{module}.weight"), rows)
            if values.is_floating_point():
                zeros = None
        height, width = find_cell(module, (outputs, inputs), scales, self._cells)
        order = optional("weight_g_idx")
        if order is None or order.min() < 0:  # An order that was never set is all -1.
            group_of = consecutive_groups(inputs, width)
        else:
            group_of = order.long()
        if zeros is not None:
            zeros = by_output(zeros, height, outputs, rows)
        return GroupQuantized(values, by_output(scales, height, outputs, rows), zeros, group_of)


def _check(config: Mapping[str, Any], schemes: list[Mapping[str, Any]]) -> None:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise LaunchError(f"compressed-tensors weights in the sparse layout {sparsity} are not supported")
    if config.get("transform_config"):
        raise LaunchError("compressed-tensors checkpoints with transforms, such as rotations, are not supported")
    for scheme in schemes:
        weights = scheme.get("weights")
        if weights:
            layout = scheme.get("format") or config.get("format")
            kind = (weights.get("type", "int"), weights.get("num_bits", 8))
            if kind == ("float", 4) and weights.get("group_size") not in (16, 32):
                raise LaunchError(
                    f"compressed-tensors weights in the layout {layout} need groups of 16 or 32 inputs, "
                    f"and the config gives {weights.get('group_size')}"
                )
            if layout not in LAYOUTS or kind not in TYPES:
                raise LaunchError(
                    f"compressed-tensors weights of {kind[0]}{kind[1]} in the layout {layout} are not supported; "
                    f"int4, int8, float4 and float8 are, in {', '.join(LAYOUTS)}"
                )


def _unpack(
    words: Tensor, zeros: Tensor | None, rows: Rows, inputs: int, scales: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the values of `rows` and all zero points. Words hold signed numbers, offset to be unsigned."""
    bits = 4 if words.shape[1] == math.ceil(inputs / 8) else 8
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(zeros.T, bits).T[: len(scales)].float() - 2 ** (bits - 1)
    if bits == 8:
        return to_signed(to_bytes(words[rows])), zeros
    if zeros is None:
        zeros = torch.zeros(scales.shape)
    return to_bytes(words[rows]), zeros.float() + 8
