"""Applies `AdapterLayers` to the rows of a step. A step whose adapters have none does no extra work."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.staging import BatchShape
from shardline_shard.execution.transfer import upload
from shardline_shard.layers.adapter_layers import AdapterLayers, HeadRows
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.saved_norms import SavedNormOps
from shardline_shard.models.interface import Model, PoolingSpec
from shardline_shard.ops.interface import Ops

Layer = TypeVar("Layer")


class AdapterRows:
    def __init__(self, model: Model, ops: Ops, max_rows: int) -> None:
        self._model, self._ops, self._max_rows = model, ops, max_rows
        self._token_updates: Tensor | None = None

    def shape_of(self, chunks: list[Chunk]) -> BatchShape:
        shape = BatchShape.of(chunks, adaptable=bool(self._model.adapter_layers))
        if not shape.adapters:
            return shape
        used = [self._model.adapter_layers[slot] for slot in {chunk.sequence.adapter_slot for chunk in chunks}]
        updates_tokens = any(layers.embedding is not None for layers in used)
        return replace(shape, updates_tokens=updates_tokens, saved_norms=any(layers.norms for layers in used))

    def extend(self, batch: Batch, shape: BatchShape) -> Batch:
        """Give a batch the inputs that its shape calls for. `write_token_updates` fills those that graphs read."""
        if shape.updates_tokens:
            batch = replace(batch, token_updates=self._buffer()[: shape.rows])
        if shape.saved_norms and batch.adapters is not None:
            banks = next(layers.norms for layers in self._model.adapter_layers if layers.norms)
            batch = replace(batch, norm_ops=cast(Ops, SavedNormOps(self._ops, banks, batch.adapters)))
        return batch

    def write_token_updates(self, chunks: list[Chunk], token_ids: Tensor) -> None:
        """`token_ids` are the batch's, with any padding."""
        vocabularies, updates = self._model.vocabularies, self._buffer()[: len(token_ids)]
        assert vocabularies is not None
        updates.zero_()
        runs = ((chunk.sequence.adapter_slot, len(chunk.token_ids)) for chunk in chunks)
        for rows, update in self._rows_with(runs, lambda layers: layers.embedding):
            updates[rows] = vocabularies.embedding.difference(token_ids[rows], update) * vocabularies.embedding_scale

    def final_states(self, hidden: Tensor, runs: list[tuple[int, int]]) -> Tensor:
        """`Model.final_states`. `runs` has the adapter slot and the length of each run of rows."""
        adapters = None
        if self._model.adapter_layers and any(slot for slot, _ in runs):
            slots, counts = zip(*runs, strict=True)
            adapters = upload(np.repeat(np.array(slots, np.int32), counts), self._ops.device)
        return self._model.final_states(hidden, adapters)

    def logits(self, hidden: Tensor, runs: Iterable[tuple[int, int]]) -> Tensor:
        """Return the logits of rows that `Model.forward` returned."""
        runs = list(runs)
        hidden = self.final_states(hidden, runs)
        if self._model.adapter_layers:
            adapted = [HeadRows(*each) for each in self._rows_with(runs, lambda layers: layers.head)]
            if adapted:
                return self._model.adapted_logits(hidden, adapted)
        return self._model.logits(hidden)

    def pooling(self, slot: int) -> PoolingSpec:
        spec = self._model.spec.pooling
        assert spec is not None
        projections = self._model.adapter_layers[slot].projections if slot else None
        return spec if projections is None else replace(spec, projections=projections)

    def _rows_with(
        self, runs: Iterable[tuple[int, int]], pick: Callable[[AdapterLayers], Layer | None]
    ) -> list[tuple[Tensor, Layer]]:
        """For each adapter that has the picked layer, return its rows and that layer."""
        found: dict[int, tuple[list[int], Layer]] = {}
        first = 0
        for slot, count in runs:
            layer = pick(self._model.adapter_layers[slot])
            if layer is not None:
                rows, _ = found.setdefault(slot, ([], layer))
                rows += range(first, first + count)
            first += count
        return [(upload(np.array(rows), self._ops.device), layer) for rows, layer in found.values()]

    def _buffer(self) -> Tensor:
        """It is made at its first use, and never moves, since captured graphs read it."""
        if self._token_updates is None:
            assert self._model.vocabularies is not None
            shape = self._max_rows, self._model.vocabularies.embedding.width
            self._token_updates = torch.empty(shape, dtype=self._ops.activation_dtype, device=self._ops.device)
        return self._token_updates
