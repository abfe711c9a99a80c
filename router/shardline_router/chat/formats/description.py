"""How a model writes its reasoning, its text and its calls. The grammar and the parser are both made from this.

All strings here are patterns: literal text, in which a few private characters stand for what varies.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

NAME = "\ue000"
"""The name of the function that is being called."""
KEY = "\ue001"
"""The name of the argument that is being written."""
ID = "\ue002"
"""A call's id, which the model makes up."""
INDEX = "\ue003"
"""A call's number."""
GAP = "\ue004"
"""Blanks, or nothing."""

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Notation(enum.Enum):
    JSON = enum.auto()
    PYTHON = enum.auto()
    """JSON, or what `repr` writes."""
    RAW = enum.auto()
    """A string as it is, up to what follows it."""
    QUOTED = enum.auto()
    """A string as it is, after a quote, up to a quote that a separator follows."""
    NESTED = enum.auto()
    """An array or an object, in the format's own layout for those."""


@dataclass(frozen=True, slots=True)
class Wrap:
    """One entry of an object or an array reads `before VALUE after`."""

    before: str
    after: str
    notation: Notation


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Layout:
    """An object or an array reads `first ENTRY (between ENTRY)* last`, or `empty`."""

    first: str
    between: str
    last: str
    empty: str
    wraps: Mapping[str, tuple[Wrap, ...]]
    """The ways to write an entry, by its JSON type."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """After an opening, calls read `CALL (separator CALL)* closing`, and CALL is `NAME after_name ARGUMENTS tail`.

    A tuple holds alternatives, and the template's own comes first.
    """

    after_name: tuple[str, ...]
    arguments: Notation | Layout = Notation.JSON
    """One value in JSON or Python's notation, or an entry for each argument."""
    nested: Mapping[str, Layout] = field(default_factory=dict)
    """For `array` and `object`, where their notation is NESTED."""
    tail: tuple[str, ...]
    separator: tuple[str, ...]
    """Empty if a reply holds one call at most."""
    closing: str
    text_follows: bool = False
    """The reply's text comes after its calls."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Openings:
    """What leads from one place in a reply to its text, and to the name of its first call."""

    text: tuple[str, ...] = ("",)
    calls: tuple[str, ...] = ()
    remark: tuple[str, ...] = ()
    """To text that only announces calls."""

    @property
    def text_is_bare(self) -> bool:
        return not self.text[0].strip()


@dataclass(frozen=True, slots=True, kw_only=True)
class ThoughtFormat:
    open: str
    close: str
    """The first marker after the reasoning. What follows it is part of the openings."""
    close_alone: bool = False
    """A reply without reasoning may begin with `close`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    thought: ThoughtFormat | None = None
    at_start: Openings = Openings()
    after_thought: Openings = Openings()
    in_text: Openings = Openings()
    text_closing: str = ""
    """What may follow the text, before the end token."""
    calls: CallFormat | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStyle:
    """A format of replies, and how the prompt comes to show it."""

    form: ReplyFormat
    template_lists_tools: bool
    template_writes_calls: bool
    as_text: tuple[str, CallFormat]
    """The opening and the format of past calls, where the template does not write them."""
    example: str = ""
    """A call for the instructions, where the template does not list the tools."""


class Place(enum.Enum):
    """Where in a reply the prompt leaves the model."""

    START = enum.auto()
    THOUGHT = enum.auto()
    AFTER_THOUGHT = enum.auto()
    TEXT = enum.auto()


def _uniform(notation: Notation, *befores: str) -> dict[str, tuple[Wrap, ...]]:
    return dict.fromkeys(TYPES, tuple(Wrap(before, "", notation) for before in befores))


def _bracketed(brackets: str, wraps: Mapping[str, tuple[Wrap, ...]]) -> Layout:
    left, right = brackets[0], brackets[1]
    return Layout(first=left + GAP, between=f"{GAP},{GAP}", last=GAP + right, empty=left + GAP + right, wraps=wraps)


PYTHON_LAYOUTS = {
    "object": _bracketed("{}", _uniform(Notation.PYTHON, f'"{KEY}"{GAP}:{GAP}', f"'{KEY}'{GAP}:{GAP}")),
    "array": _bracketed("[]", _uniform(Notation.PYTHON, "")),
}

# For templates that have no calls. Small models take to this one most readily.
GENERIC_OPENING = '<tool_call>[{"name": "'
GENERIC_CALLS = CallFormat(
    after_name=('", "arguments": ',), tail=("}",), separator=(', {"name": "',), closing="]</tool_call>"
)
