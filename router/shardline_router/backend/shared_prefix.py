"""Computes the common beginning of several prompts once, as a parent from which each of them goes on.

The prefix cache would share only whole blocks, and nothing where a model has a recurrent state or no paged cache.
"""

from collections.abc import Sequence as Listed

import numpy as np

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.answer import AnswerWriter
from shardline_router.core.errors import GenerationFailed
from shardline_router.scheduling.sequence import Sequence


class PrefixWriter:
    """Owns the parent, which generates nothing. It is kept until all its children have been admitted."""

    generated_tokens = 0

    def __init__(self, answers: Listed[AnswerWriter], length: int) -> None:
        """With a `length` of 0 they share only their encoded source, and the parent's one row goes unused."""
        first = answers[0].sequence
        rows = max(length, 1)
        admit = pb.Admit(
            token_ids=first.token_ids[:rows],
            prompt_length=rows,
            source_ids=first.admit.source_ids,
            adapter_slot=first.admit.adapter_slot,
            media=[file for file in first.admit.media if file.start < rows],
            spans=[span for span in first.admit.spans if span.start < length],
        )
        self.context = answers[0].context
        self.sequence = Sequence(admit, first.salts, priority=first.priority, tenant=first.tenant, call=first.call)
        self.sequence.keep = True
        self.sequence.kept_length = length
        self.sequence.waiting_children = len(answers)
        self._first_answer = answers[0]
        for answer in answers:
            answer.sequence.parent = self.sequence

    def start(self, now: float) -> None:
        """The first answer reports this work as its own, and so as cached only what the prefix cache had."""
        if not self._first_answer.started:
            self._first_answer.sequence.cached_tokens = self.sequence.cached_tokens
            self._first_answer.start(now)

    def advance(self, generation: pb.Generation, now: float) -> bool:
        if generation.finish == pb.FINISH_REASON_ERROR:
            self.context.fail(GenerationFailed(generation.error))
        return bool(generation.finish)

    def abort(self) -> None:
        """Its answers are aborted too."""


def share_source(sequences: Listed[Sequence]) -> bool:
    """Whether these are several samples of one source of an encoder-decoder."""
    first, *others = sequences
    return bool(others and first.source_length) and all(other.admit is first.admit for other in others)


def shared_length(sequences: Listed[Sequence]) -> int:
    """How many leading tokens a parent can compute for all of these. It is 0 if there is nothing to gain."""
    first, *others = sequences
    if not others or (first.source_length and not share_source(sequences)):
        return 0
    # Each computes at least its last token, and the one before any token that it scores.
    length = min(min(sequence.unscored - 1, sequence.unrouted) for sequence in sequences)
    tokens = np.asarray(first.token_ids)
    for other in others:
        differences = np.flatnonzero(tokens[:length] != np.asarray(other.token_ids)[:length])
        salted = (position for position, _ in first.salts.items() ^ other.salts.items())
        length = min([length, *differences[:1].tolist(), *salted])
    for file in first.admit.media:
        if file.start < length < file.start + file.length:
            return file.start
    return length
