"""The `/v1` routes over HTTP, on a shard that says what it is told to."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass

import pytest
import pytest_asyncio
from aiohttp.test_utils import TestClient, TestServer

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.dialects.app import build_app
from shardline_router.dialects.openai import ChatCompletion, ChatCompletionChunk, Completion, CompletionChunk
from shardline_router.service.service import Service
from tests.router.chat.chat_families import FAMILIES
from tests.router.dialects.reply_types import checked
from tests.router.fakes import EOS, fake_service, logprob_of, shards_of, write_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hello"}]}
QUESTION = HI["messages"][0]
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "set_lamp", "parameters": SCHEMA}}]
ON, OFF = ('{"name": "set_lamp", "arguments": {"on": VALUE}}'.replace("VALUE", value) for value in ("true", "false"))
CALL = f"<tool_call>[{ON}]</tool_call>"


@dataclass
class Api:
    client: TestClient
    service: Service

    @property
    def admit(self) -> pb.Admit:
        return shards_of(self.service).admits[-1]

    async def post(self, path, body):
        response = await self.client.post(path, json=body)
        assert response.status == 200, await response.text()
        reply = await response.json()
        checked(ChatCompletion if path == CHAT else Completion, reply)
        return reply

    async def stream(self, path, body):
        response = await self.client.post(path, json={**body, "stream": True})
        *events, done, end = (await response.read()).decode("ascii").split("\n\n")
        assert (done, end) == ("data: [DONE]", "")
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        for chunk in chunks:
            checked(ChatCompletionChunk if path == CHAT else CompletionChunk, chunk)
        assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
        return chunks


@pytest_asyncio.fixture(loop_scope="module")
async def serve(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(reply="Hello there", family=None, **settings):
            if family:
                FAMILIES[family].write(tmp_path)
            service = await stack.enter_async_context(fake_service(tmp_path, reply, **settings))
            return Api(await stack.enter_async_context(TestClient(TestServer(build_app(service)))), service)

        yield start


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tmp_path_factory):
    """As `serve`, but with one server for each family, since a server's first grammar starts a worker process."""
    servers, said = {}, None
    async with AsyncExitStack() as stack:

        async def start(reply="Hello there", family=None):
            nonlocal said
            said = reply
            if family not in servers:
                directory = tmp_path_factory.mktemp("model")
                if family:
                    FAMILIES[family].write(directory)
                service = await stack.enter_async_context(fake_service(directory, lambda prompt: said))
                servers[family] = Api(
                    await stack.enter_async_context(TestClient(TestServer(build_app(service)))), service
                )
            return servers[family]

        yield start


def deltas(chunks):
    return [chunk["choices"][0]["delta"] for chunk in chunks]


async def test_a_chat_reply_and_its_stream(serve):
    api = await serve("Hello<|im_start|> there")
    whole, chunks = await api.post(CHAT, HI), await api.stream(CHAT, HI)

    assert whole["id"].startswith("chatcmpl-") and whole["id"] != chunks[0]["id"]
    message = {"role": "assistant", "content": "Hello there"}
    assert whole["choices"] == [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (api.admit.prompt_length, 4)
    assert deltas(chunks) == [{"role": "assistant", "content": ""}, {"content": "Hello"}, {"content": " there"}, {}]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, None, "stop"]


