"""Server-sent events."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from shardline_router.http.encoding import json_text

KEEP_ALIVE = b":\n\n"
KEEP_ALIVE_SECONDS = 15.0
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "x-accel-buffering": "no"}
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
