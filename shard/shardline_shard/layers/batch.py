"""The input of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shardline_shard.ops.interface import Layout
from shardline_shard.ops.recurrence import StateLayout


@dataclass(frozen=True, slots=True)
class Spans:
    """Runs of rows that attend to each other both ways. For that, each is laid out as a sequence of its own."""

    rows: Tensor
    row_starts: Tensor
    sequences: Tensor
    """Whose blocks each reads."""
    stops: Tensor
    """The position after each."""
    max_rows: int

    def layout(self, whole: Layout) -> Layout:
        return Layout(self.row_starts, self.stops, whole.block_starts[self.sequences], whole.blocks, self.max_rows)


@dataclass(frozen=True, slots=True)
class Embeddings:
    """Vectors that replace the embeddings of some tokens."""

    places: Tensor
    """int64 `[n]`, ascending: positions in a sequence when they come from an encoder, rows when in a `Batch`."""
    values: Tensor
    """`[n, width]`, or a multiple of that wide: the further vectors are added to the results of the first blocks."""
    offsets: Tensor | None = None
    """int32 `[n, columns of the rotary table]`, where positions have several axes: how far from the row's own
    position each column is read."""
    spans: Spans | None = None
    """Only in a `Batch`."""


@dataclass(frozen=True, slots=True)
class Outputs:
    """The rows whose hidden states are wanted: the last few of each sequence, perhaps none, perhaps none at all."""

    rows: Tensor
    row_starts: Tensor
    """As in a `Layout`, if the batch held these rows only."""

    def select(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows)


@dataclass(slots=True)
class Memo:
    """What a model is told of one sequence, and what it keeps of it outside the cache until its release."""

    token_types: Sequence[int] = ()
    """For a pair of texts: one for each token."""
    kept: Any = None
    error: str = ""
    """Set by a model that cannot go on with this sequence, and can with the others."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows of all sequences end to end. Tensors are int32, on the model's device, and `[rows]` long."""

    token_ids: Tensor
    positions: Tensor
    layouts: Sequence[Layout]
    """One for each cache group. They have the same rows, and differ in blocks; a source's also in lengths."""
    slots: Sequence[Tensor]
    """For each group that keeps tokens: where each row's key and value go."""
    outputs: Outputs | None = None
    """None wants every row."""
    adapters: Tensor | None = None
    """The adapter slot of each row; None if all use the base model."""
    embeddings: Embeddings | None = None
    states: StateLayout | None = None
    """For a model with recurrent layers."""
    memos: Sequence[Memo] = ()
    """One for each sequence, unless the step is recorded."""

    def layout_of(self, group: int, outputs: Outputs | None) -> Layout:
        layout = self.layouts[group]
        return layout if outputs is None else replace(layout, row_starts=outputs.row_starts)

    @property
    def spans(self) -> Spans | None:
        return None if self.embeddings is None else self.embeddings.spans

    def narrowed(self, outputs: Outputs) -> "Batch":
        """Return a batch of these rows only, for what comes after the last layer that stores anything."""
        return Batch(
            token_ids=outputs.select(self.token_ids),
            positions=outputs.select(self.positions),
            layouts=[self.layout_of(group, outputs) for group in range(len(self.layouts))],
            slots=[outputs.select(slots) for slots in self.slots],
            adapters=self.adapters_of(outputs),
        )

    def adapters_of(self, outputs: Outputs | None) -> Tensor | None:
        return self.adapters if outputs is None or self.adapters is None else outputs.select(self.adapters)
