"""Idle prefixes give way when the host runs short."""

import asyncio

from shardline_router.backend import dispatcher
from shardline_router.core.request import Request
from tests.router.fakes import fake_service


async def test_the_oldest_prefixes_go_when_a_neighbour_takes_the_memory(tmp_path, monkeypatch):
    readings = []
    monkeypatch.setattr(dispatcher, "available_memory", lambda: readings.pop() if readings else 100_000)
    monkeypatch.setattr(dispatcher, "MEMORY_CHECK_SECONDS", 0.001)
    async with fake_service(tmp_path, info={"pool_block_bytes": [1000]}) as service:

        async def cached(token_id):
            with await service.submit([Request(prompt=[token_id] * 65, max_new_tokens=1)]) as stream:
                await stream.results()
            return stream.finishes[0].cached_tokens

        assert [await cached(token_id) for token_id in (7, 8, 7, 8)] == [0, 0, 64, 64]
        readings.append(15_000 - 5_500)  # an empty block, and five of the eight with a prefix
        while readings:
            await asyncio.sleep(0.001)
        assert [await cached(token_id) for token_id in (8, 7)] == [48, 0]
