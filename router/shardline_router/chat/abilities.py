"""What a chat template can express, found by rendering small conversations and looking at what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from shardline_router.chat.formats import NATIVE_FORMATS, CallFormat
from shardline_router.chat.parser import END_THINK, THINK
from shardline_router.chat.template import ChatTemplate, Message, TemplateError

_TOOL = {
    "type": "function",
    "function": {
        "name": "sample",
        "description": "PURPOSE",
        "parameters": {"type": "object", "properties": {"key": {"type": "integer", "description": "A key."}}},
    },
}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "sample", "arguments": {"key": 1}}}
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "RESULT"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Abilities:
    system_role: bool
    developer_role: bool
    needs_parts: bool
    """Content must be a list of parts, even if it is only text."""
    image_token: str | None
    """What the template writes for an image."""
    call_format: CallFormat | None
    """Set if the template lists tools, and writes calls and their results."""
    calls_without_tools: bool
    """It writes calls and results also when it is given no tools."""
    parallel_calls: bool
    """One message can hold several calls."""
    reasons: bool

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        def render(*messages: Message, tools: Sequence[dict[str, Any]] | None = None) -> str:
            try:
                return template.render([_with_parts(m) if needs_parts else m for m in messages], tools=tools)
            except TemplateError:
                return ""

        question = {"role": "user", "content": "QUESTION"}
        needs_parts = False
        needs_parts = "QUESTION" not in render(question) and "QUESTION" in render(_with_parts(question))
        parts = [{"type": "text", "text": "BEFORE"}, {"type": "image"}, {"type": "text", "text": "AFTER"}]
        around_image = render({"role": "user", "content": parts})
        image_token = around_image.partition("BEFORE")[2].partition("AFTER")[0].strip()

        one_call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        two_calls = {**one_call, "tool_calls": [_CALL, _CALL]}
        with_tools = render(question, one_call, _RESULT, tools=[_TOOL])
        call_format = _format_in(with_tools) if "PURPOSE" in with_tools else None
        return cls(
            system_role="RULES" in render({"role": "system", "content": "RULES"}, question),
            developer_role="developer" in template.source
            and "RULES" in render({"role": "developer", "content": "RULES"}, question),
            needs_parts=needs_parts,
            # A template that knows no parts may print the list as Python would.
            image_token=image_token if image_token and "'type'" not in image_token else None,
            call_format=call_format,
            calls_without_tools=call_format is not None and _format_in(render(question, one_call, _RESULT)) is not None,
            parallel_calls=render(question, two_calls, _RESULT, _RESULT, tools=[_TOOL]).count('{"key": 1}') == 2,
            reasons=THINK in template.source or END_THINK in template.source,
        )


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _format_in(prompt: str) -> CallFormat | None:
    """The format of the sample call in `prompt`, if its result is there too. Blanks do not count."""
    dense = "".join(prompt.split())
    for form in NATIVE_FORMATS:
        written = (
            ("" if form.marker_is_optional else form.marker) + form.openings[0] + form.head("sample") + '{"key":1}'
        )
        if "".join(written.split()) in dense and "RESULT" in dense.replace("_RESULT", ""):
            return form
    return None
