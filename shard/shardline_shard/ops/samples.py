"""Random weights in the block formats, for checking and timing kernels."""

import math
from functools import partial

import torch

from shardline_shard.ops.interface import FP4, Weight


def random_blocks(kind: str, outputs: int, inputs: int, generator: torch.Generator | None = None) -> Weight:
    """`kind` is a GGUF type in lower case, mxfp4 or nvfp4. Products with unit normal inputs are of the order of 1."""
    integers = partial(torch.randint, generator=generator)
    size = inputs**-0.5

    def around(middle: float, span: int) -> torch.Tensor:
        return (torch.rand(outputs, inputs // span, generator=generator) + 0.5) * middle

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
