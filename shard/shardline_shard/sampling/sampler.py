"""Samples a token for each row of logits. The engine then accepts or rejects drafts, and finishes sequences."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.constraint import Constraint, Masked
from shardline_shard.sampling.grammar import Grammar, MaskWorkers, await_masks
from shardline_shard.sampling.logprobs import PendingLogprobs, ReportedLogits
from shardline_shard.sampling.mask_buffer import MaskBuffer
from shardline_shard.sampling.processors import LogitsProcessor, build_processors
from shardline_shard.sampling.rows import ChunkRows, pack_row, stack_rows


@dataclass(frozen=True, slots=True)
class SamplerState:
    """What the sampler keeps for a sequence. All of it can be rebuilt from the admit message and the tokens."""

    row: bytes
    temperature: float
    processors: list[LogitsProcessor]
    """Those that apply to this sequence."""
    constraint: Constraint | None
    top_n: int
    needs_raw_logits: bool
    """Its logprobs come from the model's own logits, which sampling would overwrite."""
    reports_logits: bool


Work = tuple[int, Chunk, SamplerState]
"""The row at which a chunk begins in the step's logits, the chunk, and its sequence's state."""


@dataclass(slots=True)
class Drawn:
    """One chunk's samples: the first, and one for each draft that could be accepted."""

    samples: list[Sample]
    closed: bool
    """The constraint allowed only EOS for the last sample."""
    error: str


@dataclass(frozen=True, slots=True)
class Draw:
    """One step's samples, which may still be on the device."""

    work: list[Work]
    masked: dict[Sequence, Masked]
    scores: PendingLogprobs

    @property
    def has_drafts(self) -> bool:
        return len(self.scores.ids) > len(self.work)

    def rows_of(self, chunk: Chunk) -> int:
        """How many of a chunk's samples count. A constraint leaves out those after a draft that it forbids."""
        masked = self.masked.get(chunk.sequence)
        return chunk.samples if masked is None else masked.rows

    def read(self) -> list[Drawn]:
        """Wait for the device, and return each chunk's samples."""
        samples = self.scores.samples()
        drawn = []
        for first_row, chunk, state in self.work:
            masked = self.masked.get(chunk.sequence)
            if masked is None:
                drawn.append(Drawn(samples[first_row : first_row + chunk.samples], False, ""))
                continue
            own = samples[first_row : first_row + masked.rows]
            if masked.closed:  # The EOS was forced, so its logprob is 0 and it is its only alternative.
                eos = own[-1].id
                own[-1] = Sample(eos, 0.0, [eos][: state.top_n], [0.0][: state.top_n])
            drawn.append(Drawn(own, masked.closed, masked.error))
        return drawn


