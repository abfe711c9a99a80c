"""The units that a template's text falls into: tokens of their own, tags, words and other characters."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Self

from shardline_router.chat.formats.description import GAP, ID, INDEX, KEY, NAME
from shardline_router.text.search import any_of
from shardline_router.text.tokenizer import Tokenizer

_TAG = re.compile(rf"<[^<>\s{NAME}{ID}{INDEX}]+>|\[/?[A-Z_][A-Z_ ]{{3,}}\]")
_UNIT = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
_VARIABLE = re.compile(f"[{NAME}{KEY}{ID}{INDEX}{GAP}]")


class Markers:
    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        """The markers that the tokenizer has a token for. No text matches a special token."""
        self._tokens = re.compile(f"({any_of(token_ids)})")

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """Added tokens that are mere blanks or words are text like any other."""
        added = tokenizer.backend.get_added_tokens_decoder()
        spellings = {token.content: token_id for token_id, token in added.items()}
        special = tokenizer.special_ids
        return cls(
            {text: id for text, id in spellings.items() if id in special or re.search(r"[^\w\s▁].|.[^\w\s▁]", text)}
        )

    def split(self, pattern: str) -> list[str]:
        """Tokens of their own, and the text between them."""
        return [part for part in self._tokens.split(pattern) if part]

    def units(self, pattern: str) -> list[str]:
        parts = self.split(pattern)
        return [unit for part in parts for unit in ([part] if part in self.token_ids else _UNIT.findall(part))]

    def shared(self, *patterns: str) -> str:
        """The longest common beginning that cuts no unit in two."""
        columns = zip(*map(self.units, patterns), strict=False)
        return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))

    def trigger(self, pattern: str) -> str:
        """What tells `pattern` from free text: all up to its first marker. Empty if it has none."""
        trigger = ""
        for unit in self.units(fixed_start(pattern.lstrip())):
            trigger += unit
            if unit in self.token_ids or _TAG.fullmatch(unit):
                return trigger
        return ""


def fixed_start(pattern: str) -> str:
    """All before the first thing that varies."""
    return _VARIABLE.split(pattern, maxsplit=1)[0]
