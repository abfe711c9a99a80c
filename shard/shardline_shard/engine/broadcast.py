"""What rank 0 tells the other ranks in a step: which rows to run, and the tokens that are still on its device."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.execution.sequence import ON_DEVICE, Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.parallel import Group

Grants = list[tuple[Sequence, int]]
"""Each sequence of a step, with the most rows that it may run."""

HEADER = 3
"""A grant's part of the message is its chunk's start, rows and samples, and then room for the ids of all its rows."""


def share_chunks(group: Group, grants: Grants, chunks: list[Chunk]) -> list[Chunk]:
    """Give every rank of the group the chunks of rank 0, in one broadcast on the host."""
    if not grants:
        return chunks
    message = write_chunks(grants, chunks)
    group.broadcast(message)
    if group.rank == 0:
        return chunks
    return read_chunks(grants, message)


def write_chunks(grants: Grants, chunks: list[Chunk]) -> Tensor:
    message = np.zeros(sum(HEADER + max_rows for _, max_rows in grants), np.int32)
    parts = _parts(grants, message)
    for chunk in chunks:
        part, rows = parts[chunk.sequence], len(chunk.token_ids)
        part[:HEADER] = chunk.start, rows, chunk.samples
        part[HEADER : HEADER + rows] = chunk.token_ids
    return torch.from_numpy(message)


def read_chunks(grants: Grants, message: Tensor) -> list[Chunk]:
    chunks = []
    for sequence, part in _parts(grants, message.numpy()).items():
        start, rows, samples = part[:HEADER].tolist()
        if rows:
            token_ids = array("i", part[HEADER : HEADER + rows].tobytes())
            chunks.append(sequence.chunk(start, token_ids, samples))
    return chunks


def _parts(grants: Grants, message: NDArray[np.int32]) -> dict[Sequence, NDArray[np.int32]]:
    parts, start = {}, 0
    for sequence, max_rows in grants:
        parts[sequence] = message[start : start + HEADER + max_rows]
        start += HEADER + max_rows
    return parts


def share_unread_ids(
    group: Group, device: torch.device, chunks: list[Chunk], unread: dict[Sequence, int], sampled_ids: Tensor | None
) -> Tensor | None:
    """Return, on every rank's device, the ids that the chunks give as `ON_DEVICE`.

    Only rank 0 has `sampled_ids`, the previous step's tokens. `unread` maps each sequence to its row in them.
    """
    sequences = [chunk.sequence for chunk in chunks if chunk.token_ids[0] == ON_DEVICE]
    if not sequences:
        return None
    if sampled_ids is None:
        ids = torch.empty(len(sequences), dtype=torch.int32, device=device)
    else:
        rows = np.array([unread[sequence] for sequence in sequences])
        ids = sampled_ids[upload(rows, device)]
    group.broadcast(ids)
    return ids
