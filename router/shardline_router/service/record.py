"""What a call leaves behind: a count, one log line and a span. None of them holds a prompt or an answer."""

import logging
import time

from shardline_router.core.errors import InvalidRequest, RequestError
from shardline_router.core.request import FILTERS, Caller, Request, Sampling, Timings
from shardline_router.service.stream import Stream
from shardline_router.telemetry.metrics import RequestMetrics, failure_label
from shardline_router.telemetry.tracing import Tracer

logger = logging.getLogger(__name__)

Fields = dict[str, str | int | float]
_PLAIN_SAMPLING = Sampling()
_LOGGED_SAMPLING = ("temperature", *FILTERS, "repetition_penalty", "frequency_penalty")


class CallRecord:
    """Made when a call arrives, and ended once by `refused`, `abandoned` or `closed`."""

    def __init__(self, caller: Caller, metrics: RequestMetrics, tracer: Tracer | None) -> None:
        self._caller = caller
        self._metrics = metrics
        self.span = tracer.start_call(caller) if tracer else None
        metrics.count.inc()

    def refused(self, error: RequestError) -> None:
        # The message of a refusal may quote the request, so it goes to the client alone.
        fields: Fields = {"parameter": error.param} if isinstance(error, InvalidRequest) and error.param else {}
        if self._caller.status_of:
            fields["status"] = self._caller.status_of(error)
        self._end("Refused", fields, failure=failure_label(error))

    def abandoned(self, label: str) -> None:
        """The call ended before it was queued, and not by a refusal."""
        self._end("Abandoned", {}, failure=label)

    def closed(self, stream: Stream) -> None:
        fields: Fields = {
            "parameters": _describe(stream.requests[0]),
            "prompt_tokens": sum(len(prompt.token_ids) for prompt in stream.prompts),
        }
        if stream.error:
            self._end("Failed", fields | {"error": stream.error.detail}, failure="generation", level=logging.ERROR)
            return
        if not stream.complete:
            self._end("Abandoned", fields, failure="dropped")
            return
        last = stream.finishes[-1]
        fields |= {
            "generated_tokens": sum(finish.generated_tokens for finish in stream.finishes),
            "finish_reason": last.reason.value,
            "validation_time": round(last.timings.validation, 6),
            "queue_time": round(last.timings.queue, 6),
            "inference_time": round(last.timings.inference, 6),
            "time_per_token": round(last.timings.per_token, 6),
        }
        if last.seed is not None:
            fields["seed"] = str(last.seed)  # It may not fit the signed integers of traces and log stores.
        self._end("Success", fields, timings=last.timings)

    def _end(
        self,
        message: str,
        fields: Fields,
        *,
        failure: str | None = None,
        timings: Timings | None = None,
        level: int = logging.INFO,
    ) -> None:
        caller = self._caller
        total_time = round(time.monotonic() - caller.arrived, 6)
        fields = {"route": caller.route, "request_id": caller.request_id, "total_time": total_time, **fields}
        if failure:
            fields["err"] = failure
            self._metrics.failure.labels(failure).inc()
        else:
            self._metrics.success.inc()
        logger.log(level, message, extra=fields)
        if self.span:
            self.span.end(fields, timings, failure)


def _describe(request: Request) -> str:
    """The parameters that are set, but for those that hold text."""
    parameters = {
        name: value
        for name in _LOGGED_SAMPLING
        if (value := getattr(request.sampling, name)) != getattr(_PLAIN_SAMPLING, name)
    }
    parameters |= {
        "max_new_tokens": request.max_new_tokens,
        "n": request.n if request.n > 1 else None,
        "best_of": request.best_of,
        "grammar": request.grammar and type(request.grammar).__name__,
        "adapter_id": request.adapter_id,
    }
    return " ".join(f"{name}={value}" for name, value in parameters.items() if value is not None)
