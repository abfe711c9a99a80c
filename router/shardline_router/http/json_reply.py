"""A JSON reply. A long one is written a part at a time, so that the event loop goes on meanwhile."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping

from aiohttp import hdrs, web

from shardline_router.http.encoding import json_pieces

WRITE_BYTES = 1 << 20


def json_reply(payload: object, status: int, headers: Mapping[str, str]) -> web.Response:
    pieces = json_pieces(payload)
    length = sum(map(len, pieces))
    body: bytes | AsyncIterator[bytes]
    if length <= WRITE_BYTES:
        body = b"".join(pieces)
    else:
        body = _writes(pieces)
    headers = {**headers, hdrs.CONTENT_LENGTH: str(length)}
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


async def _writes(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    unsent = bytearray()
    for piece in pieces:
        unsent += piece
        if len(unsent) >= WRITE_BYTES:
            yield bytes(unsent)
            unsent.clear()
            await asyncio.sleep(0)  # A write waits only if the client is slower than we are.
    yield bytes(unsent)
