"""What rank 0 tells the other ranks in a step: which rows to run, and the futures that are on its device."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.parallel import Group

Grants = list[tuple[Sequence, int]]
"""Each sequence of a step, with the most rows that it may run."""

HEADER = 4
"""A grant's part of the message is its chunk's start, rows, samples and `accepted`, and then room for all its ids."""


def share_chunks(group: Group, grants: Grants, chunks: list[Chunk]) -> list[Chunk]:
    """Give every rank of the group the chunks of rank 0, in one broadcast on the host."""
    if not grants:
        return chunks
    message = write_chunks(grants, chunks)
    group.broadcast(message)
    if group.rank == 0:
        return chunks
    return read_chunks(grants, message)


def share_futures(group: Group, device: torch.device, chunks: list[Chunk], futures: Futures) -> Futures:
    """Put the futures of rank 0 that the chunks refer to on every rank's device."""
    count = -min([min(chunk.accepted, *chunk.token_ids) for chunk in chunks], default=0)
    if count <= 0:
        return Futures()
    values = futures.values[-count:] if group.rank == 0 else torch.empty(count, dtype=torch.int32, device=device)
    group.broadcast(values)
    return Futures(values)


def write_chunks(grants: Grants, chunks: list[Chunk]) -> Tensor:
    message = np.zeros(sum(HEADER + max_rows for _, max_rows in grants), np.int32)
    parts = _parts(grants, message)
    for chunk in chunks:
        part, rows = parts[chunk.sequence], len(chunk.token_ids)
        part[:HEADER] = chunk.start, rows, chunk.samples, chunk.accepted
        part[HEADER : HEADER + rows] = chunk.token_ids
    return torch.from_numpy(message)


def read_chunks(grants: Grants, message: Tensor) -> list[Chunk]:
    chunks = []
    for sequence, part in _parts(grants, message.numpy()).items():
        start, rows, samples, accepted = part[:HEADER].tolist()
        if rows:
            sequence.settled = start - max(accepted, 0)
            chunk = sequence.chunk(start, array("i", part[HEADER : HEADER + rows].tobytes()), samples)
            chunk.accepted = accepted
            chunks.append(chunk)
    return chunks


def _parts(grants: Grants, message: NDArray[np.int32]) -> dict[Sequence, NDArray[np.int32]]:
    parts, start = {}, 0
    for sequence, max_rows in grants:
        parts[sequence] = message[start : start + HEADER + max_rows]
        start += HEADER + max_rows
    return parts
