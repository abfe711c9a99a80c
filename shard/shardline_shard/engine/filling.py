"""Which rows of its grant each sequence runs. Only rank 0 of the first stage knows the tokens that decide this."""

from array import array

from shardline_shard.engine.acceptance import Unread
from shardline_shard.engine.broadcast import Grants
from shardline_shard.execution.sequence import Chunk, Sequence


def fill(grants: Grants, unread: dict[Sequence, Unread]) -> list[Chunk]:
    """Return chunks of the tokens that are not computed yet."""
    chunks = []
    for sequence, max_rows in grants:
        if sequence.finish or sequence.encoding:
            continue
        last_step = unread.get(sequence)
        chunk = _known_chunk(sequence, max_rows) if last_step is None else _unread_chunk(sequence, last_step)
        if chunk is not None:
            chunks.append(chunk)
    return chunks


def _known_chunk(sequence: Sequence, max_rows: int) -> Chunk | None:
    start, length = sequence.computed, len(sequence.tokens)
    stop = sequence.last_stop(min(start + max_rows, length))
    if stop <= start:
        return None
    samples = 1 if stop == length and sequence.room > 0 else 0
    return sequence.chunk(start, sequence.tokens[start:stop], samples)


def _unread_chunk(sequence: Sequence, last_step: Unread) -> Chunk | None:
    """The row of a token that is still on the device. If that is EOS after all, the row is wasted.

    A sequence skips the step if it may have reached its limit, or if only the device can tell that a snapshot is due.
    """
    token, accepted, slack = last_step
    latest_stop = sequence.computed + slack + 1
    if latest_stop >= sequence.max_length:
        return None
    if slack and sequence.snapshots and latest_stop >= sequence.snapshots[0].length:
        return None
    return Chunk(sequence, sequence.computed, array("i", [token]), 1, accepted, slack)


def spare_rows(chunk: Chunk, max_rows: int) -> int:
    """Return how many drafts may follow a chunk."""
    if not chunk.samples:
        return 0
    sequence, latest_start = chunk.sequence, chunk.start + chunk.slack
    # The sample after the last draft is emitted too, so the last token allowed needs no draft.
    limit = min(latest_start + max_rows, sequence.max_length - 1)
    if sequence.snapshots:
        # Accepted drafts enter a recurrent state a step late, so drafts must end before a snapshot's last row.
        limit = min(limit, sequence.snapshots[0].length - 1)
    return max(limit - latest_start - len(chunk.token_ids), 0)


def rest_of(grants: Grants, chunks: list[Chunk]) -> Grants:
    """Return what the grants leave to the sequences that have sampled. A step with drafts is not repeated."""
    granted, rest = dict(grants), []
    for chunk in chunks:
        if chunk.samples > 1:
            return []
        rows_left = granted[chunk.sequence] - len(chunk.token_ids)
        if chunk.samples and rows_left:
            rest.append((chunk.sequence, rows_left))
    return rest
