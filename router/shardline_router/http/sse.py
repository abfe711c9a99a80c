"""Server-sent events."""

import json

import orjson

KEEP_ALIVE = b":\n\n"
KEEP_ALIVE_SECONDS = 15.0
STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "x-accel-buffering": "no"}


def event(payload: object, prefix: bytes = b"data: ") -> bytes:
    """Encode one event, in ASCII: `huggingface_hub` would split a stream at a raw U+2028 or U+0085."""
    data = orjson.dumps(payload)
    if not data.isascii():
        # orjson cannot escape. Going through its output keeps its `null` for a number that is not finite.
        data = json.dumps(orjson.loads(data), separators=(",", ":")).encode()
    return prefix + data + b"\n\n"