@pytest.mark.parametrize(("path", "body"), [(CHAT, HI), (COMPLETIONS, {"prompt": "one two " * 9})])
async def test_usage_counts_a_prompt_once_and_shows_the_cache(serve, path, body):
    api = await serve()
    cold = (await api.post(path, {**body, "n": 3}))["usage"]
    *chunks, last = await api.stream(path, {**body, "n": 3, "stream_options": {"include_usage": True}})
    running = await api.stream(path, {**body, "stream_options": {"continuous_usage_stats": True}})

    length = api.admit.prompt_length
    assert cold == {
        "prompt_tokens": length,
        "completion_tokens": 9,
        "total_tokens": length + 9,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert last["usage"] == cold | {"prompt_tokens_details": {"cached_tokens": (length - 1) // 16 * 16}}
    assert sorted({chunk["usage"]["completion_tokens"] for chunk in running}) == [1, 2, 3]


async def test_the_choices_of_a_request_share_the_work_on_its_prompt(serve):
    api = await serve()
    await api.post(COMPLETIONS, {"prompt": "x" * 500, "n": 8, "max_tokens": 1})

    # Each choice after the first computes only what follows the prompt's last full block.
    assert shards_of(api.service).engine.rows_computed == 499 + 8


@pytest.mark.parametrize("drafts", [0, 3])
async def test_chat_logprobs_have_one_entry_a_token_with_its_bytes(serve, drafts):
    api = await serve("Hello 海", info={"max_drafts": drafts})
    body = {**HI, "logprobs": True, "top_logprobs": 2, "temperature": 0}
    entries = (await api.post(CHAT, body))["choices"][0]["logprobs"]["content"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in await api.stream(CHAT, body)]

    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "Hello 海<|im_end|>".encode()
    assert [len(entry["top_logprobs"]) for entry in entries] == [2] * 6
    assert [entry for part in parts if part for entry in part["content"]] == entries
    assert api.admit.scoring.raw


async def test_choices_are_numbered_by_prompt_and_then_by_sample(serve):
    api = await serve(lambda prompt: prompt + prompt)
    body = {"prompt": [" one", " two"], "n": 2, "seed": -1}
    expected = [" one one", " one one", " two two", " two two"]

    assert [(c["index"], c["text"]) for c in (await api.post(COMPLETIONS, body))["choices"]] == list(
        enumerate(expected)
    )
    assert len({admit.sampling.seed for admit in shards_of(api.service).admits}) == 2
    texts = [""] * 4
    for chunk in await api.stream(COMPLETIONS, body):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == expected


async def test_echo_scores_each_id_of_the_prompt_and_one_token_even_if_it_is_eos(serve, tmp_path):
    write_tokenizer(tmp_path, add_bos=True)
    api = await serve("")
    ids = api.service.tokenizer.encode("Hello world", add_special_tokens=False)
    body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}

    (choice,) = (await api.post(COMPLETIONS, body))["choices"]
    (chunk,) = await api.stream(COMPLETIONS, {**body, "prompt": ids})

    assert choice == chunk["choices"][0]
    assert choice["text"] == "Hello world"
    assert choice["logprobs"] == {
        "tokens": ["Hello", " world", "<|im_end|>"],
        "token_logprobs": [None, logprob_of(ids[1]), logprob_of(EOS)],
        "top_logprobs": [None, {" world": logprob_of(ids[1])}, {"<|im_end|>": logprob_of(EOS)}],
        "text_offset": [0, 5, 11],
    }
    (scored,) = (await api.post(COMPLETIONS, {**body, "prompt": "Hello world", "max_tokens": 0}))["choices"]
    assert (scored["text"], scored["logprobs"]["text_offset"]) == ("Hello world", [0, 0, 5])


async def test_parameters_reach_the_shard_with_openais_meaning(serve):
    api = await serve()
    await api.post(CHAT, HI)
    assert (api.admit.sampling.temperature, api.admit.sampling.presence_penalty) == (1, 0)
    assert api.admit.limits.max_new_tokens == api.service.limits.max_total_tokens - api.admit.prompt_length

    penalties = {"presence_penalty": 0.5, "frequency_penalty": -0.25, "repetition_penalty": 1.5}
    lengths = {"max_tokens": 9, "max_completion_tokens": 5, "ignore_eos_token": True, "stop": None}
    await api.post(COMPLETIONS, {"prompt": "Hi", "top_k": 3, "logit_bias": {"7": -100}, **penalties, **lengths})
    sampling = api.admit.sampling
    assert {name: getattr(sampling, name) for name in penalties} == penalties
    assert (sampling.top_k, sampling.logit_bias.token_ids, sampling.logit_bias.values) == (3, [7], [-100])
    assert sampling.counts_skip_prompt and not sampling.relative_frequency
    assert api.admit.limits.max_new_tokens == 5 and api.admit.limits.ignore_eos

    response = await api.client.post(CHAT, json={**HI, "user": "me", "logit_bias": [1.0], "temprature": 0})
    assert set(response.headers["x-ignored-parameters"].split(", ")) == {"logit_bias", "temprature"}


async def test_every_shape_of_response_format_constrains(shared):
    api = await shared()

    async def grammar(shape):
        await api.post(CHAT, {**HI, "response_format": shape})
        return api.admit.constraint.grammar

    shapes = [
        {"type": "json_schema", "json_schema": {"name": "lamp", "schema": SCHEMA, "strict": True}},
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"schema": SCHEMA, "name": "lamp"}},
        {"type": "json_object", "schema": SCHEMA},
    ]
    (with_schema,) = {await grammar(shape) for shape in shapes}
    any_object = await grammar({"type": "json_object"})

    assert "boolean" in with_schema and "boolean" not in any_object and "object" in any_object
    assert await grammar({"type": "json_schema", "json_schema": {"name": "any"}}) == any_object
    assert "/yes|no/" in await grammar({"type": "regex", "value": "yes|no"})
    assert await grammar({"type": "text"}) == ""


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("plain", f"On it.\n<tool_call>[{ON}, {OFF}]</tool_call>"),
        ("mistral", f"On it.[TOOL_CALLS][{ON}, {OFF}]"),
        (
            "reasoning",
            f"<think>\nHm\n</think>\n\nOn it.\n<tool_call>\n{ON}\n</tool_call>\n<tool_call>\n{OFF}\n</tool_call>",
        ),
    ],
)
async def test_parallel_calls_whole_and_streamed(serve, family, reply):
    api = await serve(reply, family, info={"max_drafts": 2})
    body = {**HI, "tools": TOOLS, "stop": "it!"}
    (whole,), chunks = (await api.post(CHAT, body))["choices"], await api.stream(CHAT, body)

    calls = whole["message"]["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == ['{"on": true}', '{"on": false}']
    assert whole["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    for field, text in [("content", "On it."), ("reasoning_content", "Hm" if family == "reasoning" else "")]:
        assert whole["message"].get(field, "") == "".join(delta.get(field, "") for delta in deltas(chunks)) == text
    for index, call in enumerate(calls):
        first, *rest = [part for d in deltas(chunks) for part in d.get("tool_calls", []) if part["index"] == index]
        assert first["function"] == {"name": "set_lamp", "arguments": ""} and first["id"] != call["id"]
        assert all(part.keys() == {"index", "function"} and "name" not in part["function"] for part in rest)
        assert "".join(part["function"]["arguments"] for part in rest) == call["function"]["arguments"]
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize(
    ("fields", "arguments", "reason"),
    [
        ({"tool_choice": "required"}, '{"on": true}', "tool_calls"),
        ({"tool_choice": "set_lamp"}, '{"on": true}', "stop"),
        ({"tool_choice": TOOLS[0]}, '{"on": true}', "stop"),
        ({"max_tokens": 51}, '{"on"', "length"),
        ({"stop": "true"}, '{"on": true}', "tool_calls"),
        ({"tool_choice": "none"}, None, "stop"),
    ],
)
async def test_tool_choice_and_the_reason_for_finishing(shared, fields, arguments, reason):
    api = await shared(CALL)
    (choice,) = (await api.post(CHAT, {**HI, "tools": TOOLS, **fields}))["choices"]

    assert choice["finish_reason"] == reason
    if arguments is None:
        assert choice["message"] == {"role": "assistant", "content": CALL} and not api.admit.constraint.grammar
    else:
        assert choice["message"]["content"] is None
        assert choice["message"]["tool_calls"][0]["function"] == {"name": "set_lamp", "arguments": arguments}


async def test_special_tokens_mark_reasoning_and_stay_out_of_the_text(shared):
    api = await shared("<think>a<|turn|></think>b<|turn|>c", "reasoning in special tokens")
    message = (await api.post(CHAT, HI))["choices"][0]["message"]
    response = await api.client.post("/chat_tokenize", json={**HI, "chat_template_kwargs": {"enable_thinking": False}})

    assert (message["reasoning_content"], message["content"]) == ("a", "bc")
    assert (await response.json())["templated_text"].endswith("<think>\n\n</think>\n\n")


async def test_a_history_may_come_back_full_of_nulls(shared):
    api = await shared()
    nulls = dict.fromkeys(["content", "refusal", "annotations", "audio", "function_call", "name"])
    call = {"id": "call_1", "type": "function", "function": {"name": "set_lamp", "arguments": '{"on": true}'}}
    history = [
        {"role": "assistant", **nulls, "tool_calls": [call]},
        {"role": "tool", "content": "lit", "tool_calls": None},
    ]
    body = {"messages": HI["messages"] + history, **dict.fromkeys(["stream", "stream_options", "tools", "tool_choice"])}

    response = await api.client.post(CHAT, json=body)

    assert response.status == 200 and "x-ignored-parameters" not in response.headers
    assert CALL in api.service.tokenizer.decode(api.admit.token_ids)


def function(**fields):
    return {"tools": [{"function": {"name": "f", **fields}}]}


async def test_bad_requests_get_openais_error_before_any_stream(serve):
    api = await serve(max_client_batch_size=2)
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    audio = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]
    cases = [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": image}, "no images"),
        (CHAT, {"messages": audio}, "input_audio"),
        (CHAT, {"temperature": -1, "top_p": 0}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"n": 0}, "`n`"),
        (CHAT, {"n": 10**12}, "`n`"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"top_logprobs": 101}, "`top_logprobs`"),
        (CHAT, {"logit_bias": {"the": 1}}, "token ids"),
        (CHAT, {"logit_bias": {"1": 101}}, "<= 100"),
        (CHAT, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "regex"}}, "value"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"response_format": {"type": "regex", "value": "(ab"}}, "unclosed"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "belongs in the body"),
        (CHAT, {"chat_template_kwargs": {"eos_token": "x" * 257}}, "256 characters"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "x" * 257}}]}]}, "256"),
        (CHAT, {"tool_choice": "required"}, "no `tools`"),
        (CHAT, {"tools": TOOLS, "tool_choice": "set_lamb"}, "set_lamb"),
        (CHAT, {"tools": TOOLS * 2}, "name of its own"),
        (CHAT, function(name='a"b'), "name"),
        (CHAT, function(parameters={"type": "string"}), "object"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [[1], []]}, "empty"),
        (COMPLETIONS, {"prompt": [-1]}, "-1"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 3}, "--max-client-batch-size"),
        (COMPLETIONS, {"suffix": "."}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "streamed"),
        (COMPLETIONS, {"best_of": 1, "n": 2}, "best_of"),
        (COMPLETIONS, {"logprobs": 101}, "`logprobs`"),
        (COMPLETIONS, {"min_tokens": 5, "max_tokens": 4}, "`min_tokens`"),
        (COMPLETIONS, {"prompt": "x" * 3000}, "prompt is too long"),
        (COMPLETIONS, {"prompt": "x" * 2000, "max_tokens": 100}, "prompt is too long"),
    ]
    for path, fields, cause in cases:
        response = await api.client.post(path, json={**HI, "prompt": "Hi", "stream": True, **fields})
        assert response.status == 400, fields
        reply = await response.json()
        assert cause in reply["error"]["message"]
        assert reply["error"]["type"] == "invalid_request_error" and reply["error_type"]
        assert (reply["error"]["code"] == "context_length_exceeded") == (cause == "prompt is too long")
    assert not shards_of(api.service).admits


