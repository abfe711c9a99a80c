"""flash-linear-attention's chunked kernels, with fixed tiles.

Its public functions build their chunk tables with some twenty torch calls, and Mamba-2's cannot be captured. So this
calls the three stages below them, which take such tables and never wait for the device. Those are not a stable
interface, which is why the `cuda` extra pins one release.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from inspect import unwrap
from typing import Any

from torch import Tensor

logger = logging.getLogger(__name__)

WIDEST_KEY = 256
MOST_WARPS, STAGES = 4, 2


@dataclass(frozen=True, slots=True)
class Stages:
    solve: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """Within each chunk: the delta rule's corrections, in their WY form."""
    carry: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """From chunk to chunk: the state before each, the corrected values, and the final state."""
    read: Callable[..., Tensor]
    """Within each chunk: the outputs."""


@cache
def load_stages() -> Stages | None:
    """Importing takes seconds, so it waits for a model that needs them."""
    if find_spec("fla") is None:
        logger.warning("Recurrent layers read prompts token by token, which is slow. Install the `cuda` extra.")
        return None
    from fla.ops.common import chunk_delta_h, chunk_o
    from fla.ops.gated_delta_rule import chunk_fwd_intra

    fix_tile(chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk, BK=64)
    fix_tile(chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve, BK=64, BV=64)
    fix_tile(chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64, BV=32)
    fix_tile(chunk_o.chunk_fwd_kernel_o, BK=64, BV=64)
    # The wrappers may choose another of the library's back ends, which plans on the host.
    return Stages(
        unwrap(chunk_fwd_intra.chunk_gated_delta_rule_fwd_intra),
        unwrap(chunk_delta_h.chunk_gated_delta_rule_fwd_h),
        unwrap(chunk_o.chunk_fwd_o),
    )


def fix_tile(kernel: Any, **tile: int) -> None:
    """Leave a kernel's autotuner one candidate, so that it compiles and times no others.

    That is one of the library's own, whose lists omit those that are known to miscompile on this card.
    """
    tuner = kernel.fn
    fitting = [config for config in tuner.configs if config.kwargs == tile and config.num_warps <= MOST_WARPS]
    tuner.configs = [max(fitting, key=lambda config: (config.num_warps, config.num_stages == STAGES))]
