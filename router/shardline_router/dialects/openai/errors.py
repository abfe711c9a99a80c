"""OpenAI's statuses and error object, with TGI's `error_type` beside it, so that both kinds of client understand."""

from typing import Any

from shardline_router.core.errors import InvalidRequest, PromptTooLong
from shardline_router.dialects.openai.replies import OpenAIErrorReply
from shardline_router.http.errors import ApiError, ErrorFormat

_STATUSES = {422: 400, 424: 500}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}

# The service words its errors in the native API's names.
_NAMES = {"inputs": "prompt", "max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "adapter_id": "model"}


class BatchSizeExceeded(InvalidRequest):
    error_type = "batch size exceeded"


class SuffixNotSupported(InvalidRequest):
    error_type = "suffix not supported"


def _render(error: ApiError) -> tuple[int, dict[str, Any]]:
    status = _STATUSES.get(error.status, error.status)
    message, code = error.message, _CODES.get(status)
    if isinstance(error.cause, PromptTooLong):
        # LiteLLM and LangChain recognise an overflow by these phrases, and not by the code.
        message = f"The prompt is too long (length limit exceeded): {error.cause.detail}"
        code = "context_length_exceeded"
    for native, name in _NAMES.items():
        message = message.replace(f"`{native}`", f"`{name}`")
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    details = {"message": message, "type": kind, "param": _NAMES.get(error.param or "", error.param), "code": code}
    return status, {"error": details, "error_type": error.error_type}


ERRORS = ErrorFormat(OpenAIErrorReply, _render)
