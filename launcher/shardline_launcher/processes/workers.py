"""A bounded number of tasks over one iterator, for work that is too long to hold a task for each item."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


async def for_each(items: Iterable[Item], handle: Callable[[Item], Awaitable[None]], concurrency: int) -> None:
    """Take an item only when a task is free for it. The first exception cancels the rest, and is raised as it is."""

    async def work(shared: Iterator[Item]) -> None:
        for item in shared:
            await handle(item)

    shared = iter(items)
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(concurrency):
                workers.create_task(work(shared))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
