"""A reply as a row of blocks, each of which opens, grows and closes. Responses and Messages both stream it so."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from shardline_router.core.events import Arguments, CallEnd, CallStart, Reasoning, Text
from shardline_router.core.request import Finish, FinishReason, Token

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str = ""
    """Of the function that is called."""
    pieces: list[str] = field(default_factory=list)
    whole: bool = False
    """It has closed, and was not cut off."""

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


@dataclass(slots=True)
class Opened:
    block: Block


@dataclass(slots=True)
class Grew:
    block: Block
    pieces: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    """Those that wrote the pieces, after any that had written nothing yet."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class Closed:
    block: Block


Change = Opened | Grew | Closed


class Blocks:
    """Groups the events of one answer. At most one block is open, and a finished answer has at least one block."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.reasoning_tokens = 0
        self._open: Block | None = None
        self._silent: list[Token] = []
        self._changes: list[Change] = []

    def add(self, tokens: Iterable[Token], finish: Finish | None) -> list[Change]:
        self._changes = []
        for token in tokens:
            self._silent.append(token)
            for event in token.events:
                match event:
                    case Reasoning(text):
                        self._grow("reasoning", text)
                    case Text(text):
                        self._grow("text", text)
                    case Arguments(text):
                        self._grow("call", text)
                    case CallStart(name):
                        self._start("call", name)
                    case CallEnd():
                        self._close(whole=True)
                        self._silent = []
        if finish is not None:
            if not self.all:
                self._start("text")
            # A call that is whole has been closed by its own end.
            within_call = self.all[-1].kind == "call"
            self._close(whole=finish.reason is not FinishReason.LENGTH and not within_call)
        return self._changes

    def _start(self, kind: Kind, name: str = "") -> Block:
        self._close(whole=True)
        self._open = block = Block(len(self.all), kind, name)
        self.all.append(block)
        self._changes.append(Opened(block))
        return block

    def _grow(self, kind: Kind, text: str) -> None:
        block = self._open if self._open and self._open.kind == kind else self._start(kind)
        block.pieces.append(text)
        growth = self._changes[-1] if self._changes else None
        if not isinstance(growth, Grew):
            self._changes.append(growth := Grew(block))
        growth.pieces.append(text)
        growth.tokens += self._silent
        if kind == "reasoning":
            self.reasoning_tokens += len(self._silent)
        self._silent = []

    def _close(self, *, whole: bool) -> None:
        if self._open:
            self._open.whole = whole
            self._changes.append(Closed(self._open))
            self._open = None
