"""A sequence's grammar, whose masks a worker computes while the model runs."""

import select
import time
from collections.abc import Collection

from shardline_shard.execution.sequence import Sequence
from shardline_shard.sampling.messages import Budget, Masks, Question, Start
from shardline_shard.sampling.workers import Worker, Workers


class Grammar:
    """`ask` once for each position, and `poll` until `masks` is there."""

    def __init__(self, sequence: Sequence, workers: Workers) -> None:
        self._sequence, self._workers = sequence, workers
        self._start = Start(sequence.admit.constraint.grammar, sequence.admit.constraint.grammar_prefix)
        self.worker: Worker | None = None
        self.masks: Masks | None = None
        self.is_slow = False
        self.was_awaited = False
        """Whether a step has waited for these masks already."""
        self._is_blameless = False
        """Whether the worker has done more than this sequence's own tokens need."""
        self._is_retried = False
        self._position: int | None = None
        """The length of the sequence at the last question."""
        self._connect()

    @property
    def takes_drafts(self) -> bool:
        return not (self.is_slow or self._is_retried)

    def ask(self, drafts: list[int]) -> None:
        tokens = self._sequence.tokens
        if self.worker is not None and self._position != len(tokens):
            first = self._sequence.prompt_length if self._position is None else self._position
            self._position, self.masks, self.was_awaited = len(tokens), None, False
            self._is_blameless |= bool(drafts)
            self.worker.send(Question(tokens[first:].tolist(), drafts))

    def poll(self) -> bool:
        if self.masks is None and self.worker is not None:
            budget = self._workers.budget
            self.masks = self.worker.receive()
            if self.masks is None and self.worker.is_gone:
                limits = f"{budget.seconds:g} s of processor time, or more memory than it may have"
                self.masks = Masks([], [], f"it takes more than {limits}")
            if self.masks is not None:
                self.is_slow = self.masks.seconds > budget.quick_seconds * len(self.masks.rows)
                if self.masks.error and self._is_blameless:
                    self._retry()
        return self.masks is not None

    def close(self) -> None:
        if self.worker is not None:
            self._workers.give_back(self.worker, reusable=self.masks is not None and not self.masks.error)
            self.worker = None

    def _connect(self) -> None:
        try:
            self.worker = self._workers.take(self._start.grammar, fresh=self._is_retried)
        except OSError as error:
            self.masks = Masks([], [], f"no process could be started for it ({error})")
            return
        self._is_blameless = bool(self.worker.grammar)
        self.worker.grammar = self._start.grammar
        self.worker.send(self._start)

    def _retry(self) -> None:
        """A draft, or an earlier sequence, may have led the worker astray. Neither may decide the answer."""
        self.close()
        self._is_retried, self._position = True, None
        self._connect()
        self.ask([])


def await_masks(grammars: Collection[Grammar], budget: Budget, is_idle: bool) -> None:
    """Give grammars a short while. If the step `is_idle` without them, wait for the first however slow they are."""
    late = [grammar for grammar in grammars if not grammar.poll()]
    if not late:
        return
    started = time.monotonic()
    quick = [grammar for grammar in late if not (grammar.is_slow or grammar.was_awaited)]
    for grammar in quick:
        grammar.was_awaited = True
    deadline = started + min(budget.quick_seconds * len(quick), budget.longest_wait)
    while quick and _sleep(quick, deadline):
        quick = [grammar for grammar in quick if not grammar.poll()]
    deadline = started + budget.longest_wait
    while is_idle and not any(grammar.poll() for grammar in grammars) and _sleep(late, deadline):
        pass


def _sleep(grammars: list[Grammar], deadline: float) -> bool:
    """Until one of the workers can be read, or written to if it has mail. Return False if it is too late to."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return False
    poller = select.poll()
    for worker in (grammar.worker for grammar in grammars if grammar.worker is not None):
        poller.register(worker.socket, select.POLLIN | (select.POLLOUT if worker.outbox else 0))
    poller.poll(1000 * seconds)
    return True
