"""Async scheduling on a GPU: the host prepares the next step while the device runs the current one."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.step import Step

POLL_SECONDS = 0.0002


class Inbox:
    """Requests, read on a thread of their own so that the engine can poll for one."""

    def __init__(self, requests: Iterator[pb.StepRequest]) -> None:
        self._arrived: queue.SimpleQueue[pb.StepRequest | Exception] = queue.SimpleQueue()
        self.end: Exception | None = None
        """StopIteration after the last request, or whatever broke the stream."""
        threading.Thread(target=self._read, args=(requests,), name="step-reader", daemon=True).start()

    def _read(self, requests: Iterator[pb.StepRequest]) -> None:
        try:
            while True:
                self._arrived.put(next(requests))
        except Exception as error:
            self._arrived.put(error)

    def take(self, seconds: float | None) -> pb.StepRequest | None:
        """Return the next request, or None if none comes in time or at all."""
        if self.end is None:
            with suppress(queue.Empty):
                item = self._arrived.get(timeout=seconds)
                if isinstance(item, pb.StepRequest):
                    return item
                self.end = item
        return None

    def take_during(self, step: Step) -> pb.StepRequest | None:
        """Wait for the next request, but only until the step's samples are ready: the router may need them first."""
        request = self.take(0)
        while request is None and self.end is None and step.is_on_device:
            request = self.take(POLL_SECONDS)
        return request


def run_overlapped(engine: Engine, requests: Iterator[pb.StepRequest]) -> Iterator[pb.StepResponse]:
    """Launch each step before replying to the last, and unless lookups need its tokens, even before finishing it."""
    inbox = Inbox(requests)
    while True:
        request = inbox.take(None)
        if request is None:
            break
        step: Step | None = engine.launch(request)
        while step is not None:
            engine.sample(step)
            following = None
            if engine.may_run_ahead(step):
                following = _launch_next(engine, inbox, step, ahead_of=step)
                step.reply.starved |= not step.is_on_device
            engine.finish(step)
            if following is None:
                following = _launch_next(engine, inbox, step)
            if not step.rest:
                yield step.reply.to_response()
            step = following
    if inbox.end is not None and not isinstance(inbox.end, StopIteration):
        raise inbox.end


def _launch_next(engine: Engine, inbox: Inbox, last: Step, ahead_of: Step | None = None) -> Step | None:
    """Launch a back-to-back step, if there is one. Tell the drafter how long the host took to prepare a request's."""
    if last.rest:
        return engine.repeat(last, ahead_of)
    request = inbox.take_during(last)
    if request is None:
        return None
    step = engine.launch(request, ahead_of)
    if step.decode_rows and engine.drafter is not None:
        # Only up to the forward pass: an eager one takes long on the host, but the device works meanwhile.
        engine.drafter.record_preparation((engine.runner.staged_ns - step.reply.started_ns) / 1e9)
    return step
