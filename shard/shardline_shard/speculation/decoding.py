"""Sampling drafts from logits, and the one loop that drafts token by token with a model."""

from array import array
from collections.abc import Callable

from torch import Tensor

from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import Download
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.rows import SamplingRow, stack_rows


def sample_drafts(ops: Ops, logits: Tensor, sequences: list[Sequence], depths: list[int]) -> list[int]:
    """Sample row `i` with the noise that `sequences[i]` will use `depths[i]` tokens from now.

    With the target's own noise, similar logits give the same token. Penalties and constraints are left out.
    """
    rows = [SamplingRow.of(sequence.admit.sampling) for sequence in sequences]
    indices = [sequence.generated + depth for sequence, depth in zip(sequences, depths, strict=True)]
    (ids,) = Download(ops.sample(logits.contiguous(), stack_rows(rows, indices, ops.device))).result()
    # Logits that are not finite may give an id outside the vocabulary. Clamped, it is only a wrong draft.
    last_id = logits.shape[1] - 1
    return [min(max(token, 0), last_id) for token in ids]


def decode_drafts(
    runner: Runner,
    forward: Callable[[list[Chunk]], Tensor],
    chunks: list[Chunk],
    counts: dict[Sequence, int],
    vocab_size: int,
) -> list[list[int]]:
    """Run `chunks`, and feed each sampled token back until every sequence has its count of drafts.

    `forward` is `runner.forward`, or wraps it. Sequences keep the order of `chunks` from pass to pass. One without a
    chunk that samples gets no drafts. The result is in the order of `counts`.
    """
    drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
    while chunks:
        hidden = forward(chunks)
        sampled = [chunk for chunk in chunks if chunk.samples]
        if not sampled:
            break
        logits = runner.model.logits(runner.model.final_states(hidden))[:, :vocab_size]
        sequences = [chunk.sequence for chunk in sampled]
        depths = [len(drafts[sequence]) for sequence in sequences]
        tokens = sample_drafts(runner.ops, logits, sequences, depths)
        chunks = []
        for chunk, token in zip(sampled, tokens, strict=True):
            sequence = chunk.sequence
            drafts[sequence].append(token)
            if len(drafts[sequence]) < counts[sequence]:
                chunks.append(Chunk(sequence, chunk.stop, array("i", [token]), samples=1))
    return list(drafts.values())


def warm_up_decoding(runner: Runner, dummy: Chunk, rows: int, batch_size: int) -> None:
    """Run one pass of `rows` dummy rows, and sample from `batch_size` of them."""
    hidden = runner.forward([dummy] * rows)
    logits = runner.model.logits(runner.model.final_states(hidden[:batch_size]))
    sample_drafts(runner.ops, logits, [dummy.sequence] * batch_size, [0] * batch_size)