async def test_a_model_without_a_template_still_completes(serve, tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    api = await serve()
    chat, tokens = [await api.client.post(path, json=HI) for path in (CHAT, "/chat_tokenize")]

    assert (chat.status, tokens.status) == (400, 422)
    assert (await chat.json())["error_type"] == (await tokens.json())["error_type"] == "template_error"
    assert (await api.post(COMPLETIONS, {"prompt": "Hi"}))["choices"][0]["text"] == "Hello there"


async def test_overload_and_failure(serve):
    def fail(prompt):
        raise ValueError("out of order")

    api = await serve(fail, max_concurrent_requests=1)
    whole = await api.client.post(CHAT, json=HI)
    shards_of(api.service).running.clear()
    held = await api.client.post(CHAT, json={**HI, "stream": True})
    refused = await asyncio.wait_for(api.client.post(CHAT, json=HI), 30)
    shards_of(api.service).running.set()

    assert (whole.status, (await whole.json())["error_type"]) == (500, "generation")
    assert (refused.status, (await refused.json())["error_type"]) == (429, "overloaded")
    failure, done, _ = (await held.text()).split("\n\n")
    assert "out of order" in json.loads(failure.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"


async def test_a_model_name_picks_an_adapter_or_the_base_model(serve, tmp_path):
    adapter = tmp_path / "adapters" / "poet"
    adapter.mkdir(parents=True)
    (adapter / "adapter_config.json").write_text("{}")
    (adapter / "adapter_model.safetensors").write_bytes(b"")
    api = await serve(lora_adapter_dir=str(adapter.parent), info={"adapter_slots": 1})

    for name, served, slot in [("poet", "poet", 1), ("tgi", "fake/model", 0), (None, "fake/model", 0)]:
        assert ((await api.post(CHAT, {**HI, "model": name}))["model"], api.admit.adapter_slot) == (served, slot)
    listed = await (await api.client.get("/v1/models")).json()
    assert [model["id"] for model in listed["data"]] == ["fake/model", "poet"]
    assert await (await api.client.get("/v1/models/fake/model")).json() == listed["data"][0]
    assert (await api.client.get("/v1/models/gpt-4o")).status == 404


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


async def prompt_of(api, body):
    await api.post(CHAT, body)
    return api.service.tokenizer.decode(api.admit.token_ids, skip_special_tokens=False)


@pytest.mark.parametrize("family", ["plain", "tagged"])
async def test_no_tools_schema_blocks_a_conversation(shared, family):
    api = await shared(family=family)
    tools = [
        tool("mail", to={"type": "string", "pattern": r"^(?!\.)[a-z.]{1,9}@[a-z]{1,9}\.org$"}),
        tool("lost", a={"$ref": "#/nowhere"}),
        tool("wide", a={"type": "integer", "minimum": -(2**63), "maximum": 2**63}),
        tool("odd", a={"type": "object", "required": None}, b={"type": "array", "maxItems": 2.0}),
        tool("both", a={"type": "object", "patternProperties": {"^a": {"type": "integer"}, "b$": {"type": "null"}}}),
        tool("old", a={"$schema": "http://json-schema.org/schema#"}),
        tool("sound", mood={"enum": ["cheerful"]}),
    ]
    response = await api.client.post(CHAT, json=HI | {"tools": tools})

    assert response.status == 200, await response.text()
    assert {"pattern", "$ref", "minimum"} <= set(response.headers["x-unenforced-keywords"].replace(" ", "").split(","))
    assert "cheerful" in api.admit.constraint.grammar  # The sound tool is still held to its schema.


async def test_a_real_mistake_names_the_tool_and_the_place(shared):
    api = await shared()
    wrong = {"function": {"name": "greet", "parameters": {"type": "string"}}}
    response = await api.client.post(CHAT, json=HI | {"tools": [*TOOLS, wrong]})

    message = (await response.json())["error"]["message"]
    assert response.status == 400 and "'greet'" in message and "#/type" in message


async def test_tools_are_refused_where_grammars_are(serve):
    api = await serve(disable_grammar_support=True)

    assert (await api.client.post(CHAT, json=HI | {"tools": TOOLS})).status == 400
    assert await api.post(CHAT, HI | {"tools": TOOLS, "tool_choice": "none"})


async def test_stop_strings_apply_to_the_answers_text_alone(shared):
    call = '<tool_call>\n{"name": "note", "arguments": {"text": "Observation: a"}}\n</tool_call>'
    body = HI | {"tools": [tool("note", text={"type": "string"})], "stop": ["Observation:"]}
    thought = "<think>Observation: b</think>"

    (calling,) = (await (await shared(thought + call, "reasoning")).post(CHAT, body))["choices"]
    (answering,) = (await (await shared(thought + "Yes. Observation: c", "reasoning")).post(CHAT, body))["choices"]

    assert calling["finish_reason"] == "tool_calls"
    assert json.loads(calling["message"]["tool_calls"][0]["function"]["arguments"]) == {"text": "Observation: a"}
    assert answering["finish_reason"] == "stop"
    assert (answering["message"]["reasoning_content"], answering["message"]["content"]) == ("Observation: b", "Yes. ")


async def test_reasoning_refusals_and_null_results_in_the_history(shared):
    api = await shared(family="tagged")
    call = {"id": "1", "function": {"name": "set_lamp", "arguments": '{"on": true}'}}
    messages = [
        QUESTION,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I would rather not."}]},
        QUESTION,
        {"role": "assistant", "content": [{"type": "reasoning", "text": "Well."}, {"type": "text", "text": "Soon."}]},
        QUESTION,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": None},
    ]

    prompt = await prompt_of(api, {"messages": messages, "tools": TOOLS, "max_tokens": -1})

    for text in ("I would rather not.", "<think>Well.</think>Soon.", "<think>Hm.</think><tool_call>", "tool\n<|end|>"):
        assert text in prompt


async def test_allowed_tools_narrow_the_grammar_and_leave_the_prompt(shared):
    api = await shared(CALL)
    body = HI | {"tools": [*TOOLS, tool("sleep")]}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "set_lamp"}}]}

    free = await prompt_of(api, body)
    assert "sleep" in api.admit.constraint.grammar
    assert await prompt_of(api, body | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}) == free
    assert "sleep" not in api.admit.constraint.grammar


