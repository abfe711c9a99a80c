"""Sampling drafts from logits, and the one loop that drafts token by token with a model."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_shard.execution.futures import Futures
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.rows import noise_keys, pack_row, stack_rows

Forward = Callable[[list[Chunk]], Tensor]


class Wanted(NamedTuple):
    """So many `drafts` to follow the chunk `target`. `own` is what the model that drafts runs next."""

    target: Chunk
    drafts: int
    own: Chunk


def sample_drafts(ops: Ops, logits: Tensor, chunks: list[Chunk], depths: list[int], futures: Futures) -> range:
    """Sample row `i` with the noise that the target will use `depths[i]` tokens after `chunks[i]`. Return placeholders.

    With the target's own noise, similar logits give the same token. Penalties and constraints are left out.
    """
    rows = [pack_row(chunk.sequence.admit.sampling) for chunk in chunks]
    indices = [chunk.stop - chunk.sequence.prompt_length + depth for chunk, depth in zip(chunks, depths, strict=True)]
    choice = stack_rows(rows, indices, ops.device)
    slack = max([chunk.slack for chunk in chunks if chunk.sequence.admit.sampling.temperature], default=0)
    if slack:  # Only the device knows which of these indices a row has.
        seeds = np.array([chunk.sequence.admit.sampling.seed for chunk in chunks], np.uint64)
        keys = upload(noise_keys(seeds, np.add.outer(np.arange(slack + 1), indices)), ops.device)
        shifts = futures.resolve(upload(np.array([min(chunk.accepted, 0) for chunk in chunks]), ops.device))
        choice = replace(choice, keys=keys.take_along_dim(shifts.clamp(max=slack)[None, :, None], dim=0)[0])
    ids = ops.sample(logits.contiguous(), choice)
    # Logits that are not finite may give an id outside the vocabulary. Clamped, it is only a wrong draft.
    return futures.add(ids.clamp(0, logits.shape[1] - 1))


def decode_drafts(
    runner: Runner, forward: Forward, wanted: list[Wanted], vocab_size: int, futures: Futures
) -> dict[Sequence, list[int]]:
    """Run each first chunk, and feed the sampled tokens back until every sequence has its count of drafts.

    The tokens stay on the device, so the host prepares each pass, and then the step, while the one before it runs.
    Sequences keep their order from pass to pass. One whose first chunk does not sample gets no drafts.
    """
    drafts: dict[Sequence, list[int]] = defaultdict(list)
    depth = 0
    while wanted:
        hidden = forward([each.own for each in wanted])
        sampled = [each for each in wanted if each.own.samples]
        if not sampled:
            break
        logits = runner.model.logits(runner.model.final_states(hidden))[:, :vocab_size]
        tokens = sample_drafts(runner.ops, logits, [each.target for each in sampled], [depth] * len(sampled), futures)
        depth += 1
        wanted = []
        for (target, count, own), token in zip(sampled, tokens, strict=True):
            drafts[target.sequence].append(token)
            if count > depth:
                wanted.append(Wanted(target, count, replace(own, start=own.stop, token_ids=array("i", [token]))))
    return drafts


def warm_up_decoding(runner: Runner, dummy: Chunk, rows: int, batch_size: int) -> None:
    """Run one pass of `rows` dummy rows, and sample from `batch_size` of them."""
    hidden = runner.forward([dummy] * rows)
    logits = runner.model.logits(runner.model.final_states(hidden[:batch_size]))
    sample_drafts(runner.ops, logits, [dummy] * batch_size, [0] * batch_size, Futures())
