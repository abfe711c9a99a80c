"""One step, for every model: apply the deltas, encode, fill the grants, run the model, sample, accept."""

import math
import time
from array import array
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.acceptance import NOT_FINITE, accept, accept_prompt
from shardline_shard.engine.broadcast import Grants, share_chunks, share_unread_ids
from shardline_shard.engine.encoding import Encoders
from shardline_shard.engine.handoff import Rows, receive_results, receive_rows, send_rows
from shardline_shard.engine.held import HeldRows, SampledRows
from shardline_shard.engine.routes import PendingRoutes
from shardline_shard.execution.generation import Sample, SequenceOutput, add_generation
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import ON_DEVICE, Chunk, Sequence
from shardline_shard.execution.staging import embeddings_of
from shardline_shard.execution.transfer import upload
from shardline_shard.offload.offloader import Offloader
from shardline_shard.parallel import Group
from shardline_shard.sampling.logprobs import score_prompt
from shardline_shard.sampling.pooler import pool
from shardline_shard.sampling.sampler import Draw, Sampler
from shardline_shard.speculation.drafter import Drafter


@dataclass(slots=True)
class Step:
    """What one step carries from `Engine.launch` through `sample` and `finish` to its reply."""

    number: int
    started_ns: int
    outputs: dict[Sequence, SequenceOutput]
    sent: list[Chunk] = field(default_factory=list)
    """All its chunks, while they are in later pipeline stages."""
    chunks: list[Chunk] = field(default_factory=list)
    """The chunks that sample a token."""
    hidden: Tensor | None = None
    logits: Tensor | None = None
    """One row of `hidden` and of `logits` for each sample."""
    draw: Draw | None = None
    """The sampled tokens, which may still be on the device."""
    routes: PendingRoutes | None = None
    decode_rows: int = 0
    """The step's rows if all of them are sampled, as in a pure decode step; else 0."""
    overlapped: bool = False
    """Whether the next step was launched before this one's tokens were read."""
    launched_ns: int = 0
    finished_ns: int = 0

    def to_response(self) -> pb.StepResponse:
        response = pb.StepResponse(
            step=self.number,
            forward_ns=self.finished_ns - self.launched_ns,
            total_ns=self.finished_ns - self.started_ns,
        )
        for output in self.outputs.values():
            add_generation(response, output)
        return response


