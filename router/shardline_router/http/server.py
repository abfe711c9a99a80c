"""Runs the application on a port."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_router.http.connection import Connection, track_requests

BACKLOG = 2048


@asynccontextmanager
async def serving(app: web.Application, settings: RouterSettings) -> AsyncIterator[int]:
    """Listen, and give the port. Leaving closes it and waits for the replies in flight."""
    app.middlewares.insert(0, track_requests)
    # Cancelling the handler of a client that has left is what cancels its generation.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=settings.client_timeout)
    await runner.setup()
    server = runner.server
    assert server is not None
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(server, settings.client_timeout), settings.hostname, settings.port, backlog=BACKLOG
        )
    except OSError as error:
        raise LaunchError(f"cannot listen on {settings.hostname}:{settings.port}: {error.strerror}") from error
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        listener.close()
        await runner.cleanup()
