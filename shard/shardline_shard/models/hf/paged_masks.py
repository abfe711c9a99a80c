"""Reads transformers' attention masks as windows and chunks, since paged attention builds no mask."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.matrices import OpaqueTensor
from shardline_shard.ops.interface import Layout

MaskFunction = Callable[[Any, Any, Tensor, Tensor], Tensor]
"""Says whether a query sees a key, from the indices of the batch, the head, the query and the key."""


class OpaqueMask(OpaqueTensor):
    """Stands in for a causal mask."""

    reason = "its code computes with the attention mask, which paged attention does not build"
    function: MaskFunction
    local_size: int | None
    """The size of the sliding window or of the chunks."""

    @cached_property
    def is_chunked(self) -> bool:
        """The first query of the second chunk does not see the key before it, as it would in a window."""
        if self.local_size is None:
            return False
        query = torch.tensor(self.local_size, device=self.device)
        return not self.function(0, 0, query, query - 1)


def opaque_mask(
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor:
    if use_vmap:  # transformers sets this for the overlays that a model adds.
        raise NotPagedError("its attention mask has a pattern of its own")
    queries = torch.arange(q_length - 1, device=device)
    if mask_function(0, 0, queries, queries + 1).any():
        raise NotPagedError("its attention is not causal")
    mask = OpaqueMask((1, 1, q_length, kv_length), torch.bool, device)
    mask.function, mask.local_size = mask_function, local_size
    return mask


def refuse_built_mask(mask: Any) -> None:
    """A mask that the model has built itself may have any pattern beyond the start-up check's few tokens."""
    if isinstance(mask, Tensor) and not isinstance(mask, OpaqueMask) and mask.ndim > 2:
        raise NotPagedError("it builds its own attention mask")


def split_into_chunks(layout: Layout, chunk: int, block_size: int) -> Layout:
    """Return a layout in which each chunk that a sequence's rows touch is a sequence of its own.

    Every sequence gets as many as the longest could need, and the spare ones have no rows.
    """
    if chunk % block_size:
        raise NotPagedError(f"its attention chunks of {chunk} tokens are not whole cache blocks of {block_size}")
    most_chunks = (layout.max_rows + chunk - 2) // chunk + 1
    stop = layout.lengths[:, None]
    start = stop - layout.row_starts.diff()[:, None]
    chunk_starts = (start // chunk + torch.arange(most_chunks, dtype=torch.int32, device=stop.device)) * chunk
    chunk_starts = chunk_starts.minimum(stop - stop % chunk)  # The spare ones stay within the block table.
    own_stops = (chunk_starts + chunk).minimum(stop)
    own_starts = torch.cat([start, own_stops[:, :-1]], dim=1)
    row_starts = layout.row_starts[:-1, None] + own_starts - start
    return Layout(
        row_starts=torch.cat([row_starts.flatten(), layout.row_starts[-1:]]),
        lengths=(own_stops - chunk_starts).flatten(),
        block_starts=(layout.block_starts[:, None] + chunk_starts // block_size).flatten(),
        blocks=layout.blocks,
        max_rows=layout.max_rows,
    )
