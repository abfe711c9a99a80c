"""A call's updates in a form that depends on its requests alone, for a stream that must be the same on any replica."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace

from shardline_router.core.request import Request, Timings, Update

UPDATES_PER_TURN = 64
"""After this many, other tasks get the event loop."""
NO_TIMINGS = Timings(total=0.0, validation=0.0, queue=0.0, inference=0.0, first_token=0.0, per_token=0.0)


async def in_lockstep(
    receive: Callable[[], Awaitable[list[Update]]], requests: Sequence[Request]
) -> AsyncIterator[list[Update]]:
    """Yield one token at a time: the first of every answer, then the second of every answer, and so on.

    The order in which `receive` returns updates, and how many tokens each has, depend on the load and on drafts.
    """
    received: dict[tuple[int, int], deque[Update]] = {}
    for position, request in enumerate(requests):
        for choice in range(request.candidates):
            received[position, choice] = deque()

    unfinished = deque(received.values())
    yielded = 0
    while unfinished:
        own = unfinished.popleft()
        while not own:
            for update in await receive():
                received[update.request, update.choice].extend(_token_by_token(update))
        update = own.popleft()
        if update.finish is None:
            unfinished.append(own)
        yield [update]
        yielded += 1
        if yielded % UPDATES_PER_TURN == 0:
            await asyncio.sleep(0)


def _token_by_token(update: Update) -> Iterator[Update]:
    """Split an update, and clear what it says of drafts, the prefix cache and time."""
    finish = update.finish
    if finish is not None:
        finish = replace(finish, speculated_tokens=0, cached_tokens=0, timings=NO_TIMINGS)
    prefill = update.prefill
    for token in update.tokens:
        token.speculated = False
    for token in update.tokens[:-1]:
        yield replace(update, tokens=[token], prefill=prefill, finish=None)
        prefill = ()
    yield replace(update, tokens=update.tokens[-1:], prefill=prefill, finish=finish)
