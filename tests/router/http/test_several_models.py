"""Several models on one port, over fake shards: routing, loading and unloading, failures and metrics."""

import asyncio
import json
import math
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.dialects.app import build_app
from shardline_router.http.server import serving
from shardline_router.service import models as models_module
from shardline_router.service.models import Models
from shardline_router.service.served import ServedModel, State
from tests.router.backend.test_adapters import write_adapter
from tests.router.fakes import until
from tests.router.sources import FakeSource, fake_settings
from tests.router.wire import Wire

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 3},
    "/invocations": CHAT,
    "/generate": {"inputs": "Hi", "parameters": {"max_new_tokens": 3}},
    "/lightllm/generate": {"inputs": "Hi", "parameters": {"max_new_tokens": 3}},
    "/generate/": {"text": ["Hi"], "max_new_tokens": 3},
}


@dataclass
class Stack:
    models: Models
    sources: dict[str, FakeSource]
    wire: Wire

    @property
    def loaded(self):
        return "".join(model.name for model in self.models if model.loaded)

    async def chat(self, model, **options):
        return await self.wire.post("/v1/chat/completions", CHAT | {"model": model}, **options)

    async def busy(self, name):
        """Return a call that the model has accepted, and does not answer until its shards run again."""
        await self.chat(name)
        self.sources[name].shards.running.clear()
        call = asyncio.create_task(self.chat(name))
        await until(lambda: self.models.find(name).service.load.scheduler.running)
        return call


@pytest.fixture
async def stack(tmp_path):
    async with AsyncExitStack() as exits:

        async def start(tables, load_errors=(), **flags):
            """`tables` has each model's own settings, or is a string of one-letter names."""
            tables = tables if isinstance(tables, dict) else {name: {} for name in tables}
            served, sources = [], {}
            for name, own in tables.items():
                settings = fake_settings(
                    tmp_path / name, **{"models": "models.toml", "served_model_name": [name]} | flags | own
                )
                config = {"model_type": "bert" if name == "embedder" else "llama"}
                (tmp_path / name / "config.json").write_text(json.dumps(config))
                pooler = {"pooler": pb.Pooler(width=4, only=True)} if name == "embedder" else {}
                sources[name] = FakeSource(settings, adapter_slots=1, **pooler)
                sources[name].load_errors = ["its weights are cut short"] * (name in load_errors)
                served.append(ServedModel(settings, sources[name]))
            models = await exits.enter_async_context(Models(served))
            port = await exits.enter_async_context(serving(build_app(models), models.settings))
            session = await exits.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))
            return Stack(models, sources, Wire(None, session, port))

        yield start


async def test_every_dialect_goes_by_the_model_in_its_body_or_its_query(stack):
    served = await stack("ab")
    for path, body in BODIES.items():
        for name in "ab":
            admits = served.sources[name].shards.admits
            before = len(admits)
            by_body = await served.wire.post(path, body | {"model": name})
            by_query = await served.wire.post(f"{path}?model={name}", body)

            assert (by_body.status, by_query.status, len(admits)) == (200, 200, before + 2), path
            assert by_query.json.get("model", name) == name and "x-ignored-parameters" not in by_body.headers
        unnamed = await served.wire.post(path, body)
        assert unnamed.status // 100 == 4 and b"several models can generate: a, b; choose with" in unnamed.data
        assert (await served.wire.post(path, body | {"model": "c"})).status == 404


async def test_a_call_without_a_name_goes_to_the_only_model_that_can_serve_it(stack):
    served = await stack({"embedder": {}, "chat": {"model_id": "owner/chat"}}, max_loaded_models=2)

    cards = (await served.wire.get("/v1/models")).json["data"]
    assert [card["tasks"] for card in cards] == [["embed"], ["generate"]]
    assert (await served.chat("chat:latest")).json["model"] == "chat"
    assert (await served.wire.generate()).headers["x-model-id"] == "chat"
    assert (await served.wire.get("/info")).json["model_id"] == "owner/chat"
    assert served.loaded == "chat"
    refused = await served.wire.post("/v1/rerank", {"query": "a", "documents": ["b"]})
    assert "no model here is meant to rerank" in refused.json["error"]["message"]
    await served.wire.post("/embed", {"inputs": []})
    assert served.loaded == "embedderchat"


