"""The queue: by priority and then by arrival, except that nobody is overtaken for ever."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from shardline_router.scheduling.sequence import Rank, Sequence

MOST_OVERTAKES = 256
"""After this many later arrivals have been admitted before it, a sequence goes first and is not preempted for them."""

by_rank = attrgetter("rank")


class Queue:
    def __init__(self) -> None:
        self._sequences: list[Sequence] = []
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def add(self, sequence: Sequence) -> None:
        sequence.rank = Rank(sequence.priority, next(self._arrivals))
        self.put_back(sequence)

    def put_back(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=by_rank)

    def discard(self, sequence: Sequence) -> None:
        index = bisect_left(self._sequences, sequence.rank, key=by_rank)
        if self._sequences[index : index + 1] == [sequence]:
            del self._sequences[index]

    def take(self, admitted: Sequence) -> None:
        """Remove a sequence that has been admitted, and count that against those that it overtook."""
        self.discard(admitted)
        less_urgent = bisect_left(self._sequences, (admitted.priority, math.inf), key=by_rank)
        for sequence in self._sequences[less_urgent:]:
            if sequence.rank.arrival < admitted.rank.arrival:
                sequence.overtaken += 1
            if sequence.overtaken >= MOST_OVERTAKES:
                self.discard(sequence)
                sequence.rank = Rank(-math.inf, sequence.rank.arrival)
                self.put_back(sequence)
