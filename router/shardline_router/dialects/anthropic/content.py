"""Anthropic's messages and their content blocks, and the chat messages that they spell."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_router.chat.content import Content, joined
from shardline_router.chat.template import Message
from shardline_router.dialects.turns import Name, assistant_message, concatenated, past_call
from shardline_router.http.body import Body


class Cacheable(Body):
    cache_control: Any = None
    """Without effect: every prefix is cached."""


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Any = None


class Base64Source(Body):
    type: Literal["base64"]
    media_type: Name
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")


class TextSource(Body):
    type: Literal["text"]
    media_type: Any = None
    data: str


_TextOrImage = Annotated[TextBlock | ImageBlock, Field(discriminator="type")]


class BlocksSource(Body):
    type: Literal["content"]
    content: Annotated[list[_TextOrImage], Field(fail_fast=True)] | str


class DocumentBlock(Cacheable):
    """Text, or text and images. A PDF is refused."""

    type: Literal["document"]
    source: TextSource | BlocksSource = Field(discriminator="type")
    title: str = ""
    context: str = ""


class SearchResultBlock(Cacheable):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock] = Field(fail_fast=True)


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: Any = None


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: Name
    input: dict[str, Any]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[Readable, Field(discriminator="type")]], Field(fail_fast=True)] | str = ""
    is_error: bool = False
    """The model then reads `Error: ` before the content."""


AnyBlock = Readable | ThinkingBlock | ToolUseBlock | ToolResultBlock


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Annotated[AnyBlock, Field(discriminator="type")]], Field(fail_fast=True)] | str

    def to_messages(self) -> Iterator[Message]:
        """Each result is a message of its own, ahead of what the user says beside it."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            content = concatenated(["Error: " if result.is_error else "", _content(result.content)])
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        said = _content(self.content)
        if self.role == "assistant":
            thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
            uses = [block for block in blocks if isinstance(block, ToolUseBlock)]
            yield assistant_message(said, thoughts, [past_call(use.id, use.name, use.input) for use in uses])
        elif said or not results:
            yield {"role": self.role, "content": said}


def _content(blocks: str | Sequence[AnyBlock]) -> Content:
    if isinstance(blocks, str):
        return blocks
    return concatenated([_read(block) for block in blocks if isinstance(block, Readable)])


def _read(block: Readable) -> Content:
    match block:
        case TextBlock():
            return block.text
        case ImageBlock():
            return [{"type": "image", "url": block.source.url}]
        case DocumentBlock(source=source):
            body = source.data if isinstance(source, TextSource) else _content(source.content)
            return joined("\n", block.title, block.context, body, "\n")
        case SearchResultBlock():
            return joined("\n", block.title, block.source, *(part.text for part in block.content), "\n")
