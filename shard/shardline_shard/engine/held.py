"""Logits whose grammar mask is late. Their sequences skip steps, and are sampled once the mask has arrived."""

import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_shard.execution.generation import SequenceOutput
from shardline_shard.execution.sequence import Chunk, Sequence


class SampledRows(NamedTuple):
    """Chunks that sample, with one row of `hidden` and of `logits` for each sample."""

    chunks: list[Chunk]
    hidden: Tensor
    logits: Tensor


class HeldRows:
    """Keeps the logits of such rows. Running them again would advance a recurrent state twice.

    Replies leave a held row out of `computed`. To the router it runs in the step that samples it.
    """

    def __init__(self) -> None:
        self._rows: dict[Sequence, SampledRows] = {}
        self._since_ns: dict[Sequence, int] = {}

    def chunks(self, granted: dict[Sequence, SequenceOutput]) -> list[Chunk]:
        return [rows.chunks[0] for sequence, rows in self._rows.items() if sequence in granted]

    def drop(self, sequence: Sequence) -> None:
        self._rows.pop(sequence, None)
        self._since_ns.pop(sequence, None)

    def exchange(
        self, fresh: SampledRows | None, late: set[Sequence], outputs: dict[Sequence, SequenceOutput]
    ) -> SampledRows | None:
        """Hold the step's rows whose masks are late. Return its other rows, and the held rows that are now ready."""
        ready = []
        for chunk in self.chunks(outputs):
            if chunk.sequence not in late:
                ready.append(self._rows.pop(chunk.sequence))
                outputs[chunk.sequence].grammar_wait_ns += time.perf_counter_ns() - self._since_ns.pop(chunk.sequence)
        if fresh is not None and any(chunk.sequence in late for chunk in fresh.chunks):
            ready += self._hold(fresh, late)
        elif fresh is not None:
            ready.append(fresh)
        for sequence in late:
            outputs[sequence].computed -= 1
        if not ready:
            return None
        if len(ready) == 1:
            return ready[0]
        return SampledRows(
            [chunk for rows in ready for chunk in rows.chunks],
            torch.cat([rows.hidden for rows in ready]),
            torch.cat([rows.logits for rows in ready]),
        )

    def _hold(self, fresh: SampledRows, late: set[Sequence]) -> list[SampledRows]:
        """Hold the late rows, and return the others."""
        others, first = [], 0
        for chunk in fresh.chunks:
            own = slice(first, first + chunk.samples)
            first = own.stop
            hidden, logits = fresh.hidden[own], fresh.logits[own]
            if chunk.sequence in late:
                # Drop its drafts, since the grant of a later step may have no room for them.
                certain = replace(chunk, token_ids=chunk.token_ids[: chunk.certain - chunk.start], samples=1, drafts=[])
                self._rows[chunk.sequence] = SampledRows([certain], hidden[:1].clone(), logits[:1].clone())
                self._since_ns[chunk.sequence] = time.perf_counter_ns()
            else:
                others.append(SampledRows([chunk], hidden, logits))
        return others
