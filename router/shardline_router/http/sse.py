"""Server-sent events, and the other framing of a stream: a JSON object on each line."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardline_router.http.encoding import json_text

KEEP_ALIVE_SECONDS = 15.0
STREAM_HEADERS = {"Cache-Control": "no-cache", "x-accel-buffering": "no"}
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")


def event(payload: object, prefix: bytes = b"data: ") -> bytes:
    """Encode one event, in ASCII: `huggingface_hub` would split a stream at a raw U+2028 or U+0085."""
    data = json_text(payload)
    if not data.isascii():
        data = _BEYOND_ASCII.sub(_escape, data)
    return prefix + data + b"\n\n"


def named_events(payloads: Iterable[Mapping[str, Any]]) -> bytes:
    """Encode events that each go by the name in their `type`."""
    return b"".join(event(payload, f"event: {payload['type']}\ndata: ".encode()) for payload in payloads)


def _escape(run: re.Match[bytes]) -> bytes:
    return json.dumps(run[0].decode())[1:-1].encode()


@dataclass(frozen=True, slots=True, kw_only=True)
class Framing:
    content_type: str
    encode: Callable[[object], bytes]
    terminator: bytes
    """Ends each event, and occurs nowhere else."""
    keep_alive: bytes
    """Is written between events, and ignored by clients."""
    with_id: Callable[[bytes, bytes], bytes]
    """Adds an id to an encoded event."""

    def split(self, chunk: bytes) -> list[bytes]:
        return [text + self.terminator for text in chunk.split(self.terminator) if text]


SSE = Framing(
    content_type="text/event-stream",
    encode=event,
    terminator=b"\n\n",
    keep_alive=b":\n\n",
    with_id=lambda text, event_id: b"id: %s\n%s" % (event_id, text),
)
NDJSON = Framing(
    content_type="application/x-ndjson",
    encode=lambda payload: event(payload, prefix=b"").removesuffix(b"\n"),
    terminator=b"\n",
    keep_alive=b" ",  # Clients would try to parse an empty line.
    with_id=lambda text, event_id: b'{"event_id":"%s",%s' % (event_id, text.removeprefix(b"{")),
)
