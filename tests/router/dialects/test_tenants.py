"""Several tenants on one replica: salts, priorities, the model's name, and what a balancer and an operator see."""

import asyncio
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline_common.tenants import Tenant
from shardline_router.core.request import Request
from tests.router.backend.test_adapters import write_adapter
from tests.router.fakes import until
from tests.router.wire import serve

SECRET = " one two three" * 20
MESSAGES = [{"role": "user", "content": SECRET}]
BODIES = {
    **{path: {"inputs": SECRET} for path in ("/", "/generate", "/generate_stream", "/invocations")},
    **{f"/lightllm{path}": {"inputs": SECRET} for path in ("", "/", "/generate", "/generate_stream")},
    "/v1/completions": {"prompt": SECRET},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/vertex": {"instances": [{"messages": MESSAGES}]},
    "/generate/": {"text": [SECRET]},
    "/forward/": {"conditioning_text": [SECRET], "response": [" la"]},
}
ENDLESS = Request(prompt="Hello", ignore_eos=True)


def gauges(wire):
    families = text_string_to_metric_families(wire.service.metrics.render(Tenant()).decode())
    return {family.name: family.samples[0] for family in families if family.name.startswith("vllm:")}


async def test_every_route_that_reaches_the_model_declares_the_tenants_fields(tmp_path):
    async with serve(tmp_path) as wire:
        document = (await wire.get("/openapi.json")).json

    def declares(schema):
        if members := schema.get("oneOf") or schema.get("anyOf"):
            return all(map(declares, members))
        fields = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"]
        return {"cache_salt", "priority"} <= fields.keys()

    bodies = {path: each["post"].get("requestBody") for path, each in document["paths"].items() if "post" in each}
    lacking = [
        path
        for path, body in bodies.items()
        if body and not all(declares(each["schema"]) for each in body["content"].values())
    ]
    assert all("token" in path or path == "/api/show" for path in lacking), lacking
    assert BODIES.keys() <= bodies.keys()


async def test_a_prompt_is_found_in_the_cache_only_under_its_own_salt(tmp_path):
    async with serve(tmp_path) as wire:
        for path, body in BODIES.items():
            await wire.post(path, body)
            hits = []
            for salt in ("a", "b", "a"):
                reply = await wire.post(path, body | {"cache_salt": path + salt})
                assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, path
                hits.append(wire.admitted.cached_length > 0)
            assert hits == [False, False, True], path

        await wire.generate(inputs=SECRET, cache_salt="/generatea")
        assert wire.admitted.cached_length > 0
        await wire.post("/generate", {"inputs": SECRET, "cache_salt": "c", "parameters": {"cache_salt": "/generatea"}})
        assert wire.admitted.cached_length == 0, "what a gateway writes at the top must win"
        assert (await wire.generate(cache_salt="")).status == 422


async def test_behind_100_queued_requests_an_urgent_one_starts_within_three_steps(tmp_path):
    async with serve(tmp_path, info={"max_step_grants": 4}) as wire:
        scheduler, gate = wire.service.load.scheduler, wire.shards.running
        gate.clear()
        others = [await wire.service.submit([ENDLESS]) for _ in range(104)]
        engine, answer_step = wire.shards.engine, wire.shards.engine.step
        first_token_steps = []

        def step(request):
            reply = answer_step(request)
            for generation in reply.generations:
                is_urgent = engine.sequences[generation.request_id].admit.prompt_length > 1
                if is_urgent and (generation.tokens.ids or generation.finish):
                    first_token_steps.append(request.step)
            return reply

        engine.step = step
        for path, body in BODIES.items():
            gate.clear()
            first_token_steps.clear()
            urgent = asyncio.create_task(wire.post(path, body | {"priority": -1}))
            await until(lambda: any(sequence.priority for sequence in scheduler.waiting))
            assert len(scheduler.waiting) > 100
            answered = scheduler.confirmed
            gate.set()
            assert (await urgent).status == 200
            assert first_token_steps[0] - answered <= 3, path
        for stream in others:
            stream.close()


async def test_with_served_names_another_model_is_a_404_and_not_the_base_models_answer(tmp_path):
    options = {"lora_adapters": {"sql": str(write_adapter(tmp_path / "sql"))}, "info": {"adapter_slots": 1}}
    async with serve(tmp_path, served_model_name=["chat", "tgi"], **options) as wire:
        replies = {
            model: await wire.post("/v1/chat/completions", {"messages": MESSAGES, "model": model})
            for model in (None, "chat", "tgi", "sql", "sqll", "fake/model")
        }
        listed = [card["id"] for card in (await wire.get("/v1/models")).json["data"]]

    assert [reply.json.get("model") for reply in replies.values()] == ["chat", "chat", "chat", "sql", None, None]
    assert (replies["sqll"].status, replies["sqll"].json["error"]["code"]) == (404, "model_not_found")
    assert listed == ["chat", "tgi", "sql"]


