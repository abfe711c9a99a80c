"""Finished responses, in the router's memory. They are kept as JSON text, whose size is known."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from shardline_router.http.errors import ApiError

OVERHEAD = 256
"""About what Python takes for one text and its place in a table, in bytes."""


@dataclass(frozen=True, slots=True)
class Stored:
    response: bytes
    history: bytes
    """All the messages that led to it, so that it outlives the responses before it."""
    output: Mapping[str, bytes]
    """Its items by their ids."""

    @property
    def size(self) -> int:
        return sum(len(text) + OVERHEAD for text in (self.response, self.history, *self.output.values()))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """The id names its response, so the store needs no table of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class Store:
    """Past its capacity, drops the response that has gone unused for longest. Not for use from threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._size = 0
        self._responses: OrderedDict[str, Stored] = OrderedDict()

    def add(self, response_id: str, stored: Stored) -> None:
        if stored.size > self.capacity:
            return
        self._responses[response_id] = stored
        self._size += stored.size
        while self._size > self.capacity:
            self.remove(next(iter(self._responses)))

    def remove(self, response_id: str) -> None:
        self._size -= self.response(response_id).size
        del self._responses[response_id]

    def response(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._responses:
            raise _not_stored("response", response_id, param)
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def item(self, item_id: str) -> bytes:
        response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
        if response_id not in self._responses or item_id not in self._responses[response_id].output:
            raise _not_stored("item", item_id, "input")
        return self.response(response_id).output[item_id]


def _not_stored(kind: str, name: str, param: str | None) -> ApiError:
    causes = "it was never stored on this server, was deleted, or made room for others (--max-stored-response-bytes)"
    return ApiError(404, "not_found", f"The {kind} {name[:100]!r} was not found: {causes}", param)
