"""What a pipeline stage sends to the next for each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.engine.broadcast import Grants, read_chunks, write_chunks
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.staging import spans_of
from shardline_shard.layers.batch import Embeddings
from shardline_shard.parallel import Pipeline


@dataclass(slots=True)
class Rows:
    """A step's rows on their way through the layers."""

    chunks: list[Chunk]
    embeddings: Embeddings | None = None
    hidden: Tensor | None = None
    """What the layers so far have made of them, as `Runner.forward` returns it."""
    routes: Tensor | None = None
    """As `Runner.routes`, with zeros for the layers that are still to come."""
    futures: Futures | None = None
    """Only where there is one stage."""


def send_rows(pipeline: Pipeline, grants: Grants, rows: Rows) -> None:
    """The last stage sends only its results, since the first has the rest."""
    hidden = None
    if rows.hidden is not None:
        hidden = rows.hidden.clone(memory_format=torch.contiguous_format)  # The next forward pass reuses the memory.
    if pipeline.is_last:
        pipeline.send([hidden, rows.routes])
        return
    images: list[Tensor | None] = [None, None, None]
    if rows.embeddings is not None:  # Later layers need them for rotary positions, DeepStack and spans.
        images = [rows.embeddings.places, rows.embeddings.values, rows.embeddings.offsets]
    pipeline.send([hidden, rows.routes, write_chunks(grants, rows.chunks), *images])


def receive_rows(pipeline: Pipeline, grants: Grants, device: torch.device) -> Rows:
    """For a stage after the first."""
    hidden, routes, message, places, values, offsets = pipeline.receive(6, device)
    assert message is not None
    chunks, embeddings = read_chunks(grants, message), None
    if places is not None and values is not None:
        embeddings = Embeddings(places, values, offsets, spans_of(chunks, device))
    return Rows(chunks, embeddings, hidden, routes)


def receive_results(pipeline: Pipeline, chunks: list[Chunk], device: torch.device) -> Rows:
    """For the first stage, which sent these chunks."""
    hidden, routes = pipeline.receive(2, device)
    return Rows(chunks, None, hidden, routes)