async def test_an_adapter_brings_its_own_chat_template_and_end_token(tmp_path):
    own, _ = (write_adapter(tmp_path / "adapters" / name) for name in ("own", "plain"))
    (own / "chat_template.jinja").write_text("{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:")
    (own / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    options = {"lora_adapter_dir": str(tmp_path / "adapters"), "info": {"adapter_slots": 1}}
    async with serve(tmp_path, "Hello<|endoftext|> there", **options) as wire:

        async def chat(model):
            body = {"messages": [{"role": "user", "content": "Hi"}], "model": model}
            answer = (await wire.post("/v1/chat/completions", body)).json["choices"][0]["message"]["content"]
            return wire.service.tokenizer.decode(wire.admitted.token_ids, False), answer

        assert await chat("own") == ("Q: Hi<|endoftext|>A:", "Hello")
        assert await chat("plain") == await chat(None) != await chat("own")
        (own / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}!")
        assert await chat("own") == ("Hi!", "Hello")


async def test_a_balancer_reads_the_load_and_the_adapters(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    for name in "ab":
        write_adapter(tmp_path / "adapters" / name)
    info = {"adapter_slots": 1, "max_step_grants": 1, "num_blocks": 200}
    async with serve(tmp_path, lora_adapter_dir=str(tmp_path / "adapters"), info=info) as wire:
        service = wire.service
        wire.shards.running.clear()
        first = await service.submit([Request(prompt=" la" * 150, adapter_id="a", max_new_tokens=649)] * 2)
        second = asyncio.create_task(wire.generate(adapter_id="b"))
        await until(lambda: service.adapters.waiting)
        await asyncio.sleep(0.05)
        busy, token_load = gauges(wire), (await wire.get("/lightllm/token_load")).json
        first.close()
        wire.shards.running.set()
        await second
        idle = gauges(wire)

    load = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    assert ([busy[name].value for name in load], [idle[name].value for name in load]) == ([1, 2, 10 / 200], [0, 0, 0])
    assert busy[load[0]].labels == {"model_name": "fake/model"}
    assert {"block_size": "16", "num_gpu_blocks": "200"}.items() <= busy["vllm:cache_config_info"].labels.items()
    before, after = busy["vllm:lora_requests_info"], idle["vllm:lora_requests_info"]
    assert before.labels == {"max_lora": "1", "running_lora_adapters": "a", "waiting_lora_adapters": "b"}
    assert after.labels == {"max_lora": "1", "running_lora_adapters": "b", "waiting_lora_adapters": ""}
    assert after.value > before.value
    assert token_load == {"current_load": 0.05, "logical_max_load": 799 / 3200, "dynamic_max_load": 799 / 3200}
    abandoned, served = (record for record in caplog.records if hasattr(record, "total_time"))
    assert abandoned.queue_time >= 0.05 and not hasattr(abandoned, "time_to_first_token")
    assert 0.05 <= served.adapter_time < served.time_to_first_token <= served.total_time


async def test_the_log_line_counts_cached_tokens_preemptions_and_the_wait_for_a_grammar(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    body = {"prompt": SECRET, "n": 2, "max_tokens": 100, "ignore_eos": True, "guided_regex": ".*", "priority": 3}
    async with serve(tmp_path, info={"num_blocks": 12}) as wire:
        await wire.generate(inputs=SECRET)
        await wire.post("/v1/completions", body)
        preemptions = len(wire.shards.admits) - 4  # the first request, the two choices and their parent

    cold, slow = (record for record in caplog.records if record.message == "Success")
    assert (cold.cached_tokens, cold.preemptions, hasattr(cold, "grammar_time")) == (0, 0, False)
    assert (slow.cached_tokens, slow.preemptions) == (48, preemptions) and preemptions > 0
    assert 0 < slow.grammar_time < slow.time_to_first_token and "priority=3" in slow.parameters


@pytest.mark.parametrize("header", [{"x-api-key": "k"}, {"x-api-key": "wrong", "Authorization": "Bearer k"}])
async def test_the_key_may_come_in_either_header(tmp_path, header):
    async with serve(tmp_path, api_key="k") as wire:
        assert (await wire.get("/v1/models", headers=header)).status == 200
        assert (await wire.get("/v1/models", headers={"x-api-key": "K"})).status == 401
