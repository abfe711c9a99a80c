"""Folds the events of one answer into segments: runs of reasoning, runs of text, and tool calls.

A whole reply is read from `Reply` at the end. Responses and Messages also stream the changes that `Reply.add` returns.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

from shardline_router.core.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text, ToolCall
from shardline_router.core.request import Answer, Finish, FinishReason, Token

SegmentKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Segment:
    """A content block of Messages, or an output item of Responses."""

    index: int
    kind: SegmentKind
    name: str = ""
    """Of the function that is called."""
    deltas: list[str] = field(default_factory=list)
    whole: bool = False
    """It has ended, and was not cut off."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.deltas)


@dataclass(slots=True)
class SegmentStart:
    segment: Segment

    @property
    def empty(self) -> Segment:
        """The segment as it began. By the time that a change is read, later events may have added to it."""
        return Segment(self.segment.index, self.segment.kind, self.segment.name)


@dataclass(slots=True)
class SegmentDelta:
    segment: Segment
    deltas: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    """The tokens that wrote the text, after any earlier ones that wrote nothing, such as markers."""

    @property
    def text(self) -> str:
        return "".join(self.deltas)


@dataclass(slots=True)
class SegmentEnd:
    segment: Segment


Change = SegmentStart | SegmentDelta | SegmentEnd


class Reply:
    """At most one segment is open, and a finished answer has at least one segment."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.segments: list[Segment] = []
        self.reasoning_tokens = 0
        self._open: Segment | None = None
        self._unassigned: list[Token] = []  # They go with the next delta.
        self._changes: list[Change] = []
        self._fold(events)

    @classmethod
    def of(cls, answer: Answer) -> Self:
        reply = cls()
        reply.add(answer.tokens, answer.finish)
        return reply

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments if segment.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(segment.text for segment in self.segments if segment.kind == "reasoning")

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(each.name, each.text, each.whole) for each in self.segments if each.kind == "call"]

    def add(self, tokens: Iterable[Token], finish: Finish | None) -> list[Change]:
        """Return what has changed. Neighbouring deltas of one segment are joined."""
        self._changes = []
        for token in tokens:
            self._unassigned.append(token)
            self._fold(token.events)
        if finish is not None:
            if not self.segments:
                self._start("text")
            # A whole call has been ended by its CallEnd, so one that is still open was cut off.
            cut_off = finish.reason in (FinishReason.LENGTH, FinishReason.ABORT) or self.segments[-1].kind == "call"
            self._end(whole=not cut_off)
        return self._changes

    def _fold(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Text):
                self._extend("text", event.text)
            elif isinstance(event, Reasoning):
                self.reasoning_tokens += len(self._unassigned)
                self._extend("reasoning", event.text)
            elif isinstance(event, Arguments):
                self._extend("call", event.text)
            elif isinstance(event, CallStart):
                self._start("call", event.name)
            elif isinstance(event, CallEnd):
                self._end(whole=True)
                self._unassigned = []

    def _start(self, kind: SegmentKind, name: str = "") -> Segment:
        self._end(whole=True)
        segment = Segment(len(self.segments), kind, name)
        self._open = segment
        self.segments.append(segment)
        self._changes.append(SegmentStart(segment))
        return segment

    def _extend(self, kind: SegmentKind, text: str) -> None:
        segment = self._open
        if segment is None or segment.kind != kind:
            segment = self._start(kind)
        segment.deltas.append(text)
        changes = self._changes
        if changes and isinstance(changes[-1], SegmentDelta):
            changes[-1].deltas.append(text)
            changes[-1].tokens += self._unassigned
        else:
            changes.append(SegmentDelta(segment, [text], self._unassigned))
        self._unassigned = []

    def _end(self, *, whole: bool) -> None:
        if self._open:
            self._open.whole = whole
            self._changes.append(SegmentEnd(self._open))
            self._open = None
