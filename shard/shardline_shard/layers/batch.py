"""The input of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from shardline_shard.ops.interface import Layout, Ops
from shardline_shard.ops.recurrence import StateLayout


@dataclass(frozen=True, slots=True)
class Spans:
    """Runs of rows with bidirectional attention. The attention kernel sees each span as a sequence of its own."""

    rows: Tensor
    row_starts: Tensor
    sequences: Tensor
    """For each span, the index of the sequence whose KV blocks it reads."""
    stops: Tensor
    """For each span, the position after its last token."""
    max_rows: int

    def layout(self, whole: Layout) -> Layout:
        return Layout(self.row_starts, self.stops, whole.block_starts[self.sequences], whole.blocks, self.max_rows)


@dataclass(frozen=True, slots=True)
class Embeddings:
    """Vectors that replace the embeddings of some tokens."""

    places: Tensor
    """int64 `[n]`, ascending: positions in a sequence when they come from an encoder, rows when in a `Batch`."""
    values: Tensor
    """`[n, width]`, or a multiple of that. Extra vectors are added to the first layers' outputs (DeepStack)."""
    offsets: Tensor | None = None
    """int32 `[n, columns of the rotary table]`, for multimodal RoPE: each column's position, relative to the
    row's own."""
    spans: Spans | None = None
    """Only in a `Batch`."""


@dataclass(frozen=True, slots=True)
class Outputs:
    """The rows whose hidden states are wanted: the last few of each sequence. Any sequence, or all, may have none."""

    rows: Tensor
    row_starts: Tensor
    """As in a `Layout`, if the batch held these rows only."""

    def select(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows)


@dataclass(slots=True)
class Memo:
    """Per-sequence inputs, and state that a model keeps outside the KV cache until the sequence is released."""

    token_types: Sequence[int] = ()
    """For a cross-encoder's pair of texts: one for each token."""
    kept: Any = None
    error: str = ""
    """A model sets this to fail one sequence without failing the rest of the batch."""


@dataclass(frozen=True, slots=True)
class Batch:
    """The rows of all sequences, concatenated. Tensors are int32, on the model's device, and `[rows]` long."""

    token_ids: Tensor
    positions: Tensor
    layouts: Sequence[Layout]
    """One for each cache group. They differ in their blocks and, for cross-attention, in their lengths."""
    slots: Sequence[Tensor]
    """For each group that keeps tokens: where each row's key and value go."""
    outputs: Outputs | None = None
    """None means every row."""
    adapters: Tensor | None = None
    """The adapter slot of each row; None if all use the base model."""
    token_updates: Tensor | None = None
    """`[rows, width]`: what the rows' adapters add to their token embeddings."""
    norm_ops: Ops | None = None
    """Applies the norms between the layers, if an adapter has saved some. There are then no `outputs`."""
    embeddings: Embeddings | None = None
    residual: Tensor | None = None
    """What the previous pipeline stage has made of the rows. It takes the place of their token embeddings."""
    states: StateLayout | None = None
    """For a model with recurrent layers."""
    memos: Sequence[Memo] = ()
    """One for each sequence, unless the step is captured."""
    chosen_keys: list[Tensor] = field(default_factory=list)
    """The choice of the last indexer that ran in this pass, if any, for the layers that share it."""

    def layout_of(self, group: int, outputs: Outputs | None) -> Layout:
        layout = self.layouts[group]
        if outputs is None:
            return layout
        return replace(layout, row_starts=outputs.row_starts)

    @property
    def spans(self) -> Spans | None:
        return None if self.embeddings is None else self.embeddings.spans

    def narrowed(self, outputs: Outputs) -> "Batch":
        """Return a batch of these rows only, for the layers after the last one that writes to the cache."""
        return Batch(
            token_ids=outputs.select(self.token_ids),
            positions=outputs.select(self.positions),
            layouts=[self.layout_of(group, outputs) for group in range(len(self.layouts))],
            slots=[outputs.select(slots) for slots in self.slots],
            adapters=self.adapters_of(outputs),
        )

    def adapters_of(self, outputs: Outputs | None) -> Tensor | None:
        if outputs is None or self.adapters is None:
            return self.adapters
        return outputs.select(self.adapters)
