"""Drafts from a request's predicted output: the text that its client expects, such as the file that is being edited."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from shardline_common.prediction import PredictionCursor
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.speculation.interface import AcceptanceRate, Speculator

PRIORS = (0.3, 0.5, 0.7, 0.8, 0.94)
"""The acceptance rate after a match of 1, 2, ... tokens, until a sequence has shown its own."""
LONGEST_CATCH_UP = 512
"""After a preemption, only so many of the answer's last tokens are read to find its place again."""


@dataclass(slots=True)
class PredictionState:
    cursor: PredictionCursor
    acceptance: AcceptanceRate
    length: int
    """The cursor has read the sequence's tokens up to here."""


class PredictedOutputSpeculator(Speculator):
    """It scores the prediction against every token, drafted or not, so drafts grow as long as the prediction holds."""

    name = "prediction"

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Sequence, PredictionState] = WeakKeyDictionary()

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        state = self._catch_up(sequence)
        count = len(state.cursor.upcoming(limit))
        return state.acceptance.probabilities(state.cursor.match_length - 1, count)

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        cursors = [self._states[chunk.sequence].cursor for chunk in chunks]
        return [cursor.upcoming(count) for cursor, count in zip(cursors, counts, strict=True)]

    def _catch_up(self, sequence: Sequence) -> PredictionState:
        state = self._states.get(sequence)
        if state is None:
            # Without decay, since a rate that forgot the last edit would draft far past the next one.
            acceptance = AcceptanceRate(PRIORS, decay=1.0)
            start = max(sequence.prompt_length, len(sequence.tokens) - LONGEST_CATCH_UP)
            state = PredictionState(PredictionCursor(sequence.admit.prediction), acceptance, start)
            self._states[sequence] = state
        cursor = state.cursor
        for token in sequence.tokens[state.length :]:
            state.acceptance.record(cursor.match_length - 1, cursor.upcoming(1), [token])
            cursor.advance(token)
        state.length = len(sequence.tokens)
        return state
