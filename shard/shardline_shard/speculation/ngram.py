"""Drafts from a sequence's own prompt and output: what followed the last time that it ended this way."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from torch import Tensor

from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.speculation.interface import AcceptanceRate

# The chance of a right guess after a match of 1, 2, ... tokens, until the sequence has shown its own.
PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.92)
LONGEST_MATCH = 32


@dataclass(slots=True)
class History:
    text: str
    """One character for each token, so that `str.rfind` does the searching and nothing needs an index."""
    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(PRIORS))
    match: int = 0
    guesses: list[int] = field(default_factory=list)


def longest_match(text: str) -> tuple[int, int]:
    """Return the length of the longest ending of `text` that occurs earlier, and where its latest occurrence stops."""
    length = stop = 0
    limit = len(text) - 1
    while length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, limit)) >= 0:
        length += 1
        limit = stop = start + length
        while length < min(stop, LONGEST_MATCH) and text[stop - length - 1] == text[-length - 1]:
            length += 1
    return length, stop


class NgramSpeculator:
    name = "ngram"

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Sequence, History] = WeakKeyDictionary()

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def chances(self, sequence: Sequence, limit: int) -> list[float]:
        history = self._histories.get(sequence)
        if history is None:
            # An encoder-decoder model quotes from its source.
            history = self._histories[sequence] = History("".join(map(chr, sequence.source.token_ids)))
        history.text += "".join(map(chr, sequence.tokens[len(history.text) - len(sequence.source.token_ids) :]))
        history.match, stop = longest_match(history.text)
        if not history.match:
            return []
        chances = history.acceptance.chances(history.match - 1, limit)
        # One more than may be drafted: comparing it with the last sample is free, and keeps the rate current
        # while no draft is tried. A match that runs into the end is a loop, which goes on.
        count = len(chances) + 1
        following = history.text[stop : stop + count]
        history.guesses = list(map(ord, (following * (count // len(following) + 1))[:count]))
        return chances

    def draft(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        return [self._histories[sequence].guesses[:count] for sequence, count in zip(sequences, counts, strict=True)]

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int], hidden: Tensor, row: int) -> None:
        history = self._histories.get(sequence)
        if history is not None and history.guesses:
            history.acceptance.record(history.match - 1, history.guesses, tokens)
            history.guesses = []

    def warm_up(self, idle: Chunk, sequences: int) -> None:
        """The device has no part in this."""
