"""What the engine knows of a model. A model sees tensors, and never a request or a message."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline_shard.layers.batch import Batch, Embeddings
from shardline_shard.layers.linear import Linear
from shardline_shard.ops.interface import Heads

LayerCaches = Sequence[Any]
"""One `Ops.allocate_cache` result for each entry of `ModelSpec.cache_heads`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    width: int
    max_positions: int | None
    cache_heads: Sequence[Heads]
    """This rank's heads, for each layer that keeps keys and values."""
    capturable: bool = True
    """Whether `forward` keeps the terms of `Ops.capture` for a batch without outputs and embeddings."""
    decoder_start_token_id: int | None = None
    """Set for encoder-decoder models."""
    accepts_images: bool = False
    quantization: str = ""


@dataclass(frozen=True, slots=True)
class SourceImage:
    data: bytes
    """An image file."""
    start: int
    token_ids: Sequence[int]
    """The placeholders that stand for it, from position `start` on."""


@dataclass(frozen=True, slots=True)
class Source:
    """The encoder inputs of one sequence."""

    token_ids: Sequence[int] = ()
    blocks: Sequence[int] = ()
    """Cache blocks with room for `token_ids`."""
    images: Sequence[SourceImage] = ()
    adapter_slot: int = 0


class Model(ABC):
    """Every rank makes the same calls in the same order, since each may run collectives."""

    spec: ModelSpec
    linears: Sequence[Linear] = ()
    """Every matrix that an adapter may change."""

    def encode(self, source: Source, cache: LayerCaches) -> Embeddings | None:
        """Write a source's keys and values to its blocks, or return the embeddings of its images."""
        raise NotImplementedError(f"{self.spec.model_type} has no encoder")

    @abstractmethod
    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        """Store the batch's keys and values, and return the final hidden states `[outputs, width]`, normed."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 `[rows, vocab_size]`, which the caller may overwrite. Only rank 0 gets real values."""
