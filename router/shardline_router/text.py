"""Generated tokens to text, and stop strings in that text. The work for a token does not grow with the answer."""

import codecs
from collections.abc import Sequence, Set
from typing import NamedTuple

from shardline_common.vocabulary import Vocabulary

# Stands in for a character that is matched but not shown. Decoded text never holds a lone surrogate.
_HIDDEN = "\ud800"


class Spelling(NamedTuple):
    data: bytes
    text: str | None
    """`data` decoded, unless it holds part of a character."""
    first: bytes
    """`data` at the start of a text."""
    alone: str
    special: bool


class Spellings(dict[int, Spelling]):
    """By token id, filled on first use."""

    def __init__(self, vocabulary: Vocabulary, special_ids: Set[int]) -> None:
        self._vocabulary = vocabulary
        self._special_ids = special_ids

    def __missing__(self, token_id: int) -> Spelling:
        data = self._vocabulary.token_bytes(token_id)
        first = self._vocabulary.token_bytes(token_id, first=True)
        text = data.decode(errors="replace")
        whole = text if text.encode() == data else None
        self[token_id] = Spelling(data, whole, first, first.decode(errors="replace"), token_id in self._special_ids)
        return self[token_id]


class Detokenizer:
    def __init__(self, spellings: Spellings, *, at_start: bool) -> None:
        self._spellings = spellings
        self._at_start = at_start
        self._partial = b""

    def add(self, token_id: int) -> str:
        """The characters that this token completes. A special token is rendered, and leaves the rest undisturbed."""
        spelling = self._spellings[token_id]
        if spelling.special:
            return spelling.alone
        if spelling.text is not None and not self._partial and not self._at_start:
            return spelling.text
        data = self._partial + (spelling.first if self._at_start else spelling.data)
        self._at_start = self._at_start and not spelling.data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends within a character."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class StopStrings:
    """Watches a growing text for the first of some strings, none of them empty."""

    def __init__(self, stops: Sequence[str], *, cut: bool) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._cut = cut
        self._tail = ""  # the longest end of the text that begins a stop string
        self._held = ""  # with `cut`, the tail as it is to be shown
        self.found = False

    def add(self, text: str, *, shown: bool) -> str:
        """Return what can now be shown: with `cut`, nothing that is or may become part of a stop string."""
        window = self._tail + text
        starts = [start for stop in self._stops if (start := window.find(stop)) >= 0]
        self.found = bool(starts)
        settled = min(starts) if starts else self._tail_start(window)
        self._tail = window[settled:]
        if not self._cut:
            return text if shown else ""
        held = self._held + (text if shown else _HIDDEN * len(text))
        self._held = "" if self.found else held[settled:]
        return held[:settled].replace(_HIDDEN, "")

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held.replace(_HIDDEN, "")

    def _tail_start(self, window: str) -> int:
        for start, character in enumerate(window):
            if character in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
