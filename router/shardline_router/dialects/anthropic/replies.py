"""The shapes of the replies, for the OpenAPI document."""

from typing import Any, Literal

from shardline_router.dialects.openai.replies import Reply


class TextContent(Reply):
    type: Literal["text"]
    text: str


class ThinkingContent(Reply):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseContent(Reply):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Reply):
    input_tokens: int
    """Without those from the cache."""
    cache_read_input_tokens: int
    output_tokens: int


class MessageReply(Reply):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextContent | ThinkingContent | ToolUseContent]
    stop_reason: Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"] | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(Reply):
    """Which of the optional fields it has depends on its type."""

    type: str
    message: MessageReply | None = None
    index: int | None = None
    content_block: TextContent | ThinkingContent | ToolUseContent | None = None
    delta: dict[str, str | None] | None = None
    usage: MessageUsage | None = None


class TokenCount(Reply):
    input_tokens: int


class AnthropicError(Reply):
    type: str
    message: str


class AnthropicErrorReply(Reply):
    type: Literal["error"]
    error: AnthropicError
