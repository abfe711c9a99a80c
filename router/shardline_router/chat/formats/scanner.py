"""Reads text that is still arriving. Each method is a generator, which yields while it has to wait for more."""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from typing import TypeVar

from shardline_router.chat.formats.description import ID, INDEX, KEY

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]

ID_CHARACTERS = "A-Za-z0-9_-"
KEY_CHARACTERS = r"""^\s<>"'=:,(){}\[\]\\"""
_RUNS = {
    ID: re.compile(f"[{ID_CHARACTERS}]*"),
    INDEX: re.compile("[0-9]*"),
    KEY: re.compile(f"[{KEY_CHARACTERS}]*"),
}
_VARIABLES = re.compile(f"([{''.join(_RUNS)}])")
_DIFFERS, _UNDECIDED = -1, -2


class Unreadable(Exception):
    """The text has ended, or is not what a grammar would have allowed."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and has not been taken."""
        self.ended = False

    def wait(self) -> Reading[None]:
        if self.ended:
            raise Unreadable
        yield

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def skip(self, characters: str) -> Reading[None]:
        while not (rest := self.text.lstrip(characters)) and not self.ended:
            self.text = ""
            yield
        self.text = rest

    def peek(self, patterns: Iterable[str]) -> Reading[str | None]:
        """Return the pattern that matches most of what comes next. Blanks before a pattern do not count."""
        ends = dict.fromkeys(patterns, _UNDECIDED)
        while True:
            ends = {pattern: end for pattern in ends if (end := _match(pattern, self.text)) != _DIFFERS}
            if self.ended or _UNDECIDED not in ends.values():
                return max((pattern for pattern in ends if ends[pattern] >= 0), key=ends.__getitem__, default=None)
            yield

    def expect(self, patterns: Iterable[str]) -> Reading[str]:
        pattern = yield from self.peek(patterns)
        if pattern is None:
            raise Unreadable
        self.take(_match(pattern, self.text))
        return pattern

    def until(self, ends: Collection[str], emit: Callable[[str], None], *, trim: bool = False) -> Reading[str | None]:
        """Emit all before the first of `ends`, and return that one, which is not taken; None if the text ends first.

        With `trim`, the blanks before it are dropped.
        """
        initials = {end[0] for end in ends}
        while True:
            text, stop = self.text, len(self.text)
            if any(initial in text for initial in initials):
                if found := [(at, end) for end in ends if (at := text.find(end)) >= 0]:
                    stop, end = min(found)
                    emit(self.take(stop).rstrip() if trim else self.take(stop))
                    return end
                stop = min(_start_of_partial(text, end) for end in ends)
            if self.ended:
                emit(self.take(len(text)))
                return None
            emit(self.take(len(text[:stop].rstrip()) if trim and ends else stop))
            yield


def _match(pattern: str, text: str) -> int:
    """Where `pattern` ends at the start of `text`."""
    pattern = pattern.lstrip() or pattern
    if not pattern:
        return 0
    at = 0 if pattern.isspace() else len(text) - len(text.lstrip())
    for part in _VARIABLES.split(pattern):
        if part in _RUNS:
            run = _RUNS[part].match(text, at)
            at = run.end() if run else at
            if at == len(text):
                return _UNDECIDED
        elif text.startswith(part, at):
            at += len(part)
        else:
            return _UNDECIDED if part.startswith(text[at : at + len(part)]) else _DIFFERS
    return at


def _start_of_partial(text: str, marker: str) -> int:
    """Where the longest tail of `text` that begins `marker` starts; the length of `text` if there is none."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
