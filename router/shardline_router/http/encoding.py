"""The types of JSON replies, and the encoding of long ones.

A reply's type is a TypedDict: a plain dictionary at run time, which mypy checks where it is written, and from which
the OpenAPI document is made.
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Generic, TypeVar, cast, get_args

import orjson
from pydantic import ConfigDict, GetCoreSchemaHandler, with_config
from pydantic_core import CoreSchema
from typing_extensions import TypedDict  # pydantic cannot read that of Python 3.11.

BATCH_ITEMS = 64
_GAP = b"\0"  # JSON has no such byte.
_Value = TypeVar("_Value")


@with_config(ConfigDict(use_attribute_docstrings=True))
class JsonObject(TypedDict):
    """The base of reply types. A field's docstring becomes its description, but is not inherited."""


class Encoded(Generic[_Value]):
    """A value that is JSON text already. Its schema is that of the value."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return handler.generate_schema(get_args(source)[0])


def raw_json(text: str | bytes) -> Encoded[Any]:
    """A model may indent what it writes, but a line break would end an event of a stream."""
    if isinstance(text, str):
        text = text.replace("\n", " ").replace("\r", " ")
    return cast("Encoded[Any]", orjson.Fragment(text))


class _Items:
    """The JSON text of a list's items, with the commas between them. orjson passes it to its `default` function."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces


def encoded(items: Iterable[_Value]) -> list[Encoded[_Value]]:
    """A list that `json_text` and `json_pieces` write as they would `items`, and that can be joined to other lists.

    The items are encoded and dropped a few at a time. They never all exist at once, and no call holds the GIL for long.
    """
    pieces = []
    remaining = iter(items)
    while batch := list(islice(remaining, BATCH_ITEMS)):
        pieces += [json_text(batch)[1:-1], b","]
    if not pieces:
        return []
    return [cast("Encoded[_Value]", _Items(pieces[:-1]))]


def json_text(value: object) -> bytes:
    return orjson.dumps(value, _joined)


def json_pieces(value: object) -> list[bytes]:
    """`json_text` in pieces, without copying the `encoded` lists.

    Copying a reply of 50 MB into fresh pages can hold the GIL for half a second in a virtual machine.
    """
    lists: list[_Items] = []

    def leave_gap(items: _Items) -> orjson.Fragment:
        lists.append(items)
        return orjson.Fragment(_GAP)

    first, *others = orjson.dumps(value, leave_gap).split(_GAP)
    pieces = [first]
    for items, following in zip(lists, others, strict=True):
        pieces += items.pieces
        pieces.append(following)
    return pieces


def _joined(items: _Items) -> orjson.Fragment:
    return orjson.Fragment(b"".join(items.pieces))
