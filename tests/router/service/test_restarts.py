"""Shards die and are started again, under requests that must not notice."""

import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import replace

import aiohttp
import pytest

from shardline_router.backend import suspects
from shardline_router.backend.shards import ShardFailure
from shardline_router.core.errors import GenerationFailed
from shardline_router.core.request import Request, Sampling
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service import restarts
from shardline_router.service.connect import connected
from tests.router.backend.test_adapters import write_adapter
from tests.router.backend.test_streams import LONG, tokens_of, under_way
from tests.router.fakes import until
from tests.router.sources import FakeSource, fake_settings
from tests.router.wire import Wire

SAMPLED = [
    Request(prompt=[*range(10 + index, 40)], max_new_tokens=60, sampling=Sampling(temperature=1.0, seed=index))
    for index in range(5)
]


@pytest.fixture
async def start(tmp_path):
    for name in ("a", "b", "deadly"):
        write_adapter(tmp_path / "adapters" / name, f"weights of {name}")
    async with AsyncExitStack() as stack:

        async def start(slots=2, **flags):
            settings = fake_settings(tmp_path, lora_adapter_dir=str(tmp_path / "adapters"), **flags)
            source = FakeSource(settings, adapter_slots=slots, max_drafts=2)
            return await stack.enter_async_context(connected(settings, source)), source

        yield start


async def answers(service, requests):
    return await asyncio.gather(*(tokens_of(service, request) for request in requests), return_exceptions=True)


async def kill(source):
    """Return once the router has asked for new shards."""
    starts = source.starts
    source.shards.kill()
    await until(lambda: source.starts > starts)