async def test_the_older_functions_get_a_function_call(shared):
    api = await shared(CALL)
    body = HI | {"functions": [{"name": "set_lamp", "parameters": SCHEMA}]}

    (choice,) = (await api.post(CHAT, body))["choices"]
    pieces = [delta["function_call"] for delta in deltas(await api.stream(CHAT, body)) if "function_call" in delta]
    result = {"role": "function", "name": "set_lamp", "content": "lit"}
    prompt = await prompt_of(api, body | {"messages": [QUESTION, choice["message"], result]})

    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "set_lamp", "arguments": '{"on": true}'}
    assert "".join(piece["arguments"] for piece in pieces) == '{"on": true}'
    assert CALL in prompt and "Result of set_lamp: lit" in prompt


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "assistant\nWell"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nWell"),
        ({"continue_final_message": False}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": True}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "Well<|im_end|>\n"),
    ],
)
async def test_how_the_prompt_ends(serve, fields, ending):
    messages = [QUESTION, {"role": "assistant", "content": "Well"}]

    assert (await prompt_of(await serve(), {"messages": messages, **fields})).endswith(ending)


async def test_what_cannot_be_continued_is_refused(serve):
    api = await serve()
    begun = {"messages": [QUESTION, {"role": "assistant", "content": "Well"}], "add_generation_prompt": True}
    for body in (HI, begun):
        response = await api.client.post(CHAT, json=body | {"continue_final_message": True})
        assert (response.status, (await response.json())["error"]["param"]) == (400, "continue_final_message")


async def test_the_blank_that_ends_a_prefill_is_not_sent_again(shared):
    api = await shared(" there")
    for prefill, rest in [("Hello", " there"), ("Hello ", "there")]:
        body = {"messages": [QUESTION, {"role": "assistant", "content": prefill}]}

        assert (await api.post(CHAT, body))["choices"][0]["message"]["content"] == rest
        assert "".join(delta.get("content") or "" for delta in deltas(await api.stream(CHAT, body))) == rest


async def test_reasoning_effort_reaches_the_template(shared):
    api = await shared(family="reasoning")

    assert (await prompt_of(api, HI | {"reasoning_effort": "none"})).endswith("</think>\n\n")
    assert (await prompt_of(api, HI | {"reasoning_effort": "high"})).endswith("assistant\n")


async def test_the_tokenizers_end_token_ends_an_answer_beside_the_configs(serve, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0]}')
    api = await serve()
    await api.post(CHAT, HI)

    assert set(api.admit.limits.eos_token_ids) == {0, api.service.tokenizer.token_id("<|im_end|>")}
