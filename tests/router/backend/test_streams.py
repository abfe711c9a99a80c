"""A step stream ends and another begins, on a fake shard that checks every cache slot that it reads."""

import asyncio
import random

import pytest

from shardline_common.process.errors import LaunchError
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.shards import ShardFailure
from shardline_router.core.errors import GenerationFailed
from shardline_router.core.request import Request
from tests.router.backend.test_adapters import write_adapter
from tests.router.fakes import FakeEngine, FakeShards, fake_service, shards_of, until

PROMPT = list(range(10, 60))
LONG = Request(prompt=PROMPT, max_new_tokens=60)


def model(admit, token_ids):
    return 10 + hash((admit.adapter_slot, *token_ids)) % 200


def checked(shards):
    shards.engine.next_token, shards.engine.random = model, random.Random(0)
    return shards


def new_shards(service, **changes):
    info = pb.InfoResponse()
    info.CopyFrom(service.info)
    for name in changes:
        info.ClearField(name)
    info.MergeFrom(pb.InfoResponse(**changes))
    return checked(FakeShards(FakeEngine(info, model)))


async def tokens_of(service, request):
    (result,) = await service.generate([request])
    return [token.id for token in result.answers[0].tokens]


async def under_way(service, request):
    """Return a task for the request's tokens, once it has some."""
    task = asyncio.create_task(tokens_of(service, request))
    while not any(len(each.token_ids) > len(PROMPT) + 5 for each in service.load.scheduler.running.values()):
        await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_a_pause_holds_answers_and_new_requests_and_keeps_the_prefix_cache(tmp_path, steps_in_flight):
    async with fake_service(tmp_path, steps_in_flight=steps_in_flight) as service:
        shards = checked(shards_of(service))
        running = await under_way(service, LONG)
        await service.dispatcher.pause()
        rows = shards.engine.rows_computed
        queued = asyncio.create_task(tokens_of(service, LONG))
        await until(lambda: len(service.load.scheduler.waiting) == 2)
        assert not shards.streaming and shards.engine.rows_computed == rows

        service.dispatcher.resume()

        assert await running == await queued and len(running.result()) == 60
        assert len(shards.admits[1].token_ids) > len(PROMPT) and shards.admits[1].cached_length >= 48


async def test_new_shards_start_with_an_empty_cache_of_their_own_size_and_the_adapters_in_use(tmp_path):
    for name in ("idle", "busy"):
        write_adapter(tmp_path / "adapters" / name, f"weights of {name}")
    settings = {"lora_adapter_dir": str(tmp_path / "adapters"), "info": {"adapter_slots": 2}}
    request = Request(prompt=PROMPT, max_new_tokens=60, adapter_id="busy")
    async with fake_service(tmp_path, **settings) as service:
        checked(shards_of(service))
        await tokens_of(service, Request(prompt=PROMPT, max_new_tokens=1, adapter_id="idle"))
        expected = await tokens_of(service, request)
        running = await under_way(service, request)
        await service.dispatcher.pause()

        shards = new_shards(service, pool_blocks=[200])
        await service.use_shards(shards)
        service.dispatcher.resume()

        assert await running == expected
        assert shards.admits[0].cached_length == 0 and service.load.scheduler.pool.size == 200
        assert shards.loaded_adapters == {2: "busy"}
        await tokens_of(service, Request(prompt=PROMPT, max_new_tokens=1, adapter_id="idle"))
        assert shards.loaded_adapters == {1: "idle", 2: "busy"}


async def test_with_a_way_to_recover_a_death_is_a_preemption(tmp_path):
    async with fake_service(tmp_path, steps_in_flight=2) as service:
        checked(shards_of(service))
        expected, failures = await tokens_of(service, LONG), []

        async def recover(failure):
            failures.append(failure)
            if len(failures) > 1:
                raise ShardFailure("deaths keep coming")
            await service.use_shards(new_shards(service))

        service.dispatcher.recover = recover
        running = await under_way(service, LONG)
        service.shards.kill()
        assert await running == expected
        assert len(failures) == 1 and service.healthy

        running = await under_way(service, LONG)
        service.shards.kill()
        with pytest.raises(GenerationFailed, match="deaths keep coming"):
            await running


async def test_a_death_between_a_reply_and_its_delivery_loses_no_token(tmp_path):
    async with fake_service(tmp_path, steps_in_flight=2) as service:
        shards = checked(shards_of(service))
        expected = await tokens_of(service, LONG)
        service.dispatcher.recover = lambda failure: service.use_shards(new_shards(service))
        running = await under_way(service, LONG)

        async def send(request):
            raise ShardFailure("shard 0 is gone")

        shards.send = send

        assert await running == expected
        assert service.shards is not shards


async def test_a_request_dropped_in_a_pause_is_gone_and_a_drain_ends_the_pause(tmp_path):
    async with fake_service(tmp_path) as service:
        checked(shards_of(service))
        running = await under_way(service, LONG)
        await service.dispatcher.pause()
        running.cancel()

        await asyncio.wait_for(service.drain(), 10)

        assert not service.load.scheduler.waiting and service.load.scheduler.pool.used == 0
        assert service.failure is None


@pytest.mark.parametrize(
    ("changes", "cause"), [({"dtype": "bfloat16"}, "differ .* in dtype"), ({"pool_blocks": [8]}, "holds 128 tokens")]
)
async def test_shards_that_could_not_finish_the_accepted_requests_are_refused(tmp_path, changes, cause):
    async with fake_service(tmp_path) as service:
        await service.dispatcher.pause()
        with pytest.raises(LaunchError, match=cause):
            await service.use_shards(new_shards(service, **changes))
