"""Choosing a token for each row. What becomes of the tokens, and of their sequences, is the engine's to say."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.constraint import Constraint, Mask, Masked, mask_words
from shardline_shard.sampling.grammar import Grammar, await_masks
from shardline_shard.sampling.logprobs import Scores
from shardline_shard.sampling.penalties import Penalties, Tally
from shardline_shard.sampling.rows import SamplingRow, stack_rows
from shardline_shard.sampling.watermark import add_watermarks
from shardline_shard.sampling.workers import Workers


@dataclass(frozen=True, slots=True)
class State:
    """What the sampler keeps of a sequence. All of it follows from the admit message and the tokens."""

    row: SamplingRow
    tally: Tally | None
    constraint: Constraint | None
    watermarked: bool
    top_n: int
    restored: bool
    """Choosing changes its logits, and it is scored by the model's own."""


class Work(NamedTuple):
    first_row: int
    chunk: Chunk
    state: State


class Drawn(NamedTuple):
    """One chunk's samples: the first, and one for each draft that could be accepted."""

    samples: list[Sample]
    closed: bool
    """The constraint left the last sample nothing but the end."""
    error: str


@dataclass(frozen=True, slots=True)
class Draw:
    """One step's samples, which may still be on the device."""

    work: list[Work]
    masked: dict[Sequence, Masked]
    scores: Scores

    def read(self) -> list[Drawn]:
        samples, drawn = self.scores.samples(), []
        for first, chunk, state in self.work:
            rows, closed, error = self.masked.get(chunk.sequence) or (chunk.samples, False, "")
            own = samples[first : first + rows]
            if closed:
                end = own[-1].id
                own[-1] = Sample(end, 0.0, [end][: state.top_n], [0.0][: state.top_n])
            drawn.append(Drawn(own, closed, error))
        return drawn


class Sampler:
    def __init__(self, ops: Ops, vocabulary: int, tokenizer_path: str) -> None:
        self._ops, self._vocabulary = ops, vocabulary
        self.workers = Workers(tokenizer_path, vocabulary)
        self._penalties = Penalties(vocabulary, ops.device)
        self._states: dict[Sequence, State] = {}
        self._grammars: dict[Sequence, Grammar] = {}

    def admit(self, sequence: Sequence) -> None:
        sampling, scoring = sequence.admit.sampling, sequence.admit.scoring
        tally, constraint = self._penalties.open(sequence), None
        if Constraint.applies_to(sequence):
            constraint = Constraint(sequence, self.workers, self._vocabulary)
            if constraint.grammar is not None:
                self._grammars[sequence] = constraint.grammar
        changes_logits = bool(sampling.temperature or sampling.watermark.delta or tally or constraint)
        self._states[sequence] = State(
            row=SamplingRow.of(sampling),
            tally=tally,
            constraint=constraint,
            watermarked=bool(sampling.watermark.delta),
            top_n=scoring.top_n_tokens,
            restored=scoring.raw and changes_logits,
        )

    def release(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) and state.tally:
            self._penalties.close(state.tally)
        if grammar := self._grammars.pop(sequence, None):
            grammar.close()

    def takes_drafts(self, sequence: Sequence) -> bool:
        return sequence not in self._grammars or self._grammars[sequence].takes_drafts

    def start_masks(self, chunks: Iterable[Chunk]) -> None:
        """Have the grammars work on these chunks, whose tokens are all on the host."""
        if self._grammars:
            for chunk in chunks:
                if chunk.samples and (grammar := self._grammars.get(chunk.sequence)):
                    grammar.ask(chunk.drafts)

    def late(self, chunks: list[Chunk], may_idle: bool) -> set[Sequence]:
        """Return the sequences whose masks have not come after a short wait, which is longer if the step `may_idle`."""
        if not self._grammars:
            return set()
        self.workers.watch()
        going = [chunk for chunk in chunks if not chunk.sequence.finish]
        self.start_masks(going)
        sequences = (chunk.sequence for chunk in going)
        grammars = {sequence: self._grammars[sequence] for sequence in sequences if sequence in self._grammars}
        await_masks(grammars.values(), self.workers.budget, is_idle=may_idle and len(grammars) == len(chunks))
        return {sequence for sequence, grammar in grammars.items() if not grammar.poll()}

    def sample(self, chunks: list[Chunk], logits: Tensor) -> Draw:
        """Choose tokens without waiting for the device. `logits` has the sampled rows of chunks that are not late."""
        work: list[Work] = []
        rows: list[State] = []
        indices: list[int] = []
        for chunk in chunks:
            state, generated = self._states[chunk.sequence], chunk.sequence.generated
            work.append(Work(len(rows), chunk, state))
            rows += [state] * chunk.samples
            indices += range(generated, generated + chunk.samples)

        # On a GPU, all of this runs on the host while the device is still in the forward pass.
        masks, masked = self._masks(work, len(rows))
        choice = stack_rows([row.row for row in rows], indices, self._ops.device, masks)
        logits = logits.contiguous()
        restored = [index for index, row in enumerate(rows) if row.restored]
        if restored:
            raw_rows = upload(np.array(restored), logits.device)
            raw = logits.index_select(0, raw_rows)
        self._adjust(logits, work)
        ids = self._ops.sample(logits, choice)
        if restored:
            logits = raw if len(restored) == len(rows) else logits.index_copy_(0, raw_rows, raw)
        return Draw(work, masked, Scores(self._ops, logits, ids, [row.top_n for row in rows]))

    def _adjust(self, logits: Tensor, work: list[Work]) -> None:
        if watermarked := [(first, chunk) for first, chunk, state in work if state.watermarked]:
            add_watermarks(logits, watermarked)
        if tallied := [(first, chunk, state.tally) for first, chunk, state in work if state.tally]:
            self._ops.adjust(logits, self._penalties.adjustments(tallied, len(logits)))

    def _masks(self, work: list[Work], rows: int) -> tuple[Mask | None, dict[Sequence, Masked]]:
        masks, masked = None, {}
        for first, chunk, state in work:
            if state.constraint is not None and not chunk.sequence.finish:
                if masks is None:
                    masks = np.full((rows, mask_words(self._vocabulary)), -1, np.int32)
                masked[chunk.sequence] = state.constraint.fill(masks[first : first + chunk.samples], chunk.drafts)
        return masks, masked
