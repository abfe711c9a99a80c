"""Threads for work that would stall the event loop."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

SWITCH_SECONDS = 0.0005


def favor_event_loop() -> None:
    """The loop gives up the GIL at each system call, and by default a busy worker then keeps it for 5 ms."""
    sys.setswitchinterval(SWITCH_SECONDS)


class Offload(Protocol):
    def __call__(self, function: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments) -> Awaitable[_Result]:
        """Run a function off the event loop."""


class Workers:
    """Two lanes, so that ordinary prompts do not queue behind a few huge ones."""

    def __init__(self, count: int) -> None:
        self._any = ThreadPoolExecutor(count, "validation")
        self._short = ThreadPoolExecutor(count, "short-validation")

    async def run(self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._any, function, *arguments)

    async def run_short(self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """For work that is known to take milliseconds."""
        return await asyncio.get_running_loop().run_in_executor(self._short, function, *arguments)

    def close(self) -> None:
        for pool in (self._any, self._short):
            pool.shutdown(wait=False, cancel_futures=True)
