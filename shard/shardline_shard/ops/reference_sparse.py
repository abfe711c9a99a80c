"""The reference for sparse attention: a loop over the rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.ops.interface import Heads, Norm
from shardline_shard.ops.reference_attention import KEY_SLICE
from shardline_shard.ops.sparse import Entries, KeyPooling, KeySet, Rope


@dataclass(frozen=True, slots=True)
class RowView:
    """A row's view of its sequence's entries."""

    entries: Entries
    row: int
    position: int
    blocks: Tensor
    block_size: int

    @property
    def visible(self) -> int:
        return (self.position + 1) // self.entries.stride

    def places(self, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
        stride = self.entries.stride
        last = (torch.tensor(numbers, dtype=torch.int64, device=self.blocks.device) + 1) * stride - 1
        return self.blocks[last // self.block_size], last % self.block_size // stride

    def read(self, numbers: Sequence[int]) -> Tensor:
        return self.entries.memory[self.places(numbers)].float()

    def members(self, key_set: KeySet) -> Sequence[int]:
        if key_set.chosen is None:
            return range(self.visible)[-key_set.window :]
        run = key_set.run
        starts = [number * run for number in key_set.chosen[self.row].tolist() if number >= 0]
        incomplete = range(self.visible // run * run, self.visible)
        return [*(start + offset for start in starts for offset in range(run)), *incomplete]


class ReferenceSparse(ABC):
    block_size: int
    device: torch.device
    activation_dtype: torch.dtype

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def rotate(self, x: Tensor, positions: Tensor, width: int, rope: Rope, norm: Norm | None = None) -> Tensor:
        heads = x.unflatten(1, (-1, width)).float()
        if norm is not None:
            heads = self.norm(heads, norm)
        cos, sin = rope.table[(positions - rope.lag).clamp(min=0)][:, None].chunk(2, dim=-1)
        if rope.inverse:
            sin = -sin
        start, pairs = rope.start, cos.shape[-1]
        stop = start + 2 * pairs
        if rope.interleaved:
            first, second = slice(start, stop, 2), slice(start + 1, stop, 2)
        else:
            first, second = slice(start, start + pairs), slice(start + pairs, stop)
        out: Tensor = heads.clone()
        out[..., first] = heads[..., first] * cos - heads[..., second] * sin
        out[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return out.flatten(1).to(x.dtype)

    def store_entries(self, x: Tensor, entries: Entries) -> None:
        limit = torch.finfo(entries.memory.dtype).max  # fp8 has no infinity to overflow to
        narrow = x.float().clamp(-limit, limit).to(entries.memory.dtype)
        for view in self._views(entries):
            if (view.position + 1) % entries.stride == 0:
                entries.memory[view.places([view.visible - 1])] = narrow[view.row : view.row + 1]

    def pool_entries(self, recent: Entries, pooling: KeyPooling, rows: int) -> Tensor:
        out = torch.zeros(rows, pooling.width, dtype=self.activation_dtype, device=self.device)
        stride, width = pooling.stride, pooling.width
        for view in self._views(recent):
            if view.visible % stride:
                continue
            vectors = view.read(range(view.visible)[-pooling.reach :])
            values = vectors[:, : pooling.values]
            logits = torch.zeros_like(values)
            if pooling.bias is not None:
                logits = vectors[:, pooling.values :] + pooling.bias.repeat(len(vectors) // stride, 1)
            values, logits = (torch.cat([each[:-stride, :width], each[-stride:, -width:]]) for each in (values, logits))
            out[view.row] = (values * logits.softmax(dim=0)).sum(dim=0)
        return out

    def select_entries(
        self, queries: Tensor, weights: Tensor | None, keys: Entries, count: int, most_keys: int
    ) -> Tensor:
        chosen = torch.full((len(queries), count), -1, dtype=torch.int32, device=self.device)
        for view in self._views(keys):
            heads = queries[view.row].float().unflatten(0, (-1, keys.memory.shape[2]))
            totals = heads.new_empty(view.visible)
            for start in range(0, view.visible, KEY_SLICE):
                part = slice(start, start + KEY_SLICE)
                scores = (view.read(range(view.visible)[part])[:, None] * heads).sum(dim=2).relu()
                if weights is not None:
                    scores = scores * weights[view.row]
                totals[part] = scores.sum(dim=1)
            best = totals.sort(descending=True, stable=True).indices[:count]
            chosen[view.row, : len(best)] = best.sort().values
        return chosen

    def attend_entries(
        self, queries: Tensor, heads: Heads, scale: float, key_sets: Sequence[KeySet], sinks: Tensor | None = None
    ) -> Tensor:
        out = queries.new_zeros(len(queries), heads.query * heads.value_width)
        for views in zip(*(self._views(each.entries) for each in key_sets), strict=True):
            vectors = torch.cat([view.read(view.members(each)) for view, each in zip(views, key_sets, strict=True)])
            vectors = vectors.unflatten(1, (-1, heads.width))
            keys, values = vectors[:, : heads.kv], vectors[:, -heads.kv :, -heads.value_width :]
            grouped = queries[views[0].row].float().view(heads.kv, -1, heads.width)
            scores = torch.einsum("hgw,khw->hgk", grouped, keys) * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(heads.kv, -1, 1)], dim=2)
            weights = scores.softmax(dim=2)[..., : len(vectors)]
            out[views[0].row] = torch.einsum("hgk,khw->hgw", weights, values).flatten()
        return out

    def _views(self, entries: Entries) -> Iterator[RowView]:
        layout = entries.layout
        row_starts, block_starts = layout.row_starts.tolist(), layout.block_starts.tolist()
        for sequence, length in enumerate(layout.lengths.tolist()):
            blocks, end = layout.blocks[block_starts[sequence] :], row_starts[sequence + 1]
            for row in range(row_starts[sequence], end):
                yield RowView(entries, row, length - (end - row), blocks, self.block_size)
