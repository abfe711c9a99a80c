"""Ollama's routes that run a model: chat, generate and embed."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial

from aiohttp import web

from shardline_router.admission.inputs import InputOptions
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.prompt import MediaLink, Parts, TokenIds
from shardline_router.core.request import Request, Update
from shardline_router.dialects.embeddings.handlers import as_floats, encode_entries, report_truncation
from shardline_router.dialects.infill import infill_request
from shardline_router.dialects.ollama.bodies import (
    GenerationCall,
    ModelCall,
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
)
from shardline_router.dialects.ollama.replies import OllamaEmbeddingsReply, OllamaEmbedReply, Progress
from shardline_router.dialects.ollama.writer import Line, LineWriter, nanoseconds, new_line
from shardline_router.dialects.openai import template_source
from shardline_router.dialects.turns import image_link
from shardline_router.http.body import refuse_unsupported
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.sse import NDJSON
from shardline_router.service.stream import Stream

Shape = Callable[[Line], Progress]


async def chat(call: Call, body: OllamaChatRequest) -> web.StreamResponse:
    if not body.messages:
        return await _load_or_unload(call, body, Line.as_chat)
    await _load(call, body)
    request = await call.chat_request(body.to_conversation, await body.to_request(call))
    return await _answer(call, body, request, Line.as_chat, with_context=False)


async def generate(call: Call, body: OllamaGenerateRequest) -> web.StreamResponse:
    refuse_unsupported(body, {"template": ""})
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(call, body, Line.as_generate)
    await _load(call, body)
    request = await _generate_request(call, body)
    # Token ids cannot stand for an image or for an encoder's input.
    has_context = not (body.raw or body.suffix or body.images or call.service.is_encoder_decoder)
    return await _answer(call, body, request, Line.as_generate, with_context=has_context)


async def embed(call: Call, body: OllamaEmbedRequest) -> web.Response:
    body.apply_keep_alive(call)
    fields = await body.request_fields(call)
    reply = OllamaEmbedReply(model=_name(call, body), embeddings=[], total_duration=0, prompt_eval_count=0)
    if body.input:
        options = InputOptions(truncate="right" if body.truncate else None)
        vectors = await call.service.embedder.embed(
            call.generate, body.input, options, dimensions=body.dimensions, normalize=True, **fields
        )
        report_truncation(call, vectors)
        reply["embeddings"] = await encode_entries(call, map(as_floats, vectors.values), vectors)
        reply["prompt_eval_count"] = vectors.tokens
    reply["total_duration"] = nanoseconds(time.monotonic() - call.caller.arrived)
    return call.json(reply)


async def embeddings(call: Call, body: OllamaEmbeddingsRequest) -> web.Response:
    body.apply_keep_alive(call)
    fields = await body.request_fields(call)
    if not body.prompt:
        return call.json(OllamaEmbeddingsReply(embedding=[]))
    options = InputOptions(truncate="right")
    vectors = await call.service.embedder.embed(call.generate, [body.prompt], options, normalize=False, **fields)
    report_truncation(call, vectors)
    return call.json(OllamaEmbeddingsReply(embedding=vectors.values[0].tolist()))


def _name(call: Call, body: ModelCall) -> str:
    """Clients match a reply to a model by the name that they sent."""
    return body.model or call.settings.model_names[0]


async def _load(call: Call, body: ModelCall) -> None:
    await call.load()
    call.permit.enter_context(call.service.take_permits(call.tenant))
    body.apply_keep_alive(call)


async def _load_or_unload(call: Call, body: ModelCall, shape: Shape) -> web.Response:
    line = new_line(call, _name(call, body))
    if body.keep_alive == 0:
        if call.tenant.name:
            raise ApiError(403, "permission", "unloading a model takes the key of --api-key, and not a tenant's")
        await call.models.unload(call.model)
        line.progress |= {"done": True, "done_reason": "unload"}
    else:
        await _load(call, body)
        await call.adapter_of(body.model)  # It refuses an unknown name.
        line.progress |= {"done": True, "done_reason": "load"}
    return call.json(shape(line))


async def _generate_request(call: Call, body: OllamaGenerateRequest) -> Request:
    base = await body.to_request(call)
    if body.suffix:
        if body.images or body.context:
            raise InvalidRequest("`suffix` cannot be combined with `images` or `context`", "suffix")
        return infill_request(call, base, body.prompt, body.suffix)
    if body.raw or await call.offload(template_source, call.service) is None:
        if body.system:
            call.ignore(["system"])
        links = [MediaLink(image_link(image)) for image in body.images]
        request = replace(base, prompt=Parts([*links, body.prompt]))
    else:
        request = await call.chat_request(body.to_conversation, base)
    if body.context:
        request = replace(request, prompt=Parts([TokenIds(body.context), *Parts.of(request.prompt).parts]))
    return request


async def _answer(
    call: Call, body: GenerationCall, request: Request, shape: Shape, *, with_context: bool
) -> web.StreamResponse:
    is_parsed = request.reader is not None
    writer = LineWriter(
        call, _name(call, body), is_parsed=is_parsed, with_logprobs=body.logprobs, with_context=with_context
    )
    if body.stream:
        with await call.submit([request]) as stream:
            return await call.stream(_lines(call, stream, writer, shape), framing=NDJSON)
    (result,) = await call.generate([request])
    (answer,) = result.answers
    line = await call.write(partial(writer.add, answer.tokens))
    return call.json(shape(writer.finish(line, result.prompt, answer.finish)))


async def _lines(call: Call, stream: Stream, writer: LineWriter, shape: Shape) -> AsyncIterator[bytes]:
    def write(updates: Sequence[Update]) -> bytes:
        line = writer.add([token for update in updates for token in update.tokens])
        lines = [] if line.is_empty else [line]
        finish = updates[-1].finish
        if finish is not None:  # As in Ollama, the last line has the counts and no text.
            lines.append(writer.finish(writer.add([]), stream.prompts[0], finish))
        return b"".join(NDJSON.encode(shape(each)) for each in lines)

    async for updates in stream:
        yield await call.write(partial(write, updates), updates)
