"""`/v1/chat/completions`, and the other routes that take its body."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from shardline_router.chat.grammar import Calls
from shardline_router.chat.model import ChatModel, Conversation, Turn
from shardline_router.chat.template import ChatTemplate, Message, TemplateError
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Request
from shardline_router.dialects.openai.bodies import LONGEST_NAME, ChatMessage, ChatRequest, ImagePart, Part, Tool
from shardline_router.dialects.openai.envelope import Envelope
from shardline_router.dialects.openai.mapping import alternatives, answer_grammar, shared_request
from shardline_router.dialects.openai.messages import MessageWriter
from shardline_router.dialects.tokens import TokenSpan, tokenize_response
from shardline_router.http.call import Call
from shardline_router.service.service import Service


class ChatTokens(BaseModel):
    tokenize_response: list[TokenSpan]
    templated_text: str


async def chat(call: Call, body: ChatRequest) -> web.StreamResponse:
    request, turn = await _request(call, body)

    def writer(index: int) -> MessageWriter:
        return MessageWriter(index, turn, call.service.tokenizer, _wants_logprobs(body), _forced_name(body) is not None)

    if body.stream:
        envelope = Envelope(call, [request], id_prefix="chatcmpl", kind="chat.completion.chunk")
        # Made as updates come, since `n` has not been checked yet.
        writers = lru_cache(maxsize=None)(writer)
        return await envelope.stream(body.stream_options, lambda update: writers(update.choice).deltas(update))
    envelope = Envelope(call, [request], id_prefix="chatcmpl", kind="chat.completion")
    (result,) = await call.generate([request])

    def whole() -> list[dict[str, Any]]:
        return [writer(index).whole(answer) for index, answer in enumerate(result.answers)]

    return envelope.reply([result], await call.service.offload(whole) if _wants_logprobs(body) else whole())


async def chat_text(call: Call, body: ChatRequest) -> str:
    """Return the first answer as the model wrote it, for a dialect whose replies are plain strings."""
    request, _ = await _request(call, body)
    (result,) = await call.generate([request])
    return result.answers[0].finish.text


async def chat_tokenize(call: Call, body: ChatRequest) -> web.Response:
    turn = await call.offload(_turn, call.service, body)
    tokens = await tokenize_response(call, turn.prompt, add_special_tokens=False)
    return call.json({"tokenize_response": tokens, "templated_text": turn.prompt})


def template_source(service: Service) -> str | None:
    try:
        return ChatTemplate.load(service.settings.model_path, service.settings.tokenizer_config_path).source
    except TemplateError:
        return None


async def _request(call: Call, body: ChatRequest) -> tuple[Request, Turn]:
    shared = await shared_request(call, body)
    turn = await call.offload(_turn, call.service, body)
    request = replace(
        shared,
        prompt=turn.prompt,
        add_special_tokens=False,  # the template has written them
        grammar=turn.grammar,
        skip_special_tokens=not turn.marker_ids,
        top_n_tokens=alternatives(call, "top_logprobs", body.top_logprobs),
    )
    return request, turn


def _wants_logprobs(body: ChatRequest) -> bool:
    return body.logprobs or body.top_logprobs > 0


@lru_cache(maxsize=1)
def _chat_model(service: Service) -> ChatModel:
    template = ChatTemplate.load(service.settings.model_path, service.settings.tokenizer_config_path)
    return ChatModel(template, service.tokenizer, accepts_images=service.info.accepts_images)


def _turn(service: Service, body: ChatRequest) -> Turn:
    if not body.messages:
        raise InvalidRequest("`messages` cannot be empty", "messages")
    for name in ("messages", "tools"):
        if name in body.chat_template_kwargs:
            raise InvalidRequest(f"`{name}` belongs in the body, not in `chat_template_kwargs`", "chat_template_kwargs")
    # A template may write a special token once for each message, which would multiply a long one without bound.
    for name, value in body.chat_template_kwargs.items():
        if name.endswith("_token") and len(str(value)) > LONGEST_NAME:
            raise InvalidRequest(
                f"a token in `chat_template_kwargs` may have {LONGEST_NAME} characters at most", "chat_template_kwargs"
            )
    conversation = Conversation(
        messages=[_message(message, position) for position, message in enumerate(body.messages)],
        tools=[_tool(tool) for tool in body.tools],
        calls=_calls(body),
        tool_prompt=body.tool_prompt,
        answer=answer_grammar(body),
        variables=body.chat_template_kwargs,
    )
    return _chat_model(service).turn(conversation)


def _message(message: ChatMessage, position: int) -> Message:
    if message.content is None and message.role != "assistant":
        raise InvalidRequest(f"`messages[{position}].content` is required", f"messages[{position}].content")
    content = message.content or ""
    calls = [
        {"id": str(call.id), "type": "function", "function": call.function.model_dump(include={"name", "arguments"})}
        for call in message.tool_calls
    ]
    fields = {
        "role": message.role,
        "content": content if isinstance(content, str) else [_part(part) for part in content],
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls or None,
        "tool_call_id": None if message.tool_call_id is None else str(message.tool_call_id),
    }
    # Templates ask whether a key is there, not whether its value is null.
    return {name: value for name, value in fields.items() if value is not None}


def _part(part: Part) -> dict[str, str]:
    if isinstance(part, ImagePart):
        return {"type": "image", "url": part.image_url if isinstance(part.image_url, str) else part.image_url.url}
    return {"type": "text", "text": part.text}


def _tool(tool: Tool) -> dict[str, Any]:
    fields = {name: getattr(tool.function, name) for name in ("name", "description", "parameters", "strict")}
    return {"type": "function", "function": {name: value for name, value in fields.items() if value is not None}}


def _forced_name(body: ChatRequest) -> str | None:
    if isinstance(body.tool_choice, Tool):
        return body.tool_choice.function.name
    return None if body.tool_choice in ("auto", "none", "required") else body.tool_choice


def _calls(body: ChatRequest) -> Calls | None:
    parameters = {tool.function.name: tool.function.parameters for tool in body.tools}
    if len(parameters) < len(body.tools):
        raise InvalidRequest("each function in `tools` must have a name of its own", "tools")
    if (name := _forced_name(body)) is not None:
        if name not in parameters:
            raise InvalidRequest(f"`tool_choice` names {name[:256]!r}, which is not in `tools`", "tool_choice")
        return Calls(parameters={name: parameters[name]}, required=True, parallel=False)
    if body.tool_choice == "required" and not parameters:
        raise InvalidRequest("`tool_choice` is `required`, but there are no `tools`", "tool_choice")
    if body.tool_choice == "none" or not parameters:
        return None
    return Calls(parameters=parameters, required=body.tool_choice == "required", parallel=body.parallel_tool_calls)
