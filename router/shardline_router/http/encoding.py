"""JSON for replies that may be long."""

from collections.abc import Iterable

import orjson


def encoded(items: Iterable[object]) -> list[orjson.Fragment]:
    """A list that orjson writes as it would write one of `items`, and that can be joined to other lists.

    The items are encoded and dropped one by one. They never all exist at once, and no call holds the GIL for long.
    """
    text = bytearray()
    for item in items:
        text += orjson.dumps(item)
        text += b","
    return [orjson.Fragment(bytes(memoryview(text)[:-1]))] if text else []
