"""One vector from the final hidden states of an input."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_shard.models.interface import PoolingSpec


def weighted_mean(states: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(skipped + 1, skipped + len(states) + 1, dtype=states.dtype, device=states.device)
    return (states * weights[:, None]).sum(dim=0) / weights.sum()


MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(dim=0),
    "mean": lambda states, _: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


def pool(spec: PoolingSpec, states: Tensor, skipped: int) -> Tensor:
    """Map `[rows, width]`, which follow `skipped` tokens, to float32 `[spec.width]` on the host.

    Each input is pooled alone, so its bits do not depend on the batch.
    """
    vector = torch.cat([MODES[mode](states.float(), skipped) for mode in spec.modes]).cpu()
    for projection in spec.projections:
        vector = projection(vector)
    return vector
