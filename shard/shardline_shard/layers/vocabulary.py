"""The token embedding and the output head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.layers.adapter_layers import HeadRows, TableUpdate
from shardline_shard.ops.interface import Ops, Packed
from shardline_shard.parallel import Group


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    if cap is None:
        return logits
    return logits.div_(cap).tanh_().mul_(cap)


@dataclass(frozen=True, slots=True)
class VocabParallelEmbedding:
    """A vocabulary-parallel matrix with a row for each token: the input embedding or the LM head."""

    ops: Ops
    group: Group
    weight: Packed
    size: int
    tokens: range
    """The ids whose rows this rank has."""
    width: int
    module: str = field(compare=False)
    """Its name in transformers, which a tied head has too."""

    def embed(self, ids: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        if self.group.rank > 0:  # Only rank 0 adds `add`, so that the all-reduce counts it once.
            ids, add = ids - self.tokens.start, None
        return self.group.all_reduce(self.ops.embed(ids, self.weight, scale, add))

    def difference(self, ids: Tensor, update: TableUpdate) -> Tensor:
        """Return what an adapter adds to the embeddings of `ids`, before any scale."""
        own_ids = ids - self.tokens.start
        base = self.ops.embed(own_ids, self.weight)
        adapted = self.group.all_reduce(update.embed(own_ids, base))
        if update.factors is not None:
            update.add_lora(adapted, update.factors[ids].to(adapted.dtype))
        return adapted - self.group.all_reduce(base)

    def logits(self, hidden: Tensor, adapted: Sequence[HeadRows] = ()) -> Tensor:
        replaced_rows = sum(len(rows) for rows, update in adapted if update.weight is not None)
        if adapted and replaced_rows == len(hidden):  # No row needs the base model's head.
            logits = hidden.new_empty(len(hidden), len(self.tokens))
        else:
            logits = self.ops.linear(hidden, self.weight)
        for rows, update in adapted:
            logits[rows] = update.logits(hidden[rows], logits[rows])
        if self.group.size > 1:
            padding = math.ceil(self.size / self.group.size) - len(self.tokens)
            logits = self.group.gather_columns(functional.pad(logits, (0, padding)))[:, : self.size]
        return logits.to(torch.float32).contiguous()


@dataclass(frozen=True, slots=True)
class Vocabularies:
    """The tables of a model that an adapter may change."""

    embedding: VocabParallelEmbedding
    embedding_scale: float = 1.0
    head: VocabParallelEmbedding | None = None
