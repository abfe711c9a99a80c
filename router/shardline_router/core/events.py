"""What an assistant's reply is made of, whatever syntax the model writes and whichever dialect spells it out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    text: str
    """More of the latest call's arguments. The parts join to a JSON object."""


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The latest call is whole. One that was cut off has no end."""


Event = Text | Reasoning | CallStart | Arguments | CallEnd


class Reader(Protocol):
    """Turns the tokens of one answer into events."""

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the answer's text."""

    def add(self, token_id: int, text: str, *, shown: bool) -> list[Event]:
        """Return what is certain by now. A token that is not `shown` can still be a marker or a stop string."""

    def finish(self, text: str) -> list[Event]:
        """Take the last of the text, and return all that was held back."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """JSON text, which is incomplete unless the call is `whole`."""
    whole: bool = True


@dataclass(frozen=True, slots=True)
class Reply:
    """All the events of one answer, joined."""

    text: str
    reasoning: str
    calls: Sequence[ToolCall]

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        texts, thoughts, names, ends = [], [], [], 0
        arguments: list[list[str]] = []
        for event in events:
            match event:
                case Text(text):
                    texts.append(text)
                case Reasoning(text):
                    thoughts.append(text)
                case CallStart(name):
                    names.append(name)
                    arguments.append([])
                case Arguments(text):
                    arguments[-1].append(text)
                case CallEnd():
                    ends += 1
        calls = [ToolCall(name, "".join(arguments[index]), index < ends) for index, name in enumerate(names)]
        return cls("".join(texts), "".join(thoughts), calls)
