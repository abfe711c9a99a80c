"""What a layer keeps of a sequence from one step to the next."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import torch

from shardline_shard.ops.interface import Cache, Heads, Ops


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
    """One layer's cache. Specs are compared by identity, so layers that share their keys and values hold the same."""

    kind = CacheKind.FULL
    window = 0
    max_drafts: int | None = None
    """The most rejected rows that it can undo, if there is a limit."""
    private = False
    """Whether the blocks only account for memory that lies elsewhere, which rules out the prefix cache."""

    @property
    @abstractmethod
    def shape(self) -> Hashable:
        """Specs of one shape allocate the same memory, and so can take turns on its blocks."""

    @abstractmethod
    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int: ...

    @abstractmethod
    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Cache:
        """The memory of a state is a tensor whose first dimension is the block."""


class KeysAndValues(CacheSpec):
    def __init__(self, heads: Heads, window: int | None = None, *, of_source: bool = False) -> None:
        self.heads, self.window = heads, window or 0
        if of_source:
            self.kind = CacheKind.SOURCE
        elif window:
            self.kind = CacheKind.WINDOW

    @property
    def shape(self) -> Hashable:
        return self.heads.kv, self.heads.width, self.heads.latent

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        vectors = self.heads.kv if self.heads.latent else 2 * self.heads.kv
        return vectors * self.heads.width * ops.block_size * dtype.itemsize

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Cache:
        return ops.allocate_cache(blocks, self.heads, dtype)


@dataclass(frozen=True, slots=True)
class LayerCache:
    memory: Cache
    group: int
    """Which of a batch's `layouts` and `slots` say where a sequence is in `memory`."""


LayerCaches = Mapping[CacheSpec, LayerCache]
