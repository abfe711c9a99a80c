"""Splits generated text, as it arrives, into reasoning, content and tool calls."""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline_router.chat.formats import CallFormat
from shardline_router.core.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text

THINK = "<think>"
END_THINK = "</think>"


class Thinking(enum.Enum):
    """Where the prompt leaves the model."""

    NEVER = enum.auto()
    MAY_BEGIN = enum.auto()
    BEGUN = enum.auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyShape:
    """What a reply may hold. The grammar and the parser are both made from it, so they agree."""

    thinking: Thinking = Thinking.NEVER
    call_format: CallFormat | None = None
    functions: Sequence[str] = ()
    text_before_calls: bool = True

    @property
    def triggers(self) -> list[str]:
        return self.call_format.triggers(self.functions) if self.call_format else []


Kind = type[Text | Reasoning | Arguments]


class ReplyParser:
    """The pieces do not depend on how the text was cut up. Calls are well formed, since a grammar wrote them."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._triggers = shape.triggers
        self._heads = {shape.call_format.head(name): name for name in shape.functions} if shape.call_format else {}
        self._pending = ""
        self._pieces: list[Event] = []
        self._arguments = _JsonObject()
        self._kind_if_cut: Kind | None = Text
        # A state takes what it can from `_pending`, and returns True if it has handed over to another state.
        self._state: Callable[[], bool] = self._at_answer
        if shape.thinking is Thinking.MAY_BEGIN:
            self._state = self._at_start
        elif shape.thinking is Thinking.BEGUN:
            self._begin_reasoning()

    @property
    def in_text(self) -> bool:
        return self._kind_if_cut is Text

    def feed(self, text: str) -> list[Event]:
        """Return what is certain by now. Text that may begin a marker is held back."""
        self._pending += text
        self._pieces = []
        while self._state():
            pass
        return self._pieces

    def finish(self) -> list[Event]:
        """Return what was held back."""
        self._pieces = []
        if self._kind_if_cut is not None:
            self._emit(self._kind_if_cut, len(self._pending))
        return self._pieces

    def _at_start(self) -> bool:
        text = self._pending.lstrip(" \n")
        if text.startswith(THINK):
            self._pending = text.removeprefix(THINK)
            self._begin_reasoning()
        elif THINK.startswith(text):
            return False
        else:
            self._state = self._at_answer
        return True

    def _begin_reasoning(self) -> None:
        self._kind_if_cut = Reasoning
        self._state = lambda: self._skip_line_breaks(then=self._in_reasoning)

    def _skip_line_breaks(self, then: Callable[[], bool]) -> bool:
        self._pending = self._pending.lstrip("\n")
        if self._pending:
            self._state = then
        return bool(self._pending)

    def _in_reasoning(self) -> bool:
        if not self._emit_until(Reasoning, [END_THINK]):
            return False
        self._pending = self._pending.removeprefix(END_THINK)
        self._kind_if_cut = Text
        self._state = lambda: self._skip_line_breaks(then=self._at_answer)
        return True

    def _at_answer(self) -> bool:
        if self._shape.text_before_calls:
            self._state = self._in_text if self._triggers else self._in_plain_text
        elif self._pending.startswith(tuple(self._triggers)):
            self._begin_calls()
        elif any(trigger.startswith(self._pending) for trigger in self._triggers):
            return False
        else:
            self._state = self._in_plain_text
        return True

    def _in_plain_text(self) -> bool:
        self._emit(Text, len(self._pending))
        return False

    def _in_text(self) -> bool:
        if found := self._emit_until(Text, self._triggers):
            self._begin_calls()
        return found

    def _begin_calls(self) -> None:
        self._kind_if_cut = None
        self._state = self._between_calls

    def _between_calls(self) -> bool:
        # The longest of those that end first, because one function's name may be the end of another's.
        ends = [(at + len(head), at, head) for head in self._heads if (at := self._pending.find(head)) >= 0]
        if not ends:
            return False
        end, _, head = min(ends)
        self._pending = self._pending[end:]
        self._pieces.append(CallStart(self._heads[head]))
        self._arguments = _JsonObject()
        self._state = self._in_arguments
        return True

    def _in_arguments(self) -> bool:
        self._emit(Arguments, self._arguments.take(self._pending))
        if self._arguments.closed:
            self._pieces.append(CallEnd())
            self._state = self._between_calls
        return self._arguments.closed

    def _emit_until(self, kind: Kind, markers: Sequence[str]) -> bool:
        """Emit up to the first marker, less the blanks before it, and say whether there is one."""
        text = self._pending
        found = [at for marker in markers if (at := text.find(marker)) >= 0]
        end = min(found) if found else min(_start_of_partial(text, marker) for marker in markers)
        self._emit(kind, len(text[:end].rstrip()))
        if found:
            self._pending = text[end:]
        return bool(found)

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._pieces.append(kind(self._pending[:length]))
            self._pending = self._pending[length:]


def _start_of_partial(text: str, marker: str) -> int:
    """Where the longest tail of `text` that begins `marker` starts; the length of `text` if there is none."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)


class _JsonObject:
    """Finds the end of one JSON object in text that comes in parts."""

    _SIGNIFICANT = re.compile(r'[{}"\\]')

    def __init__(self) -> None:
        self.closed = False
        self._depth = 0
        self._in_string = False
        self._resume = 0

    def take(self, text: str) -> int:
        """Return how much of `text` belongs to the object."""
        while found := self._SIGNIFICANT.search(text, self._resume):
            character, self._resume = found.group(), found.end()
            if character == "\\":
                self._resume += 1
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return found.end()
        # An escape may have its second character in the next part.
        self._resume = max(0, self._resume - len(text))
        return len(text)
