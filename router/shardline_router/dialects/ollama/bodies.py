"""The bodies of Ollama's routes, and their conversion to requests and conversations."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from shardline_router.chat.conversation import LONGEST_NAME, Conversation, Tool
from shardline_router.chat.template import Message
from shardline_router.core.request import ANY_JSON_OBJECT, Beams, Grammar, JsonSchema, Request
from shardline_router.core.sampling import Sampling
from shardline_router.dialects.openai import chat_bodies
from shardline_router.dialects.openai.mapping import alternatives
from shardline_router.dialects.sampling import OllamaSampling
from shardline_router.dialects.turns import assistant_message, past_call, with_images
from shardline_router.http.body import Body, Integer, Integers, Number, Strings, Tenancy
from shardline_router.http.call import Call

FOR_EVER_SECONDS = 1e9
"""A longer time to stay loaded may not end on a date that can be written."""
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]{{1,18}})?)({'|'.join(UNIT_SECONDS)})")
_DURATION = re.compile(rf"-?(?:{_TERM.pattern}){{1,8}}")


def _seconds(value: object) -> object:
    """Read a duration as Go writes it, such as `1h30m`. Anything else is left to be read as a number."""
    if not isinstance(value, str) or not _DURATION.fullmatch(value):
        return value
    seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in _TERM.findall(value))
    return -seconds if value.startswith("-") else seconds


class KeepAlive(Body):
    keep_alive: Annotated[Number, BeforeValidator(_seconds, json_schema_input_type=float | str)] | None = None
    """How long the model stays loaded after this call: seconds, or a duration such as `5m`. Negative is for ever."""

    def apply_keep_alive(self, call: Call) -> None:
        seconds = self.keep_alive
        if seconds is None:
            return
        if call.tenant.name:  # All tenants share the model and its cache, so none decides for the others.
            call.ignore(["keep_alive"])
            return
        if not 0 <= seconds <= FOR_EVER_SECONDS:
            seconds = math.inf
        call.models.keep_alive(call.model, seconds)


class ModelCall(KeepAlive, Tenancy):
    model: str | None = None
    """The model's name or an adapter's. /api/tags lists them."""

    async def request_fields(self, call: Call) -> dict[str, Any]:
        adapter_id = await call.adapter_of(self.model)
        return {"adapter_id": adapter_id, "cache_salt": self.cache_salt, "priority": self.priority}


class OllamaOptions(OllamaSampling):
    """Options that concern loading, such as `num_ctx`, are the server's flags here. They are reported as ignored."""

    num_predict: Integer = -1
    """The most tokens to generate. 0 or less is the checkpoint's limit, or the whole context."""
    stop: Strings = Field(default_factory=list)
    repeat_last_n: Integer = 64
    """0 turns the penalties off, and with -1 they count the prompt too. With any other they count the whole answer."""

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {"repetition_penalty" if name == "repeat_penalty" else name: value for name, value in data.items()}

    def to_sampling(self) -> Sampling:
        sampling = super().to_sampling()
        if self.seed is not None and self.seed < 0:
            sampling = replace(sampling, seed=None)
        if self.repeat_last_n == 0:
            off: dict[str, Any] = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
            return replace(sampling, **off, left_out=sampling.left_out - off.keys())
        skips_prompt = self.repeat_last_n > 0
        return replace(sampling, repetition_skips_prompt=skips_prompt, counts_skip_prompt=skips_prompt)


class GenerationCall(ModelCall):
    """What chat and generate share."""

    options: OllamaOptions = Field(default_factory=OllamaOptions, examples=[{"num_predict": 20}])
    format: Literal["", "json"] | dict[str, Any] = ""
    """`json` for any object, or a JSON schema."""
    think: bool | Annotated[str, Field(max_length=LONGEST_NAME)] | None = None
    """Whether the model reasons first, or how hard: `low`, `medium` or `high`."""
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0)] = 0
    stream: bool = Field(True, examples=[False])

    @property
    def reasoning_effort(self) -> str | None:
        if isinstance(self.think, bool):
            return "medium" if self.think else "none"
        return self.think

    async def to_request(self, call: Call) -> Request:
        """The request without its prompt."""
        options = self.options
        return Request(
            prompt="",
            **await self.request_fields(call),
            sampling=options.to_sampling(),
            grammar=self._grammar(),
            beams=Beams(),
            max_new_tokens=options.num_predict if options.num_predict > 0 else None,
            stop=options.stop,
            cut_stop=True,
            raw_logprobs=self.logprobs,
            top_n_tokens=alternatives(call, "top_logprobs", self.top_logprobs if self.logprobs else 0),
        )

    def _grammar(self) -> Grammar | None:
        if isinstance(self.format, dict):
            return JsonSchema(self.format)
        return ANY_JSON_OBJECT if self.format else None


