"""What a speculator has to do, and the record of its acceptance rate that all of them keep."""

from typing import Protocol

from torch import Tensor

from shardline_shard.execution.sequence import Chunk, Sequence


class Speculator(Protocol):
    name: str

    def backlog(self, sequence: Sequence) -> int:
        """How many earlier tokens a model would have to read before the first draft."""

    def chances(self, sequence: Sequence, limit: int) -> list[float]:
        """For up to `limit` drafts, cheaply: the chance that each is accepted along with all before it."""

    def draft(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        """Guess up to `counts` tokens for sequences whose `chances` were just asked for."""

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int], hidden: Tensor, row: int) -> None:
        """Learn that `tokens` were appended, after `drafts` were tried. `hidden[row]` chose the last of them."""

    def warm_up(self, idle: Chunk, sequences: int) -> None:
        """Use as much of the device as drafting for so many sequences can. `idle` is a row that nobody needs."""


class AcceptanceRate:
    """One sequence's recent share of right guesses, in each of a few situations."""

    PRIOR_WEIGHT = 2.0
    MEMORY = 0.95
    WORTHLESS = 0.05

    def __init__(self, priors: tuple[float, ...]) -> None:
        self._rates = list(priors)
        self._weights = [self.PRIOR_WEIGHT] * len(priors)

    def chances(self, first: int, count: int) -> list[float]:
        """The chances of a run of guesses in situations `first`, `first + 1`, ...; the last stands for all later."""
        chances, chance, last = [], 1.0, len(self._rates) - 1
        for situation in range(first, first + count):
            chance *= self._rates[min(situation, last)]
            if chance < self.WORTHLESS:
                break
            chances.append(chance)
        return chances

    def record(self, first: int, guesses: list[int], tokens: list[int]) -> int:
        """Compare such a run with what came, up to its first miss. Return how many were right."""
        for index, (guess, token) in enumerate(zip(guesses, tokens, strict=False)):
            situation = min(first + index, len(self._rates) - 1)
            weight = self._weights[situation] = self._weights[situation] * self.MEMORY + 1
            self._rates[situation] += ((guess == token) - self._rates[situation]) / weight
            if guess != token:
                return index
        return min(len(guesses), len(tokens))
