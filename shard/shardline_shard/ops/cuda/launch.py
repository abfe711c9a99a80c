# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Early launch: from sm_90 on, a kernel may start while the ones before it still run.

Between the products of a decode step are small kernels that leave the memory idle. Started early, a product reads its
first weights meanwhile.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from shardline_shard.ops.cuda.tiles import Hardware


def early(hardware: Hardware) -> dict[str, bool]:
    """The keywords for launching a kernel that calls `take_turn(EARLY)` in every program."""
    return {"EARLY": hardware.launches_early, "launch_pdl": hardware.launches_early}


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """Let the next kernel start, and wait for the results of the last. Until now, only weights may be touched."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
