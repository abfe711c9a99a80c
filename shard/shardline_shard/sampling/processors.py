"""Logits processors: where a sampling parameter that needs no kernel acts on the logits.

They run in the order of `build_processors`, on the model's float32 logits. The sampling kernel follows, with the
constraint's mask, the temperature and the filters. To add one, subclass `LogitsProcessor` and list it there.
"""

from abc import ABC, abstractmethod
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.execution.sequence import Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import LARGEST_LOGIT, Ops
from shardline_shard.sampling.penalties import PenaltyTracker
from shardline_shard.sampling.rows import ChunkRows
from shardline_shard.sampling.transcript import choose_language, next_choices, place_timestamps

WATERMARK_KEY = 15485863


class LogitsProcessor(ABC):
    """One instance serves all sequences. Their parameters are in `sequence.admit.sampling`, where zero means off."""

    @abstractmethod
    def admit(self, sequence: Sequence) -> bool:
        """Return whether this processor applies to the sequence. It is called again after a preemption."""

    def release(self, sequence: Sequence) -> None:  # noqa: B027  Most processors keep no state.
        """Free the state of a sequence for which `admit` returned True."""

    @abstractmethod
    def apply(self, logits: Tensor, chunks: list[ChunkRows], allowed: Tensor | None) -> None:
        """Edit in place the rows of `logits`, `[rows, vocabulary]`, that belong to `chunks`.

        A row's result must not depend on the other rows, and the device must not be waited for. `allowed` is the
        mask that the kernel applies afterwards, as in `SamplingRows.allowed`. A processor that removes tokens, by
        setting their logits to -inf, must leave an allowed one in each row.
        """


def build_processors(ops: Ops, vocabulary: int) -> list[LogitsProcessor]:
    return [LogSoftmax(), Watermark(), Penalties(ops, vocabulary), TranscriptRules()]


class LogSoftmax(LogitsProcessor):
    """Turns logits into logprobs, so that the scores of different beams can be compared after the other processors."""

    def admit(self, sequence: Sequence) -> bool:
        return sequence.admit.sampling.log_softmax

    def apply(self, logits: Tensor, chunks: list[ChunkRows], allowed: Tensor | None) -> None:
        for first_row, chunk in chunks:
            rows = logits[first_row : first_row + chunk.samples]
            rows.copy_(rows.log_softmax(dim=1))


class Watermark(LogitsProcessor):
    """Adds a bias to a "green list": a fraction of the vocabulary, chosen by the previous token."""

    def admit(self, sequence: Sequence) -> bool:
        return sequence.admit.sampling.watermark.delta != 0

    def apply(self, logits: Tensor, chunks: list[ChunkRows], allowed: Tensor | None) -> None:
        vocabulary = logits.shape[1]
        offsets, deltas = [], []
        for first_row, chunk in chunks:
            watermark = chunk.sequence.admit.sampling.watermark
            for row, previous in enumerate([chunk.sequence.tokens[-1], *chunk.drafts], start=first_row):
                green = green_list(previous, watermark.gamma, vocabulary)
                offsets.append(green + row * vocabulary)
                deltas.append(np.full(len(green), watermark.delta, np.float32))
        flat = logits.view(-1)
        index = upload(np.concatenate(offsets), logits.device)
        biased = flat[index] + upload(np.concatenate(deltas), logits.device)
        flat[index] = biased.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)


@lru_cache(maxsize=64)
def green_list(previous: int, gamma: float, vocabulary: int) -> NDArray[np.int64]:
    """The ids that the watermark favours: the permutation that TGI draws on CPU, so its detectors still work."""
    generator = torch.Generator().manual_seed(WATERMARK_KEY * previous)
    # gamma has been through a float32; rounding restores the number that the operator wrote.
    size = int(vocabulary * round(gamma, 6))
    return torch.randperm(vocabulary, generator=generator)[:size].numpy()


class Penalties(LogitsProcessor):
    """The repetition, frequency and presence penalties and `logit_bias`, in one kernel call."""

    def __init__(self, ops: Ops, vocabulary: int) -> None:
        self._ops = ops
        self._tracker = PenaltyTracker(vocabulary, ops.device)

    def admit(self, sequence: Sequence) -> bool:
        return self._tracker.add(sequence)

    def release(self, sequence: Sequence) -> None:
        self._tracker.remove(sequence)

    def apply(self, logits: Tensor, chunks: list[ChunkRows], allowed: Tensor | None) -> None:
        self._ops.adjust(logits, self._tracker.adjustments(chunks, len(logits)))


class TranscriptRules(LogitsProcessor):
    """Whisper's language detection and timestamps. It comes last, since it compares the processed logits."""

    def admit(self, sequence: Sequence) -> bool:
        constraint = sequence.admit.constraint
        return bool(constraint.language_ids) or constraint.HasField("timestamps")

    def apply(self, logits: Tensor, chunks: list[ChunkRows], allowed: Tensor | None) -> None:
        for first_row, chunk in chunks:
            sequence, constraint = chunk.sequence, chunk.sequence.admit.constraint
            output = [*sequence.tokens[sequence.prompt_length :], *chunk.drafts]
            for row, index in enumerate(range(sequence.generated, len(output) + 1), start=first_row):
                if index == 0 and constraint.language_ids:
                    choose_language(logits[row], list(constraint.language_ids))
                elif index >= constraint.begin_index and constraint.HasField("timestamps"):
                    rules = constraint.timestamps
                    choices = next_choices(output[constraint.begin_index : index], rules, logits.shape[1])
                    place_timestamps(logits[row], choices, rules.first_id, None if allowed is None else allowed[row])
