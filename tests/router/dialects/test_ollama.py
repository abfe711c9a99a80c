"""Ollama's routes over the fake shard. A conversation must become the prompt that OpenAI's route makes of it."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from shardline_router.dialects.ollama import replies
from shardline_router.dialects.ollama.bodies import KeepAlive
from tests.router.dialects.agent_turns import ARGUMENTS, CHAT, EVERYTHING, TOOLS, prompt_of, reasoner
from tests.router.dialects.reply_types import checked
from tests.router.fakes import until, write_tokenizer
from tests.router.http.test_several_models import stack  # noqa: F401
from tests.router.wire import SENTENCE, serve

QUESTION = {"role": "user", "content": "Light the house."}
ASK = {"model": "fake/model:latest", "messages": [QUESTION], "stream": False}


def lines_of(reply, kind=replies.OllamaChatReply):
    assert reply.headers["Content-Type"] == "application/x-ndjson", reply.data
    return [checked(kind, json.loads(line)) for line in reply.data.splitlines()]


async def test_a_stream_adds_up_to_the_whole_reply_and_calls_arrive_whole(tmp_path):
    body = ASK | {"tools": TOOLS[CHAT], "logprobs": True, "top_logprobs": 2, "options": {"seed": 1}}
    async with reasoner(tmp_path) as wire:
        whole = checked(replies.OllamaChatReply, (await wire.post("/api/chat", body)).json)
        *lines, last = lines_of(await wire.post("/api/chat", body | {"stream": None}))
        prompt_length = wire.admitted.prompt_length
        short = {"options": {"num_predict": whole["eval_count"] - 8}}
        cut_off = (await wire.post("/api/chat", body | short)).json

    message = whole["message"]
    assert (message["thinking"], message["content"]) == ("It is dark.", "One moment.")
    functions = [{"index": index, "name": "lamp", "arguments": each} for index, each in enumerate(ARGUMENTS)]
    assert [call["function"] for call in message["tool_calls"]] == functions
    for field in ("thinking", "content"):
        assert "".join(line["message"].get(field, "") for line in lines) == message[field]
    assert [call["function"] for line in lines for call in line["message"].get("tool_calls", ())] == functions
    assert [entry for line in lines for entry in line["logprobs"]] == whole["logprobs"]
    assert not any(line["done"] for line in lines)
    for end in (whole, last):
        assert (end["model"], end["done"], end["done_reason"]) == (ASK["model"], True, "stop")
        assert (end["prompt_eval_count"], end["eval_count"]) == (prompt_length, len(whole["logprobs"]))
    assert cut_off["done_reason"] == "length"
    assert [call["function"] for call in cut_off["message"]["tool_calls"]] == functions[:1]


async def test_arguments_that_the_model_indents_stay_on_one_line(tmp_path):
    arguments = {"room": "hall\nway"}
    written = f'{{"name": "lamp", "arguments": {json.dumps(arguments, indent=2)}}}'
    async with reasoner(tmp_path, f"<tool_call>\n{written}\n</tool_call>") as wire:
        lines = lines_of(await wire.post("/api/chat", ASK | {"tools": TOOLS[CHAT], "stream": True}))

    (call,) = [call for line in lines for call in line["message"].get("tool_calls", ())]
    assert call["function"]["arguments"] == arguments


@pytest.mark.parametrize(("think", "effort"), [(None, None), (False, "none"), ("high", "high")])
async def test_results_without_ids_find_their_calls_by_name(tmp_path, think, effort):
    calls = [{"function": {"name": name, "arguments": {"room": "hall"}}} for name in ("lamp", "bell")]
    ours = [
        {"role": "assistant", "thinking": "Dark.", "tool_calls": calls},
        {"role": "tool", "tool_name": "bell", "content": "rung"},
        {"role": "tool", "content": "lit"},
    ]
    theirs = [
        {"role": "assistant", "reasoning": "Dark.", "tool_calls": [calls[0] | {"id": "a"}, calls[1] | {"id": "b"}]},
        {"role": "tool", "tool_call_id": "a", "content": "lit"},
        {"role": "tool", "tool_call_id": "b", "content": "rung"},
    ]
    async with reasoner(tmp_path, EVERYTHING if think is not False else "Done.") as wire:
        await wire.post(CHAT, {"messages": [QUESTION, *theirs], "tools": TOOLS[CHAT], "reasoning_effort": effort})
        expected = prompt_of(wire)
        reply = await wire.post(
            "/api/chat", ASK | {"messages": [QUESTION, *ours], "tools": TOOLS[CHAT], "think": think}
        )
        assert reply.status == 200 and prompt_of(wire) == expected


async def test_options_and_format_reach_the_shard(tmp_path):
    async with serve(tmp_path) as wire:
        await wire.post("/api/chat", ASK)
        sampling = wire.admitted.sampling
        assert (sampling.temperature, sampling.top_k, sampling.top_p) == pytest.approx((0.8, 40, 0.9))

        options = {"temperature": 0.5, "repeat_penalty": 1.25, "seed": 7, "stop": ["house"], "num_ctx": 9, "top_k": 0}
        reply = await wire.post("/api/chat", ASK | {"options": options, "format": "json"})
        sampling = wire.admitted.sampling
        assert (sampling.temperature, sampling.repetition_penalty, sampling.seed, sampling.top_k) == (0.5, 1.25, 7, 0)
        assert sampling.repetition_skips_prompt and wire.admitted.constraint.grammar
        assert reply.json["message"]["content"] == " the light"
        assert reply.headers["x-ignored-parameters"] == "options.num_ctx"

        await wire.post("/api/chat", ASK | {"options": options | {"repeat_last_n": 0}, "format": {"enum": ["north"]}})
        assert wire.admitted.sampling.repetition_penalty == 0 and "north" in wire.admitted.constraint.grammar


async def test_generate_uses_the_template_unless_it_is_raw_or_fills_in(tmp_path):
    write_tokenizer(tmp_path, added_tokens=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "starcoder2"}))
    async with serve(tmp_path) as wire:

        async def generate(**fields):
            *lines, last = lines_of(await wire.post("/api/generate", fields), replies.OllamaGenerateReply)
            assert "".join(line["response"] for line in lines) == SENTENCE
            return prompt_of(wire), last.get("context")

        turn = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
        first, context = await generate(prompt="Hello", system="Hi")
        assert first == f"<|im_start|>system\nHi<|im_end|>\n{turn}"
        assert (await generate(prompt="Hello", context=context))[0] == f"{first}{SENTENCE}<|im_end|>{turn}"
        assert await generate(prompt="Hello", raw=True) == ("Hello", None)
        assert await generate(prompt="a", suffix="b") == ("<fim_prefix>a<fim_suffix>b<fim_middle>", None)

        shown = (await wire.post("/api/show", {"name": "fake/model"})).json
        assert shown["capabilities"] == ["completion", "tools", "insert"] and ".Suffix" in shown["template"]


async def test_a_model_without_a_template_continues_the_prompt(tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    async with serve(tmp_path) as wire:
        reply = await wire.post("/api/generate", {"prompt": "Hello", "stream": False})
        assert (reply.json["response"], prompt_of(wire)) == (SENTENCE, "Hello")


async def test_the_catalog_has_what_editors_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    async with reasoner(tmp_path, served_model_name=["chat"], max_total_tokens=500) as wire:
        version = (await wire.get("/api/version")).json["version"]
        (listed,) = checked(replies.Tags, (await wire.get("/api/tags")).json)["models"]
        (running,) = checked(replies.Running, (await wire.get("/api/ps")).json)["models"]
        shown = checked(replies.Shown, (await wire.post("/api/show", {"model": listed["model"]})).json)
        assert (await wire.post(CHAT, {"model": listed["model"], "messages": [QUESTION]})).status == 200
        assert (await wire.post("/api/show", {"model": "other"})).status == 404

    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    assert listed["model"] == running["model"] == "chat:latest"
    assert shown["model_info"][shown["model_info"]["general.architecture"] + ".context_length"] == 500
    assert (shown["parameters"], running["context_length"]) == ("num_ctx 500", 500)
    assert shown["capabilities"] == ["completion", "tools", "thinking"]


@pytest.mark.parametrize(
    ("given", "seconds"), [(30, 30), ("-1", -1), ("5m", 300), ("1h30m", 5400), ("-1.5s", -1.5), ("0", 0)]
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert KeepAlive(keep_alive=given).keep_alive == seconds


async def test_calls_load_and_unload_models_and_listing_loads_none(stack):  # noqa: F811
    served = await stack({"a": {}, "b": {}, "embedder": {}}, max_loaded_models=2)
    wire = served.wire

    async def running():
        return {each["model"]: each["expires_at"] for each in (await wire.get("/api/ps")).json["models"]}

    names = [each["model"] for each in (await wire.get("/api/tags")).json["models"]]
    capabilities = [(await wire.post("/api/show", {"model": name})).json["capabilities"] for name in names]
    assert names == ["a:latest", "b:latest", "embedder:latest"]
    assert capabilities == [["completion", "tools"], ["completion", "tools"], ["embedding"]]
    assert (await wire.post("/api/chat", {"model": "a", "keep_alive": 0})).json["done_reason"] == "unload"
    assert await running() == {}

    assert (await wire.post("/api/generate", {"model": "a", "keep_alive": "1h"})).json["done_reason"] == "load"
    assert (await wire.post("/api/chat", ASK | {"model": "b:latest", "keep_alive": -1})).json["done"]
    expiries = {name: datetime.fromisoformat(text) - datetime.now(UTC) for name, text in (await running()).items()}
    assert timedelta(minutes=30) < expiries["a:latest"] <= timedelta(hours=1) < expiries["b:latest"]

    await wire.post("/api/generate", {"model": "a", "keep_alive": 0})
    assert served.loaded == "b"
    assert lines_of(await wire.post("/api/chat", ASK | {"model": "b", "keep_alive": "0s", "stream": True}))[-1]["done"]
    await until(lambda: not served.loaded)


async def test_a_tenant_can_neither_unload_a_model_nor_keep_it_loaded(stack, tmp_path):  # noqa: F811
    keys = tmp_path / "keys.toml"
    keys.write_text('[team]\nkey = "team"\n')
    served = await stack("a", api_keys_file=str(keys), api_key="operator", model_idle_timeout=3600)

    async def chat(key, **fields):
        return await served.wire.post("/api/chat", fields | {"model": "a"}, headers={"x-api-key": key})

    for keep_alive in (0, -1):
        reply = await chat("team", **ASK, keep_alive=keep_alive)
        assert (reply.status, reply.headers.get("x-ignored-parameters")) == (200, "keep_alive")
    assert (await chat("team", keep_alive=0)).status == 403
    assert served.loaded == "a" and 0 < served.models.first.seconds_left <= 3600
    assert (await chat("operator", keep_alive=0)).status == 200 and not served.loaded


async def test_a_model_without_files_is_not_listed_and_showing_it_gives_the_cause(stack):  # noqa: F811
    wire = (await stack({"a": {}, "b": {"download_failure": "it is gated"}})).wire

    assert [each["model"] for each in (await wire.get("/api/tags")).json["models"]] == ["a:latest"]
    reply = await wire.post("/api/show", {"model": "b"})
    assert reply.status == 503 and "it is gated" in reply.json["error"]


async def test_errors_are_one_text_also_within_a_stream(tmp_path):
    def fail(prompt):
        raise ValueError("the model broke")

    refused = [
        ("/api/pull", {"model": "llama3"}, 501, "there is no model store"),
        ("/api/chat", ASK | {"keep_alive": "soon"}, 400, "`keep_alive`"),
        ("/api/chat", ASK | {"options": {"repeat_penalty": -1}}, 400, "`repeat_penalty`"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, 400, "fill in the middle"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "`template` is not supported"),
        ("/api/generate", {"prompt": "a", "images": ["AAAA"]}, 400, "takes no images"),
        ("/api/embed", {"input": "a"}, 400, "makes no embeddings"),
    ]
    async with serve(tmp_path, fail) as wire:
        for path, body, status, message in refused:
            reply = await wire.post(path, body)
            assert reply.status == status and message in checked(replies.OllamaError, reply.json)["error"], reply.data
        (line,) = lines_of(await wire.post("/api/chat", ASK | {"stream": True}), replies.OllamaError)
        assert "the model broke" in line["error"]
