"""A mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.layers.linear import FeedForward, Linear
from shardline_shard.parallel import Group


def mix_experts(
    experts: Sequence[FeedForward], x: Tensor, chosen: Tensor, weights: Tensor, adapters: Tensor | None
) -> Tensor:
    """Run each expert once, on all rows that chose it. `chosen` and `weights` are `[rows, active experts]`."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(experts)).tolist()
    groups = zip(experts, (order // chosen.shape[1]).split(counts), weights.take(order).split(counts), strict=True)
    out = torch.zeros_like(x, dtype=torch.float32)
    # A row adds up its experts in the order of their numbers, whichever rows are beside it.
    for expert, rows, weight in groups:
        if len(rows):
            update = expert(x[rows], None if adapters is None else adapters[rows])
            out.index_add_(0, rows, update * weight[:, None].float())
    return out.to(x.dtype)


@dataclass(frozen=True, slots=True)
class Experts:
    """Each rank holds a slice of every expert, so the load is even whatever the routing."""

    group: Group
    router: Linear
    experts: Sequence[FeedForward]
    active: int
    renormalize: bool

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        scores = self.router(x, adapters).float()
        best, chosen = scores.topk(self.active, dim=1)
        weights = best.softmax(dim=1) if self.renormalize else scores.softmax(dim=1).gather(1, chosen)
        return self.group.all_reduce(mix_experts(self.experts, x, chosen, weights, adapters))
