"""Parts of one call that wait at the same time."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def together(jobs: Iterable[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Return the results in order. The first failure cancels the other jobs, and is raised once they have ended.

    A `TaskGroup` leaves its errors in reference cycles. Their frames hold the call's body and files, which no budget
    counts any more, until a collection that may be many calls away.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        try:
            await _cancel(tasks)
        finally:
            tasks.clear()  # A failed task holds its error, and the error holds this frame.


async def _cancel(tasks: list[asyncio.Task[_Result]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