async def test_an_adapter_leads_to_its_model_and_a_404_lists_only_what_the_caller_may_use(stack, tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[team]\nkey = "k"\nadapters = ["ours", "both"]\n')
    adapters = {name: str(write_adapter(tmp_path / name)) for name in ("ours", "theirs", "both")}
    tables = {"a": {"lora_adapters": {"both": adapters["both"]}}, "b": {"lora_adapters": adapters}}
    served = await stack(tables, api_keys_file=str(keys), max_loaded_models=2)
    key = {"headers": {"Authorization": "Bearer k"}}

    listed = (await served.wire.get("/v1/models", **key)).json["data"]
    assert [(card["id"], card["owned_by"]) for card in listed] == [
        *(("a", "a"), ("both", "a"), ("b", "b"), ("ours", "b"), ("both", "b"))
    ]
    for name in ("nobody", "theirs"):
        reply = await served.chat(name, **key)
        assert reply.status == 404 and reply.json["error"]["message"].endswith("you may use a, b, both, ours")
    assert "several models have the adapter" in (await served.chat("both", **key)).json["error"]["message"]
    assert (await served.wire.get("/info?model=a")).status == 503  # It needs no key, so it loads nothing.
    assert served.loaded == ""

    assert (await served.chat("ours", **key)).json["model"] == "ours" and served.loaded == "b"
    assert (await served.chat("both", params={"model": "a"}, **key)).json["model"] == "both"


async def test_an_adapter_is_refused_where_the_base_model_would_answer_in_its_place(stack, tmp_path):
    served = await stack({"a": {}, "b": {"lora_adapters": {"tuned": str(write_adapter(tmp_path / "tuned"))}}})
    for path, body in [
        ("/v1/chat/completions?model=tuned", CHAT),
        ("/generate?model=tuned", BODIES["/generate"]),
        ("/generate", BODIES["/generate"] | {"model": "tuned"}),
    ]:
        reply = await served.wire.post(path, body)
        assert reply.status // 100 == 4 and b"'tuned' is an adapter of b" in reply.data, path

    overruled = await served.wire.post("/generate?model=b", BODIES["/generate"] | {"model": "tuned"})
    assert overruled.headers["x-ignored-parameters"] == "model"
    assert (await served.chat("tuned", params={"model": "tuned"})).json["model"] == "tuned"


async def test_the_least_recently_used_model_leaves_and_comes_back_with_its_answers(stack):
    served = await stack("abc", max_loaded_models=2)
    body = {"model": "b", "prompt": "Hi", "max_tokens": 9, "temperature": 0}
    expected = (await served.wire.post("/v1/completions", body)).json["choices"]
    for name, loaded in [("a", "ab"), ("c", "ac"), ("a", "ac")]:
        await served.chat(name)
        assert served.loaded == loaded
        assert {name for name, source in served.sources.items() if source.running} == set(loaded)

    assert (await served.wire.post("/v1/completions", body)).json["choices"] == expected
    assert served.loaded == "ab" and served.sources["b"].starts == 2


async def test_a_crowd_never_has_more_models_loaded_than_allowed(stack):
    served = await stack("abcd", max_loaded_models=2)
    crowd = asyncio.gather(*(served.chat(name) for name in "abcddcbaacbd" * 3))
    while not crowd.done():
        assert sum(source.running for source in served.sources.values()) <= 2
        await asyncio.sleep(0)

    assert {reply.status for reply in await crowd} == {200}


@pytest.mark.parametrize("patience", [0, math.inf])
async def test_a_busy_model_is_never_unloaded_but_cannot_keep_another_out_for_ever(stack, monkeypatch, patience):
    monkeypatch.setattr(models_module, "PATIENCE_SECONDS", patience)
    served = await stack("ab", max_loaded_models=1)
    a, b = served.models
    running = await served.busy("a")
    waiting = asyncio.create_task(served.chat("b"))
    await until(lambda: b.calls)
    await asyncio.sleep(0)
    later = asyncio.create_task(served.models.hold(a))
    await asyncio.sleep(0)
    assert served.loaded == "a" and later.done() == bool(patience)

    served.sources["a"].shards.running.set()
    assert (await running).status == 200
    (await later).close()
    assert (await waiting).status == 200
    assert served.sources["a"].starts == (1 if patience else 2)


async def test_calls_that_queue_behind_a_load_do_not_take_the_places_of_other_models(stack, monkeypatch):
    monkeypatch.setattr(models_module, "PATIENCE_SECONDS", 0)
    served = await stack("ab", max_loaded_models=1, max_concurrent_requests=2)
    a, b = served.models
    calls = [await served.busy("a"), asyncio.create_task(served.chat("b"))]
    await until(lambda: b.calls)
    await asyncio.sleep(0)
    calls.append(asyncio.create_task(served.chat("a")))
    await until(lambda: a.held_back)

    assert (await served.chat("a")).status == 429
    calls.append(asyncio.create_task(served.chat("b")))
    await until(lambda: b.calls == 2)
    served.sources["a"].shards.running.set()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200] * 4


