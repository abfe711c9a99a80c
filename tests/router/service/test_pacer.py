"""Readers are woken in rounds, which leave the event loop to others in between."""

import asyncio
from functools import partial

from shardline_router.service.pacer import WAKES_AT_ONCE, Pacer


async def test_a_round_wakes_every_reader_once_and_gives_others_their_turns():
    pacer, woken, counts = Pacer(), [], [0]
    for reader in range(101):
        pacer.add(partial(woken.append, reader))
    while len(woken) < 101:
        await asyncio.sleep(0)
        assert len(woken) - counts[-1] <= WAKES_AT_ONCE
        counts.append(len(woken))
    assert woken == list(range(101))
