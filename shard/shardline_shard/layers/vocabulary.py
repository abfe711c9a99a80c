"""The token embedding and the output head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from shardline_shard.layers.adapter_layers import HeadRows, TableUpdate
from shardline_shard.ops.interface import Ops, Packed
from shardline_shard.parallel import Group

LARGEST_ID = 2**31 - 1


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
    shares: tuple[range, ...]
    """For each rank, the ids whose rows it has."""
    width: int
    module: str = field(compare=False)
    """Its name in transformers, which a tied head has too."""

    @property
    def size(self) -> int:
        return self.shares[-1].stop

    @property
    def tokens(self) -> range:
        """The ids whose rows this rank has."""
        return self.shares[self.group.rank]

    def embed(self, ids: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        """One rank computes each row and the others add zeros to it, which changes no bit."""
        ops, group = self.ops, self.group
        if group.size == 1:
            return ops.embed(ids, self.weight, scale, add)
        share = self.tokens
        if group.rank == group.size - 1:  # An id beyond the matrix still gets `add`.
            share = range(share.start, LARGEST_ID)
        own = ops.embed(ids, self.weight, scale, add, share)
        if not ops.reproducible:
            return group.all_reduce(own)
        width = own.shape[1]
        gathered = ops.gather(own, [width] * group.size, group)  # Unlike an all-reduce, a CPU can capture this.
        shares: Sequence[Tensor] = gathered.split(width, dim=1)
        return reduce(ops.add, shares)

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
            logits = self.ops.gather(logits, [len(share) for share in self.shares], self.group)
        return logits.to(torch.float32).contiguous()


@dataclass(frozen=True, slots=True)
class Vocabularies:
    """The tables of a model that an adapter may change."""

    embedding: VocabParallelEmbedding
    embedding_scale: float = 1.0
    head: VocabParallelEmbedding | None = None
