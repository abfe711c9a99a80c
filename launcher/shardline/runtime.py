"""The router's service on a thread of the caller's process, over shards that are its children."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import CancelledError
from contextlib import AsyncExitStack
from functools import cache
from typing import Any, TypeVar

from shardline_common.settings import Options, RouterSettings
from shardline_launcher.processes.background import BackgroundNode
from shardline_launcher.processes.workers import for_each
from shardline_router.core.errors import Overloaded, RequestError, Unavailable
from shardline_router.service.connect import connected
from shardline_router.service.service import Service

Item = TypeVar("Item")
Value = TypeVar("Value")
Job = Callable[[Service, Item], Awaitable[Value]]
Fallback = Callable[[Item, RequestError], Value]

_ROOM_RETRY_SECONDS = 0.2


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """One for all models, since gRPC's asyncio client serves one loop well. A forked process needs its own."""
    loop = asyncio.SelectorEventLoop()  # Not the policy's: uvloop takes over SIGCHLD when it starts a process.
    threading.Thread(target=loop.run_forever, name="shardline", daemon=True).start()
    return loop


class Runtime:
    """Any thread may call it, and several at once."""

    def __init__(self, options: Options) -> None:
        self._process = os.getpid()
        self._loop = _loop_of(self._process)
        self._concurrency = options.max_concurrent_requests
        self._room = asyncio.Semaphore(self._concurrency)
        self._calls: set[asyncio.Task[Any]] = set()
        self._opened = AsyncExitStack()
        self._closed = False
        self._node = BackgroundNode(options, os.environ, "caller")
        try:
            self.service = self._wait_for(self._open(self._node.ready.result()))
        except BaseException:
            self._node.close()
            raise

    def map(self, job: Job[Item, Value], items: Sequence[Item], fallback: Fallback[Item, Value] | None) -> list[Value]:
        """Do the job for each item. One that fails gets its `fallback`, or without that cancels the rest and raises."""
        return self.call(lambda _: self._map(job, items, fallback))

    def call(self, job: Callable[[Service], Coroutine[Any, Any, Value]]) -> Value:
        """Do one job on the service's thread, however many requests are waiting."""
        if os.getpid() != self._process:
            raise Unavailable("this LLM belongs to the process that made it; make another after a fork")
        try:
            return self._wait_for(self._call(job))
        except CancelledError:
            raise Unavailable("this LLM was closed") from None

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        if threading.current_thread().name.startswith("shardline"):
            # The garbage collector may run on one of the threads that closing waits for.
            threading.Thread(target=self.close).start()
            return
        try:
            self._wait_for(self._close())
        finally:
            self._node.close()

    def _wait_for(self, work: Coroutine[Any, Any, Value]) -> Value:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the shards should not go on with work that nobody waits for.

    async def _open(self, settings: RouterSettings) -> Service:
        return await self._opened.enter_async_context(connected(settings))

    async def _close(self) -> None:
        self._closed = True
        for call in self._calls:
            call.cancel()
        if self._calls:
            await asyncio.wait(self._calls)
        await self.service.drain()
        await self._opened.aclose()

    async def _call(self, job: Callable[[Service], Coroutine[Any, Any, Value]]) -> Value:
        if self._closed:
            raise Unavailable("this LLM was closed")
        call = asyncio.current_task()
        assert call is not None
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return await job(self.service)

    async def _map(
        self, job: Job[Item, Value], items: Sequence[Item], fallback: Fallback[Item, Value] | None
    ) -> list[Value]:
        values: dict[int, Value] = {}

        async def handle(index: int) -> None:
            try:
                values[index] = await self._when_there_is_room(job, items[index])
            except RequestError as error:
                if self.service.failure:
                    raise Unavailable(str(self._node.failure or self.service.failure)) from None
                if fallback is None:
                    error.add_note(f"This was for input {index}. With keep_errors=True, the others go on.")
                    raise
                values[index] = fallback(items[index], error)

        await for_each(range(len(items)), handle, min(len(items), self._concurrency))
        return [values[index] for index in range(len(items))]

    async def _when_there_is_room(self, job: Job[Item, Value], item: Item) -> Value:
        async with self._room:
            while True:
                try:
                    return await job(self.service, item)
                except Overloaded:  # Waiting images have a limit of their own.
                    await asyncio.sleep(_ROOM_RETRY_SECONDS)
