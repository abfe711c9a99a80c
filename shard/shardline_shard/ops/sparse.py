"""The ops of sparse attention: pooling keys, choosing among them, and attending to those that were chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from shardline_shard.ops.interface import Heads, Layout, Norm


@dataclass(frozen=True, slots=True)
class Entries:
    """A paged cache with one vector for each run of `stride` positions. A vector is contiguous, so it is read alone.

    Entry `e` is complete at position `p = (e + 1) * stride - 1`, and lies at index `p % block_size // stride` of the
    block that holds `p`. So a block depends on no later token, and the prefix cache can share it like any other.
    A row sees the entries that are complete at its own position.
    """

    memory: Tensor
    """`[blocks, ceil(block_size / stride), width]`, dense in its last dimension."""
    layout: Layout
    stride: int = 1


@dataclass(frozen=True, slots=True)
class KeySet:
    """The entries that each row attends to: by default, all that it sees."""

    entries: Entries
    window: int = 0
    """Only the last so many."""
    chosen: Tensor | None = None
    """Only these, as from `select_entries`."""
    run: int = 1
    """A number in `chosen` stands for a run of this many entries. The last run is added while it is incomplete."""


@dataclass(frozen=True, slots=True)
class KeyPooling:
    """How the vectors of a run of `stride` positions become one: by their mean, or with `bias` by a softmax.

    For the softmax, which is taken in each column, a position's vector is `[values | logits]`.
    """

    stride: int
    width: int
    bias: Tensor | None = None
    """float32 `[stride, columns of the values]`: added to the logits."""
    overlaps: bool = False
    """The run before is pooled too. Values and logits are then twice as wide: the first half counts towards the next
    run, and the second towards the position's own."""

    @property
    def reach(self) -> int:
        """The positions that one result reads."""
        return 2 * self.stride if self.overlaps else self.stride

    @property
    def values(self) -> int:
        return 2 * self.width if self.overlaps else self.width

    @property
    def inputs(self) -> int:
        return self.values if self.bias is None else 2 * self.values


@dataclass(frozen=True, slots=True)
class Rope:
    """Rotary embedding of some columns of each head."""

    table: Tensor
    """As `Rotation.table`."""
    start: int = 0
    """The first column that rotates."""
    interleaved: bool = False
    """Adjacent columns rotate as a pair, and not columns `j` and `n + j`."""
    inverse: bool = False
    lag: int = 0
    """Subtracted from each position, down to 0. A pooled key has the position of the start of its run."""


class SparseOps(Protocol):
    """A part of `Ops`. A padding row stores nothing, chooses nothing, and gets zeros."""

    def rotate(self, x: Tensor, positions: Tensor, width: int, rope: Rope, norm: Norm | None = None) -> Tensor:
        """Split rows into heads of `width` columns, and apply `norm` and then `rope` to each."""

    def store_entries(self, x: Tensor, entries: Entries) -> None:
        """Write each row whose position completes an entry."""

    def pool_entries(self, recent: Entries, pooling: KeyPooling, rows: int) -> Tensor:
        """Return `[rows, pooling.width]`: the pooled vector where a row ends a run, and zeros elsewhere.

        `recent` has a vector of `pooling.inputs` columns for each position.
        """

    def select_entries(
        self, queries: Tensor, weights: Tensor | None, keys: Entries, count: int, most_keys: int
    ) -> Tensor:
        """Return int32 `[rows, count]`: each row's best entries in ascending order, padded with -1.

        An entry's score is the sum over the query's heads of `weights[row, head] * relu(head @ key)`. The lower
        entry wins a tie. No sequence has more than `most_keys` entries.
        """

    def attend_entries(
        self, queries: Tensor, heads: Heads, scale: float, key_sets: Sequence[KeySet], sinks: Tensor | None = None
    ) -> Tensor:
        """As `Ops.attend`, with one softmax over one or two sets of keys. No other entry is read.

        An entry is `[all heads' keys | all heads' values]`, or with `heads.latent` the one key.
        """
