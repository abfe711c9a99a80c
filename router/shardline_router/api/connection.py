"""A client's connection, which is dropped when the client is too slow to send a request's head or read a reply."""

import asyncio
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from shardline_router.api.errors import NATIVE_ERRORS, ApiError

logger = logging.getLogger(__name__)

# Longer than a load balancer's own idle time (60 s at AWS, 600 s at Google). If the server closed first,
# a request that was already on its way would come back as a 502.
IDLE_SECONDS = 620


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, client_timeout: float) -> None:
        # Bodies are decompressed by `reading`, which limits their size and names what is wrong with them.
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]  # documented, but missing from the annotation
        )
        self._client_timeout = client_timeout
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._request: web.Request | None = None
        self._handling = False

    def connection_lost(self, exc: BaseException | None) -> None:
        for deadline in self._deadlines.values():
            deadline.cancel()
        self._request = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The rest of a body that was refused early is not the start of the next request.
        if data.strip() and not self._handling and (self._request is None or self._request.content.is_eof()):
            self._expect("send its request")
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect("read its reply")

    def resume_writing(self) -> None:
        super().resume_writing()
        self._received("read its reply")

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """Answer what is not HTTP in JSON too, and without a traceback in the log."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        _, body = NATIVE_ERRORS.render(ApiError(400, "validation", f"the request is not valid HTTP: {message}"))
        response = web.json_response(body, status=400)
        response.force_close()
        return response

    async def serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._received("send its request")
        self._request, self._handling = request, True
        try:
            return await handler(request)
        finally:
            self._handling = False

    def _expect(self, duty: str) -> None:
        if duty not in self._deadlines:
            self._deadlines[duty] = asyncio.get_running_loop().call_later(self._client_timeout, self._drop, duty)

    def _received(self, duty: str) -> None:
        if deadline := self._deadlines.pop(duty, None):
            deadline.cancel()

    def _drop(self, duty: str) -> None:
        if self.transport is not None:
            logger.info("Dropped a client that took over %g s to %s (--client-timeout)", self._client_timeout, duty)
            self.transport.abort()


@web.middleware
async def track_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.protocol
    assert isinstance(connection, Connection)
    return await connection.serve(request, handler)
