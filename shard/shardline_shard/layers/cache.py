"""What a layer keeps of a sequence from one step to the next."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch

from shardline_shard.ops.interface import Cache, Heads, Ops, cached_bytes


class CacheKind(Enum):
    FULL = auto()
    """An entry for every token."""
    WINDOW = auto()
    """An entry for each of the last `window` tokens."""
    SOURCE = auto()
    """An entry for every token of an encoder's input."""
    STATE = auto()
    """One entry for the whole sequence."""


class CacheSpec(ABC):
    """Describes one layer's cache, and needs no weights.

    Specs are compared by identity: layers that share their keys and values hold the same object.
    """

    kind = CacheKind.FULL
    window = 0
    max_drafts: int | None = None
    """The most rejected drafts that it can roll back, if there is a limit."""
    private = False
    """The blocks hold nothing, and only count memory that is allocated elsewhere. This rules out prefix caching."""
    allows_int8 = True
    """Whether a model with this cache can run under `--kv-cache-dtype int8`."""
    companions: Sequence["CacheSpec"] = ()
    """The same layer's other caches, which may be of other kinds."""

    @property
    @abstractmethod
    def shape(self) -> Hashable:
        """Specs of one shape allocate the same tensor, so layers of different cache groups can share one."""

    @abstractmethod
    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int: ...

    @abstractmethod
    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Cache:
        """Allocate `blocks` blocks. For a recurrent state, return a tensor whose first dimension is the block."""


class KeysAndValues(CacheSpec):
    def __init__(self, heads: Heads, window: int | None = None, *, of_source: bool = False) -> None:
        self.heads = heads
        self.window = window or 0
        self.allows_int8 = not heads.latent
        if of_source:
            self.kind = CacheKind.SOURCE
        elif window:
            self.kind = CacheKind.WINDOW

    @property
    def shape(self) -> Hashable:
        return self.heads.kv, self.heads.width, self.heads.latent

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        vectors = 1 if self.heads.latent else 2  # Latent attention reads keys and values from one vector.
        return vectors * self.heads.kv * ops.block_size * cached_bytes(self.heads.width, dtype)

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Cache:
        return ops.allocate_cache(blocks, self.heads, dtype)


@dataclass(frozen=True, slots=True)
class LayerCache:
    memory: Cache
    group: int
    """Which of a batch's `layouts` and `slots` say where a sequence is in `memory`."""
    companions: "LayerCaches" = field(default_factory=dict)
    """The caches of its spec's `companions`."""


LayerCaches = Mapping[CacheSpec, LayerCache]
