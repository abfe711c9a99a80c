"""Random weights in the block formats, for checking and timing kernels."""

import math
from functools import cache, partial

import torch

from shardline_shard.ops.codebook import BLOCK, Codebook
from shardline_shard.ops.interface import FP4, Weight

CODEBOOKS = ("planes", "grid-of-4", "grid-of-8")
"""Random codebooks, which between them have every field."""


@cache
def random_codebook(kind: str) -> Codebook:
    integers = partial(torch.randint, generator=torch.Generator().manual_seed(0))
    levels = (-128, 127, *integers(-128, 128, (14,)).tolist())
    if kind == "planes":
        return Codebook(levels, planes=4, spans=2, scale_bits=5, scale_step=1 / 16, scale_base=-1, min_bits=6)
    if kind == "grid-of-4":
        return Codebook(levels, integers(8, (512, 4)).tolist(), planes=1, scale_base=1)
    return Codebook(levels, integers(16, (4096, 8)).tolist(), shared_bits=1, scale_bits=3, scale_step=1 / 4)


def random_blocks(kind: str, outputs: int, inputs: int, generator: torch.Generator | None = None) -> Weight:
    """`kind` is a GGUF type in lower case, mxfp4, nvfp4 or one of `CODEBOOKS`.

    Products with unit normal inputs are of the order of 1.
    """
    integers = partial(torch.randint, generator=generator)
    size = inputs**-0.5

    def around(middle: float, span: int) -> torch.Tensor:
        return (torch.rand(outputs, inputs // span, generator=generator) + 0.5) * middle

    if kind in CODEBOOKS:
        book, group = random_codebook(kind), math.gcd(256, inputs)
        blocks = integers(0, 256, (outputs, inputs // BLOCK, book.block_bytes), dtype=torch.uint8)
        mins = around(size / 128, group).half() if book.min_bits else None
        return Weight(blocks, scales=around(size / 80, group).half(), mins=mins, codebook=book)

    if kind.endswith("fp4"):
        pairs = integers(0, 256, (outputs, inputs // 2), dtype=torch.uint8).view(FP4)
        if kind == "mxfp4":
            return Weight(pairs, scales=around(size / 3, 32).to(torch.float8_e8m0fnu))
        return Weight(pairs, scales=around(40, 16).to(torch.float8_e4m3fn), super_scales=around(size / 120, inputs))

    bits = int(kind[1])
    half, super_span = 2 ** (bits - 1), math.gcd(256, inputs)
    values = integers(-half, half, (outputs, inputs), dtype=torch.int8)
    if kind.endswith("_0"):
        return Weight(values, scales=around(-size / half, 32).half(), bits=bits)
    supers = around(size / half / 64, super_span).half()
    if kind == "q6_k":
        scales = integers(-128, 128, (outputs, inputs // 16), dtype=torch.int8)
        return Weight(values, scales=scales, bits=bits, super_scales=supers)
    supers /= 4
    scales, mins = integers(0, 256, (2, outputs, inputs // 32), dtype=torch.uint8)
    super_mins = around(size / 256, super_span).half()
    return Weight(values + half, scales=scales, bits=bits, mins=mins, super_scales=supers, super_mins=super_mins)
