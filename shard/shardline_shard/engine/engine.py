"""One step, for every model: apply the deltas, encode, fill the grants, run the model, sample, accept."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.acceptance import NOT_FINITE, Unread, accept, accept_on_device, accept_prompt
from shardline_shard.engine.broadcast import Grants, share_chunks, share_futures
from shardline_shard.engine.encoding import Encoders
from shardline_shard.engine.filling import fill, rest_of, spare_rows
from shardline_shard.engine.handoff import Rows, receive_results, receive_rows, send_rows
from shardline_shard.engine.held import HeldRows, SampledRows
from shardline_shard.engine.routes import PendingRoutes
from shardline_shard.engine.step import Reply, Step
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.generation import Sample, SequenceOutput
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.staging import embeddings_of
from shardline_shard.execution.transfer import Download, upload
from shardline_shard.offload.offloader import Offloader
from shardline_shard.ops.device import has_queue
from shardline_shard.parallel import Group
from shardline_shard.sampling.logprobs import score_prompt
from shardline_shard.sampling.pooler import pool
from shardline_shard.sampling.sampler import Sampler
from shardline_shard.speculation.drafter import Drafter


class Engine:
    """Every rank runs one. Rank 0 also has the sampler and the drafter, and decides which rows all of them run.

    A step is `launch`, `sample` and `finish`, and only the last waits for its forward pass. That pass needs only the
    previous step's tokens and how many of its drafts they accept. So it can be launched before that step is finished,
    and read those `Futures` on the device. Penalties, grammar masks and lookups need the tokens on the host.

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
        return step.reply.to_response()

    def may_run_ahead(self, step: Step) -> bool:
        """Whether the next step may be launched before this one, which is sampled, is finished."""
        return step.draw is not None and not (self.drafter is not None and self.drafter.needs_tokens)

    @torch.no_grad()
    def launch(self, request: pb.StepRequest, ahead_of: Step | None = None) -> Step:
        """Apply the request, build its chunks, and start the forward pass. Then start the logits, or pass the rows on.

        `ahead_of` is the previous step if it is sampled and not finished, which happens only when steps overlap.
        """
        reply, pipeline = Reply(request.step, time.perf_counter_ns()), self.group.pipeline
        step, grants = Step(reply, request.repeats), self._apply(request)
        if self.sampler is not None:
            reply.outputs = {sequence: SequenceOutput(sequence.request_id) for sequence, _ in grants}
        if pipeline.is_first:
            self.encoders.advance(grants, request.encoder_rows)
            rows = self._choose_rows(step, grants, ahead_of, self.drafter)
        else:
            rows = receive_rows(pipeline, grants, self.runner.ops.device)
        self._run(step, grants, rows)
        reply.launched_ns = step.launched_ns
        return step

    @torch.no_grad()
    def repeat(self, last: Step, ahead_of: Step | None = None) -> Step:
        """Launch a further step of the same request, in `last.rest`. It has no drafts."""
        step = Step(last.reply, last.repeats - 1)
        self._run(step, last.rest, self._choose_rows(step, last.rest, ahead_of, drafter=None))
        return step

    def _choose_rows(self, step: Step, grants: Grants, ahead_of: Step | None, drafter: Drafter | None) -> Rows:
        """Return the rows that rank 0 chooses. The host has not read the tokens of `ahead_of`."""
        device, sampler, futures = self.runner.ops.device, self.sampler, Futures()
        chunks: list[Chunk] = []
        if sampler is not None:
            unread: dict[Sequence, Unread] = {}
            if ahead_of is not None and ahead_of.draw is not None:
                ahead_of.overlapped = True
                step.follows_drafts = ahead_of.draw.has_drafts
                unread = accept_on_device(ahead_of.draw, futures)
            chunks = fill(grants, unread)
            if drafter is not None and drafter.may_propose(chunks, is_ahead=bool(unread)):
                granted = {sequence: max_rows for sequence, max_rows in grants if sampler.takes_drafts(sequence)}
                spare = [spare_rows(chunk, granted.get(chunk.sequence, 0)) for chunk in chunks]
                step.drafting = drafter.propose(chunks, spare, futures)
            if futures and (step.follows_drafts or step.drafting is not None):
                step.futures = Download(futures.values)
                # Later stages get token ids from the host. A CPU has them at once, and can then start on their masks.
                if not unread and (self.group.pipeline.stages > 1 or not has_queue(device)):
                    self._resolve(step, chunks)
                    futures = Futures()
            sampler.start_masks(chunk for chunk in chunks if chunk.is_known)
        if self.group.size > 1:
            chunks = share_chunks(self.group, grants, chunks)
            futures = share_futures(self.group, device, chunks, futures)
        return Rows(chunks, embeddings_of(chunks, device), futures=futures)

    def _run(self, step: Step, grants: Grants, rows: Rows) -> None:
        pipeline = self.group.pipeline
        step.launched_ns = time.perf_counter_ns()
        if rows.chunks:
            self._forward(rows)
        self._note_progress(step)
        if step.repeats:
            step.rest = rest_of(grants, rows.chunks)
        if pipeline.stages == 1:
            self._read_results(step, rows)
        else:
            send_rows(pipeline, grants, rows)
            step.sent = rows.chunks
            if pipeline.is_first:
                self._in_pipeline += 1

    @staticmethod
    def _note_progress(step: Step) -> None:
        """Not left to `finish`, since the next launch may come first."""
        for sequence, output in step.reply.outputs.items():
            output.computed = sequence.computed
            output.encoding = sequence.encoding

    @staticmethod
    def _resolve(step: Step, chunks: list[Chunk]) -> None:
        """Wait for the step's futures. They are ahead of its forward pass in the device's queue."""
        assert step.futures is not None
        started = time.perf_counter()
        (values,) = step.futures.result()
        if step.drafting is not None:
            step.drafting.device_seconds = time.perf_counter() - started
        step.futures = None
        for chunk in chunks:
            chunk.resolve(values)

    @torch.no_grad()
    def sample(self, step: Step) -> None:
        """Start sampling the step's logits. Call only once the previous step is finished.

        A sequence whose grammar mask is late has its logits held back, and is sampled in a later step.
        """
        if step.futures is not None:
            self._resolve(step, step.chunks)
        if step.follows_drafts:
            self._note_progress(step)
        if self.sampler is not None:
            outputs = step.reply.outputs
            due = step.chunks + self._held.chunks(outputs)
            unfinished = [sequence for sequence in outputs if not sequence.finish]
            late = self.sampler.late(due, may_idle=len(unfinished) <= len(due) and not self._in_pipeline)
            if late or len(due) > len(step.chunks):
                self._exchange_rows(step, late)
            if step.logits is not None:
                step.draw = self.sampler.sample(step.chunks, step.logits)
        step.logits = None

    @torch.no_grad()
    def finish(self, step: Step) -> None:
        """Wait for the sampled tokens, accept or reject the drafts, and add to the reply."""
        outputs = step.reply.outputs
        if step.draw is not None and step.hidden is not None:
            accepted = list(map(accept, step.chunks, step.draw.read()))
            for chunk, samples in zip(step.chunks, accepted, strict=True):
                self._record(outputs[chunk.sequence], chunk, samples)
            if self.drafter is not None:
                seconds = (time.perf_counter_ns() - max(step.launched_ns, self._finished_ns)) / 1e9
                self.drafter.record_times(step.decode_rows, seconds, step.drafting)
                self.drafter.observe(step.chunks, accepted, step.hidden)
                if step.overlapped:
                    self.drafter.review(step.chunks)
        if step.routes is not None:
            step.routes.write(outputs)
        step.reply.finished_ns = self._finished_ns = time.perf_counter_ns()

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

    def _forward(self, rows: Rows) -> None:
        """Run this rank's layers, and advance each sequence's `computed`."""
        runner = self.runner
        if rows.hidden is not None:
            runner.set_residual(rows.hidden)
        rows.hidden = runner.forward(rows.chunks, rows.embeddings, rows.futures)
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
        for sequence, output in step.reply.outputs.items():  # now, since the next launch may come before `finish`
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
                self._pool(step.reply.outputs[sequence], sequence, hidden[first:end])
            if chunk.scored:
                prefill = score_prompt(self.runner, chunk, hidden[first:end], self.sampler is not None)
                if not all(math.isfinite(sample.logprob) for sample in prefill):
                    sequence.fail(NOT_FINITE)
                elif prefill:
                    step.reply.outputs[sequence].prefill = prefill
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
        ready = self._held.exchange(fresh, late, step.reply.outputs)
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
        sequence = chunk.sequence
        output.samples += samples
        output.finish = sequence.finish
        if chunk.drafts and samples:
            # All but the last sample equalled their drafts, so their rows are in the cache.
            sequence.computed += len(samples) - 1
            output.computed += len(samples) - 1
            output.drafts_proposed = len(chunk.drafts)
            output.drafts_accepted = sum(s.id == draft for s, draft in zip(samples, chunk.drafts, strict=False))
        if sequence.finish and samples:  # A row that was launched after its last token does not count.
            output.computed = sequence.computed = len(sequence.tokens) - 1
