"""The prompts of the paged lane's start-up check, and how they are run: in several steps, between other sequences."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardline_shard.layers.batch import Batch, Embeddings
from shardline_shard.layers.cache import CacheKind, LayerCache
from shardline_shard.layers.linear import indices
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.paged_matrices import is_linear
from shardline_shard.models.interface import ExpandedPrompt, Model
from shardline_shard.ops.interface import Layout, Ops
from shardline_shard.ops.recurrence import StateLayout

CHECKED_ROWS = 48
"""The logits of a prompt's last rows are compared."""
LOCAL_SIZE_KEYS = ("sliding_window", "attention_chunk_size")
NEIGHBOUR = range(2)
"""The positions of the sequences before and after the probe, in every step."""


class Probe(NamedTuple):
    prompt: ExpandedPrompt
    images: Embeddings | None = None


@contextmanager
def short_windows(config: Any, size: int) -> Iterator[None]:
    """Shrink a text config's window and attention chunks, which a probe would not reach the end of."""
    with ExitStack() as undo:
        for key in LOCAL_SIZE_KEYS:
            stored = vars(config).get(key)
            if isinstance(stored, int) and stored > size:
                undo.callback(setattr, config, key, stored)
                setattr(config, key, size)
        yield


def run_probe(model: Model, network: Any, ops: Ops, probe: Probe) -> Tensor:
    """Return the last rows' logits, from two prefill steps and a decode step.

    The embeddings of the other sequences are NaN. So in any precision, it shows if a layer that we have not replaced
    mixes rows, as Mamba 1's scan does.
    """
    length = len(probe.prompt.token_ids)
    cache = {}
    for spec in model.spec.caches:
        blocks = 3 if spec.kind == CacheKind.STATE else 2 + math.ceil(length / ops.block_size)
        cache[spec] = LayerCache(spec.allocate(ops, blocks, ops.activation_dtype), 0)
    width = network.get_input_embeddings().weight.shape[1]
    own_rows = slice(len(NEIGHBOUR), -len(NEIGHBOUR))
    hidden = []
    with keeping_nan(network):
        for start, stop in pairwise(sorted({0, length // 3, length - 1, length})):
            batch = probe_batch(ops, probe, range(start, stop))
            updates = torch.full((len(batch.token_ids), width), torch.nan, device=ops.device)
            updates[own_rows] = 0
            batch = replace(batch, token_updates=updates.to(ops.activation_dtype))
            hidden.append(model.forward(batch, cache)[own_rows])
    all_hidden = torch.cat(hidden)
    if all_hidden.isnan().any():
        raise NotPagedError("it has a layer that mixes tokens in a way that our kernels lack")
    return model.logits(all_hidden[-CHECKED_ROWS:]).cpu()


@contextmanager
def keeping_nan(network: nn.Module) -> Iterator[None]:
    """A kernel that rounds its inputs to integers may turn a NaN into a number. This puts it back."""

    def restore(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output.masked_fill(inputs[0].isnan().any(dim=-1, keepdim=True), torch.nan)

    with ExitStack() as hooks:
        for module in filter(is_linear, network.modules()):
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def probe_batch(ops: Ops, probe: Probe, rows: range) -> Batch:
    """Return a step that runs the probe's positions `rows` between its two neighbours."""
    prompt = probe.prompt
    batch = plain_batch(ops, prompt.token_ids, [NEIGHBOUR, rows, NEIGHBOUR])
    if prompt.extent:
        batch.positions[len(NEIGHBOUR) : -len(NEIGHBOUR)][max(prompt.span.stop - rows.start, 0) :] -= (
            len(prompt.span) - prompt.extent
        )
    if probe.images is None:
        return batch
    places, offsets = probe.images.places, probe.images.offsets
    inside = (places >= rows.start) & (places < rows.stop)
    own_places = (places[inside] - rows.start + len(NEIGHBOUR)).to(ops.device)
    if offsets is not None:
        offsets = offsets[inside]
    return replace(batch, embeddings=Embeddings(own_places, probe.images.values[inside], offsets))


def plain_batch(ops: Ops, token_ids: list[int], spans: list[range]) -> Batch:
    """Return a batch with one sequence for each span. Each has the same tokens, and runs its span's positions."""
    block_starts = list(accumulate((math.ceil(span.stop / ops.block_size) for span in spans), initial=0))
    positions: list[int] = []
    slots: list[int] = []
    for span, first_block in zip(spans, block_starts, strict=False):
        positions += span
        slots += [first_block * ops.block_size + position for position in span]
    layout = Layout(
        row_starts=indices(ops, accumulate(map(len, spans), initial=0)),
        lengths=indices(ops, [span.stop for span in spans]),
        block_starts=indices(ops, block_starts[:-1]),
        blocks=indices(ops, range(block_starts[-1])),
        max_rows=max(map(len, spans)),
    )
    states = StateLayout(
        layout.row_starts,
        layout.lengths,
        blocks=indices(ops, range(len(spans))),
        settled=indices(ops, [span.start for span in spans]),
        certain=layout.lengths,
    )
    ids = indices(ops, [token_ids[position] for position in positions])
    return Batch(ids, indices(ops, positions), [layout], [indices(ops, slots)], states=states)
