"""The bookkeeping of beam search, by the rules of transformers' `generate`. It is plain data, without I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.request import Beams


class Choice(NamedTuple):
    """One token of a beam."""

    id: int
    logprob: float
    alternatives: pb.Tokens


@dataclass(frozen=True, slots=True)
class Beam:
    choices: tuple[Choice, ...] = ()
    score: float = 0.0
    """The sum over its tokens, before the length penalty."""

    @property
    def token_ids(self) -> list[int]:
        return [choice.id for choice in self.choices]


class Candidate(NamedTuple):
    """A token that could follow a running beam."""

    score: float
    """Of the beam with this token."""
    parent: int
    """The beam's index in `BeamSet.running`."""
    choice: Choice


class BeamSet:
    def __init__(self, beams: Beams, max_new_tokens: int) -> None:
        assert beams.width is not None and beams.length_penalty is not None
        self.width = beams.width
        self._length_penalty = beams.length_penalty
        self._early_stopping = beams.early_stopping
        self._max_new_tokens = max_new_tokens
        self.running = [Beam()]
        """Best first. They all have the same length, and there are none once the search is over."""
        self.finished: list[Beam] = []
        """At most `width`, best first."""

    def advance(self, candidates: Iterable[Candidate], ends: Callable[[Beam], bool]) -> list[int]:
        """Extend the beams by a token. Return, for each beam that runs on, the index of the one that it extends."""
        running: list[Beam] = []
        parents: list[int] = []
        for rank, candidate in enumerate(sorted(candidates, key=lambda candidate: -candidate.score)):
            if len(running) == self.width:
                break
            beam = Beam((*self.running[candidate.parent].choices, candidate.choice), candidate.score)
            if not ends(beam):
                running.append(beam)
                parents.append(candidate.parent)
            elif rank < self.width:  # The later candidates are only there to keep the running beams at full width.
                self.finished.append(beam)
        self.finished.sort(key=lambda beam: -self._penalized(beam.score, len(beam.choices)))
        del self.finished[self.width :]
        if running and not self._can_improve(running[0]):
            running, parents = [], []
        self.running = running
        return parents

    def certain_length(self, start: int) -> int:
        """How many leading tokens all beams share, so that every answer will have them. They share `start` at least."""
        first, *others = [*self.running, *self.finished]
        length = start
        while length < len(first.choices) and all(_agree(first, other, length) for other in others):
            length += 1
        return length

    def answers(self, count: int) -> Sequence[Beam]:
        """The best finished beams. Where a constraint leaves fewer than `count`, the last of them is repeated."""
        return [self.finished[min(index, len(self.finished) - 1)] for index in range(count)]

    def _can_improve(self, best: Beam) -> bool:
        """Whether the best running beam may yet displace a finished one. Only for `never` is this a true bound."""
        if len(self.finished) < self.width:
            return True
        if self._early_stopping is True:
            return False
        length = len(best.choices)
        if self._early_stopping == "never" and self._length_penalty > 0:
            length = self._max_new_tokens
        worst = self.finished[-1]
        return self._penalized(best.score, length) > self._penalized(worst.score, len(worst.choices))

    def _penalized(self, score: float, length: int) -> float:
        return score / float(length**self._length_penalty)


def _agree(first: Beam, second: Beam, index: int) -> bool:
    return index < len(second.choices) and first.choices[index].id == second.choices[index].id