async def test_a_load_that_nobody_waits_for_any_more_displaces_nothing(stack):
    served = await stack("ab", max_loaded_models=1)
    running = await served.busy("a")
    waiting = asyncio.create_task(served.chat("b"))
    await until(lambda: served.models.find("b").calls)
    waiting.cancel()
    await until(lambda: not served.models.find("b").calls)
    served.sources["a"].shards.running.set()
    await running

    assert (await served.chat("a")).status == 200
    assert [source.starts for source in served.sources.values()] == [1, 0]


async def test_idle_time_and_keep_alive_unload_only_an_idle_model(stack):
    served = await stack({"a": {"model_idle_timeout": 0.01}, "b": {}})
    a, b = served.models
    assert served.loaded == "b" and b.expires_at is None
    await served.chat("a")
    await until(lambda: a.state is State.UNLOADED)
    assert (await served.wire.get("/health?model=a")).status == 200

    served.models.keep_alive(b, 3600)
    assert b.expires_at == pytest.approx(time.time() + 3600, abs=120)
    running = await served.busy("b")
    await served.models.unload(b)
    assert b.loaded
    served.sources["b"].shards.running.set()
    assert (await running).status == 200
    await until(lambda: b.state is State.UNLOADED)

    await served.chat("b")
    assert b.loaded and b.expires_at is None
    await served.models.unload(b)
    assert not served.sources["b"].running


async def test_a_model_that_a_trainer_has_paused_keeps_its_place(stack):
    served = await stack("abc", max_loaded_models=2, enable_training_api=True)
    assert (await served.wire.post("/pause?model=a")).status == 200
    for name in "bc":
        await served.chat(name)
    assert served.loaded == "ac"

    await served.wire.post("/resume?model=a")
    assert (await served.chat("a")).status == 200


async def test_a_server_with_one_model_is_not_unloaded_by_its_clients(stack):
    served = await stack("a", models=None)
    await served.models.unload(served.models.first)

    assert served.loaded == "a" and b"model_loaded" not in (await served.wire.get("/metrics")).data


async def test_a_model_that_fails_takes_no_other_with_it_and_is_tried_again_later(stack):
    tables = {"a": {"download_failure": "it is gated"}, "b": {}, "c": {}, "d": {}}
    served = await stack(tables, load_errors="b", max_shard_restarts=0)
    lost, unharmed = await served.busy("c"), await served.busy("d")
    served.sources["c"].shards.kill()
    assert (await lost).status != 200
    served.sources["d"].shards.running.set()

    assert (await unharmed).status == 200 and (await served.wire.get("/health")).status == 200
    for name, cause in {"a": b"it is gated", "b": b"cut short", "c": b"shard 0 is gone"}.items():
        reply = await served.chat(name)
        assert reply.status == 503 and cause in reply.data
        assert (await served.wire.get(f"/health?model={name}")).status == 503

    for name in "bc":
        served.models.find(name).retry_at = 0
        assert (await served.chat(name)).status == 200
    assert served.loaded == "bcd" and served.models.failure is None


async def test_when_every_model_has_failed_the_server_has(stack):
    served = await stack("ab", load_errors="a", max_shard_restarts=0)
    served.sources["b"].shards.kill()
    await served.models.failed()

    assert served.models.failure.endswith("[a] its weights are cut short [b] shard 0 is gone")


async def test_calls_that_wait_for_a_load_are_limited_and_a_drain_refuses_only_those(stack):
    served = await stack("ab", max_loaded_models=2, max_concurrent_requests=2)
    running = await served.busy("a")
    served.sources["b"].may_start.clear()
    waiting = asyncio.gather(served.chat("b"), served.chat("b"))
    await until(lambda: served.models.find("b").calls == 2)
    assert (await served.chat("b")).status == 429

    drain = asyncio.create_task(served.models.drain())
    assert [reply.status for reply in await waiting] == [503, 503]
    served.sources["a"].shards.running.set()
    assert (await running).status == 200
    await drain


async def test_every_series_names_its_model_and_counters_outlive_an_unload(stack):
    served = await stack("abc", max_loaded_models=1)
    for name in "aab":
        await served.chat(name)

    text = (await served.wire.get("/metrics")).data.decode()
    types = [line for line in text.splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types))
    lines = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    assert all(("model_name" in sample.labels) != sample.name.startswith("process_") for sample in samples)
    for series, expected in {"tgi_request_success": [2, 1], "shardline_model_loaded": [0, 1, 0]}.items():
        by_model = {sample.labels["model_name"]: sample.value for sample in samples if sample.name == series}
        assert by_model == dict(zip("abc", expected, strict=False))