class Sampler:
    def __init__(self, ops: Ops, vocabulary: int, tokenizer_path: str) -> None:
        self._ops, self._vocabulary = ops, vocabulary
        self.workers = MaskWorkers(tokenizer_path, vocabulary)
        self._processors = build_processors(ops, vocabulary)
        self._mask_buffer = MaskBuffer(vocabulary, ops.device)
        self._states: dict[Sequence, SamplerState] = {}
        self._grammars: dict[Sequence, Grammar] = {}

    def admit(self, sequence: Sequence) -> None:
        sampling, scoring = sequence.admit.sampling, sequence.admit.scoring
        processors = [processor for processor in self._processors if processor.admit(sequence)]
        constraint = None
        if Constraint.applies_to(sequence):
            constraint = Constraint(sequence, self.workers, self._vocabulary)
            if constraint.grammar is not None:
                self._grammars[sequence] = constraint.grammar
        changes_logits = bool(sampling.temperature or processors or constraint)
        self._states[sequence] = SamplerState(
            row=pack_row(sampling),
            temperature=sampling.temperature,
            processors=processors,
            constraint=constraint,
            top_n=scoring.top_n_tokens,
            needs_raw_logits=scoring.raw and changes_logits,
            reports_logits=scoring.logits,
        )

    def release(self, sequence: Sequence) -> None:
        state = self._states.pop(sequence, None)
        if state is not None:
            for processor in state.processors:
                processor.release(sequence)
        grammar = self._grammars.pop(sequence, None)
        if grammar is not None:
            grammar.close()

    def takes_drafts(self, sequence: Sequence) -> bool:
        return sequence not in self._grammars or self._grammars[sequence].takes_drafts

    def start_masks(self, chunks: Iterable[Chunk]) -> None:
        """Ask the grammar workers for these chunks' masks. The chunks' tokens must all be on the host."""
        if not self._grammars:
            return
        for chunk in chunks:
            if chunk.samples and chunk.sequence in self._grammars:
                self._grammars[chunk.sequence].ask(chunk.drafts)

    def late(self, chunks: list[Chunk], may_idle: bool) -> set[Sequence]:
        """Return the sequences whose masks have not come after a short wait, which is longer if the step `may_idle`."""
        if not self._grammars:
            return set()
        self.workers.watch()
        unfinished = [chunk for chunk in chunks if not chunk.sequence.finish]
        self.start_masks(unfinished)
        sequences = (chunk.sequence for chunk in unfinished)
        grammars = {sequence: self._grammars[sequence] for sequence in sequences if sequence in self._grammars}
        await_masks(grammars.values(), self.workers.budget, is_idle=may_idle and len(grammars) == len(chunks))
        return {sequence for sequence, grammar in grammars.items() if not grammar.poll()}

    def sample(self, chunks: list[Chunk], logits: Tensor) -> Draw:
        """Choose tokens without waiting for the device. `logits` has the sampled rows of chunks that are not late."""
        work: list[Work] = []
        rows: list[SamplerState] = []
        indices: list[int] = []
        for chunk in chunks:
            state, generated = self._states[chunk.sequence], chunk.sequence.generated
            work.append((len(rows), chunk, state))
            rows.append(state)
            indices.append(generated)
            if chunk.samples > 1:
                rows += [state] * (chunk.samples - 1)
                indices += range(generated + 1, generated + chunk.samples)

        # On a GPU, all of this runs on the host while the device is still in the forward pass.
        masks, masked = self._masks(work, len(rows))
        choice = stack_rows([row.row for row in rows], indices, self._ops.device, masks)
        logits = logits.contiguous()
        raw_indices = [index for index, row in enumerate(rows) if row.needs_raw_logits]
        if raw_indices:
            raw_rows = upload(np.array(raw_indices), logits.device)
            raw_logits = logits.index_select(0, raw_rows)
        reported = self._copy_reported(logits, rows, raw=True)
        self._process(logits, work, choice.allowed)
        reported += self._copy_reported(logits, rows, raw=False)
        ids = self._ops.sample(logits, choice)
        if len(raw_indices) == len(rows):
            logits = raw_logits
        elif raw_indices:
            logits.index_copy_(0, raw_rows, raw_logits)
        return Draw(work, masked, PendingLogprobs(self._ops, logits, ids, [row.top_n for row in rows], reported))

    @staticmethod
    def _copy_reported(logits: Tensor, rows: list[SamplerState], raw: bool) -> list[ReportedLogits]:
        """Copy the logits that are to be reported, raw or processed, since sampling shifts them."""
        temperatures = {}
        for index, state in enumerate(rows):
            if state.reports_logits and state.needs_raw_logits == raw:
                is_divided = state.temperature and not raw
                temperatures[index] = state.temperature if is_divided else 1.0
        if not temperatures:
            return []
        return [ReportedLogits.of(logits, temperatures)]

    def _process(self, logits: Tensor, work: list[Work], allowed: Tensor | None) -> None:
        selected: dict[LogitsProcessor, list[ChunkRows]] = {processor: [] for processor in self._processors}
        for first_row, chunk, state in work:
            if state.processors:
                rows = ChunkRows(first_row, chunk)
                for processor in state.processors:
                    selected[processor].append(rows)
        for processor, chunks in selected.items():
            if chunks:
                processor.apply(logits, chunks, allowed)

    def _masks(self, work: list[Work], rows: int) -> tuple[Tensor | None, dict[Sequence, Masked]]:
        """Return `SamplingRows.allowed`, and what each constraint made of its rows."""
        masks, masked = None, {}
        for first, chunk, state in work:
            if state.constraint is not None and not chunk.sequence.finish:
                if masks is None:
                    masks = self._mask_buffer.allow_all(rows)
                masked[chunk.sequence] = state.constraint.fill(masks[first : first + chunk.samples], chunk.drafts)
        if masks is None:
            return None, masked
        return self._mask_buffer.upload(rows), masked
