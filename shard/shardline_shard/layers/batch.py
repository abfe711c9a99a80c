"""The input of one forward pass."""

from dataclasses import dataclass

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
    layout: Layout
    """The batch's layout as if it held these rows only."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows of all sequences end to end. Tensors are int32, on the model's device, and `[rows]` long."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    """Where each row's key and value go in the cache."""
    layout: Layout
    outputs: Outputs | None = None
    """None wants every row."""
    source_layout: Layout | None = None
    """For cross-attention: the same rows, over each sequence's source."""
    adapters: Tensor | None = None
    """The adapter slot of each row; None if all use the base model."""
    embeddings: Embeddings | None = None
