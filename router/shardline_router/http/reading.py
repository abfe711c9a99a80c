"""From the bytes that a client sends to a JSON value, within limits on size, depth and time.

`Content-Type` is ignored: curl's default calls a JSON body a form, and some clients label UTF-8 as Latin-1.
"""

import asyncio
import json
import re
import zlib
from typing import Any

import orjson
from aiohttp import web

from shardline_common.settings import RouterSettings
from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.errors import ApiError

WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "x-gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
"""How zlib is told each `Content-Encoding`."""
# The parser holds the GIL, and the garbage collector makes it slow on the million empty lists that fit in a body.
MOST_CONTAINERS = 50_000
# The closing quote is optional so that a string without one is scanned once, and not again from each quote in it.
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


async def receive(request: web.Request, settings: RouterSettings, limit: BodyLimit) -> bytes:
    """Return the body as it was sent, still compressed."""
    if (request.content_length or 0) > limit.max_bytes:
        raise _too_large(limit.max_bytes)
    data = bytearray()
    try:
        async with asyncio.timeout(settings.client_timeout):
            async for chunk in request.content.iter_any():
                data += chunk
                if len(data) > limit.max_bytes:
                    raise _too_large(limit.max_bytes)
                limit.hold(len(data))
    except TimeoutError:
        message = f"the body did not arrive within {settings.client_timeout:g} s (--client-timeout)"
        raise ApiError(408, "timeout", message) from None
    except web.RequestPayloadError:
        raise _malformed("the body does not match its Content-Length or its chunked framing") from None
    return bytes(data)


def is_compressed(encoding: str) -> bool:
    return encoding not in ("", "identity")


def parse(data: bytes, encoding: str, settings: RouterSettings, limit: BodyLimit) -> Any:
    """Decompress, decode and parse a body. `encoding` is its `Content-Encoding`."""
    if is_compressed(encoding):
        data = decompress(data, encoding, limit.max_bytes)
    limit.check_bytes(data)
    text = _decode(data)
    if not text or text.isspace():
        raise _malformed("the body is empty; send a JSON object")
    if _count_brackets(text) > MOST_CONTAINERS and _count_brackets(JSON_STRING.sub("", text)) > MOST_CONTAINERS:
        raise ApiError(413, "validation", f"the body has more than {MOST_CONTAINERS} objects and lists")
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise _too_deep(settings.max_json_depth) from None
        near = text[max(0, error.pos - 20) : error.pos + 20]
        where = f"line {error.lineno}, column {error.colno}, near {near!r}"
        raise _malformed(f"the body is not valid JSON: {error.msg} at {where}") from None
    if _is_deeper_than(value, settings.max_json_depth):
        raise _too_deep(settings.max_json_depth)
    limit.check_value(value)
    return value


def decompress(data: bytes, encoding: str, limit: int) -> bytes:
    if encoding not in WINDOW_BITS:
        raise ApiError(415, "validation", f"Content-Encoding {encoding!r} is not supported; use gzip, deflate or none")
    stream = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise _malformed(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise _too_large(limit, " once decompressed")
    if not stream.eof or stream.unused_data:
        raise _malformed(f"the body is not exactly one {encoding} stream: it is cut short or has a tail")
    return plain


def _decode(data: bytes) -> str:
    """As `json.loads` does: UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        problem = f"the body is not valid {error.encoding.upper()}: byte 0x{data[error.start]:02x} at {error.start}"
        raise _malformed(f"{problem}; send UTF-8, and name any compression in Content-Encoding") from None


def _count_brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def _is_deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if type(item) is dict else item)]
    return True


def _malformed(message: str) -> ApiError:
    return ApiError(400, "validation", message)


def _too_large(limit: int, when: str = "") -> ApiError:
    return ApiError(413, "validation", f"the body is larger than {limit} bytes{when} (--payload-limit)")


def _too_deep(limit: int) -> ApiError:
    return _malformed(f"the body nests JSON more than {limit} levels deep (--max-json-depth)")
