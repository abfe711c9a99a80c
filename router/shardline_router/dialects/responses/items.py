"""The items of a Responses conversation, and the chat messages that they spell."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from shardline_router.chat.content import Content, joined
from shardline_router.chat.template import Message
from shardline_router.dialects.turns import Name, assistant_message, concatenated, past_call
from shardline_router.http.body import Body


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Any = None
    logprobs: Any = None


class ItemImage(Body):
    type: Literal["input_image"]
    image_url: str
    """A `data:` link or an address. There are no files to name by `file_id`."""
    detail: str | None = None


class ItemRefusal(Body):
    type: Literal["refusal"]
    refusal: str


_Part = Annotated[ItemText | ItemImage | ItemRefusal, Field(discriminator="type")]
ItemContent = Annotated[list[_Part], Field(fail_fast=True)] | str


class _Item(Body):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: ItemContent


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ItemText] = Field(default_factory=list, fail_fast=True)
    summary: list[ItemText] = Field(default_factory=list, fail_fast=True)
    """Read if there is no `content`."""


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str = "{}"


class CallOutputItem(_Item):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: ItemContent = ""


class ItemReference(Body):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(item: object) -> object:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


WholeItem = MessageItem | ReasoningItem | CallItem | CallOutputItem
Item = Annotated[WholeItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)]


def messages_of(items: Iterable[WholeItem]) -> Iterator[Message]:
    """A run of the assistant's items is one message, as the model wrote it in one turn."""
    for by_assistant, run in groupby(items, _is_assistants):
        if by_assistant:
            yield _assistant_message(list(run))
            continue
        for item in run:
            if isinstance(item, CallOutputItem):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)}
            elif isinstance(item, MessageItem):
                yield {"role": item.role, "content": _content(item.content)}


def _is_assistants(item: WholeItem) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


def _assistant_message(run: Sequence[WholeItem]) -> Message:
    said = [_content(item.content) for item in run if isinstance(item, MessageItem)]
    thoughts = [part.text for item in run if isinstance(item, ReasoningItem) for part in item.content or item.summary]
    calls = [past_call(item.call_id, item.name, item.arguments) for item in run if isinstance(item, CallItem)]
    return assistant_message(joined("\n\n", *said), thoughts, calls)


def _content(content: ItemContent) -> Content:
    return content if isinstance(content, str) else concatenated([_part(part) for part in content])


def _part(part: ItemText | ItemImage | ItemRefusal) -> Content:
    if isinstance(part, ItemImage):
        return [{"type": "image", "url": part.image_url}]
    return part.text if isinstance(part, ItemText) else part.refusal
