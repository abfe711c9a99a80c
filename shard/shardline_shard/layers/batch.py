"""The input of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from shardline_shard.ops.interface import Layout


@dataclass(frozen=True, slots=True)
class Embeddings:
    """Vectors that replace the embeddings of some tokens."""

    places: Tensor
    """int64 `[n]`, ascending: positions in a sequence when they come from an encoder, rows when in a `Batch`."""
    values: Tensor
    """`[n, width]`"""


@dataclass(frozen=True, slots=True)
class Outputs:
    """The rows whose hidden states are wanted: the last few of each sequence, perhaps none, perhaps none at all."""

    rows: Tensor
    row_starts: Tensor
    """As in a `Layout`, if the batch held these rows only."""

    def select(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.rows)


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

    def layout_of(self, group: int, outputs: Outputs | None) -> Layout:
        layout = self.layouts[group]
        return layout if outputs is None else replace(layout, row_starts=outputs.row_starts)

    def adapters_of(self, outputs: Outputs | None) -> Tensor | None:
        return self.adapters if outputs is None or self.adapters is None else outputs.select(self.adapters)
