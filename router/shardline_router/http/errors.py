"""Failures as HTTP sees them, and the shape that a dialect gives them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from shardline_router.core.errors import InternalError, InvalidRequest, RequestError

logger = logging.getLogger(__name__)


class ApiError(Exception):
    """Any failure, with the status and the type that TGI would give it."""

    def __init__(
        self, status: int, error_type: str, message: str, param: str | None = None, cause: RequestError | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type
        self.message = message
        self.param = param
        self.cause = cause
        """What the service or a dialect raised, unless the failure is one of HTTP itself."""


def to_api_error(error: Exception) -> ApiError:
    """Classify whatever a handler raised. What is not a known failure is a bug, and is logged as one."""
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, RequestError):
        logger.error("Unexpected error while serving a request", exc_info=error)
        error = InternalError("Internal error; the server's log has the cause")
    return ApiError(error.status, error.error_type, str(error), error.param, error)


def to_request_error(error: ApiError) -> RequestError:
    return error.cause or InvalidRequest(error.message, error.param)


@dataclass(frozen=True)
class ErrorFormat:
    model: Any
    """The type of the body, for the OpenAPI document."""
    render: Callable[[ApiError], tuple[int, dict[str, Any]]]
    """Gives the status and the body. A stream that has begun sends the body as its last event."""


class ErrorReply(BaseModel):
    error: str
    error_type: str
    message: str


def _render_native(error: ApiError) -> tuple[int, dict[str, Any]]:
    return error.status, {"error": error.message, "error_type": error.error_type, "message": error.message}


NATIVE_ERRORS = ErrorFormat(ErrorReply, _render_native)
