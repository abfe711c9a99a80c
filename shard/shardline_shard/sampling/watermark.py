"""The watermark: a bias towards a share of the vocabulary that the previous token chooses."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import LARGEST_LOGIT

WATERMARK_KEY = 15485863


@lru_cache(maxsize=64)
def green_list(previous: int, gamma: float, vocabulary: int) -> NDArray[np.int64]:
    """The ids that the watermark favours: the permutation that TGI draws on CPU, so its detectors still work."""
    generator = torch.Generator().manual_seed(WATERMARK_KEY * previous)
    # gamma has been through a float32; rounding restores the number that the operator wrote.
    return torch.randperm(vocabulary, generator=generator)[: int(vocabulary * round(gamma, 6))].numpy()


def add_watermarks(logits: Tensor, chunks: list[tuple[int, Chunk]]) -> None:
    """Edit the dense `logits` in place, for chunks given with their first rows."""
    vocabulary = logits.shape[1]
    places, deltas = [], []
    for first_row, chunk in chunks:
        watermark = chunk.sequence.admit.sampling.watermark
        for row, previous in enumerate([chunk.sequence.tokens[-1], *chunk.drafts], start=first_row):
            green = green_list(previous, watermark.gamma, vocabulary)
            places.append(green + row * vocabulary)
            deltas.append(np.full(len(green), watermark.delta, np.float32))
    flat, index = logits.view(-1), upload(np.concatenate(places), logits.device)
    flat[index] = (flat[index] + upload(np.concatenate(deltas), logits.device)).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
