"""Rows that have run, and whose masks are late. They sit out steps, and are sampled when their masks have come."""

import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.execution.generation import Outcome
from shardline_shard.execution.sequence import Chunk, Sequence


class Rows(NamedTuple):
    """Chunks that sample, with one row of `hidden` and of `logits` for each sample."""

    chunks: list[Chunk]
    hidden: Tensor
    logits: Tensor


class HeldRows:
    """A row cannot be run again, since a recurrent state has taken it in. So its logits are kept.

    Replies leave a held row out of `computed`. To the router it runs in the step that samples it.
    """

    def __init__(self) -> None:
        self._rows: dict[Sequence, Rows] = {}
        self._since_ns: dict[Sequence, int] = {}

    def chunks(self, granted: dict[Sequence, Outcome]) -> list[Chunk]:
        return [rows.chunks[0] for sequence, rows in self._rows.items() if sequence in granted]

    def drop(self, sequence: Sequence) -> None:
        self._rows.pop(sequence, None)
        self._since_ns.pop(sequence, None)

    def exchange(self, fresh: Rows | None, late: set[Sequence], outcomes: dict[Sequence, Outcome]) -> Rows | None:
        """Keep the step's rows that are late, and return the others with those that no longer are."""
        ready = []
        for chunk in self.chunks(outcomes):
            if chunk.sequence not in late:
                ready.append(self._rows.pop(chunk.sequence))
                outcomes[chunk.sequence].grammar_wait_ns = time.perf_counter_ns() - self._since_ns.pop(chunk.sequence)
        if fresh is not None and any(chunk.sequence in late for chunk in fresh.chunks):
            ready += self._hold(fresh, late)
        elif fresh is not None:
            ready.append(fresh)
        for sequence in late:
            outcomes[sequence].computed -= 1
        if len(ready) < 2:
            return ready[0] if ready else None
        return Rows(
            [chunk for rows in ready for chunk in rows.chunks],
            torch.cat([rows.hidden for rows in ready]),
            torch.cat([rows.logits for rows in ready]),
        )

    def _hold(self, fresh: Rows, late: set[Sequence]) -> list[Rows]:
        others, first = [], 0
        for chunk in fresh.chunks:
            own = slice(first, first + chunk.samples)
            first = own.stop
            hidden, logits = fresh.hidden[own], fresh.logits[own]
            if chunk.sequence in late:
                # Its drafts go, since the grant of a later step may have no room for them.
                certain = replace(chunk, token_ids=chunk.token_ids[: chunk.certain - chunk.start], samples=1, drafts=[])
                self._rows[chunk.sequence] = Rows([certain], hidden[:1].clone(), logits[:1].clone())
                self._since_ns[chunk.sequence] = time.perf_counter_ns()
            else:
                others.append(Rows([chunk], hidden, logits))
        return others
