"""Beam searches and decisions, whose sequences go on from parents, lose nothing when those parents are lost."""

import asyncio
from dataclasses import replace

import pytest

from shardline_router.backend.shards import ShardFailure
from shardline_router.core.request import Beams, Request
from tests.router.fakes import until
from tests.router.service.test_restarts import start  # noqa: F401

SEARCH = Request(prompt=[*range(10, 40)], beams=Beams(width=3), n=2, max_new_tokens=20, adapter_id="a")
QUESTION = Request(prompt=(), label_token_ids=[11, 12], max_new_tokens=1, shares_prefix=True, adapter_id="a")
QUESTIONS = [replace(QUESTION, prompt=[*range(10, 60), last]) for last in range(70, 74)]


async def ids_of(service, requests):
    results = await service.generate(requests)
    return [[token.id for token in answer.tokens] for result in results for answer in result.answers]


async def assert_nothing_is_held(service):
    await service.drain()
    assert service.load.cache_usage == 0


@pytest.mark.parametrize(("requests", "admits"), [([SEARCH], 1), ([SEARCH], 9), (QUESTIONS, 1), (QUESTIONS, 2)])
async def test_the_shards_die(start, requests, admits):  # noqa: F811
    service, source = await start(prefix_caching=False)
    expected = await ids_of(service, requests)
    engine = source.shards.engine
    step, fatal = engine.step, len(engine.admits) + admits

    def step_and_die(request):
        reply = step(request)
        if len(engine.admits) >= fatal:
            raise ShardFailure("shard 0 is gone")
        return reply

    engine.step = step_and_die
    assert await ids_of(service, requests) == expected and source.starts == 2
    await assert_nothing_is_held(service)


async def test_urgent_calls_take_the_slot_of_a_searchs_adapter(start):  # noqa: F811
    service, source = await start(slots=1)
    search = replace(SEARCH, priority=9, max_new_tokens=60)
    expected = await ids_of(service, [search])
    admits = source.shards.admits
    before = len(admits)
    running = asyncio.create_task(ids_of(service, [search]))
    await until(lambda: len(admits) > before + 6)
    await service.generate([Request(prompt=[10, 11], max_new_tokens=2, adapter_id="b")])

    assert not running.done() and await running == expected
    await assert_nothing_is_held(service)
