"""From a conversation to the prompt, the grammar and the shape of the assistant's next turn."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardline_router.chat import history
from shardline_router.chat.abilities import Abilities
from shardline_router.chat.formats import GENERIC, CallFormat
from shardline_router.chat.grammar import Calls, reply_grammar
from shardline_router.chat.parser import END_THINK, THINK, ReplyShape, Thinking
from shardline_router.chat.template import ChatTemplate, Message
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Grammar, JsonSchema
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    """As OpenAI has them, without null fields. An image part is `{"type": "image", "url": ...}`."""
    tools: Sequence[dict[str, Any]] = ()
    calls: Calls | None = None
    """None if no tool may be called, and then the model is not shown any."""
    tool_prompt: str | None = None
    answer: Grammar | None = None
    """The format of an answer that is not a call."""
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def allows_text(self) -> bool:
        """Whether the reply may be free text."""
        return self.answer is None and not (self.calls and self.calls.required)


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str
    grammar: Grammar | None
    shape: ReplyShape
    marker_ids: Collection[int]
    """Tokens whose text the parser has to see, even if they are special."""


class ChatModel:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, *, accepts_images: bool = False) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._accepts_images = accepts_images
        self._abilities = Abilities.of(template)

    def turn(self, conversation: Conversation) -> Turn:
        """Blocks for as long as the template takes."""
        calls, answer = conversation.calls, conversation.answer
        form = self._call_format(conversation)
        last = conversation.messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        prompt = self._prompt(conversation, form, continues)
        shape = ReplyShape(
            thinking=self._thinking(prompt, str(last["content"]) if continues else ""),
            call_format=form if calls else None,
            functions=list(calls.parameters) if calls else (),
            text_before_calls=conversation.allows_text,
        )
        markers = [*(form.markers if calls else ()), *(() if shape.thinking is Thinking.NEVER else (THINK, END_THINK))]
        ids = {marker: id for marker in markers if (id := self._tokenizer.token_id(marker)) is not None}
        return Turn(prompt, reply_grammar(shape, answer, calls, ids), shape, set(ids.values()))

    def _call_format(self, conversation: Conversation) -> CallFormat:
        form = self._abilities.call_format or GENERIC
        calls, answer = conversation.calls, conversation.answer
        if calls is None or calls.required or not isinstance(answer, JsonSchema) or not form.marker_is_optional:
            return form
        # A call without a marker is a JSON object, and could not be told from the answer.
        return GENERIC

    def _prompt(self, conversation: Conversation, form: CallFormat, continues: bool) -> str:
        messages, abilities = list(conversation.messages), self._abilities
        if messages[-1]["role"] == "assistant" and not continues and "tool_calls" not in messages[-1]:
            messages = messages[:-1] or messages  # it is empty, so there is nothing to continue
        tools = conversation.tools if conversation.calls else None
        if tools and conversation.tool_prompt:
            at = len(messages) - 2 if continues and len(messages) > 1 else len(messages) - 1
            content = history.joined(messages[at]["content"], "\n---\n", conversation.tool_prompt)
            messages[at] = {**messages[at], "content": content}

        if form is abilities.call_format and (tools or abilities.calls_without_tools):
            messages = history.with_native_calls(messages, form, abilities.parallel_calls)
        else:
            may_conclude = messages[-1]["role"] == "tool" and conversation.allows_text
            messages = history.with_calls_as_text(messages, form)
            if tools:
                messages = history.with_tools_as_text(
                    messages, tools, may_conclude=may_conclude, system_role=abilities.system_role
                )
            tools = None

        urls = _image_urls(messages)
        if urls and not self._accepts_images:
            raise InvalidRequest("this model takes no images, but `messages` has an `image_url` part", "messages")
        prompt = self._template.render(
            [history.for_template(message, abilities) for message in messages],
            tools=tools,
            variables=conversation.variables,
            continue_final_message=continues,
        )
        return _with_markup(prompt, abilities.image_token, urls) if urls and abilities.image_token else prompt

    def _thinking(self, prompt: str, said_so_far: str) -> Thinking:
        if not self._abilities.reasons:
            return Thinking.NEVER
        end = prompt.rstrip()
        if end.endswith(THINK) or said_so_far.rfind(THINK) > said_so_far.rfind(END_THINK):
            return Thinking.BEGUN
        return Thinking.NEVER if said_so_far or end.endswith(END_THINK) else Thinking.MAY_BEGIN


def _image_urls(messages: Sequence[Message]) -> list[str]:
    parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
    return [part["url"] for part in parts if part["type"] == "image"]


def _with_markup(prompt: str, image_token: str, urls: Sequence[str]) -> str:
    """Put each image where the template has placed it, in the markup that the service expands."""
    first, *rest = prompt.split(image_token)
    if len(rest) != len(urls):
        raise InvalidRequest(
            f"`messages` has {len(urls)} images, but the prompt has {image_token} {len(rest)} times", "messages"
        )
    return first + "".join(history.image_markup(url) + text for url, text in zip(urls, rest, strict=True))
