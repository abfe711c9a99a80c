"""Bounds how often streams are written, since a write costs the router more than the token in it."""

import asyncio
from collections.abc import Callable

MOST_WAKES_PER_SECOND = 5000
LONGEST_PAUSE = 0.05
WAKES_AT_ONCE = 4


class Pacer:
    """Wakes readers in rounds. Where tokens come faster than the limit, each reader finds several at once."""

    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []
        self._next_round = 0.0

    def add(self, wake: Callable[[], None]) -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            loop.call_later(max(self._next_round - loop.time(), 0), self._wake_all)
        self._due.append(wake)

    def _wake_all(self) -> None:
        due, self._due = self._due, []
        pause = min(len(due) / MOST_WAKES_PER_SECOND, LONGEST_PAUSE)
        self._next_round = asyncio.get_running_loop().time() + pause
        self._wake_in_turns(due, 0)

    def _wake_in_turns(self, due: list[Callable[[], None]], start: int) -> None:
        """The step loop gets its turns in between, or the shards would wait for a whole round of writes."""
        stop = start + WAKES_AT_ONCE
        for wake in due[start:stop]:
            wake()
        if stop < len(due):
            asyncio.get_running_loop().call_soon(self._wake_in_turns, due, stop)
