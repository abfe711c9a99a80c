"""Choosing tokens, accepting drafts and ending sequences."""

import math
from concurrent import futures
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.ops.interface import Ops
from shardline_shard.sampling.constraint import Constraint, mask_words
from shardline_shard.sampling.grammar import GrammarCompiler, GrammarError, Mask
from shardline_shard.sampling.logprobs import Scores
from shardline_shard.sampling.penalties import needs_processing, process
from shardline_shard.sampling.rows import Knobs, knobs_of, make_choice

NOT_FINITE = "the model's logits are not finite; its weights or its adapter may be broken, or need another --dtype"


@dataclass(slots=True)
class State:
    """What the sampler keeps of a sequence. All of it follows from the admit message and the tokens."""

    knobs: Knobs
    processed: bool
    raw: bool
    top_n: int
    eos: frozenset[int]
    constraint: Constraint | None
    forced: list[bool] = field(default_factory=list)
    """For each row of this step that has a mask, whether the mask left nothing but the end."""


@dataclass(frozen=True, slots=True)
class Draw:
    """One step's samples, which may still be on the device."""

    work: list[tuple[int, Chunk, State]]
    """Each chunk with the index of its first row."""
    scores: Scores

    def accept(self) -> list[list[Sample]]:
        """Extend each sequence by its tokens of this step, and return them."""
        samples = self.scores.samples()
        return [accept(chunk, state, samples[first : first + chunk.samples]) for first, chunk, state in self.work]


class Sampler:
    def __init__(self, ops: Ops, vocabulary: int, tokenizer_path: str) -> None:
        self._ops, self._vocabulary = ops, vocabulary
        self._compiler = GrammarCompiler(tokenizer_path, vocabulary)
        self._states: dict[Sequence, State] = {}
        self._compiling: set[Sequence] = set()

    def admit(self, sequence: Sequence) -> None:
        admit = sequence.admit
        constraint = None
        if Constraint.applies_to(sequence):
            constraint = Constraint(sequence, self._compiler, self._vocabulary)
            if constraint.compiling is not None:
                self._compiling.add(sequence)
        self._states[sequence] = State(
            knobs=knobs_of(admit.sampling),
            processed=needs_processing(admit.sampling),
            raw=admit.scoring.raw,
            top_n=admit.scoring.top_n_tokens,
            eos=frozenset(() if admit.limits.ignore_eos else admit.limits.eos_token_ids),
            constraint=constraint,
        )

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self._compiling.discard(sequence)

    def waiting(self, patience: float) -> set[Sequence]:
        """Return the sequences whose grammars are not compiled yet, after up to `patience` seconds for one of them."""
        if self._compiling:
            jobs = {
                constraint.compiling: sequence
                for sequence in self._compiling
                if (constraint := self._states[sequence].constraint) and constraint.compiling
            }
            for job in futures.wait(jobs, patience, futures.FIRST_COMPLETED).done:
                self._compiling.remove(jobs[job])
                if error := job.exception():
                    jobs[job].fail(f"the grammar cannot be used: {error}")
        return self._compiling

    def trim(self, sequence: Sequence, drafts: list[int]) -> list[int]:
        constraint = self._states[sequence].constraint
        return drafts if constraint is None else constraint.trim(drafts)

    def sample(self, chunks: list[Chunk], logits: Tensor) -> Draw:
        """Choose tokens without waiting for the device. `logits` has the chunks' sampled rows."""
        states = [self._states[chunk.sequence] for chunk in chunks]
        rows: list[State] = []
        indices: list[int] = []
        first_rows = []
        for chunk, state in zip(chunks, states, strict=True):
            first_rows.append(len(rows))
            rows += [state] * chunk.samples
            generated = chunk.sequence.generated
            indices += range(generated, generated + chunk.samples)
        work = list(zip(first_rows, chunks, states, strict=True))

        # On a GPU, all of this runs on the host while the device is still in the forward pass.
        choice = make_choice([row.knobs for row in rows], indices, self._ops.device, self._masks(work, len(rows)))
        logits = logits.contiguous()
        raw_rows = [row.raw for row in rows]
        raw = logits.clone() if any(raw_rows) else None
        if processed := [(first, chunk) for first, chunk, state in work if state.processed]:
            process(logits, processed)
        ids = self._ops.sample(logits, choice)
        if raw is not None:
            mixed = not all(raw_rows)
            logits = torch.where(upload(np.array(raw_rows), raw.device)[:, None], raw, logits) if mixed else raw
        return Draw(work, Scores(self._ops, logits, ids, [row.top_n for row in rows]))

    def _masks(self, work: list[tuple[int, Chunk, State]], rows: int) -> Mask | None:
        masks = None
        for first, chunk, state in work:
            if state.constraint is None or chunk.sequence.finish:
                continue
            if masks is None:
                masks = np.full((rows, mask_words(self._vocabulary)), -1, np.int32)
            own = masks[first : first + chunk.samples]
            try:
                state.forced = state.constraint.fill(own, chunk.sequence.generated, chunk.drafts)
            except GrammarError as error:
                own[:], state.forced = -1, []
                chunk.sequence.fail(f"the grammar is too complex to go on: {error}")
        return masks


def accept(chunk: Chunk, state: State, samples: list[Sample]) -> list[Sample]:
    """Append the samples that stand to the sequence, and return them.

    Row i was computed as if `drafts[:i]` had been emitted, so it stands only while they were. With no drafts this
    is ordinary decoding, which is why limits and EOS cannot behave differently under speculation.
    """
    sequence, constraint = chunk.sequence, state.constraint
    accepted: list[Sample] = []
    if sequence.finish:  # in the step that this one ran ahead of, or because its prompt scores or its mask failed
        return accepted
    for index, sample in enumerate(samples if constraint is None else samples[: len(state.forced)]):
        forced = constraint is not None and state.forced[index]
        if forced and not sequence.admit.limits.eos_token_ids:
            sequence.finish = pb.FINISH_REASON_EOS_TOKEN
            break
        if forced:
            sample = Sample(sample.id, 0.0, [sample.id][: state.top_n], [0.0][: state.top_n])
        if not math.isfinite(sample.logprob):
            sequence.fail(NOT_FINITE)
            break
        accepted.append(sample)
        sequence.tokens.append(sample.id)
        if sequence.room == 0:
            sequence.finish = pb.FINISH_REASON_LENGTH
        elif forced or sample.id in state.eos:
            sequence.finish = pb.FINISH_REASON_EOS_TOKEN
        if sequence.finish or index == len(chunk.drafts) or sample.id != chunk.drafts[index]:
            break
    if constraint is not None and not sequence.finish:
        constraint.advance([sample.id for sample in accepted])
    return accepted
