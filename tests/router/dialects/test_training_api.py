"""The control routes that need no weights: access, pauses and aborts."""

import asyncio
import json

import pytest

from shardline_common.tenants import Tenant
from shardline_router.dialects.training import sglang, vllm
from tests.router.fakes import until
from tests.router.wire import serve

ROUTES = [(route.method, route.path) for route in (*vllm.ROUTES, *sglang.ROUTES)]
LONG = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture
async def wire(tmp_path):
    async with serve(tmp_path, enable_training_api=True) as wire:
        yield wire


async def started(wire, path="/v1/completions", body=LONG, **options):
    """Send a request, and hold back the shard's replies once it has some tokens."""
    wire.shards.running.set()
    known = wire.service.dispatcher.writers
    task = asyncio.create_task(wire.post(path, body, **options))
    async with asyncio.timeout(20):
        while not any(each.generated_tokens > 2 and each not in known for each in wire.service.dispatcher.writers):
            await asyncio.sleep(0)
    wire.shards.running.clear()
    return task


async def pause(wire, query):
    """Let the shard go on only when the route has taken effect."""
    control, dispatcher = wire.service.control, wire.service.dispatcher
    reply = asyncio.create_task(wire.post(f"/pause?{query}"))
    await until(lambda: dispatcher.paused or not control.queue_is_open.is_set())
    return reply


async def test_without_the_flag_every_route_names_it(tmp_path):
    async with serve(tmp_path, api_key="secret") as wire:
        for route in ROUTES:
            reply = await wire.request(*route)
            assert reply.status == 404 and "--enable-training-api" in reply.json["error"]
        assert "/pause" not in (await wire.get("/openapi.json")).json["paths"]
        reply = await wire.post("/v1/completions", {"prompt": "a"}, headers={"x-api-key": "secret"})
        assert "weight_versions" not in reply.json["choices"][0]


async def test_every_route_takes_the_operators_key_alone(tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[guest]\nkey = "guest-key"')
    async with serve(tmp_path, enable_training_api=True, api_key="secret", api_keys_file=str(keys)) as wire:
        for route in ROUTES:
            assert (await wire.request(*route)).status == 401
            assert (await wire.request(*route, headers={"x-api-key": "guest-key"})).status == 403
        assert (await wire.post("/pause", headers={"x-api-key": "secret"})).status == 200
        assert "/pause" in (await wire.get("/openapi.json")).json["paths"]


async def test_a_pause_that_aborts_returns_the_tokens_so_far(wire):
    whole = await started(wire, body=LONG | {"n": 2, "stop": "the lighthouse keeper wakes"})
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 400, "ignore_eos": True, "stream": True}
    streamed = await started(wire, "/v1/chat/completions", chat)
    native = await started(wire, "/v1/messages", {"messages": chat["messages"], "max_tokens": 400})
    paused = await pause(wire, "")
    wire.shards.running.set()
    assert (await paused).json == {"status": "paused"}

    for choice in (await whole).json["choices"]:
        count = len(choice["token_ids"])
        assert choice["finish_reason"] == "abort" and 0 < count < 400
        assert choice["text"] == wire.service.tokenizer.decode(choice["token_ids"], True)
        assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": count}]
    *_, last, done = (await streamed).data.strip().split(b"\n\n")
    (choice,) = json.loads(last.removeprefix(b"data:"))["choices"]
    assert (choice["finish_reason"], choice["weight_versions"][0]["version"]) == ("abort", "default")
    assert done == b"data: [DONE]"
    assert (await native).status == 500 and b"aborted" in (await native).data


async def test_a_pause_that_waits_finishes_the_old_requests_and_holds_the_new(wire):
    old = await started(wire)
    paused = await pause(wire, "mode=wait")
    new = asyncio.create_task(wire.post("/v1/completions", LONG))
    await until(lambda: wire.service._permits.taken == 2)
    wire.shards.running.set()
    await paused
    assert len((await old).json["choices"][0]["token_ids"]) == 400
    await until(lambda: wire.service.dispatcher.writers)
    assert len(wire.shards.admits) == 1
    assert (await wire.get("/is_paused")).json == {"is_paused": True}
    assert (await wire.post("/resume")).json == {"status": "resumed"}
    assert (await new).json["choices"] == (await old).json["choices"]
    assert (await wire.get("/is_paused")).json == {"is_paused": False}


@pytest.mark.parametrize(("clear_cache", "finds_prefix"), [("true", False), ("false", True)])
async def test_a_pause_that_keeps_changes_no_answer(wire, clear_cache, finds_prefix):
    body = LONG | {"prompt": "Hello" * 40}
    kept = await started(wire, body=body)
    paused = await pause(wire, f"mode=keep&clear_cache={clear_cache}")
    wire.shards.running.set()
    await paused
    assert not kept.done()
    await wire.post("/resume")
    choices = (await kept).json["choices"]
    assert bool(wire.admitted.cached_length) == finds_prefix
    assert choices == (await wire.post("/v1/completions", body)).json["choices"]

    assert wire.admitted.cached_length
    assert (await wire.post("/reset_prefix_cache")).json["success"]
    await wire.post("/v1/completions", body)
    assert not wire.admitted.cached_length


