"""The rows of logits that a step samples from: their chunks, temperatures, filters and noise keys."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import FILTERS, SamplingRows


class ChunkRows(NamedTuple):
    """A chunk has `chunk.samples` rows of the step's logits: one for its next token, and one after each draft."""

    first_row: int
    chunk: Chunk


ROW = np.dtype([("seed", np.uint64), ("settings", np.float32, 1 + len(FILTERS))])
"""The settings are the temperature, and then the filters in their order."""


def pack_row(sampling: pb.Sampling) -> bytes:
    """One `ROW`. A step's rows are joined as bytes, which is far quicker than converting their numbers again."""
    settings = [sampling.temperature, *(getattr(sampling, name) for name in FILTERS)]
    return np.array((sampling.seed, settings), ROW).tobytes()


def splitmix64(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def noise_keys(seeds: NDArray[np.uint64], indices: ArrayLike) -> NDArray[np.int32]:
    """Return two words for each of `indices`, whose last axis goes with the seeds."""
    steps = (np.array(indices, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return splitmix64(splitmix64(seeds) + steps)[..., None].view(np.int32)


def stack_rows(
    rows: list[bytes], indices: list[int], device: torch.device, allowed: Tensor | None = None
) -> SamplingRows:
    """Describe rows that choose the tokens at `indices` of their outputs.

    The noise is keyed by seed and index alone. So it is the same in any batch, after a preemption, in a row that
    verifies a draft, and in the draft model that proposed it.
    """
    table = np.frombuffer(b"".join(rows), ROW)
    settings = table["settings"].T.copy()  # [1 + filters, rows], for one upload
    temperature, *columns = upload(settings, device).unbind()
    return SamplingRows(
        temperature=temperature,
        filters=dict(zip(FILTERS, columns, strict=True)),
        keys=upload(noise_keys(table["seed"], indices), device),
        allowed=allowed,
    )
