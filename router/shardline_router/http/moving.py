"""Streams that can move to another replica, for requests that send `Last-Event-ID`.

Such a stream is a function of its request, the fingerprint and its `Origin`. An event's id carries the origin, the
number of events so far and a digest of their bytes. A replica that is given an id generates the stream again from its
start, sends nothing up to that event, checks the digest, and sends the rest. So replicas share no state, dialects need
no code for this, and the parts that a client joins are always a stream that one replica would have sent whole.
"""

import base64
import hashlib
import logging
import secrets
import struct
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Self

import orjson

from shardline_router.core.request import Request
from shardline_router.http.errors import ApiError
from shardline_router.http.origin import Origin
from shardline_router.http.sse import Framing

logger = logging.getLogger(__name__)

HEADER = "Last-Event-ID"
FROM_THE_START = "0"
NONCE_BYTES = 12
DIGEST_BYTES = 8
_LAYOUT = struct.Struct(f"!{NONCE_BYTES}sI{DIGEST_BYTES}s{DIGEST_BYTES}sI{DIGEST_BYTES}s")


class CannotResume(ApiError):
    def __init__(self, cause: str) -> None:
        advice = f"drop what was received, and start again with `{HEADER}: {FROM_THE_START}`"
        super().__init__(409, "conflict", f"the stream cannot go on here: {cause}; {advice}")


class EventId(NamedTuple):
    nonce: bytes
    created: int
    request_digest: bytes
    fingerprint_digest: bytes
    events: int
    """How many events the stream has had, this one included."""
    events_digest: bytes

    @classmethod
    def decode(cls, text: str) -> Self:
        with suppress(ValueError, struct.error):
            event_id = cls(*_LAYOUT.unpack(base64.urlsafe_b64decode(text)))
            if event_id.events > 0:
                return event_id
        rule = f"`{HEADER}` must be {FROM_THE_START}, or the id of an event from this API"
        raise ApiError(400, "validation", f"{rule}. Given: {text[:100]!a}")

    def encode(self) -> bytes:
        return base64.urlsafe_b64encode(_LAYOUT.pack(*self))


def digest_request(route: str, tenant: str, body: object) -> bytes:
    """`body` is parsed, so whitespace and compression do not count. The order of keys does, as it does in a schema."""
    return _digest(orjson.dumps([route, tenant, body], default=lambda file: hashlib.sha256(file).hexdigest()))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2s(data, digest_size=DIGEST_BYTES).digest()


class MovableStream:
    def __init__(self, last_event_id: str, request_digest: bytes) -> None:
        """Raise CannotResume if the id is from another request."""
        if last_event_id == FROM_THE_START:
            nonce = secrets.token_bytes(NONCE_BYTES)
            last = EventId(nonce, int(time.time()), request_digest, b"", 0, b"")
        else:
            last = EventId.decode(last_event_id)
        if last.request_digest != request_digest:
            raise CannotResume("it began with another route, body or tenant")

        # Clients can make up a nonce. With the request in the key, that cannot give them the ids of another's reply.
        self.origin = Origin(last.nonce + request_digest, last.created, clock_is_stopped=True)
        self._last = last
        self._events = 0
        # It covers the origin, or a damaged nonce would give another seed that the first events might not reveal.
        self._hash = hashlib.blake2s(b"%d" % last.created, key=last.nonce, digest_size=DIGEST_BYTES)

    @property
    def is_catching_up(self) -> bool:
        return self._events < self._last.events

    def seeded(self, request: Request, position: int) -> Request:
        """Give a request without a seed the one that it will have on every replica."""
        if request.sampling.seed is not None:
            return request
        return replace(request, sampling=replace(request.sampling, seed=self.origin.seed(position)))

    def use_fingerprint(self, fingerprint: str) -> None:
        """Raise CannotResume if the stream began under another. It covers the adapter, so it is known only now."""
        digest = _digest(fingerprint.encode())
        if self.is_catching_up and digest != self._last.fingerprint_digest:
            raise CannotResume(f"it began under another fingerprint than {fingerprint}")
        self._last = self._last._replace(fingerprint_digest=digest)

    async def rest(self, chunks: AsyncIterable[bytes], epilogue: bytes, framing: Framing) -> AsyncIterator[bytes]:
        """Yield the events that the client lacks, with ids. Raise CannotResume if those that it has are different."""
        async for chunk in chunks:
            yield self._new_events(chunk, framing)
        yield self._new_events(epilogue, framing)
        if self.is_catching_up:
            raise self._diverged()

    def _new_events(self, chunk: bytes, framing: Framing) -> bytes:
        last = self._last
        new_events = []
        for event in framing.split(chunk):
            self._events += 1
            self._hash.update(event)
            if self._events > last.events:
                event_id = last._replace(events=self._events, events_digest=self._hash.digest())
                new_events.append(framing.with_id(event, event_id.encode()))
            elif self._events == last.events and self._hash.digest() != last.events_digest:
                raise self._diverged()
        return b"".join(new_events)

    def _diverged(self) -> CannotResume:
        logger.warning("A stream could not be resumed: its events differ here", extra={"events": self._last.events})
        return CannotResume(
            "this server generates other events up to that id, as it would with another image or other limits, "
            "or on a back end that is not reproducible"
        )
