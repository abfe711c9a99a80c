"""Temperature, filters and noise keys of the rows to sample."""

import numpy as np
import torch
from numpy.typing import NDArray

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import SamplingRows

Knobs = tuple[float, float, float, int, int]
"""Temperature, top-p, typical-p, top-k and seed."""


def knobs_of(sampling: pb.Sampling) -> Knobs:
    return sampling.temperature, sampling.top_p, sampling.typical_p, min(sampling.top_k, 2**31 - 1), sampling.seed


def splitmix64(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


def make_choice(
    knobs: list[Knobs], indices: list[int], device: torch.device, allowed: NDArray[np.int32] | None = None
) -> SamplingRows:
    """Describe rows that choose the tokens at `indices` of their outputs.

    The noise is keyed by seed and index alone. So it is the same in any batch, after a preemption, in a row that
    verifies a draft, and in the draft model that proposed it.
    """
    temperature, top_p, typical_p, top_k, seeds = zip(*knobs, strict=True)
    steps = (np.array(indices, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    keys = splitmix64(splitmix64(np.array(seeds, np.uint64)) + steps)
    floats = upload(np.array([temperature, top_p, typical_p], np.float32), device)
    return SamplingRows(
        temperature=floats[0],
        top_p=floats[1],
        typical_p=floats[2],
        top_k=upload(np.array(top_k, np.int32), device),
        keys=upload(keys.view(np.int32).reshape(-1, 2), device),
        allowed=None if allowed is None else upload(allowed, device),
    )
