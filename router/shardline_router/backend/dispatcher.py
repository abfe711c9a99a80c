"""The step loop between the scheduler and the shards. It never waits for a client."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import TypeVar

from shardline_common.process.memory import available_memory
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.offload import OffloadCalls
from shardline_router.backend.shards import ShardFailure, Shards
from shardline_router.backend.suspects import Suspects
from shardline_router.backend.writer import Writer
from shardline_router.core.errors import GenerationFailed
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.scheduler import Plan, Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.tracing import Tracer

logger = logging.getLogger(__name__)

MEMORY_RESERVE = 0.15
"""The share of the memory available at the start that is kept free. The cache is sized to leave a little more."""
MEMORY_CHECK_SECONDS = 0.5
SAVE_CHECK_SECONDS = 0.02
KILLED_TWICE = "this request killed the shards twice; the server's log has the cause"

Reply = TypeVar("Reply")


class Dispatcher:
    """Sends the scheduler's steps to the shards, and hands the replies to the answers. The loop is `_run_steps`.

    A "stream" here is the gRPC stream of steps, and not a client's `Stream`. There is only one, unless `pause` or
    `recover` is used. The end of a stream preempts every running sequence. The router has all their tokens, so they go
    on in the next stream, on the same shards or on new ones.
    """

    def __init__(
        self, shards: Shards, scheduler: Scheduler, metrics: Metrics, tracer: Tracer | None, step_timeout: float
    ) -> None:
        self._shards = shards
        self._scheduler = scheduler
        self._metrics = metrics
        self._tracer = tracer
        self._step_timeout = step_timeout
        self._writers: dict[Sequence, Writer] = {}
        self.has_no_writers = asyncio.Event()
        self.has_no_writers.set()
        self._wake = asyncio.Event()
        self._busy_since = 0.0  # when the shards could begin the oldest step in flight
        self._after_step: deque[tuple[int, Callable[[], None]]] = deque()
        self._stopping = False
        self._paused = False  # No new stream begins.
        self._ending_stream = False  # No new step is planned.
        self._between_streams = asyncio.Event()
        self._between_streams.set()
        self._takes_calls = asyncio.Event()  # Clear after a failure, until no suspect is about to run.
        self._takes_calls.set()
        self._lost: ShardFailure | None = None  # A failure that `call` has met, and the loop has not yet.
        self._suspects = Suspects(scheduler)
        self.recover: Callable[[ShardFailure], Awaitable[None]] | None = None
        """If set, a failure of the shards only ends the stream. This must then call `use_shards`, or raise."""
        self.failure: str | None = None
        """Why the loop has ended, unless it was asked to."""

    @property
    def paused(self) -> bool:
        return self._paused

    @property
    def recovering(self) -> bool:
        """Whether new requests would wait: for new shards, or for the sequences of the fatal step to run alone."""
        return not self._takes_calls.is_set() or bool(self._suspects)

    async def call(self, rpc: Callable[[Shards], Awaitable[Reply]]) -> Reply:
        """Make a call beside the steps. If the shards are lost during it, repeat it once on the new ones."""
        for _ in range(2):
            await self._takes_calls.wait()
            if self.failure:
                raise GenerationFailed(self.failure)
            shards = self._shards
            try:
                return await rpc(shards)
            except ShardFailure as failure:
                if self.recover is None or self.failure:
                    raise GenerationFailed(str(failure)) from None
                if shards is self._shards and self._takes_calls.is_set():
                    self._takes_calls.clear()
                    self._lost = failure
                    self._wake.set()
        raise GenerationFailed(KILLED_TWICE)

    @property
    def writers(self) -> list[Writer]:
        """Those of the sequences that are running or queued."""
        return list(self._writers.values())

    def add(self, writers: Iterable[Writer]) -> None:
        for writer in writers:
            if self._suspects.is_known_killer(writer.sequence):
                writer.context.fail(GenerationFailed(KILLED_TWICE))
                continue
            self._writers[writer.sequence] = writer
            self._scheduler.add(writer.sequence)
            self.has_no_writers.clear()
        self._wake.set()

    def remove(self, writers: Iterable[Writer]) -> list[Writer]:
        """Stop those that have not ended yet, and return them. Added again, they go on as after a preemption."""
        removed = []
        for writer in writers:
            if writer.sequence in self._writers:
                self._forget(writer.sequence)
                self._wake.set()
                removed.append(writer)
            if writer.sequence.keep:
                self._scheduler.let_go(writer.sequence)
                self._wake.set()
        return removed

    def after_releases(self, callback: Callable[[], None]) -> None:
        """Call back once the shards have forgotten every sequence that has ended or been removed."""
        step = self._scheduler.last_release_step
        if step <= self._scheduler.confirmed or self.failure:
            callback()
        else:
            self._after_step.append((step, callback))

    async def save_prefixes(self) -> None:
        """Wait until the shards have been told to save every prefix that they should, unless the stream ends first."""
        while not self._scheduler.cache.offload.is_settled and not self._between_streams.is_set():
            await asyncio.sleep(SAVE_CHECK_SECONDS)

    def stop(self) -> None:
        """Let `run` return when there is nothing left to do."""
        self._stopping = True
        self._wake.set()

    async def pause(self) -> None:
        """End the stream once the steps in flight are answered, and begin none until `resume`. Requests queue."""
        self._paused = True
        if not self._between_streams.is_set():
            self._ending_stream = True
            self._wake.set()
            await self._between_streams.wait()
        await self._takes_calls.wait()

    def resume(self) -> None:
        self._paused = False
        self._wake.set()

    def use_shards(self, shards: Shards, capacity: ShardCapacity) -> None:
        """Run the next stream on these shards, with an empty prefix cache."""
        if not self._between_streams.is_set():
            raise RuntimeError("shards can be replaced only between streams")
        self._shards = shards
        self._scheduler.reset_cache(capacity)

    async def run(self) -> None:
        """Serve until stopped, or until the shards fail for good: then set `failure` and end every answer with it."""
        try:
            await self._run_streams()
        except ShardFailure as error:
            self._fail(str(error))
        except Exception:
            logger.exception("The step loop failed")
            self._fail("internal error in the router")
        finally:
            self._between_streams.set()
            self._takes_calls.set()

    async def _run_streams(self) -> None:
        memory_reserve = int(MEMORY_RESERVE * available_memory())
        while True:
            try:
                while self._paused:
                    if self._stopping:
                        return
                    self._open_for_calls()
                    await self._wait_for_change()
                await self._run_stream(memory_reserve)
                if not self._ending_stream:
                    return  # stopped
                await self._end_stream()
            except ShardFailure as failure:
                if self.recover is None:
                    raise
                self._takes_calls.clear()
                self._fail_killer(failure)
                self._preempt_all()
                await self.recover(failure)
                self._lost = None

    def _open_for_calls(self) -> None:
        """A call beside a suspect's step would be a second possible cause of a death."""
        if self._lost or (self._suspects and not self._paused):
            self._takes_calls.clear()
        else:
            self._takes_calls.set()

    def _fail_killer(self, failure: ShardFailure) -> None:
        killer = self._suspects.note_death(failure)
        if killer not in self._writers:
            return
        # The call's other answers go too. Its client may be slow to close it, and they could kill the shards again.
        context = self._writers[killer].context
        self.remove([writer for writer in self.writers if writer.context is context])
        context.fail(GenerationFailed(KILLED_TWICE))

    async def _run_stream(self, memory_reserve: int) -> None:
        self._between_streams.clear()
        self._shards.begin_stream()
        jobs = [self._run_steps(), self._shards.watch(), self._watch_clock()]
        if self._scheduler.capacity.block_bytes:
            jobs.append(self._watch_memory(memory_reserve))
        if self._scheduler.cache.offload.enabled:
            jobs.append(OffloadCalls(self._shards, self._scheduler.cache.offload, self._wake.set).run())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await done.pop()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _end_stream(self) -> None:
        try:
            await asyncio.wait_for(self._shards.end_stream(), self._step_timeout)
        except TimeoutError:
            raise ShardFailure(f"the shards have not ended their stream in {self._step_timeout:g} s") from None
        self._preempt_all()

    def _preempt_all(self) -> None:
        """The stream is over, and the shards hold no sequence any more."""
        self._count_lost_steps()
        self._scheduler.end_stream()
        self._ending_stream = False
        self._between_streams.set()
        self._call_all_back()

    async def _run_steps(self) -> None:
        scheduler = self._scheduler
        while True:
            await self._send_steps()
            if scheduler.in_flight:
                if scheduler.capacity.stages > 1:
                    await self._shards.send(pb.StepRequest(awaited=scheduler.in_flight[0].message.step))
                await self._handle_reply(await self._shards.receive())
            elif self._stopping or self._ending_stream:
                return
            else:
                await self._wait_for_change()

    async def _wait_for_change(self) -> None:
        if self._lost:
            raise self._lost
        self._wake.clear()
        await self._wake.wait()

    async def _send_steps(self) -> None:
        while not self._ending_stream:
            step = self._plan()
            if step is None:
                return
            await self._shards.send(step.message)

    def _plan(self) -> Plan | None:
        started = monotonic()
        self._suspects.take_turns()
        self._open_for_calls()
        step = self._scheduler.plan()
        if step is not None:
            now = monotonic()
            if len(self._scheduler.in_flight) == 1:
                self._busy_since = now
            for sequence in step.admitted:
                self._writers[sequence].start(now)
            self._metrics.steps.observe_plan(step, now - started)
        return step

    async def _handle_reply(self, reply: pb.StepResponse) -> None:
        scheduler = self._scheduler
        now = monotonic()
        step = scheduler.in_flight[0]
        seconds = now - self._busy_since
        self._busy_since = now
        if self._tracer and step.rows:
            spans = (self._writers[sequence].context.span for sequence in step.rows if sequence.id)
            self._tracer.record_step(step, seconds, spans)
        generations = scheduler.confirm(reply)
        confirmed = monotonic()
        try:
            if scheduler.in_flight:  # Steps overlap, so send the next one before detokenizing.
                await self._send_steps()
        finally:
            # Also if the stream ends meanwhile: these tokens are confirmed, and the next stream starts after them.
            sent = monotonic()
            tokens = self._deliver(generations, now)
        if step.rows:
            self._metrics.requests.tokens.inc(tokens)
            self._metrics.steps.observe_reply(
                step,
                whole=seconds,
                forward=reply.forward_ns / 1e9,
                text=monotonic() - sent,
                confirm=confirmed - now,
            )
        while self._after_step and self._after_step[0][0] <= reply.step:
            _, callback = self._after_step.popleft()
            callback()

    def _deliver(self, generations: list[tuple[Sequence, pb.Generation]], now: float) -> int:
        """Hand the generations to their answers, and return how many tokens those took."""
        writers = self._writers
        tokens = 0
        for sequence, generation in generations:
            writer = writers.get(sequence)
            if writer is None:
                continue
            before = writer.generated_tokens
            if writer.advance(generation, now):
                self._forget(sequence)
            tokens += writer.generated_tokens - before
        return tokens

    def _forget(self, sequence: Sequence) -> None:
        self._writers.pop(sequence, None)  # A beam search that ends has removed its writers itself.
        self._scheduler.remove(sequence)
        if not self._writers:
            self.has_no_writers.set()

    async def _watch_clock(self) -> None:
        # One timer for all steps: setting one for each would cost more than the rest of a small step's planning.
        while True:
            waited = monotonic() - self._busy_since if self._scheduler.in_flight else 0.0
            if waited >= self._step_timeout:
                raise ShardFailure(f"the shards have not finished a step in {self._step_timeout:g} s")
            await asyncio.sleep(self._step_timeout - waited)

    async def _watch_memory(self, reserve: int) -> None:
        """The cache was sized for a server alone on its host. Evict idle prefixes when other processes need memory."""
        while True:
            await asyncio.sleep(MEMORY_CHECK_SECONDS)
            missing = reserve - available_memory()
            if missing > 0:
                self._scheduler.give_back(missing)
                self._wake.set()

    def _fail(self, cause: str) -> None:
        self.failure = cause
        self._count_lost_steps()
        for writer in self.remove(self.writers):
            writer.context.fail(GenerationFailed(cause))
        self._call_all_back()

    def _count_lost_steps(self) -> None:
        for step in self._scheduler.in_flight:
            self._metrics.steps.observe_loss(step)

    def _call_all_back(self) -> None:
        while self._after_step:
            _, callback = self._after_step.popleft()
            callback()
