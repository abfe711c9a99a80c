"""OpenAI's statuses and error object, with TGI's `error_type` beside it, so that both kinds of client understand."""

from shardline_router.core.errors import InvalidRequest, PromptTooLong
from shardline_router.dialects.infill import SuffixNotSupported
from shardline_router.dialects.openai.replies import OpenAIError, OpenAIErrorReply
from shardline_router.http.errors import ApiError, ErrorFormat, ErrorKind, with_statuses


class BatchSizeExceeded(InvalidRequest):
    pass


_KINDS = with_statuses({422: 400, 424: 500})
_KINDS |= {
    # LiteLLM and LangChain recognise an overflow by these phrases, and not by the code.
    PromptTooLong: ErrorKind(400, "validation", "The prompt is too long (length limit exceeded): "),
    BatchSizeExceeded: _KINDS[InvalidRequest]._replace(error_type="batch size exceeded"),
    SuffixNotSupported: _KINDS[InvalidRequest]._replace(error_type="suffix not supported"),
}
_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "adapter_id": "model",
    "truncate": "truncate_prompt_tokens",
    "extra_eos_token_ids": "stop_token_ids",
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def _body(error: ApiError) -> OpenAIErrorReply:
    kind = "invalid_request_error"
    if error.status >= 500:
        kind = "server_error"
    elif error.status == 429:
        kind = "rate_limit_error"
    details: OpenAIError = {"message": error.message, "type": kind, "param": error.param, "code": _code(error)}
    return {"error": details, "error_type": error.error_type}


def _code(error: ApiError) -> str | None:
    if isinstance(error.cause, PromptTooLong):
        return "context_length_exceeded"
    if (error.status, error.param) == (404, "model"):
        return "model_not_found"
    return _CODES.get(error.status)


ERRORS = ErrorFormat(OpenAIErrorReply, _body, _KINDS, _NAMES)