class PastFunction(chat_bodies.CalledFunction):
    index: Any = None


class PastCall(Body):
    id: str | None = None
    type: Any = None
    function: PastFunction


class OllamaMessage(Body):
    role: str
    content: str = ""
    thinking: str = ""
    images: Strings = Field(default_factory=list)
    """In base64."""
    tool_calls: list[PastCall] = Field(default_factory=list, fail_fast=True)
    tool_name: str | None = Field(None, validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str | None = None


class OllamaChatRequest(GenerationCall):
    messages: list[OllamaMessage] = Field(
        default_factory=list, fail_fast=True, examples=[[{"role": "user", "content": "Name a river."}]]
    )
    """Without any, the model is only loaded, or with `keep_alive: 0` unloaded."""
    tools: list[chat_bodies.OfferedTool] = Field(default_factory=list, fail_fast=True)

    def to_conversation(self) -> Conversation:
        functions = [tool.function for tool in self.tools if isinstance(tool, chat_bodies.Tool)]
        return Conversation(
            messages=list(_messages(self.messages)),
            tools=[Tool(each.name, each.description, each.parameters) for each in functions],
            reasoning_effort=self.reasoning_effort,
        )


def _messages(messages: Sequence[OllamaMessage]) -> Iterator[Message]:
    """Ollama's own client drops the ids of calls, so here they get ids, and results find them by name or by order."""
    unanswered: list[Message] = []
    for position, message in enumerate(messages):
        role, content = message.role.lower(), with_images(message.content, message.images)
        if role == "assistant":
            calls = [
                past_call(call.id or f"call_{position}_{index}", call.function.name, call.function.arguments)
                for index, call in enumerate(message.tool_calls)
            ]
            unanswered = list(calls)
            yield assistant_message(content, [message.thinking], calls)
        elif role == "tool":
            yield {"role": role, "content": content, "tool_call_id": _take_call_id(unanswered, message)}
        else:
            yield {"role": role, "content": content}


def _take_call_id(unanswered: list[Message], result: OllamaMessage) -> str:
    by_id = (call for call in unanswered if call["id"] == result.tool_call_id)
    by_name = (call for call in unanswered if call["function"]["name"] == result.tool_name)
    call = next(chain(by_id, by_name, unanswered), None)
    if call is None:
        return result.tool_call_id or ""
    unanswered.remove(call)
    return str(call["id"])


class OllamaGenerateRequest(GenerationCall):
    prompt: str = Field("", examples=["Name a river."])
    """Without one, the model is only loaded, or with `keep_alive: 0` unloaded."""
    system: str = ""
    images: Strings = Field(default_factory=list)
    """In base64."""
    raw: bool = False
    """Use `prompt` as it is, without the chat template."""
    suffix: str = ""
    """The text after the answer, for a model that can fill in the middle."""
    context: Integers = Field(default_factory=list)
    """That of an earlier reply, to go on from it."""
    template: str = ""
    """Not supported."""

    def to_conversation(self) -> Conversation:
        messages: list[Message] = [{"role": "user", "content": with_images(self.prompt, self.images)}]
        if self.system:
            messages.insert(0, {"role": "system", "content": self.system})
        return Conversation(messages=messages, reasoning_effort=self.reasoning_effort)


class EmbeddingCall(ModelCall):
    options: Body = Field(default_factory=Body)
    """Reported as ignored."""


class OllamaEmbedRequest(EmbeddingCall):
    input: Strings = Field(default_factory=list, examples=[["What is deep learning?"]])
    truncate: bool = True
    dimensions: Integer | None = None


class OllamaEmbeddingsRequest(EmbeddingCall):
    prompt: str = Field("", examples=["What is deep learning?"])


class ShowRequest(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))
    verbose: bool = False
    """Without effect."""
