"""From a body and the stored responses that it names to a chat turn, and from the turn to the store."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import orjson
from aiohttp import web
from pydantic import TypeAdapter

from shardline_router.chat.template import Message
from shardline_router.core.request import Request, Update
from shardline_router.dialects.openai.mapping import alternatives
from shardline_router.dialects.responses.bodies import ResponseRequest
from shardline_router.dialects.responses.items import ItemReference, WholeItem, messages_of
from shardline_router.dialects.responses.replies import DeletedResponse, InputTokens, ResponseEvent
from shardline_router.dialects.responses.store import Store, StoredResponse
from shardline_router.dialects.responses.writer import ResponseWriter
from shardline_router.dialects.turns import count_tokens, served_name
from shardline_router.http.body import refuse_unsupported
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.sse import named_events
from shardline_router.service.stream import Stream

_ITEM: TypeAdapter[WholeItem] = TypeAdapter(WholeItem, config={"defer_build": True})


class Responses:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def create(self, call: Call, body: ResponseRequest) -> web.StreamResponse:
        history = await self._history(call, body)
        request = await _request(call, body, history)
        stored = body.store and self._store.capacity > 0
        model = served_name(call, request)
        writer = await call.offload(ResponseWriter, body, model, stored, call.service.tokenizer, history, call.origin)

        async def keep() -> bool:
            """Store the finished response before the client hears of it, and return what its `store` must say."""
            if not stored:
                return False
            return await self._store.add(call.tenant.name, writer.id, await call.offload(_to_stored, writer, history))

        if not body.stream:
            (result,) = await call.generate([request])
            (answer,) = result.answers
            await call.write(partial(writer.add, answer.tokens, answer.finish, len(result.prompt.token_ids)))
            response = writer.response()
            response["store"] = await keep()
            return call.json(response)

        async def chunks(stream: Stream) -> AsyncIterator[bytes]:
            def events_of(updates: Sequence[Update]) -> list[ResponseEvent]:
                tokens = (token for update in updates for token in update.tokens)
                return writer.add(tokens, updates[-1].finish, len(stream.prompts[0].token_ids))

            yield named_events(writer.begin())
            so_far: list[Update] = []
            async for updates in stream:
                so_far += updates
                is_last = updates[-1].finish is not None
                # The last events repeat the whole answer, and a client that has read them may ask for it at once.
                parts = so_far if is_last else updates
                events = await call.write(partial(events_of, updates), parts)
                if is_last:
                    events[-1]["response"]["store"] = await keep()
                yield await call.write(partial(named_events, events), parts)

        with await call.submit([request]) as stream:
            return await call.stream(chunks(stream), on_error=lambda error: named_events(writer.fail(error)))

    async def input_tokens(self, call: Call, body: ResponseRequest) -> web.Response:
        request = await _request(call, body, await self._history(call, body))
        return call.json(InputTokens(object="response.input_tokens", input_tokens=await count_tokens(call, request)))

    async def retrieve(self, call: Call) -> web.Response:
        if call.http.query.get("stream") == "true":
            raise ApiError(400, "validation", "a stored response cannot be streamed; leave `stream` out", "stream")
        stored = await self._store.response(call.tenant.name, call.http.match_info["id"])
        return call.json(orjson.Fragment(stored.response))

    async def delete(self, call: Call) -> web.Response:
        response_id = call.http.match_info["id"]
        await self._store.remove(call.tenant.name, response_id)
        return call.json(DeletedResponse(id=response_id, object="response.deleted", deleted=True))

    async def _history(self, call: Call, body: ResponseRequest) -> list[Message]:
        """What comes from the store is bounded as it would be in a body, or a few ids could stand for gigabytes."""
        previous = None
        if body.previous_response_id:
            previous = await self._store.response(call.tenant.name, body.previous_response_id, "previous_response_id")
        references = [item.id for item in body.items if isinstance(item, ItemReference)]
        referred = {}
        if references:
            referred = await self._store.items(call.tenant.name, references, call.body_limit.max_text_bytes)
        size = sum(len(referred[name]) for name in references if name in referred)
        _check_stored_size(size, call.body_limit.max_text_bytes)
        if previous:  # It may hold images.
            size += len(previous.history) + sum(map(len, previous.output.values()))
        _check_stored_size(size, call.body_limit.max_bytes)
        call.body_limit.hold(call.body_limit.size + size)
        call.offload = call.service.offload_for(call.body_limit.size + size)
        return await call.offload(_messages, body, previous, referred)


def _to_stored(writer: ResponseWriter, history: Sequence[Message]) -> StoredResponse:
    response = writer.response(logprobs=False)
    output = {item["id"]: orjson.dumps(item) for item in response["output"]}
    return StoredResponse(orjson.dumps(response), orjson.dumps(history), output)


def _check_stored_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"the stored part of the conversation is larger than {limit} bytes (--payload-limit)"
        raise ApiError(413, "validation", message)


def _messages(body: ResponseRequest, previous: StoredResponse | None, referred: Mapping[str, bytes]) -> list[Message]:
    items = [_ITEM.validate_json(referred[item.id]) if isinstance(item, ItemReference) else item for item in body.items]
    if previous is None:
        return list(messages_of(items))
    output = map(_ITEM.validate_json, previous.output.values())
    return [*orjson.loads(previous.history), *messages_of([*output, *items])]


async def _request(call: Call, body: ResponseRequest, history: Sequence[Message]) -> Request:
    refuse_unsupported(body, {"background": False, "conversation": None, "prompt": None})
    if body.truncation == "auto":
        call.ignore(["truncation"])
    base = replace(
        await body.to_request(call),
        grammar=body.text.format.to_grammar(),
        max_new_tokens=body.max_output_tokens,
        top_n_tokens=alternatives(call, "top_logprobs", body.top_logprobs),
    )
    if body.wants_logprobs:
        base = base.with_logprobs_mode(call.settings.logprobs_mode)
    return await call.chat_request(partial(body.to_conversation, history), base)
