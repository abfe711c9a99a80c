"""The ways a request can fail, with TGI's statuses, types and wording. Other dialects translate them."""

from typing import ClassVar


class RequestError(Exception):
    """`str(error)` is the whole message as TGI words it; `detail` is the cause alone."""

    status: ClassVar[int]
    error_type: ClassVar[str]
    prefix: ClassVar[str] = ""
    metric_label: ClassVar[str]
    """The `err` label of `tgi_request_failure`."""

    def __init__(self, detail: str, param: str | None = None) -> None:
        super().__init__(self.prefix + detail)
        self.detail = detail
        self.param = param
        """The parameter at fault, if there is one."""


class InvalidRequest(RequestError):
    status = 422
    error_type = "validation"
    prefix = "Input validation error: "
    metric_label = "validation"


class PromptTooLong(InvalidRequest):
    """The prompt, alone or with `max_new_tokens`, does not fit the context."""


class Overloaded(RequestError):
    status = 429
    error_type = "overloaded"
    metric_label = "overloaded"

    def __init__(self, detail: str = "Model is overloaded") -> None:
        super().__init__(detail)


class Unavailable(RequestError):
    """The server is shutting down, or has lost a shard."""

    status = 503
    error_type = "overloaded"
    metric_label = "overloaded"


class GenerationFailed(RequestError):
    status = 424
    error_type = "generation"
    prefix = "Request failed during generation: "
    metric_label = "generation"


class InternalError(RequestError):
    """A bug in the router."""

    status = 500
    error_type = "incomplete_generation"
    metric_label = "incomplete"
