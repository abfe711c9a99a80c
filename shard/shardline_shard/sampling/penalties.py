"""The watermark, penalties and biases: edits of single logits, worked out from the tokens before each row."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.transfer import upload

# Extreme penalties stop here, so that differences of logits stay finite.
LARGEST_LOGIT = 1e30
WATERMARK_KEY = 15485863

Ids = NDArray[np.integer]


def needs_processing(sampling: pb.Sampling) -> bool:
    return bool(
        sampling.watermark.delta
        or sampling.repetition_penalty not in (0, 1)
        or sampling.frequency_penalty
        or sampling.presence_penalty
        or sampling.logit_bias
    )


@lru_cache(maxsize=64)
def green_list(previous: int, gamma: float, vocabulary: int) -> Ids:
    """The ids that the watermark favours: the permutation that TGI draws on CPU, so its detectors still work."""
    generator = torch.Generator().manual_seed(WATERMARK_KEY * previous)
    # gamma has been through a float32; rounding restores the number that the operator wrote.
    return torch.randperm(vocabulary, generator=generator)[: int(vocabulary * round(gamma, 6))].numpy()


def penalize(logits: Tensor, penalty: Tensor) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


class Edits:
    """One kind of edit for a whole batch. No logit is named twice, so the order of rows cannot matter."""

    def __init__(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._change = change
        self._places: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float32]] = []

    def add(self, row_start: int, ids: Ids, amounts: float | NDArray[np.floating]) -> None:
        self._places.append(ids.astype(np.int64) + row_start)
        self._amounts.append(np.full(len(ids), amounts, np.float32))

    def apply(self, flat_logits: Tensor) -> None:
        if self._places:
            places = upload(np.concatenate(self._places), flat_logits.device)
            amounts = upload(np.concatenate(self._amounts), flat_logits.device)
            flat_logits[places] = self._change(flat_logits[places], amounts).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)


def process(logits: Tensor, chunks: list[tuple[int, Chunk]]) -> None:
    """Edit the dense `logits` in place for chunks given with their first rows.

    A row that follows drafts sees them as if they had been emitted, which is the only case in which it counts.
    """
    vocabulary = logits.shape[1]
    watermark, repetition, counts, biases = Edits(torch.add), Edits(penalize), Edits(torch.sub), Edits(torch.add)
    for first_row, chunk in chunks:
        sequence, sampling = chunk.sequence, chunk.sequence.admit.sampling
        tokens = np.concatenate([np.array(sequence.tokens), np.array(chunk.drafts, np.int32)])
        bias = sorted(sampling.logit_bias.items())
        for offset in range(chunk.samples):
            history = tokens[: len(sequence.tokens) + offset]
            output = history[sequence.prompt_length :]
            start = (first_row + offset) * vocabulary
            if sampling.watermark.delta:
                green = green_list(int(history[-1]), sampling.watermark.gamma, vocabulary)
                watermark.add(start, green, sampling.watermark.delta)
            if sampling.repetition_penalty not in (0, 1):
                seen = np.unique(output if sampling.repetition_skips_prompt else history)
                repetition.add(start, seen, sampling.repetition_penalty)
            if sampling.frequency_penalty or sampling.presence_penalty:
                counted = output if sampling.counts_skip_prompt else history
                seen, times = np.unique(counted, return_counts=True)
                frequency = times / (len(counted) if sampling.relative_frequency else 1)
                counts.add(start, seen, sampling.frequency_penalty * frequency + sampling.presence_penalty)
            if bias:
                biases.add(start, np.array([token for token, _ in bias]), np.array([amount for _, amount in bias]))
    for edits in (watermark, repetition, counts, biases):
        edits.apply(logits.view(-1))
