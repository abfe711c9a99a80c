"""Penalties and biases, as running vectors over the vocabulary. A row costs the same whatever they hold."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Adjustments

NONE = -1
FEWEST_VECTORS = 4


class Table:
    """Vectors on the device. It doubles when it is full, and gives its memory back when it is empty."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self.vectors = torch.empty(0, vocabulary, device=device)
        self._free: list[int] = []

    def add(self, vector: NDArray[np.float32]) -> int:
        if not self._free:
            old = self.vectors
            self.vectors = old.new_empty(max(2 * len(old), FEWEST_VECTORS), old.shape[1])
            self.vectors[: len(old)] = old
            self._free += reversed(range(len(old), len(self.vectors)))
        index = self._free.pop()
        self.vectors[index] = upload(vector, self.vectors.device)
        return index

    def remove(self, index: int) -> None:
        self._free.append(index)
        if len(self._free) == len(self.vectors):
            self.vectors, self._free = self.vectors.new_empty(0, self.vectors.shape[1]), []


@dataclass(slots=True)
class Tally:
    """One sequence's vectors in the table, each of which may be NONE. `seen` and `counts` may be the same."""

    seen: int
    counts: int
    biases: int
    penalties: tuple[float, float, float]
    """Repetition, frequency and presence."""
    divisor_from: int | None
    """For a relative frequency, the position of the first token that is counted."""
    length: int
    """The vectors hold the sequence's tokens up to here."""


class Penalties:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._table = Table(vocabulary, device)

    def open(self, sequence: Sequence) -> Tally | None:
        sampling = sequence.admit.sampling
        seen_from = sequence.prompt_length if sampling.repetition_skips_prompt else 0
        counts_from = sequence.prompt_length if sampling.counts_skip_prompt else 0
        seen = counts = biases = NONE
        if sampling.repetition_penalty not in (0, 1):
            seen = self._count(sequence, seen_from)
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = seen if seen != NONE and seen_from == counts_from else self._count(sequence, counts_from)
        if sampling.logit_bias:
            biases = self._table.add(self._bias_vector(sampling))
        if seen == counts == biases == NONE:
            return None
        penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
        divisor_from = counts_from if sampling.relative_frequency else None
        return Tally(seen, counts, biases, penalties, divisor_from, len(sequence.tokens))

    def close(self, tally: Tally) -> None:
        for index in {tally.seen, tally.counts, tally.biases} - {NONE}:
            self._table.remove(index)

    def adjustments(self, work: list[tuple[int, Chunk, Tally]], rows: int) -> Adjustments:
        """For chunks given with their first rows. A row counts the drafts before it as if they had been emitted."""
        self._catch_up(work)
        indices = np.full((4, rows), NONE, np.int32)
        penalties = np.zeros((3, rows), np.float32)
        drafts = np.full((rows, max(1, *(len(chunk.drafts) for _, chunk, _ in work))), NONE, np.int32)
        for first, chunk, tally in work:
            for offset in range(chunk.samples):
                row = first + offset
                divisor = 1 if tally.divisor_from is None else max(tally.length + offset - tally.divisor_from, 1)
                indices[:, row] = tally.seen, tally.counts, tally.biases, divisor
                penalties[:, row] = tally.penalties
                drafts[row, :offset] = chunk.drafts[:offset]
        seen, counts, biases, divisors = upload(indices, self._device).unbind()
        repetition, frequency, presence = upload(penalties, self._device).unbind()
        return Adjustments(
            table=self._table.vectors,
            seen=seen,
            counts=counts,
            biases=biases,
            drafts=upload(drafts, self._device),
            repetition=repetition,
            frequency=frequency,
            presence=presence,
            divisors=divisors,
        )

    def _catch_up(self, work: list[tuple[int, Chunk, Tally]]) -> None:
        places = []
        for _, chunk, tally in work:
            tokens = chunk.sequence.tokens
            for index in {tally.seen, tally.counts} - {NONE}:
                places += [index * self._vocabulary + token for token in tokens[tally.length :]]
            tally.length = len(tokens)
        if places:
            flat = self._table.vectors.view(-1)
            flat.index_add_(0, upload(np.array(places), self._device), flat.new_ones(len(places)))

    def _count(self, sequence: Sequence, start: int) -> int:
        tokens = np.array(sequence.tokens[start:], np.int32)
        return self._table.add(np.bincount(tokens, minlength=self._vocabulary).astype(np.float32))

    def _bias_vector(self, sampling: pb.Sampling) -> NDArray[np.float32]:
        biases = sampling.logit_bias
        tokens = list(biases)
        vector = np.zeros(self._vocabulary, np.float32)
        vector[tokens] = list(map(biases.__getitem__, tokens))
        return vector
