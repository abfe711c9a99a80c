"""The items of a Responses conversation, and their conversion to chat messages."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from shardline_router.chat.content import Content, joined, unserved_part
from shardline_router.chat.template import Message
from shardline_router.dialects.responses.tools import SEARCH, OfferedTool, function_name
from shardline_router.dialects.turns import Name, assistant_message, concatenated, past_call, text_call
from shardline_router.dialects.unserved import ByType, Unserved
from shardline_router.http.body import Body


class ItemText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Any = None
    logprobs: Any = None


class ItemImage(Body):
    type: Literal["input_image"]
    image_url: str | None = None
    """A `data:` link or an address. There are no files to name by `file_id`."""
    detail: str | None = None


class ItemRefusal(Body):
    type: Literal["refusal"]
    refusal: str


_Part = Annotated[ItemText | ItemImage | ItemRefusal | Unserved, ByType()]
ItemContent = Annotated[list[_Part], Field(fail_fast=True)] | str


class _Item(Body):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: ItemContent


class AgentMessageItem(_Item):
    """What another of Codex's agents says to this one. The model reads it as the user's."""

    type: Literal["agent_message"]
    content: ItemContent


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[_Part] = Field(default_factory=list, fail_fast=True)
    summary: list[_Part] = Field(default_factory=list, fail_fast=True)
    """Read if there is no `content`."""


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    namespace: Name | None = None
    name: Name
    arguments: str = "{}"


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: Name | None = None
    name: Name
    input: str = ""


class SearchCallItem(_Item):
    type: Literal["tool_search_call"]
    call_id: str = ""
    execution: Any = None
    arguments: Any = Field(default_factory=dict)


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: ItemContent = ""


class ToolsItem(_Item):
    """Tools that can be called from here on."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    execution: Any = None
    role: Any = None
    tools: list[OfferedTool] = Field(default_factory=list, fail_fast=True)


class ItemReference(Body):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(item: object) -> object:
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    has_only_id = item.keys() <= {"id", "type"}
    return item | {"type": "item_reference" if has_only_id else "message"}


_Call = CallItem | CustomCallItem | SearchCallItem
_Whole = MessageItem | AgentMessageItem | ReasoningItem | _Call | CallOutputItem | ToolsItem | Unserved
WholeItem = Annotated[_Whole, ByType()]
Item = Annotated[_Whole | ItemReference, ByType(), BeforeValidator(_with_type)]
_TOOLS: TypeAdapter[list[OfferedTool]] = TypeAdapter(list[OfferedTool], config={"defer_build": True})


def messages_of(items: Iterable[WholeItem]) -> Iterator[Message]:
    """A run of the assistant's items is one message, as the model wrote it in one turn.

    A message that loads tools has them under `tools`, as JSON, so that they are stored with it.
    """
    served = (item for item in items if not isinstance(item, Unserved))
    for by_assistant, run in groupby(served, _is_assistants):
        if by_assistant:
            yield _assistant_message(list(run))
            continue
        for item in run:
            match item:
                case CallOutputItem():
                    yield {"role": "tool", "tool_call_id": item.call_id, "content": content_of(item.output)}
                case MessageItem():
                    yield {"role": item.role, "content": content_of(item.content)}
                case AgentMessageItem():
                    yield {"role": "user", "content": content_of(item.content)}
                case ToolsItem(type="tool_search_output"):
                    yield {"role": "tool", "tool_call_id": item.call_id, "tools": dump_tools(item.tools)}
                case ToolsItem():
                    yield {"role": "developer", "tools": dump_tools(item.tools)}


def dump_tools(tools: Iterable[OfferedTool]) -> list[dict[str, Any]]:
    return [tool.model_dump() for tool in tools if not isinstance(tool, Unserved)]


def tools_in(message: Message) -> list[OfferedTool]:
    return _TOOLS.validate_python(message["tools"]) if "tools" in message else []


def _is_assistants(item: WholeItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | _Call)


def _assistant_message(run: Sequence[WholeItem]) -> Message:
    contents, calls = [], []
    reasoning: list[str] = []
    for item in run:
        if isinstance(item, MessageItem):
            contents.append(content_of(item.content))
        elif isinstance(item, ReasoningItem):
            parts = item.content or item.summary
            reasoning += [part.text for part in parts if isinstance(part, ItemText)]
        elif isinstance(item, _Call):
            calls.append(_call(item))
    return assistant_message(joined("\n\n", *contents), reasoning, calls)


def _call(item: _Call) -> Message:
    if isinstance(item, SearchCallItem):
        return past_call(item.call_id, SEARCH, json.dumps(item.arguments, ensure_ascii=False))
    name = function_name(item.namespace, item.name)
    if isinstance(item, CustomCallItem):
        return text_call(item.call_id, name, item.input)
    return past_call(item.call_id, name, item.arguments)


def content_of(content: ItemContent) -> Content:
    if isinstance(content, str):
        return content
    return concatenated([_part(part) for part in content])


def _part(part: _Part) -> Content:
    match part:
        case ItemText():
            return part.text
        case ItemRefusal():
            return part.refusal
        case ItemImage(image_url=None):
            return [unserved_part("input_image/file_id")]
        case ItemImage():
            return [{"type": "image", "url": part.image_url}]
        case Unserved():
            return part.to_content()
