"""What an adapter has beside its updates in the LoRA banks. These take memory only while it is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline_shard.layers.projection import Projection
from shardline_shard.layers.saved_norms import NormBanks
from shardline_shard.ops.interface import LoraBank, Ops, Packed


@dataclass(frozen=True, slots=True)
class TableUpdate:
    """An adapter's version of this rank's share of the token embedding or the output head. Each part is optional."""

    ops: Ops
    weight: Packed | None
    """In place of the base model's."""
    token_ids: Tensor | None
    token_rows: Packed | None
    """They replace the rows of `token_ids`, which count from this rank's first token."""
    bank: LoraBank | None
    """Of one slot."""
    factors: Tensor | None = None
    """For an embedding: `[vocabulary, rank]`, each token's input to `bank`."""

    def embed(self, own_ids: Tensor, base: Tensor) -> Tensor:
        """Return the embeddings before `bank`. `base` has the base model's, with zeros for another rank's tokens."""
        vectors = base.clone() if self.weight is None else self.ops.embed(own_ids, self.weight)
        if self.token_ids is None:
            return vectors
        is_trained, places = (own_ids[:, None] == self.token_ids).max(dim=1)
        return torch.where(is_trained[:, None], self.ops.embed(places.int(), self.token_rows), vectors)

    def logits(self, hidden: Tensor, base: Tensor) -> Tensor:
        """`base` has the base model's logits for `hidden`, unless there is a `weight`, and may be overwritten."""
        logits = base if self.weight is None else self.ops.linear(hidden, self.weight)
        if self.token_ids is not None:
            logits[:, self.token_ids] = self.ops.linear(hidden, self.token_rows)
        self.add_lora(logits, hidden)
        return logits

    def add_lora(self, out: Tensor, x: Tensor) -> None:
        if self.bank is not None:
            self.ops.add_lora(out, x, self.bank, torch.zeros(len(x), dtype=torch.int32, device=x.device))


class HeadRows(NamedTuple):
    """The rows of some hidden states whose adapter changes the output head."""

    rows: Tensor
    update: TableUpdate


@dataclass(frozen=True, slots=True)
class AdapterLayers:
    embedding: TableUpdate | None = None
    head: TableUpdate | None = None
    norms: NormBanks | None = None
    """Set if it has saved any. All adapters share the banks."""
    projections: Sequence[Projection] | None = None
    """In place of those that follow pooling."""
    tower: Callable[[Any], Tensor] | None = None
    """A copy of the vision tower, which shares the tensors that it does not change."""
