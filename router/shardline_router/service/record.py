"""What a call leaves behind: a count, one log line and a span. None of them holds a prompt or an answer."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardline_router.backend.answer import AnswerWriter
from shardline_router.core.caller import Caller
from shardline_router.core.errors import InvalidRequest, RequestError, without_quotations
from shardline_router.core.request import Request, Timings
from shardline_router.service.stream import Stream
from shardline_router.telemetry.metrics import RequestMetrics, failure_label
from shardline_router.telemetry.tracing import Tracer

logger = logging.getLogger(__name__)

Fields = dict[str, str | int | float]


class CallRecord:
    """Made when a call arrives, and ended once by `refused`, `abandoned` or `closed`."""

    def __init__(self, caller: Caller, metrics: RequestMetrics, tracer: Tracer | None) -> None:
        self._caller = caller
        self._metrics = metrics
        self.span = tracer.start_call(caller) if tracer else None
        self.grammar_time = 0.0
        """Seconds that the call waited for its grammars to be checked."""
        self._adapter_time = 0.0
        metrics.count.inc()

    @contextmanager
    def waiting_for_adapter(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._adapter_time = time.monotonic() - started

    def refused(self, error: RequestError) -> None:
        self._end("Refused", _refusal_fields(error, self._caller), failure=failure_label(error))

    def abandoned(self, label: str) -> None:
        """The call ended before it was queued, and not by a refusal."""
        self._end("Abandoned", self._waits(()), failure=label)

    def closed(self, stream: Stream, writers: Sequence[AnswerWriter]) -> None:
        fields: Fields = {
            "parameters": _describe(stream.requests[0]),
            "prompt_tokens": sum(len(prompt.token_ids) for prompt in stream.prompts),
            "generated_tokens": sum(writer.generated_tokens for writer in writers),
            # Later answers find in the cache what the first one computed, which does not count as a hit.
            "cached_tokens": sum(writer.sequence.cached_tokens or 0 for writer in writers if not writer.position[1]),
            "preemptions": sum(writer.sequence.preemptions for writer in writers),
            **self._waits(writers),
        }
        if stream.error:
            self._end("Failed", fields | {"error": stream.error.detail}, failure="generation", level=logging.ERROR)
            return
        if not stream.complete:
            self._end("Abandoned", fields, failure="dropped")
            return
        last = stream.finishes[-1]
        fields |= {
            "finish_reason": last.reason.value,
            "validation_time": round(last.timings.validation, 6),
            "queue_time": round(last.timings.queue, 6),
            "inference_time": round(last.timings.inference, 6),
            "time_per_token": round(last.timings.per_token, 6),
        }
        if last.seed is not None:
            fields["seed"] = str(last.seed)  # It may not fit the signed integers of traces and log stores.
        self._end("Success", fields, timings=last.timings)

    def _waits(self, writers: Sequence[AnswerWriter]) -> Fields:
        """What explains a slow call, also one that its client gave up on."""
        seconds = {
            "adapter_time": self._adapter_time,
            "grammar_time": self.grammar_time + max((writer.grammar_wait_ns for writer in writers), default=0) / 1e9,
        }
        if writers:
            started = max(writer.started or time.monotonic() for writer in writers)
            seconds["queue_time"] = started - writers[0].context.queued
        if first_tokens := [writer.first_token for writer in writers if writer.first_token]:
            seconds["time_to_first_token"] = min(first_tokens) - self._caller.arrived
        return {name: round(value, 6) for name, value in seconds.items() if value}

    def _end(
        self,
        message: str,
        fields: Fields,
        *,
        failure: str | None = None,
        timings: Timings | None = None,
        level: int = logging.INFO,
    ) -> None:
        fields = _caller_fields(self._caller) | fields
        if failure:
            fields["err"] = failure
            self._metrics.failure.labels(failure).inc()
        else:
            self._metrics.success.inc()
        logger.log(level, message, extra=fields)
        if self.span:
            self.span.end(fields, timings, failure)


def log_refusal(error: RequestError, caller: Caller) -> None:
    """For a call that the metrics do not count, such as one without a key or to a route that generates nothing."""
    logger.info("Refused", extra=_caller_fields(caller) | _refusal_fields(error, caller))


def _caller_fields(caller: Caller) -> Fields:
    total_time = round(time.monotonic() - caller.arrived, 6)
    fields: Fields = {"route": caller.route, "request_id": caller.request_id, "total_time": total_time}
    if caller.model:
        fields["model"] = caller.model
    if caller.tenant.name:
        fields["tenant"] = caller.tenant.name
    return fields


def _refusal_fields(error: RequestError, caller: Caller) -> Fields:
    fields: Fields = {"cause": without_quotations(error.detail)}
    if isinstance(error, InvalidRequest) and error.param:
        fields["parameter"] = error.param
    if caller.status_of:
        fields["status"] = caller.status_of(error)
    return fields


def _describe(request: Request) -> str:
    """The parameters that are set, but for those that hold text."""
    parameters = {
        **request.sampling.enabled(),
        "max_new_tokens": request.max_new_tokens,
        "n": request.n if request.n > 1 else None,
        "best_of": request.best_of,
        "beams": request.beams and request.beams.width,
        "grammar": request.grammar and type(request.grammar).__name__,
        "adapter_id": str(request.merge) if request.merge else request.adapter_id,
        "priority": request.priority or None,
    }
    return " ".join(f"{name}={value}" for name, value in parameters.items() if value is not None)