class Engine:
    """Every rank runs one. Rank 0 also has the sampler and the drafter, and decides which rows all of them run.

    A step is `launch`, `sample` and `finish`, and only the last waits for the device. A forward pass needs only the
    token ids of the previous step, so it can be launched before that step is finished, and read them on the device.
    Penalties, grammar masks and drafts need those ids on the host.

    With several pipeline stages, `launch` runs this stage's layers and passes the rows on. They come back to the first
    stage, whose `complete` waits for them and computes the logits. Other steps are launched meanwhile.
    """

    def __init__(self, runner: Runner, group: Group, sampler: Sampler | None, drafter: Drafter | None = None) -> None:
        self.runner, self.group, self.drafter = runner, group, drafter
        self.sampler = sampler
        self.offloader: Offloader | None = None
        self._sequences: dict[int, Sequence] = {}
        self.encoders = Encoders(runner)
        self._held = HeldRows()
        self._finished_ns = 0
        self._in_pipeline = 0
        """The steps that the first stage has passed on, and not taken back yet."""

    def step(self, request: pb.StepRequest) -> pb.StepResponse:
        return self.complete(self.launch(request))

    def complete(self, step: Step) -> pb.StepResponse:
        """Take the oldest step that was launched to its reply."""
        if self._in_pipeline:
            self._take_back(step)
        self.sample(step)
        self.finish(step)
        return step.to_response()

    def may_run_ahead(self, step: Step) -> bool:
        """Whether the next step may be launched before this one, which is sampled, is finished."""
        if step.draw is None:
            return False
        if self.drafter is None:
            return True
        return not self.drafter.wanted and not any(chunk.drafts for chunk in step.chunks)

    @torch.no_grad()
    def launch(self, request: pb.StepRequest, ahead_of: Step | None = None) -> Step:
        """Apply the request, build its chunks, and start the forward pass. Then start the logits, or pass the rows on.

        `ahead_of` is the previous step if it is sampled and not finished, which happens only when steps overlap.
        """
        step, pipeline = Step(request.step, time.perf_counter_ns(), {}), self.group.pipeline
        grants = self._apply(request)
        carried = None
        if pipeline.is_first:
            self.encoders.advance(grants, request.encoder_rows)
            rows, carried = self._choose_rows(step, grants, ahead_of)
        else:
            rows = receive_rows(pipeline, grants, self.runner.ops.device)
        step.launched_ns = time.perf_counter_ns()
        if rows.chunks:
            self._forward(rows, carried)
        if ahead_of is not None:
            ahead_of.overlapped = True
        for sequence, output in step.outputs.items():  # now, since the next launch may come before `finish`
            output.computed = sequence.computed
            output.encoding = sequence.encoding
        if pipeline.stages == 1:
            self._read_results(step, rows)
        else:
            send_rows(pipeline, grants, rows)
            step.sent = rows.chunks
            if pipeline.is_first:
                self._in_pipeline += 1
        return step

    def _choose_rows(self, step: Step, grants: Grants, ahead_of: Step | None) -> tuple[Rows, Tensor | None]:
        """Return the rows that rank 0 chooses, and those of their token ids that are still on the device.

        The host has not read the tokens of `ahead_of`. `unread` maps each of its sequences to its token's row there.
        """
        device = self.runner.ops.device
        unread: dict[Sequence, int] = {}
        sampled_ids = None
        if ahead_of is not None and ahead_of.draw is not None:
            # Without drafts, the step before has one sampled row for each of its chunks.
            unread = {chunk.sequence: row for row, chunk in enumerate(ahead_of.chunks)}
            sampled_ids = ahead_of.draw.scores.ids
        chunks = []
        if self.sampler is not None:
            step.outputs = {sequence: SequenceOutput(sequence.request_id) for sequence, _ in grants}
            chunks = self._fill(grants, unread, self.sampler)
            self.sampler.start_masks(chunk for chunk in chunks if chunk.sequence not in unread)
        if self.group.size > 1:
            chunks = share_chunks(self.group, grants, chunks)
        carried = share_unread_ids(self.group, device, chunks, unread, sampled_ids)
        return Rows(chunks, embeddings_of(chunks, device)), carried

    @torch.no_grad()
    def sample(self, step: Step) -> None:
        """Start sampling the step's logits. Call only once the previous step is finished.

        A sequence whose grammar mask is late has its logits held back, and is sampled in a later step.
        """
        if self.sampler is not None:
            due = step.chunks + self._held.chunks(step.outputs)
            unfinished = [sequence for sequence in step.outputs if not sequence.finish]
            late = self.sampler.late(due, may_idle=len(unfinished) <= len(due) and not self._in_pipeline)
            if late or len(due) > len(step.chunks):
                self._exchange_rows(step, late)
            if step.logits is not None:
                step.draw = self.sampler.sample(step.chunks, step.logits)
        step.logits = None

    @torch.no_grad()
    def finish(self, step: Step) -> None:
        """Wait for the sampled tokens, accept or reject the drafts, and fill in the step's outputs."""
        if step.draw is not None and step.hidden is not None:
            accepted = list(map(accept, step.chunks, step.draw.read()))
            for chunk, samples in zip(step.chunks, accepted, strict=True):
                self._record(step.outputs[chunk.sequence], chunk, samples)
            if self.drafter is not None:
                seconds = (time.perf_counter_ns() - max(step.launched_ns, self._finished_ns)) / 1e9
                self.drafter.observe(step.chunks, accepted, step.hidden, step.decode_rows, seconds)
                if step.overlapped:
                    self.drafter.review(step.chunks)
        if step.routes is not None:
            step.routes.write(step.outputs)
        step.outputs = {sequence: output for sequence, output in step.outputs.items() if not sequence.reported}
        for sequence, output in step.outputs.items():
            if output.finish:
                output.error = sequence.error
                sequence.reported = True
        step.finished_ns = self._finished_ns = time.perf_counter_ns()

    def release_all(self) -> None:
        """Forget every sequence, at the end of a stream. The cache keeps its contents."""
        for request_id in list(self._sequences):
            self._release(request_id)

    def _release(self, request_id: int) -> None:
        sequence = self._sequences.pop(request_id)
        sequence.released = True
        self.encoders.release(sequence)
        self._held.drop(sequence)
        if self.sampler is not None:
            self.sampler.release(sequence)

    def _apply(self, request: pb.StepRequest) -> Grants:
        """Release, admit and extend sequences, and return the grants. Every rank does the same here."""
        cache = self.runner.cache
        if self.offloader is not None and request.HasField("save"):
            self.offloader.save(request.save)
        for request_id in request.release:
            self._release(request_id)
        for blocks in request.discard:
            cache.discard(blocks)
        if self.offloader is not None and request.HasField("load"):
            self.offloader.load(request.load)
        for admit in request.admit:
            # A copy, or the sequence would keep the whole request alive, with the images of others.
            sequence = self._sequences[admit.request_id] = Sequence(pb.Admit.FromString(admit.SerializeToString()))
            sequence.check(self.runner.model.spec)
            cache.open(sequence)
            if admit.parent_id:
                self.runner.model.inherit(sequence.memo, self._sequences[admit.parent_id].memo)
            if sequence.finish:
                continue
            if sequence.encoding and self.group.pipeline.is_first:
                self.encoders.start(sequence)
            if self.sampler is not None:
                self.sampler.admit(sequence)
        grants = []
        for grant in request.grants:
            sequence = self._sequences[grant.request_id]
            cache.extend(sequence, grant)
            grants.append((sequence, grant.max_rows))
        return grants

    def _fill(self, grants: Grants, unread: dict[Sequence, int], sampler: Sampler) -> list[Chunk]:
        """Fill each grant with tokens that are not computed yet, then with drafts."""
        chunks, spare_rows = [], []
        for sequence, max_rows in grants:
            if sequence.finish or sequence.encoding:
                continue
            start = sequence.computed
            if sequence in unread:
                if sequence.room > 1:  # If the unread token is EOS after all, the row is wasted.
                    chunks.append(Chunk(sequence, start, array("i", [ON_DEVICE]), samples=1))
                continue
            length, limit = len(sequence.tokens), start + max_rows
            stop = sequence.last_stop(min(limit, length))
            if stop <= start:
                continue
            samples = 1 if stop == length and sequence.room > 0 else 0
            chunks.append(sequence.chunk(start, sequence.tokens[start:stop], samples))
            if sequence.snapshots:
                # Accepted drafts enter a recurrent state a step late, so drafts must end before a snapshot's last row.
                limit = min(limit, sequence.snapshots[0].length - 1)
            if samples and sampler.takes_drafts(sequence):
                spare_rows.append(max(limit - stop, 0))
            else:
                spare_rows.append(0)
        if self.drafter is not None and not unread:
            for chunk, drafts in self.drafter.propose(chunks, spare_rows):
                chunk.add_drafts(drafts)
        return chunks

    def _forward(self, rows: Rows, carried: Tensor | None) -> None:
        """Run this rank's layers, and advance each sequence's `computed`.

        `carried` has the previous step's token ids that are still on the device, as `Runner.forward` takes them.
        """
        runner = self.runner
        if rows.hidden is not None:
            runner.set_residual(rows.hidden)
        rows.hidden = runner.forward(rows.chunks, rows.embeddings, carried)
        if runner.routes is not None:
            rows.routes = runner.routes if rows.routes is None else rows.routes + runner.routes
        for chunk in rows.chunks:
            sequence = chunk.sequence
            if sequence.memo.error:
                sequence.fail(sequence.memo.error)
                continue
            sequence.computed = sequence.settled = chunk.certain
            if sequence.snapshots and sequence.snapshots[0].length == chunk.stop:
                runner.cache.take_snapshot(sequence)
            if sequence.embeddings is not None and chunk.stop >= sequence.prompt_length:
                self.encoders.release(sequence)

    @torch.no_grad()
    def _take_back(self, step: Step) -> None:
        """Wait until the last pipeline stage has run the step, and read its results."""
        rows = receive_results(self.group.pipeline, step.sent, self.runner.ops.device)
        self._in_pipeline -= 1
        if rows.hidden is not None:
            rows.hidden = self.runner.take_back(rows.chunks, rows.hidden)
        self._read_results(step, rows)

    def _read_results(self, step: Step, rows: Rows) -> None:
        """Use the rows that have been through all layers."""
        log = self.runner.model.routes
        if log is not None and rows.routes is not None and self.sampler is not None:
            step.routes = PendingRoutes(rows.chunks, rows.routes, log.dtype)
        if rows.hidden is not None:
            self._read_hidden(step, rows.chunks, rows.hidden)
        for sequence, output in step.outputs.items():  # now, since the next launch may come before `finish`
            output.finish = sequence.finish

    def _read_hidden(self, step: Step, chunks: list[Chunk], hidden: Tensor) -> None:
        """Pool, score prompts, and compute the logits of the rows that sample. `hidden` has the chunks' outputs."""
        sampled_rows: list[int] = []
        end = rows = 0
        for chunk in chunks:
            sequence = chunk.sequence
            first = end
            end += chunk.outputs
            if sequence.memo.error or sequence.released:
                continue
            if chunk.pooled and self.sampler is not None:
                self._pool(step.outputs[sequence], sequence, hidden[first:end])
            if chunk.scored:
                prefill = score_prompt(self.runner, chunk, hidden[first:end], self.sampler is not None)
                if not all(math.isfinite(sample.logprob) for sample in prefill):
                    sequence.fail(NOT_FINITE)
                elif prefill:
                    step.outputs[sequence].prefill = prefill
            rows += len(chunk.token_ids)
            if chunk.samples:
                step.chunks.append(chunk)
                sampled_rows += range(end - chunk.samples, end)
            else:
                accept_prompt(chunk)
        if sampled_rows:
            if len(sampled_rows) == rows:
                step.decode_rows = rows
            if len(sampled_rows) < end:
                hidden = hidden[upload(np.array(sampled_rows), self.runner.ops.device)]
            step.hidden = hidden
            runs = ((chunk.sequence.adapter_slot, chunk.samples) for chunk in step.chunks)
            step.logits = self.runner.adapter_rows.logits(hidden, runs)

    def _exchange_rows(self, step: Step, late: set[Sequence]) -> None:
        """Hold back the rows whose grammar masks are late, and take back the held rows whose masks have come."""
        fresh = None
        if step.hidden is not None and step.logits is not None:
            fresh = SampledRows(step.chunks, step.hidden, step.logits)
        ready = self._held.exchange(fresh, late, step.outputs)
        if ready is None:
            step.chunks, step.hidden, step.logits = [], None, None
        else:
            step.chunks, step.hidden, step.logits = ready
        step.decode_rows = 0  # Keep this step's time out of the drafter's cost model.

    def _pool(self, output: SequenceOutput, sequence: Sequence, states: Tensor) -> None:
        spec = self.runner.adapter_rows.pooling(sequence.adapter_slot)
        states = self.runner.adapter_rows.final_states(states, [(sequence.adapter_slot, len(states))])
        vector = pool(spec, states, skipped=sequence.prompt_length - len(states)).numpy()
        if np.isfinite(vector).all():
            output.vector = vector.astype("<f4").tobytes()
        else:
            sequence.fail("the model's vector is not finite. Try a wider --dtype")

    @staticmethod
    def _record(output: SequenceOutput, chunk: Chunk, samples: list[Sample]) -> None:
        output.samples, output.finish = samples, chunk.sequence.finish
        if chunk.drafts and samples:
            # All but the last sample equalled their drafts, so their rows are in the cache.
            output.computed = chunk.sequence.computed = output.computed + len(samples) - 1
            output.drafts_proposed = len(chunk.drafts)
            output.drafts_accepted = sum(s.id == draft for s, draft in zip(samples, chunk.drafts, strict=False))
