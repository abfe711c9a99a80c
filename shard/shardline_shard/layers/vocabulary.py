"""The token embedding and the output head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A matrix with a row for each token, dealt out over the ranks. It embeds tokens, scores them, or both."""

    ops: Ops
    group: Group
    weight: Any
    size: int
    tokens: range
    """This rank's."""

    def embed(self, ids: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        if self.group.rank > 0:
            ids, add = ids - self.tokens.start, None
        return self.group.all_reduce(self.ops.embed(ids, self.weight, scale, add))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.weight)
        if self.group.size > 1:
            padding = -(-self.size // self.group.size) - len(self.tokens)
            logits = self.group.gather_columns(functional.pad(logits, (0, padding)))[:, : self.size]
        return logits.to(torch.float32).contiguous()
