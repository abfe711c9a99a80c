"""`/v1/chat/completions`, and the other routes that take its body."""

from dataclasses import replace
from functools import lru_cache

from aiohttp import web

from shardline_router.chat.template import ChatTemplate, TemplateError
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Request
from shardline_router.dialects.openai.chat_bodies import ChatRequest
from shardline_router.dialects.openai.envelope import ChatEnvelope
from shardline_router.dialects.openai.mapping import alternatives, shared_request
from shardline_router.dialects.openai.messages import ChatChoiceWriter
from shardline_router.dialects.tokens import TokenSpan, tokenize_response
from shardline_router.http.call import Call
from shardline_router.http.encoding import Encoded, JsonObject
from shardline_router.service.service import Service


class ChatTokens(JsonObject):
    tokenize_response: list[Encoded[TokenSpan]]
    templated_text: str


async def chat(call: Call, body: ChatRequest) -> web.StreamResponse:
    request = await chat_request(call, body)

    def writer(index: int) -> ChatChoiceWriter:
        return ChatChoiceWriter(index, body, call.service.tokenizer, call.origin)

    envelope = ChatEnvelope(call, body, [request])
    if body.stream:
        # One writer for each choice, made at its first update: `n` is not validated yet, and may be huge.
        writers = lru_cache(maxsize=None)(writer)
        return await envelope.stream(lambda update: writers(update.choice).deltas(update))
    return await envelope.reply(lambda _, index, answer: writer(index).whole(answer))


async def chat_text(call: Call, body: ChatRequest) -> str:
    """Return the first answer as the model wrote it, for a dialect whose replies are plain strings."""
    request = await chat_request(call, body)
    (result,) = await call.generate([request])
    finish = result.answers[0].finish
    return finish.text.rsplit(finish.stop, 1)[0] if finish.stop else finish.text


async def chat_tokenize(call: Call, body: ChatRequest) -> web.Response:
    prompt = Parts.of((await chat_request(call, body)).prompt)
    tokens = await tokenize_response(call, prompt, add_special_tokens=False)
    return call.json(ChatTokens(tokenize_response=tokens, templated_text=prompt.text))


def template_source(service: Service) -> str | None:
    try:
        return ChatTemplate.load(service.settings.model_path, service.settings.tokenizer_config_path).source
    except TemplateError:
        return None


async def chat_request(call: Call, body: ChatRequest) -> Request:
    """Map the body's parameters onto a request, and have the service render its messages and tools into the prompt."""
    top_n_tokens = alternatives(call, "top_logprobs", body.top_logprobs)
    base = replace(await shared_request(call, body), top_n_tokens=top_n_tokens)
    return await call.chat_request(body.to_conversation, base)
