"""The model runner: chunks in, hidden states out, by replaying a captured graph where one fits."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_shard.execution.adapter_rows import AdapterRows
from shardline_shard.execution.cache import Cache
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.staging import BatchShape, Staging
from shardline_shard.execution.transfer import upload
from shardline_shard.layers.batch import Batch, Embeddings
from shardline_shard.layers.routes import Chosen
from shardline_shard.models.interface import Encoding, Model, Source
from shardline_shard.ops.interface import Ops

StateReader = Callable[[list[Chunk], Tensor, Futures], None]
"""Takes a step's chunks, the final hidden states of all their rows, and the step's futures."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The most that a step has to hold."""

    rows: int
    sequences: int
    drafts: int
    predicted_drafts: int = 0
    """In place of `drafts`, for a sequence whose drafts come from its predicted output."""
    step_drafts: int = 0
    """The drafts of all its sequences together."""
    length: int
    """Tokens in one sequence."""
    buckets: tuple[int, ...] = ()
    """The ascending row counts that graphs are captured for. A step is padded to the next one."""

    @property
    def samples(self) -> int:
        return self.sequences + self.step_drafts


class Graph(NamedTuple):
    replay: Callable[[], Tensor]
    chosen: Chosen
    """The experts of the latest replay."""


class Runner:
    def __init__(self, model: Model, ops: Ops, capacity: Capacity, cache: Cache) -> None:
        self.model, self.ops, self.capacity, self.cache = model, ops, capacity, cache
        spec = model.spec
        # Size for block tables, not the cache: they may share blocks, and run two steps ahead of their sequence.
        # The warm-up has more sequences than a real step, of one block each.
        table = (capacity.length + 2 * capacity.rows) // ops.block_size + 4
        blocks = len(cache.groups) * (capacity.sequences * table + 2 * capacity.rows)
        # A source of fixed length, such as Whisper's, may be longer than any sequence.
        blocks += capacity.rows * math.ceil(spec.source_length / ops.block_size)
        most_rows = max((capacity.rows, *capacity.buckets))
        self._staging = Staging(ops.device, most_rows, blocks, ops.block_size, cache)
        self._buckets = capacity.buckets if spec.capturable else ()
        self.adapter_rows = AdapterRows(model, ops, most_rows)
        for lookup in model.lookups:
            lookup.reserve(most_rows)
        self._residual: Tensor | None = None
        """The input of a pipeline stage after the first, in a buffer that captured graphs read."""
        if model.stage is not None and model.stage.blocks.start > 0:
            self._residual = torch.zeros(most_rows, model.residual_width, dtype=ops.activation_dtype, device=ops.device)
        self._graphs: dict[BatchShape, Graph] = {}
        self.reader: StateReader | None = None
        """Set by a speculator that needs the hidden states of all rows, such as an MTP head."""
        self.routes: Tensor | None = None
        """`[rows, layers, active]`: the experts of the last forward pass, if any of its chunks reports them."""
        self.staged_ns = 0
        """When the last forward pass had its inputs, and began."""

    def encode(self, source: Source) -> Encoding:
        return self.model.encode(source, self.cache.layers)

    def set_residual(self, residual: Tensor) -> None:
        """Give the next `forward` the rows of the previous pipeline stage."""
        assert self._residual is not None
        self._residual[: len(residual)] = residual

    def forward(
        self, chunks: list[Chunk], embeddings: Embeddings | None = None, futures: Futures | None = None
    ) -> Tensor:
        """Return the hidden states of the chunks' outputs, which are valid until the next call of any runner.

        `embeddings` replaces the token embeddings of some rows, such as an image's. `futures` has the values of the
        chunks' placeholders.

        One of several pipeline stages returns what it passes on: to `set_residual` or, from the last, to `take_back`.
        """
        shape = self.adapter_rows.shape_of(chunks)
        log, stage = self.model.routes, self.model.stage
        passes_rows_on = stage is not None and not stage.is_last
        with_routes = log is not None and any(chunk.reports_routes for chunk in chunks)
        computed = shape
        if self.reader is not None or shape.saved_norms or with_routes or passes_rows_on:  # No layer may skip rows.
            computed = replace(shape, outputs=shape.rows)
        hidden, chosen = self._run(chunks, computed, embeddings, futures, with_routes)
        self.routes = log.stack(chosen, shape.rows) if log is not None and with_routes and chosen else None
        if stage is not None:
            return hidden
        return self._outputs(chunks, hidden, futures, shape.outputs)

    def take_back(self, chunks: list[Chunk], hidden: Tensor) -> Tensor:
        """On the first pipeline stage: return the hidden states of the chunks' outputs, given the last stage's."""
        return self._outputs(chunks, hidden, None, sum(chunk.outputs for chunk in chunks))

    def _outputs(self, chunks: list[Chunk], hidden: Tensor, futures: Futures | None, count: int) -> Tensor:
        """`hidden` has either all rows, or just the `count` outputs."""
        if self.reader is not None:
            self.reader(chunks, hidden, futures or Futures())
        if len(hidden) == count:
            return hidden
        ends = zip(chunks, accumulate(len(chunk.token_ids) for chunk in chunks), strict=True)
        wanted = np.concatenate([np.arange(end - chunk.outputs, end) for chunk, end in ends])
        return hidden[upload(wanted, self.ops.device)]

    def _run(
        self,
        chunks: list[Chunk],
        shape: BatchShape,
        embeddings: Embeddings | None,
        futures: Futures | None,
        with_routes: bool,
    ) -> tuple[Tensor, Chosen]:
        """Return the hidden states of the outputs or, from a graph, those of all rows; and the experts if wanted."""
        padded = self._bucket(shape) if embeddings is None else None
        if padded is not None:
            graph = self._graph(padded)
            self._stage(chunks, padded, futures)
            return graph.replay()[: shape.rows], graph.chosen
        self._stage(chunks, shape, futures, embeddings)
        batch = replace(self._staging.batch(shape, embeddings), memos=[chunk.sequence.memo for chunk in chunks])
        with self._recording_routes(with_routes) as chosen:
            return self.model.forward(self._extend(batch, shape), self.cache.layers), chosen

    def _extend(self, batch: Batch, shape: BatchShape) -> Batch:
        if self._residual is not None:
            batch = replace(batch, residual=self._residual[: shape.rows])
        return self.adapter_rows.extend(batch, shape)

    def _recording_routes(self, wanted: bool) -> AbstractContextManager[Chosen]:
        if wanted and self.model.routes is not None:
            return self.model.routes.recording()
        return nullcontext({})

    def _stage(
        self, chunks: list[Chunk], shape: BatchShape, futures: Futures | None, embeddings: Embeddings | None = None
    ) -> None:
        self._staging.write(chunks, shape, futures)
        if shape.updates_tokens:
            self.adapter_rows.write_token_updates(chunks, self._staging.batch(shape).token_ids)
        for lookup in self.model.lookups:
            lookup.fill(self._staging.batch(shape, embeddings), self.cache.layers)
        self.staged_ns = time.perf_counter_ns()

    def capture_graphs(self, adapters: bool) -> None:
        """Capture every shape now, and not at its first use."""
        for rows in reversed(self._buckets):  # the smaller then fit in the memory of the largest
            for max_rows in self._lengths(rows):
                for with_adapters in {False, adapters}:
                    self._graph(BatchShape(rows, min(rows, self.capacity.sequences), max_rows, rows, with_adapters))

    def drop_captures(self) -> None:
        """Forget every captured graph. A reload of weights needs this when it could not keep their buffers."""
        self._graphs.clear()

    def _bucket(self, shape: BatchShape) -> BatchShape | None:
        """The padded shape of the graph that can run this batch, if there is one."""
        index = bisect_left(self._buckets, shape.rows)
        if index == len(self._buckets) or shape.sequences > self.capacity.sequences:
            return None
        rows = self._buckets[index]
        max_rows = min(length for length in self._lengths(rows) if length >= shape.max_rows)
        return replace(shape, rows=rows, sequences=min(rows, self.capacity.sequences), max_rows=max_rows, outputs=rows)

    def _lengths(self, rows: int) -> set[int]:
        """The longest chunk in each of a bucket's graphs: for decodes, for drafts, and for steps with prompts."""
        smaller = max((bucket for bucket in self._buckets if bucket < rows), default=0)
        capacity = self.capacity
        lengths = {rows}
        # A length is of no use if even a full batch of it fits the next smaller bucket.
        if capacity.sequences > smaller:
            lengths.add(1)
        if capacity.sequences + min(capacity.sequences * capacity.drafts, capacity.step_drafts) > smaller:
            lengths.add(min(rows, 1 + capacity.drafts))
        return lengths

    def _graph(self, shape: BatchShape) -> Graph:
        if shape not in self._graphs:
            # Capturing may run the step, so give it only padding, which advances no sequence's state.
            self._staging.write([], shape)
            batch = self._extend(self._staging.batch(shape), shape)
            with self._recording_routes(wanted=True) as chosen:  # It adds no work to a replay.
                replay = self.ops.capture(partial(self.model.forward, batch, self.cache.layers))
            self._graphs[shape] = Graph(replay, chosen)
        return self._graphs[shape]
