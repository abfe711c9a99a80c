"""GGUF's quantized types. A row is a series of blocks, whose bytes the `Tensors` give as `MODULE.blocks_TYPE`.

Each reader maps uint8 `[outputs, blocks, bytes]` to a `Weight`. A module of any other type is read as floats.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from shardline_shard.ops.interface import FP4, Weight
from shardline_shard.weights.formats.blocks import E8M0, BlockQuantized
from shardline_shard.weights.formats.ggml_bytes import aligned, fields, halves, single_bits
from shardline_shard.weights.formats.ggml_codebooks import CODEBOOK_READERS
from shardline_shard.weights.formats.groups import join_nibbles
from shardline_shard.weights.formats.plain import Quantized, Rows, WeightFormat, convert_in_chunks
from shardline_shard.weights.stacks import Tensors


def _signed(codes: Tensor, bits: int) -> Tensor:
    return codes.view(torch.int8).sub_(2 ** (bits - 1))


def _q8_0(blocks: Tensor) -> Weight:
    scales, values = blocks.split([2, 32], dim=2)
    return Weight(aligned(values).view(torch.int8), scales=halves(scales))


def _q4_0(blocks: Tensor) -> Weight:
    scales, low = blocks.split([2, 16], dim=2)
    return Weight(_signed(fields(low, 4, 16), 4), scales=halves(scales), bits=4)


def _q5_0(blocks: Tensor) -> Weight:
    scales, high, low = blocks.split([2, 4, 16], dim=2)
    return Weight(_signed(fields(low, 4, 16).add_(single_bits(high), alpha=16), 5), scales=halves(scales), bits=5)


def _with_mins(head: Tensor, codes: Tensor, bits: int) -> Weight:
    """`head` is two super-scales, then 8 scales and 8 mins of 6 bits in 12 bytes."""
    super_scales, super_mins, scales, mins, rest = head.split([2, 2, 4, 4, 4], dim=2)
    return Weight(
        codes.view(torch.int8),
        scales=torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=2).flatten(1),
        mins=torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], dim=2).flatten(1),
        super_scales=halves(super_scales),
        super_mins=halves(super_mins),
        bits=bits,
    )


def _q4_k(blocks: Tensor) -> Weight:
    head, low = blocks.split([16, 128], dim=2)
    return _with_mins(head, fields(low, 4, 32), 4)


def _q5_k(blocks: Tensor) -> Weight:
    head, high, low = blocks.split([16, 32, 128], dim=2)
    return _with_mins(head, fields(low, 4, 32).add_(fields(high, 1, 32), alpha=16), 5)


def _q6_k(blocks: Tensor) -> Weight:
    low, high, scales, supers = blocks.split([128, 64, 16, 2], dim=2)
    values = _signed(fields(low, 4, 64).add_(fields(high, 2, 32), alpha=16), 6)
    return Weight(values, scales=aligned(scales).view(torch.int8), super_scales=halves(supers), bits=6)


def _mxfp4(blocks: Tensor) -> Weight:
    scales, codes = blocks.split([1, 16], dim=2)
    return Weight(join_nibbles(fields(codes, 4, 16)).view(FP4), scales=aligned(scales).view(E8M0))


READERS: dict[str, Callable[[Tensor], Weight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
    **CODEBOOK_READERS,
}


class Ggml(WeightFormat):
    name = "gguf"
    granule = 128  # half a super-block, which shares out more evenly and takes 3% more memory at most

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Each tensor names its own type."""

    def _shape(self, tensors: Tensors, module: str) -> tuple[int, ...] | None:
        kind = _type_of(tensors, module)
        if kind is None:
            return None
        outputs, blocks, _ = tensors.shape(f"{module}.blocks_{kind}")
        return outputs, blocks * GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]

    def _read_quantized(self, tensors: Tensors, module: str, rows: Rows) -> Quantized:
        kind = str(_type_of(tensors, module))
        places = None
        if f"{module}.input_places" in tensors:
            places = tensors.view(f"{module}.input_places")
        return BlockQuantized(convert_in_chunks(READERS[kind], tensors.view(f"{module}.blocks_{kind}")[rows]), places)


def _type_of(tensors: Tensors, module: str) -> str | None:
    return next((kind for kind in READERS if f"{module}.blocks_{kind}" in tensors), None)