async def test_calls_are_aborted_by_id_also_before_their_first_token(wire):
    spared = await started(wire)
    queued = asyncio.create_task(wire.post("/v1/completions", LONG, headers={"x-request-id": "late"}))
    by_tokens = asyncio.create_task(wire.post("/inference/v1/generate", {"token_ids": [5], "request_id": "ids"}))
    await until(lambda: len(wire.service.dispatcher.writers) == 3)
    await wire.post("/abort_requests", {"request_ids": ["late", "ids", "unknown"]})
    for reply in (await queued, await by_tokens):
        (choice,) = reply.json["choices"]
        assert (choice["finish_reason"], choice["token_ids"], choice["weight_versions"]) == ("abort", [], [])
    assert not spared.done()
    await wire.post("/abort_requests")
    assert (await spared).json["choices"][0]["finish_reason"] == "abort"


async def test_a_paused_server_can_drain(wire):
    await wire.post("/sleep?level=0")
    queued = asyncio.create_task(wire.post("/v1/completions", LONG))
    await until(lambda: wire.service.dispatcher.writers)
    await wire.service.drain()
    assert (await queued).json["choices"][0]["finish_reason"] == "abort"


async def test_a_pause_during_a_drain_strands_no_request(wire):
    running = await started(wire)
    drain = asyncio.create_task(wire.service.drain())
    paused = await pause(wire, "mode=keep")
    wire.shards.running.set()
    await asyncio.wait_for(asyncio.gather(paused, drain), 20)
    assert (await running).json["choices"][0]["finish_reason"] == "abort"


async def test_a_drain_ends_the_requests_that_a_waiting_pause_has_held_back(wire):
    old = await started(wire)
    paused = await pause(wire, "mode=wait")
    new = asyncio.create_task(wire.post("/v1/completions", LONG))
    await until(lambda: wire.service._permits.taken == 2)
    drain = asyncio.create_task(wire.service.drain())
    wire.shards.running.set()
    await asyncio.wait_for(asyncio.gather(paused, drain), 20)
    assert [(await call).json["choices"][0]["finish_reason"] for call in (old, new)] == ["length", "abort"]


async def test_the_gauges_count_samples_and_not_their_parent(wire):
    def gauges():
        values = {gauge.name: gauge.samples[0].value for gauge in wire.service.load.gauges(Tenant())}
        return values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]

    await wire.post("/pause")
    reply = asyncio.create_task(wire.post("/v1/completions", {"prompt": [5, 6, 7], "n": 3, "max_tokens": 1}))
    await until(lambda: len(wire.service.dispatcher.writers) == 4)
    assert gauges() == (0, 3)
    wire.shards.running.clear()
    await wire.post("/resume")
    await until(lambda: gauges()[0])
    assert gauges() == (1, 2)
    wire.shards.running.set()
    await reply
    assert gauges() == (0, 0)


async def test_bad_input_names_its_cause_and_pauses_nothing(wire):
    meeting = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    tensors = {"names": ["a", "b"], "dtypes": ["float32"], "shapes": [[1]]}
    for path, body, cause in [
        ("/pause?mode=soon", None, "`mode`"),
        ("/sleep?level=3", None, "`level`"),
        ("/wake_up?tags=all", None, "`tags`"),
        ("/update_weights_from_disk", None, "`model_path` is required"),
        ("/init_weight_transfer_engine", {"init_info": meeting | {"packed": True}}, "vLLM's own NCCL communicator"),
        ("/init_weights_update_group", meeting | {"rank_offset": 2}, "`world_size` must be at least 3"),
        ("/update_weights_from_distributed", tensors, "2 names, 1 types"),
        ("/update_weights_from_distributed", {key: value[:1] * 2 for key, value in tensors.items()}, "twice"),
        ("/finish_weight_update", None, "/start_weight_update"),
    ]:
        reply = await wire.post(path, body)
        assert reply.status == 400 and cause in reply.json["message"], path
    assert (await wire.generate()).status == 200


async def test_what_trainers_read_before_they_start(tmp_path):
    async with serve(tmp_path, enable_training_api=True, info={"adapter_slots": 5}, max_lora_rank=32) as wire:
        config = (await wire.get("/server_info?config_format=json")).json["vllm_config"]
        assert config["lora_config"] == {"max_lora_rank": 32, "max_loras": 5}
        assert config["weight_transfer_config"] is None
        assert config["parallel_config"]["data_parallel_size"] == 1
        assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
        await wire.post("/update_weight_version", {"new_version": "v3"})
        assert (await wire.get("/weight_info")).json["weight_version"] == "v3"
