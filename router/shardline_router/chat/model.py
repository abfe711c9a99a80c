"""From a conversation to the prompt, the grammar and the shape of the assistant's next turn."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from shardline_router.chat import history
from shardline_router.chat.abilities import Abilities
from shardline_router.chat.conversation import Conversation
from shardline_router.chat.formats import GENERIC, CallFormat
from shardline_router.chat.grammar import Calls, reply_grammar
from shardline_router.chat.parser import END_THINK, THINK, ReplyShape, Thinking
from shardline_router.chat.reader import ReplyReader
from shardline_router.chat.template import ChatTemplate, Message
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.prompt import ImageLink, Parts
from shardline_router.core.request import Grammar, JsonSchema, Request
from shardline_router.text.tokenizer import Tokenizer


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

    def request(self, conversation: Conversation, base: Request) -> Request:
        """Complete `base`, whose grammar is the format of an answer that is no call. Blocks while rendering."""
        turn = self.turn(conversation, base.grammar)
        return replace(
            base,
            prompt=_with_image_parts(turn.prompt) if _image_urls(conversation.messages) else turn.prompt,
            add_special_tokens=False,  # the template has written them
            grammar=turn.grammar,
            reader=partial(ReplyReader, turn.shape, turn.marker_ids),
        )

    def turn(self, conversation: Conversation, answer: Grammar | None = None) -> Turn:
        calls = None
        if parameters := {tool.name: tool.parameters for tool in conversation.callable_tools}:
            required = conversation.tool_choice == "required"
            calls = Calls(parameters=parameters, required=required, parallel=conversation.parallel_calls)
        allows_text = answer is None and conversation.tool_choice != "required"
        form = self._call_format(calls, answer)
        last = conversation.messages[-1]
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
        prompt = self._prompt(conversation, form, continues, allows_text)
        shape = ReplyShape(
            thinking=self._thinking(prompt, str(last["content"]) if continues else ""),
            call_format=form if calls else None,
            functions=list(calls.parameters) if calls else (),
            text_before_calls=allows_text,
        )
        markers = [*(form.markers if calls else ()), *(() if shape.thinking is Thinking.NEVER else (THINK, END_THINK))]
        ids = {marker: id for marker in markers if (id := self._tokenizer.token_id(marker)) is not None}
        return Turn(prompt, reply_grammar(shape, answer, calls, ids), shape, set(ids.values()))

    def _call_format(self, calls: Calls | None, answer: Grammar | None) -> CallFormat:
        form = self._abilities.call_format or GENERIC
        if calls is None or calls.required or not isinstance(answer, JsonSchema) or not form.marker_is_optional:
            return form
        # A call without a marker is a JSON object, and could not be told from the answer.
        return GENERIC

    def _prompt(self, conversation: Conversation, form: CallFormat, continues: bool, allows_text: bool) -> str:
        messages, abilities = list(conversation.messages), self._abilities
        if messages[-1]["role"] == "assistant" and not continues and "tool_calls" not in messages[-1]:
            messages = messages[:-1] or messages  # it is empty, so there is nothing to continue
        tools = [tool.for_template() for tool in conversation.tools] if conversation.callable_tools else None
        if tools and conversation.tool_prompt:
            at = len(messages) - 2 if continues and len(messages) > 1 else len(messages) - 1
            content = history.joined(messages[at]["content"], "\n---\n", conversation.tool_prompt)
            messages[at] = {**messages[at], "content": content}

        if form is abilities.call_format and (tools or abilities.calls_without_tools):
            messages = history.with_native_calls(messages, form, abilities.parallel_calls)
        else:
            may_conclude = messages[-1]["role"] == "tool" and allows_text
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


def _with_image_parts(prompt: str) -> Parts:
    pieces = re.split(r"!\[\]\(([^)]*)\)", prompt)
    return Parts([ImageLink(piece) if index % 2 else piece for index, piece in enumerate(pieces)])


def _with_markup(prompt: str, image_token: str, urls: Sequence[str]) -> str:
    """Put each image where the template has placed it, in the markup that the service expands."""
    first, *rest = prompt.split(image_token)
    if len(rest) != len(urls):
        raise InvalidRequest(
            f"`messages` has {len(urls)} images, but the prompt has {image_token} {len(rest)} times", "messages"
        )
    return first + "".join(history.image_markup(url) + text for url, text in zip(urls, rest, strict=True))
