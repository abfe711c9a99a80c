"""Finds the sequence that kills the shards, so that those which shared its step need not fail with it."""

from collections import OrderedDict

from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence

TOKENS_TO_CLEAR = 2
"""The first comes from computing the sequence again, and the second from a decode step, which runs other kernels."""


class Suspects:
    """The sequences that were in a step when the shards died.

    On the new shards each runs alone, before any other sequence, until it has passed the place where it was. A death
    meanwhile can have no other sequence as its cause.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cleared_at: OrderedDict[Sequence, int] = OrderedDict()
        """The length at which each is no longer suspected."""

    def __len__(self) -> int:
        return len(self._cleared_at)

    def note_death(self) -> Sequence | None:
        """Call this before the steps in flight are given up. Return the sequence that has now killed twice, if any."""
        scheduler = self._scheduler
        in_steps = list(dict.fromkeys(sequence for step in scheduler.in_flight for sequence in step.rows))
        if in_steps == [scheduler.alone]:
            return scheduler.alone
        for sequence in in_steps:
            self._cleared_at.setdefault(sequence, len(sequence.token_ids) + TOKENS_TO_CLEAR)
        return None

    def take_turns(self) -> None:
        """Call this before a step is planned. It drops those that are cleared or have ended, and runs the next."""
        scheduler = self._scheduler
        while self._cleared_at:
            suspect, length = next(iter(self._cleared_at.items()))
            is_running = bool(suspect.id)
            if len(suspect.token_ids) < length and (is_running or suspect in scheduler.waiting):
                scheduler.alone = suspect
                return
            del self._cleared_at[suspect]
            if is_running and self._cleared_at:  # Preempt it, so that the next is alone.
                scheduler.remove(suspect)
                scheduler.add(suspect)
        scheduler.alone = None
