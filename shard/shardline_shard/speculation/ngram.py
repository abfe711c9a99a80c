"""Prompt lookup: find the sequence's last n-gram earlier in its prompt or output, and draft what followed it."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.speculation.interface import AcceptanceRate, LoadedSpeculator, Speculator, Target

PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.92)
"""The acceptance rate after a match of 1, 2, ... tokens, until a sequence has shown its own."""
LONGEST_MATCH = 32


def load(target: Target) -> LoadedSpeculator:
    return LoadedSpeculator(lambda runner: NgramSpeculator())


@dataclass(slots=True)
class LookupState:
    text: str
    """The tokens as one character each, so that `str.rfind` can search them without an index."""
    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(PRIORS))
    match_length: int = 0
    continuation: list[int] = field(default_factory=list)
    """The tokens that followed the match."""


def longest_match(text: str) -> tuple[int, int]:
    """Return the length of the longest suffix of `text` that also occurs earlier, and where its latest match ends."""
    length = stop = 0
    search_end = len(text) - 1
    while length < LONGEST_MATCH:
        start = text.rfind(text[-length - 1 :], 0, search_end)
        if start < 0:
            break
        length += 1
        search_end = stop = start + length
        # Extend this match backwards. A longer one can then only lie before it.
        while length < min(stop, LONGEST_MATCH) and text[stop - length - 1] == text[-length - 1]:
            length += 1
    return length, stop


class NgramSpeculator(Speculator):
    name = "ngram"

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Sequence, LookupState] = WeakKeyDictionary()

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        source = sequence.source.token_ids  # An encoder-decoder model quotes from its source.
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = LookupState("".join(map(chr, source)))
        new_tokens = sequence.tokens[len(state.text) - len(source) :]
        state.text += "".join(map(chr, new_tokens))
        state.match_length, stop = longest_match(state.text)
        if not state.match_length:
            return []
        probabilities = state.acceptance.probabilities(state.match_length - 1, limit)
        # Keep one token more than can be drafted. Comparing it with the step's last sample is free, and updates the
        # acceptance rate even while no draft is verified.
        count = len(probabilities) + 1
        following = state.text[stop : stop + count]
        if len(following) < count:  # The match runs into the end, so the sequence is looping. Continue the loop.
            following = (following * count)[:count]
        state.continuation = list(map(ord, following))
        return probabilities

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        return [self._states[chunk.sequence].continuation[:count] for chunk, count in zip(chunks, counts, strict=True)]

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:
        state = self._states.get(sequence)
        if state is not None and state.continuation:
            state.acceptance.record(state.match_length - 1, state.continuation, tokens)
            state.continuation = []
