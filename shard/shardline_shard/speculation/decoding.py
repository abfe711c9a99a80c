"""Sampling drafts from logits, and the one loop that drafts token by token with a model."""

from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import ON_DEVICE, Chunk, Sequence
from shardline_shard.execution.transfer import Download, upload
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.rows import pack_row, stack_rows

Forward = Callable[[list[Chunk], Tensor | None], Tensor]
"""Runs a pass, given its chunks and the ids that they give as `ON_DEVICE`."""


def sample_drafts(ops: Ops, logits: Tensor, sequences: list[Sequence], depths: list[int]) -> Tensor:
    """Sample row `i` with the noise that `sequences[i]` will use `depths[i]` tokens from now.

    With the target's own noise, similar logits give the same token. Penalties and constraints are left out.
    """
    rows = [pack_row(sequence.admit.sampling) for sequence in sequences]
    indices = [sequence.generated + depth for sequence, depth in zip(sequences, depths, strict=True)]
    ids = ops.sample(logits.contiguous(), stack_rows(rows, indices, ops.device))
    # Logits that are not finite may give an id outside the vocabulary. Clamped, it is only a wrong draft.
    return ids.clamp(0, logits.shape[1] - 1)


def decode_drafts(
    runner: Runner, forward: Forward, chunks: list[Chunk], counts: dict[Sequence, int], vocab_size: int
) -> list[list[int]]:
    """Run `chunks`, and feed each sampled token back until every sequence has its count of drafts.

    The tokens stay on the device until the last pass, so the host prepares each pass while the one before it runs.
    Sequences keep the order of `chunks` from pass to pass. One without a chunk that samples gets no drafts. The result
    is in the order of `counts`.
    """
    owners: list[Sequence] = []
    passes: list[Tensor] = []
    carried = None
    while chunks:
        hidden = forward(chunks, carried)
        sampled = [chunk for chunk in chunks if chunk.samples]
        if not sampled:
            break
        logits = runner.model.logits(runner.model.final_states(hidden))[:, :vocab_size]
        sequences = [chunk.sequence for chunk in sampled]
        carried = sample_drafts(runner.ops, logits, sequences, [len(passes)] * len(sequences))
        owners += sequences
        passes.append(carried)
        going_on = [row for row, sequence in enumerate(sequences) if counts[sequence] > len(passes)]
        chunks = [Chunk(sequences[row], sampled[row].stop, array("i", [ON_DEVICE]), samples=1) for row in going_on]
        if 0 < len(going_on) < len(sampled):
            carried = carried[upload(np.array(going_on), carried.device)]

    drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
    if passes:
        (tokens,) = Download(torch.cat(passes)).result()
        for sequence, token in zip(owners, tokens, strict=True):
            drafts[sequence].append(token)
    return list(drafts.values())


def warm_up_decoding(runner: Runner, dummy: Chunk, rows: int, batch_size: int) -> None:
    """Run one pass of `rows` dummy rows, and sample from `batch_size` of them."""
    hidden = runner.forward([dummy] * rows)
    logits = runner.model.logits(runner.model.final_states(hidden[:batch_size]))
    sample_drafts(runner.ops, logits, [dummy.sequence] * batch_size, [0] * batch_size)
