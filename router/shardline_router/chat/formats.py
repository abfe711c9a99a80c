"""How models write tool calls. One description serves the prompt, the grammar and the parser."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardline_router.core.events import ToolCall


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """Calls read `marker opening CALL (separator CALL)* closing`, where CALL is `head(name) ARGUMENTS tail`."""

    marker: str
    """What announces calls. The tokenizer may have a special token for it."""
    marker_is_optional: bool = False
    openings: tuple[str, ...] = ("",)
    """The usual opening, and others that some models of the family write."""
    before_name: str
    after_name: str
    tail: str
    separator: str
    closing: str = ""
    inner_markers: tuple[str, ...] = ()
    """Other parts of the above that may be special tokens."""
    id_length: int | None = None
    """Set if templates refuse call ids of any other length."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker, *self.inner_markers)

    def head(self, name: str) -> str:
        return self.before_name + name + self.after_name

    def triggers(self, names: Iterable[str]) -> list[str]:
        """The strings at which free text ends and calls begin."""
        bare = [opening + self.head(name) for name in names for opening in self.openings]
        return [self.marker, *bare] if self.marker_is_optional else [self.marker]

    def write(self, calls: Sequence[ToolCall]) -> str:
        body = self.separator.join(self.head(call.name) + call.arguments + self.tail for call in calls)
        return ("" if self.marker_is_optional else self.marker) + self.openings[0] + body + self.closing


HERMES = CallFormat(
    marker="<tool_call>",
    openings=("\n",),
    before_name='{"name": "',
    after_name='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
    inner_markers=("</tool_call>",),
)
LLAMA_3 = CallFormat(
    marker="<|python_tag|>",
    marker_is_optional=True,
    openings=("{", '{"type": "function", '),
    before_name='"name": "',
    after_name='", "parameters": ',
    tail="}",
    separator="; {",
)
MISTRAL = CallFormat(
    marker="[TOOL_CALLS]",
    openings=("[", " ["),
    before_name='{"name": "',
    after_name='", "arguments": ',
    tail="}",
    separator=", ",
    closing="]",
    id_length=9,
)
MISTRAL_ARGS = CallFormat(
    marker="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    tail="",
    separator="[TOOL_CALLS]",
    inner_markers=("[ARGS]",),
    id_length=9,
)
NATIVE_FORMATS = (HERMES, LLAMA_3, MISTRAL, MISTRAL_ARGS)

# For templates that have no format. Small models take to this one most readily.
GENERIC = CallFormat(
    marker="<tool_call>",
    openings=("[",),
    before_name='{"name": "',
    after_name='", "arguments": ',
    tail="}",
    separator=", ",
    closing="]</tool_call>",
    inner_markers=("</tool_call>",),
)
