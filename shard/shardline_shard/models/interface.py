"""What the engine knows of a model. A model sees tensors, and never a request or a message."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from shardline_common.identity import CheckpointIdentity
from shardline_common.modalities import IMAGE
from shardline_shard.layers.adapter_layers import AdapterLayers, HeadRows
from shardline_shard.layers.batch import Batch, Embeddings, Memo
from shardline_shard.layers.cache import CacheSpec, LayerCaches
from shardline_shard.layers.linear import Linear
from shardline_shard.layers.lookups import Lookup
from shardline_shard.layers.projection import Projection
from shardline_shard.layers.routes import RouteLog
from shardline_shard.layers.vocabulary import Vocabularies
from shardline_shard.ops.interface import Norm
from shardline_shard.weights.peft import Change

Encoding = Generator[float, None, Embeddings | None]
"""Encoder work in time slices. After each slice it yields the cost, as the rows of a forward pass that take as long."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """How an input's final hidden states become one vector."""

    modes: Sequence[str]
    projections: Sequence[Projection]
    width: int
    whole_inputs: bool
    """An input's rows must all be in one step."""
    only: bool
    """The model only pools: it has no logits, and cannot generate."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    width: int
    max_positions: int | None
    caches: Sequence[CacheSpec]
    """The caches of all layers, for this rank's heads. One that layers share is listed once."""
    absent_caches: Sequence[CacheSpec] = ()
    """Those of `caches` that only other pipeline stages keep. They count, so that all ranks form the same groups."""
    implementation: str = "native"
    """The lane: `native`, `paged` or `stock`."""
    capturable: bool = True
    """Whether `Ops.capture` can make a graph of `forward`, for a batch without `outputs` and `embeddings`."""
    decoder_start_token_id: int | None = None
    """Set for encoder-decoder models."""
    source_length: int = 0
    """For an encoder of audio: the positions that it makes of every window."""
    modalities: Sequence[str] = ()
    """The kinds of media that it can encode."""
    image_depth: int = 1
    """The vectors of `width` that it makes of each of an image's placeholders."""
    tile_bytes: int = 0
    """What its vision tower takes for the largest tile, if that is known."""
    quantization: str = ""
    pooling: PoolingSpec | None = None

    @property
    def is_encoder_decoder(self) -> bool:
        return self.decoder_start_token_id is not None


@dataclass(frozen=True, slots=True)
class SourceMedia:
    data: bytes
    """The file as the client sent it."""
    start: int
    token_ids: Sequence[int]
    """The placeholders that stand for it, from position `start` on."""
    text_before: str = ""
    text_after: str = ""
    add_special_tokens: bool = False
    """These three give the prompt to a model that tokenizes it itself, as the protocol's `Media` describes."""
    modality: str = IMAGE


@dataclass(frozen=True, slots=True)
class ExpandedPrompt:
    """A prompt with media, as a model that tokenizes it itself reads it."""

    token_ids: list[int]
    span: range
    """Covers the placeholders of all files."""
    extent: int = 0
    """Under M-RoPE, the rotary positions that the span takes up."""


@dataclass(frozen=True, slots=True)
class Source:
    """The encoder inputs of one sequence."""

    token_ids: Sequence[int] = ()
    blocks: Sequence[int] = ()
    """Cache blocks with room for `length` positions."""
    media: Sequence[SourceMedia] = ()
    adapter_slot: int = 0
    scored_from: int | None = None
    """The first position whose logits are wanted, if that is not the prompt's last."""
    memo: Memo = field(default_factory=Memo)
    length: int = 0
    """The positions that cross-attention reads: one for each token, or those that the encoder makes of the media."""
    tower_room: float = math.inf
    """The bytes of a GPU that the towers of all sequences may work in."""


@dataclass(frozen=True, slots=True)
class NamedNorm:
    module: str = field(compare=False)
    norm: Norm
    offset: float
    """What was added to the stored weight."""


@dataclass(frozen=True, slots=True)
class Stage:
    """The part of a decoder that one of several pipeline stages runs."""

    blocks: range
    is_last: bool
    absent_modules: frozenset[str] = field(compare=False)
    """The modules whose matrices only other stages hold."""


class AdaptableTower(Protocol):
    def modules(self) -> Mapping[str, Any]:
        """Its torch modules, under each name that an adapter may give them."""

    def adapted(self, changes: Mapping[str, Change]) -> Any:
        """Return a copy with these changes, which shares all other tensors."""


class Model(ABC):
    """Every rank makes the same calls in the same order, since each may run collectives."""

    spec: ModelSpec
    identity: CheckpointIdentity
    """Of the checkpoint whose weights it holds. `load_model` sets it."""
    stage: Stage | None = None
    """Set if it has only some of the layers."""
    residual_width: int = 0
    """Of what one stage passes to the next."""
    linears: Sequence[Linear] = ()
    """Every matrix that a LoRA adapter may change, other than those below."""
    absent_linears: Sequence[Linear] = ()
    """Those that only other ranks hold, without their weights."""
    vocabularies: Vocabularies | None = None
    norms: Sequence[NamedNorm] = ()
    """Those that an adapter may replace."""
    tower: AdaptableTower | None = None
    adapter_layers: Sequence[AdapterLayers] = ()
    """For each adapter slot, or empty on a server without adapters."""
    lookups: Sequence[Lookup] = ()
    """The runner fills these before each `forward`."""
    routes: RouteLog | None = None
    """Set if it can report the experts that its rows are routed to."""

    def expand(self, media: Sequence[SourceMedia]) -> ExpandedPrompt:
        """Return the tokens of a prompt with media, from any thread. Bad input raises ValueError."""
        raise ValueError("this model's media placeholders are expanded by the router")

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        """Write a source's keys and values to its blocks, or return the embeddings of its media, on the host.

        Steps run between the time slices, and the generator may be closed after any of them. Bad input raises
        ValueError on every rank.
        """
        raise NotImplementedError(f"{self.spec.model_type} has no encoder")

    def inherit(self, memo: Memo, parent: Memo) -> None:  # noqa: B027  Most models keep nothing outside the cache.
        """Give a new sequence its own copy of what the model keeps for `parent`, from which it goes on."""

    @abstractmethod
    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        """Store the batch's keys and values, and return the final hidden states `[outputs, width]`, normed.

        A model with several residual streams returns those, and overrides `final_states`. A pipeline stage before the
        last returns the residual of all rows.
        """

    def final_states(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """Map rows that `forward` returned to the normed states that `logits` takes. `adapters` is as in a `Batch`."""
        return hidden

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 `[rows, vocab_size]`, which the caller may overwrite. Only rank 0 gets real values."""

    def adapted_logits(self, hidden: Tensor, adapted: Sequence[HeadRows]) -> Tensor:
        """`logits`, where some rows' adapters change the head of `vocabularies`."""
        raise NotImplementedError(f"{self.spec.model_type} has no head that adapters can change")
