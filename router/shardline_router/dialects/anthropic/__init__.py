"""Anthropic's Messages API."""

from collections.abc import AsyncIterator
from dataclasses import replace

from aiohttp import web

from shardline_router.core.request import Request
from shardline_router.dialects import openai
from shardline_router.dialects.anthropic.bodies import CountTokensRequest, MessagesRequest
from shardline_router.dialects.anthropic.replies import AnthropicErrorReply, MessageEvent, MessageReply, TokenCount
from shardline_router.dialects.anthropic.writer import MessageWriter
from shardline_router.dialects.turns import count_tokens, served_name
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError, ErrorFormat
from shardline_router.http.routes import Route
from shardline_router.http.sse import named_events
from shardline_router.service.stream import Stream

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_NAMES = {"prompt": "messages", "stop": "stop_sequences", "grammar": "output_config.format"}


def _error_body(error: ApiError) -> AnthropicErrorReply:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


ERRORS = ErrorFormat(AnthropicErrorReply, _error_body, openai.ERRORS.kinds, {**openai.ERRORS.names, **_NAMES})


async def create(call: Call, body: MessagesRequest) -> web.StreamResponse:
    request = replace(await _request(call, body), max_new_tokens=body.max_tokens, stop=body.stop_sequences)
    model = served_name(call, request)
    if not body.stream:
        (result,) = await call.generate([request])
        writer = MessageWriter(model, result.prompt, call.origin)
        return call.json(await call.write(lambda: writer.whole(result.answers[0])))
    with await call.submit([request]) as stream:
        writer = MessageWriter(model, stream.prompts[0], call.origin)
        return await call.stream(_chunks(writer, stream), on_error=lambda error: named_events([_error_body(error)]))


async def count(call: Call, body: CountTokensRequest) -> web.Response:
    request = await _request(call, body)
    return call.json(TokenCount(input_tokens=await count_tokens(call, request)))


async def _request(call: Call, body: CountTokensRequest) -> Request:
    call.headers["request-id"] = call.caller.request_id
    base = replace(await body.to_request(call), grammar=body.to_grammar())
    return await call.chat_request(body.to_conversation, base)


async def _chunks(writer: MessageWriter, stream: Stream) -> AsyncIterator[bytes]:
    yield named_events(writer.begin())
    async for updates in stream:
        tokens = [token for update in updates for token in update.tokens]
        yield named_events(writer.add(tokens, updates[-1].finish))


ROUTES = [
    Route(
        "POST",
        "/v1/messages",
        create,
        "Answer a conversation of content blocks",
        body=MessagesRequest,
        has_history=True,
        reply=MessageReply,
        event=MessageEvent,
        errors=ERRORS,
    ),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        count,
        "Count the tokens of a message's prompt",
        body=CountTokensRequest,
        has_history=True,
        reply=TokenCount,
        errors=ERRORS,
        generates=False,
    ),
]
