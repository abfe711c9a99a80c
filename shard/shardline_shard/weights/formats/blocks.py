"""Block quantization, with a low-precision scale for every 16 or 32 inputs: MXFP4, NVFP4 and GGUF's types."""

import logging
import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.codebook import BLOCK
from shardline_shard.ops.interface import FP4, Weight
from shardline_shard.ops.reference import dequantize

logger = logging.getLogger(__name__)

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4_BLOCKS = {E8M0: 32, E4M3: 16}
"""The inputs in a block, by the type of its scale: MXFP4 and NVFP4."""
SUPER_BLOCK_STEP = 32
"""Kernels take one super-block of any width, or super-blocks whose width is a multiple of this."""


@dataclass(frozen=True, slots=True)
class BlockQuantized:
    whole: Weight
    places: Tensor | None = None
    """int64 `[inputs]`: where `whole` has each input, if they are not in order."""

    def to_weight(self, columns: slice) -> Weight:
        """Slice the inputs. The result stays quantized unless the slice cuts through blocks."""
        whole, inputs = self.whole, self.whole.shape[1]
        if self.places is None and columns.indices(inputs) == (0, inputs, 1):
            return whole
        all_places = torch.arange(inputs) if self.places is None else self.places
        places = all_places[columns]
        # The inputs come in aligned runs of this length.
        starts = (places.diff(prepend=places[:1]) != 1).nonzero()[:, 0]
        run = math.gcd(len(places), *starts.tolist(), *places[starts].tolist())
        assert whole.scales is not None
        alignment = inputs // whole.scales.shape[1]
        if whole.codebook is not None:
            alignment = BLOCK
        elif whole.super_scales is not None and whole.super_scales.shape[1] > 1:
            alignment = SUPER_BLOCK_STEP
        if run % alignment:
            _warn_of_cut_blocks()
            return Weight(dequantize(whole)[:, places])

        def take(table: Tensor) -> Tensor:
            """Slice one table. If the slice cuts a super-block, all super-blocks are split into narrower ones."""
            width = inputs // table.shape[1]
            if width == inputs:
                return table
            if self.places is None and run % width == 0:
                return table[:, int(places[0]) // width :][:, : len(places) // width]
            return table[:, places[:: math.gcd(width, run)] // width]

        return whole.map(take)


@cache
def _warn_of_cut_blocks() -> None:
    logger.warning("This shard count cuts through blocks of quantized weights. Such matrices are widened to floats")


def fp4_blocks(
    module: str, pairs: Tensor, scales: Tensor, rows: slice | Tensor, whole: Tensor | None = None
) -> BlockQuantized:
    """Read MXFP4 or NVFP4. `pairs` has two values in each byte, and `whole` is a second scale for the matrix."""
    if scales.dtype == torch.uint8:
        scales = scales.view(E8M0)
    outputs, inputs = len(pairs), 2 * pairs.shape[1]
    if scales.dtype not in FP4_BLOCKS or scales.shape != (outputs, inputs / FP4_BLOCKS[scales.dtype]):
        raise LaunchError(
            f"{module} holds {outputs} x {inputs} 4-bit floats with {scales.dtype} scales of {list(scales.shape)}. "
            "MXFP4 has an e8m0 scale for every 32 inputs, and NVFP4 an e4m3 scale for every 16"
        )
    if whole is None and scales.dtype == E4M3:
        raise LaunchError(f"{module} is NVFP4, and lacks the second scale, for the whole matrix")
    if whole is not None:
        if outputs % whole.numel():
            raise LaunchError(f"{module} has {outputs} outputs, which its {whole.numel()} second scales do not divide")
        whole = whole.float().flatten().repeat_interleave(outputs // whole.numel())[rows, None]
    return BlockQuantized(Weight(pairs.view(torch.uint8)[rows].view(FP4), scales=scales[rows], super_scales=whole))
