"""Token counts and biases for the penalty kernel, as dense vectors, so a row's cost does not grow with its length."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.sequence import Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Adjustments
from shardline_shard.sampling.rows import ChunkRows

NONE = -1
FEWEST_VECTORS = 4


class VectorPool:
    """Vocabulary-sized vectors on the device. The pool doubles when full, and frees its memory when empty."""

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
            self.vectors = self.vectors.new_empty(0, self.vectors.shape[1])
            self._free = []


@dataclass(slots=True)
class PenaltyState:
    """One sequence's indices in the pool, each of which may be NONE. `seen` and `counts` may be the same vector."""

    seen: int
    """Token counts for the repetition penalty."""
    counts: int
    """Token counts for the frequency and presence penalties."""
    biases: int
    repetition: float
    frequency: float
    presence: float
    divisor_from: int | None
    """For a relative frequency, the position of the first token that is counted."""
    length: int
    """The counts include the sequence's tokens up to here."""


class PenaltyTracker:
    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._pool = VectorPool(vocabulary, device)
        self._states: dict[Sequence, PenaltyState] = {}

    def add(self, sequence: Sequence) -> bool:
        """Track the sequence if it has a penalty or a bias, and return whether it has."""
        sampling = sequence.admit.sampling
        seen_from = sequence.prompt_length if sampling.repetition_skips_prompt else 0
        counts_from = sequence.prompt_length if sampling.counts_skip_prompt else 0
        seen = counts = biases = NONE
        if sampling.repetition_penalty not in (0, 1):
            seen = self._count(sequence, seen_from)
        if sampling.frequency_penalty or sampling.presence_penalty:
            if seen != NONE and seen_from == counts_from:
                counts = seen
            else:
                counts = self._count(sequence, counts_from)
        if sampling.logit_bias.token_ids:
            biases = self._pool.add(self._bias_vector(sampling.logit_bias))
        if seen == counts == biases == NONE:
            return False
        self._states[sequence] = PenaltyState(
            seen=seen,
            counts=counts,
            biases=biases,
            repetition=sampling.repetition_penalty,
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
            divisor_from=counts_from if sampling.relative_frequency else None,
            length=len(sequence.tokens),
        )
        return True

    def remove(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence)
        for index in {state.seen, state.counts, state.biases} - {NONE}:
            self._pool.remove(index)

    def adjustments(self, chunks: list[ChunkRows], rows: int) -> Adjustments:
        """The kernel's arguments. A row counts the drafts before it as if they had been emitted."""
        self._count_new_tokens(chunks)
        indices = np.full((4, rows), NONE, np.int32)
        penalties = np.zeros((3, rows), np.float32)
        most_drafts = max(len(chunk.drafts) for _, chunk in chunks)
        drafts = np.full((rows, max(most_drafts, 1)), NONE, np.int32)
        for first_row, chunk in chunks:
            state = self._states[chunk.sequence]
            for offset in range(chunk.samples):
                row = first_row + offset
                divisor = 1
                if state.divisor_from is not None:
                    divisor = max(state.length + offset - state.divisor_from, 1)
                indices[:, row] = state.seen, state.counts, state.biases, divisor
                penalties[:, row] = state.repetition, state.frequency, state.presence
                drafts[row, :offset] = chunk.drafts[:offset]
        seen, counts, biases, divisors = upload(indices, self._device).unbind()
        repetition, frequency, presence = upload(penalties, self._device).unbind()
        return Adjustments(
            table=self._pool.vectors,
            seen=seen,
            counts=counts,
            biases=biases,
            drafts=upload(drafts, self._device),
            repetition=repetition,
            frequency=frequency,
            presence=presence,
            divisors=divisors,
        )

    def _count_new_tokens(self, chunks: list[ChunkRows]) -> None:
        offsets = []
        for _, chunk in chunks:
            state = self._states[chunk.sequence]
            tokens = chunk.sequence.tokens
            for index in {state.seen, state.counts} - {NONE}:
                offsets += [index * self._vocabulary + token for token in tokens[state.length :]]
            state.length = len(tokens)
        if offsets:
            flat = self._pool.vectors.view(-1)
            flat.index_add_(0, upload(np.array(offsets), self._device), flat.new_ones(len(offsets)))

    def _count(self, sequence: Sequence, start: int) -> int:
        tokens = np.array(sequence.tokens[start:], np.int32)
        return self._pool.add(np.bincount(tokens, minlength=self._vocabulary).astype(np.float32))

    def _bias_vector(self, bias: pb.LogitBias) -> NDArray[np.float32]:
        vector = np.zeros(self._vocabulary, np.float32)
        vector[np.array(bias.token_ids)] = np.array(bias.values)
        return vector
