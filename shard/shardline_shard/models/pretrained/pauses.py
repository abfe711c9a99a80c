"""Cuts one long call into transformers into short pieces, between which the engine serves others."""

import time
from collections.abc import Callable, Iterator

from greenlet import getcurrent, greenlet

PIECE_SECONDS = 0.02


class Pausable(greenlet):
    deadline = 0.0


def pause() -> None:
    """Call this wherever stock code may be left and resumed. Outside `in_pieces` it does nothing."""
    current = getcurrent()
    if isinstance(current, Pausable) and time.perf_counter() >= current.deadline:
        assert current.parent is not None
        current.parent.switch()


def in_pieces(work: Callable[[], None]) -> Iterator[float]:
    """Run `work`, and yield the seconds of each piece. Closing the iterator unwinds the call."""
    call = Pausable(work)
    try:
        while not call.dead:
            started = time.perf_counter()
            call.deadline = started + PIECE_SECONDS
            call.switch()
            yield time.perf_counter() - started
    finally:
        if call:
            call.throw()