async def test_during_a_restart_streams_are_kept_alive_requests_queue_and_only_readiness_fails(start, monkeypatch):
    monkeypatch.setattr("shardline_router.http.call.KEEP_ALIVE_SECONDS", 0.01)
    service, source = await start()
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 9, "adapter_id": "a"}}
    async with (
        serving(build_app(service), service.settings) as port,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        wire = Wire(service, session, port)
        expected = (await wire.post("/generate", body)).json
        source.shards.running.clear()
        stream = await session.post("/generate_stream", json=body)
        source.may_start.clear()
        await kill(source)
        stream.content.read_nowait()
        queued = asyncio.create_task(wire.generate(adapter_id="b", max_new_tokens=9))

        assert await stream.content.readline() == b":\n"
        await until(lambda: service.adapters.waiting)
        assert [(await wire.get(path)).status for path in ("/health", "/live")] == [503, 200]
        source.may_start.set()

        assert b'"error"' not in await stream.read() and (await queued).status == 200
        assert (await wire.post("/generate", body)).json == expected
        assert (await wire.get("/health")).status == 200
        assert b"\nshardline_shard_restarts_total 1.0" in (await wire.get("/metrics")).data


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_deaths_at_other_places_of_the_same_answers_change_nothing(start, steps_in_flight):
    service, source = await start(steps_in_flight=steps_in_flight)
    requests = [*SAMPLED, replace(LONG, adapter_id="a")]
    expected = await answers(service, requests)
    deadly_lengths = [100, 80, 60]

    def kills(token_ids):
        if deadly_lengths and len(token_ids) >= deadly_lengths[-1] and not service.dispatcher.recovering:
            return deadly_lengths.pop()

    source.kills = kills

    assert await answers(service, requests) == expected
    assert source.starts == 4 and {len(tokens) for tokens in expected} == {60}


@pytest.mark.parametrize("steps_in_flight", [1, 2])
@pytest.mark.parametrize("killer", [0, 2, 4])
@pytest.mark.parametrize("generated", [0, 20])
async def test_a_request_that_kills_the_shards_twice_fails_alone(start, steps_in_flight, killer, generated):
    service, source = await start(steps_in_flight=steps_in_flight)
    expected = await answers(service, SAMPLED)
    prompt = SAMPLED[killer].prompt
    source.kills = lambda token_ids: token_ids[0] == prompt[0] and len(token_ids) >= len(prompt) + generated
    source.death = ShardFailure("shard 0 failed: IndexError")

    outcomes = await answers(service, SAMPLED)

    assert "killed the shards twice" in str(outcomes.pop(killer))
    assert outcomes == expected[:killer] + expected[killer + 1 :]
    await until(lambda: not service.dispatcher.recovering)
    assert source.starts == 3 and service.healthy


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_a_second_kill_while_a_suspect_runs_alone_loses_nothing(start, steps_in_flight):
    service, source = await start(steps_in_flight=steps_in_flight)
    expected = await answers(service, SAMPLED)
    scheduler = service.load.scheduler
    moments = [lambda: scheduler.alone, lambda: len(scheduler.running) == len(SAMPLED)]
    source.kills = lambda _: moments and moments[-1]() and moments.pop()

    assert await answers(service, SAMPLED) == expected
    assert source.starts == 3


@pytest.mark.parametrize(("others", "deaths"), [(0, 2), (4, 3)])
async def test_a_crash_without_an_error_fails_a_request_that_was_alone_in_it_twice(start, others, deaths):
    service, source = await start()
    killer, *innocent = SAMPLED[: 1 + others]
    expected = await answers(service, innocent)
    source.kills = lambda token_ids: token_ids[0] == killer.prompt[0] and len(token_ids) >= 50

    failed, *outcomes = await answers(service, [killer, *innocent])

    assert "killed the shards twice" in str(failed) and outcomes == expected
    await until(lambda: not service.dispatcher.recovering)
    assert source.starts == 1 + deaths


async def test_retries_of_a_killer_are_refused_for_a_while(start, monkeypatch):
    service, source = await start()
    killer = replace(SAMPLED[0], adapter_id="a")
    source.kills = lambda token_ids: True
    await answers(service, [killer])
    source.kills = lambda token_ids: False

    retried, *others = await answers(service, [replace(killer, sampling=SAMPLED[1].sampling), SAMPLED[0], SAMPLED[1]])

    assert "killed the shards twice" in str(retried) and [len(tokens) for tokens in others] == [60, 60]
    assert source.starts == 3
    monkeypatch.setattr(suspects, "monotonic", lambda: math.inf)
    assert len(await tokens_of(service, killer)) == 60


async def test_a_killer_takes_the_other_answers_of_its_call_along_though_nobody_reads_them(start):
    service, source = await start()
    source.kills = lambda token_ids: len(token_ids) >= 50
    source.death = ShardFailure("shard 0 failed: IndexError")

    with await service.submit(SAMPLED) as stream:
        await until(lambda: stream.error and not service.dispatcher.recovering)

    assert source.starts == 3


async def test_a_restart_that_hangs_is_given_up_and_counts(start, monkeypatch):
    monkeypatch.setattr(restarts, "LEAST_RESTART_SECONDS", 0.01)
    service, source = await start(max_shard_restarts=2)
    running = await under_way(service, LONG)
    source.may_start.clear()
    source.shards.kill()

    with pytest.raises(GenerationFailed, match=r"have not loaded in .* all 2 restarts"):
        await running
    assert source.starts == 3


async def test_an_adapter_that_kills_the_shards_twice_fails_alone(start):
    service, source = await start()
    expected = await tokens_of(service, LONG)

    failed, innocent = await answers(service, [replace(LONG, adapter_id="deadly"), LONG])

    assert "killed the shards twice" in str(failed) and innocent == expected
    assert await tokens_of(service, LONG) == expected and source.starts == 3


async def test_an_adapter_whose_files_were_replaced_is_not_spliced_and_fails_alone(start, tmp_path):
    service, source = await start()
    requests = [replace(LONG, adapter_id=name) for name in "ab"]
    _, expected = await answers(service, requests)
    source.shards.running.clear()
    running = asyncio.create_task(answers(service, requests))
    await until(lambda: len(service.load.scheduler.running) + len(service.load.scheduler.waiting) == 2)
    write_adapter(tmp_path / "adapters" / "a", "other weights")
    await kill(source)

    failed, innocent = await running

    assert "changed on disk" in str(failed) and innocent == expected
    assert [len(tokens) for tokens in await answers(service, requests)] == [60, 60]


async def test_a_death_during_a_pause_is_mended_and_the_pause_holds(start):
    service, source = await start()
    await service.dispatcher.pause()
    source.shards.kill()
    queued = asyncio.create_task(tokens_of(service, replace(LONG, adapter_id="a")))
    await until(lambda: service.load.scheduler.waiting)
    assert source.starts == 2 and not source.shards.streaming

    service.dispatcher.resume()

    assert len(await queued) == 60


async def test_shards_with_other_weights_continue_no_answer(start):
    service, source = await start()
    running = await under_way(service, LONG)
    source.info["fingerprint"] = "other"
    await kill(source)

    with pytest.raises(GenerationFailed, match=r"differ .* in fingerprint"):
        await running
    assert source.starts == 2 and not source.shards.admits


@pytest.mark.parametrize(("most", "cause"), [(0, "^shard 0 is gone$"), (3, "no memory, and all 3 restarts")])
async def test_deaths_that_keep_coming_end_the_service(start, most, cause):
    service, source = await start(max_shard_restarts=most)
    running = await under_way(service, LONG)
    source.load_errors = ["no memory."] * 9
    source.shards.kill()

    with pytest.raises(GenerationFailed, match=cause):
        await running
    assert source.starts == 1 + most and not service.healthy


async def test_shards_that_stay_up_earn_their_restarts_back(start, monkeypatch):
    service, source = await start(max_shard_restarts=1)
    await kill(source)
    await tokens_of(service, LONG)
    monkeypatch.setattr(restarts, "STABLE_SECONDS", 0)
    await kill(source)

    assert len(await tokens_of(service, LONG)) == 60
