"""Inputs of a forward pass that depend on earlier tokens, and that plain torch or the host has to work out."""

from abc import ABC, abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor

from shardline_shard.layers.attention import rotary_entries
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import CacheSpec, LayerCache, LayerCaches
from shardline_shard.ops.interface import Ops


class TokenRecords(CacheSpec):
    """A few int32 for every token."""

    def __init__(self, width: int) -> None:
        self.width = width

    @property
    def shape(self) -> Hashable:
        return "records", self.width

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        return 4 * self.width * ops.block_size

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Tensor:
        return ops.allocate_states(blocks, self.width * ops.block_size).view(torch.int32)

    def store_and_recall(self, records: Tensor, distances: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        """Store the rows' records. Return `[rows, distances, width]`: those of the tokens so far before each row.

        Where there is no such token, and for a padding row, the record is -1.
        """
        memory, layout = cache.memory.view(-1, self.width), batch.layouts[cache.group]
        block_size = len(memory) // len(cache.memory)
        memory[batch.slots[cache.group]] = records
        rows, ends = torch.arange(len(records), dtype=torch.int32, device=records.device), layout.row_starts[1:]
        sequences = torch.searchsorted(ends, rows, right=True).clamp(max=len(ends) - 1)
        positions = (layout.lengths[sequences] - (ends[sequences] - rows))[:, None] - distances
        exists = (positions >= 0) & (rows < ends[-1])[:, None]
        places = layout.block_starts[sequences][:, None] + positions // block_size
        slots = layout.blocks[places * exists] * block_size + positions % block_size
        return torch.where(exists[..., None], memory[slots * exists], -1)


class Lookup(ABC):
    """Runs before each forward pass and outside its graph, and fills a buffer that the pass reads."""

    def __init__(self, ops: Ops, cache_spec: TokenRecords, width: int, dtype: torch.dtype) -> None:
        self.ops, self.cache_spec = ops, cache_spec
        self._buffer = torch.empty(0, width, dtype=dtype, device=ops.device)

    def reserve(self, rows: int) -> None:
        """Captured graphs read the buffer, so call this before any capture."""
        self._buffer = self._buffer.new_zeros(rows, self._buffer.shape[1])

    def fill(self, batch: Batch, cache: LayerCaches) -> None:
        self.result(batch).copy_(self._look_up(batch, cache[self.cache_spec]))

    def result(self, batch: Batch) -> Tensor:
        return self._buffer[: len(batch.token_ids)]

    @abstractmethod
    def _look_up(self, batch: Batch, cache: LayerCache) -> Tensor: ...


class RunStartAngles(Lookup):
    """A rotary table with one row for each row of the batch: that of the token `stride - 1` places before it.

    Under multimodal RoPE that is no function of the row's own position, and the token may be from an earlier step.
    """

    def __init__(self, ops: Ops, table: Tensor, stride: int) -> None:
        super().__init__(ops, TokenRecords(table.shape[1]), table.shape[1], table.dtype)
        self.table = table
        self.distances = torch.tensor([stride - 1], device=ops.device)
        self.row_numbers = torch.empty(0)

    def reserve(self, rows: int) -> None:
        super().reserve(rows)
        self.row_numbers = torch.arange(rows, dtype=torch.int32, device=self.ops.device)

    def _look_up(self, batch: Batch, cache: LayerCache) -> Tensor:
        entries = rotary_entries(batch, self.table.shape[1])
        earlier = self.cache_spec.store_and_recall(entries, self.distances, batch, cache)[:, 0]
        return self.table.gather(0, earlier.clamp(0, len(self.table) - 1).long())
