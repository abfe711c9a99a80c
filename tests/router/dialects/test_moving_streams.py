"""A stream that is resumed from any event, on any replica, yields exactly the rest or is refused."""

import asyncio
import base64
import gzip
import inspect
import json
import random
import re
import time
from contextlib import AsyncExitStack
from datetime import datetime

import aiohttp
import pytest

from examples import moving_stream
from shardline_router.http import call
from shardline_router.http.moving import EventId
from tests.markdown import code_blocks
from tests.router.dialects.agent_turns import CHAT, EVERYTHING, MESSAGES, RESPONSES, TOOLS, prompt_of, reasoner
from tests.router.dialects.test_api_keys import ACME, BULK, KEYS
from tests.router.fakes import until, write_tokenizer
from tests.router.wire import SENTENCE, serve

PROMPT = " one two three" * 20
QUESTION = [{"role": "user", "content": PROMPT}]
NATIVE = {"inputs": PROMPT, "parameters": {"do_sample": True, "details": True, "max_new_tokens": 30, "top_n_tokens": 2}}
LIGHT = {"inputs": PROMPT, "parameters": {"do_sample": True}}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}, "return_token_ids": True}
BODIES = {
    "/generate_stream": NATIVE,
    "/": NATIVE | {"stream": True},
    "/invocations": {"messages": QUESTION, "max_tokens": 30, "stream": True},
    "/lightllm/generate_stream": LIGHT,
    "/lightllm": LIGHT | {"stream": True},
    "/lightllm/": LIGHT | {"stream": True},
    CHAT: {"messages": QUESTION, "tools": TOOLS[CHAT], "n": 2, "logprobs": True, "stream": True, **USAGE},
    "/v1/completions": {"prompt": [PROMPT, "Hello"], "n": 2, "logprobs": 1, "echo": True, "stream": True, **USAGE},
    "/inference/v1/generate": {"token_ids": [5, 6, 7], "sampling_params": {"n": 2, "logprobs": 1}, "stream": True},
    RESPONSES: {"input": QUESTION, "tools": TOOLS[RESPONSES], "top_logprobs": 1, "stream": True},
    MESSAGES: {"messages": QUESTION, "tools": TOOLS[MESSAGES], "max_tokens": 500, "stream": True},
    "/api/chat": {"messages": QUESTION, "tools": TOOLS[CHAT], "logprobs": True},
    "/api/generate": {"prompt": PROMPT, "logprobs": True},
}
"""None has a seed. The fake shard's logprobs depend on the seed that it is given."""
HELLO = {"inputs": "Hello"}


def events_of(reply):
    assert reply.status == 200, reply.data
    terminator = b"\n\n" if reply.headers["Content-Type"] == "text/event-stream" else b"\n"
    return reply.data.split(terminator)[:-1]


def id_of(event):
    return re.match(r'id: (.*)\n|\{"event_id":"(.*?)"', event.decode()).expand(r"\1\2")


async def resume(wire, path, body, last_id="0", headers=None):
    return await wire.post(path, body, headers={"Last-Event-ID": last_id, **(headers or {})})


async def test_every_streaming_route_has_a_case(tmp_path):
    async with serve(tmp_path) as wire:
        paths = (await wire.get("/openapi.json")).json["paths"]
    posts = {path: each["post"]["responses"]["200"]["content"] for path, each in paths.items() if "post" in each}
    posts = {path: content for path, content in posts.items() if "/audio/" not in path}  # in tests/test_speech.py
    stream_types = {"text/event-stream", "application/x-ndjson"}
    assert {path for path, content in posts.items() if stream_types & content.keys()} <= BODIES.keys()


@pytest.mark.parametrize("path", BODIES)
async def test_the_rest_is_exact_whatever_the_drafts_the_pace_the_cache_and_the_clock(tmp_path, monkeypatch, path):
    def reply(prompt):
        return SENTENCE if prompt == "Hello" else EVERYTHING

    rng = random.Random(path)
    erratic = {"max_drafts": 5, "max_step_rows": 48}
    async with reasoner(tmp_path, reply) as first, reasoner(tmp_path, reply, info=erratic) as second:
        second.shards.engine.random = rng
        whole = events_of(await resume(first, path, BODIES[path]))
        ids = [id_of(event) for event in whole]
        assert len(set(ids)) == len(ids) > 8

        later = time.time() + 100
        monkeypatch.setattr(time, "time", lambda: later)
        for cut in (0, 1, *rng.sample(range(len(ids)), 2), len(ids) - 2, len(ids) - 1):
            assert events_of(await resume(second, path, BODIES[path], ids[cut])) == whole[cut + 1 :]
        assert any(admit.cached_length for admit in second.shards.admits)


async def test_without_the_header_nothing_changes_and_with_it_only_what_depends_on_the_server(tmp_path):
    body = {"inputs": PROMPT, "parameters": {"details": True}}
    async with serve(tmp_path, info={"max_drafts": 3}) as wire:
        plain, movable = await wire.post("/generate_stream", body), await resume(wire, "/generate_stream", body)
        whole = await resume(wire, "/", body)

    assert b"id: " not in plain.data
    expected = plain.events
    assert expected[-1]["details"]["skipped_tokens"] and whole.json[0]["details"]["skipped_tokens"]
    expected[-1]["details"]["skipped_tokens"] = 0
    for event in expected:
        event["token"]["skipped"] = False
    assert movable.events == expected


async def test_streams_prompts_choices_and_calls_still_differ_in_seeds_and_ids(tmp_path):
    async with reasoner(tmp_path) as wire:
        await resume(wire, "/v1/completions", {"prompt": ["Hello", "Hello"], "n": 2, "stream": True})
        chunks = [await resume(wire, CHAT, BODIES[CHAT]) for _ in range(2)]
        seeds = {admit.sampling.seed for admit in wire.shards.admits if admit.limits.max_new_tokens}
        await resume(wire, CHAT, BODIES[CHAT] | {"n": 1, "seed": 7})
        assert wire.admitted.sampling.seed == 7

    assert len(seeds) == 8
    data = b"".join(reply.data for reply in chunks)
    assert len(set(re.findall(rb"chatcmpl-\w+", data))) == 2
    assert len(set(re.findall(rb'"call_\w+', data))) == 8


async def test_another_body_route_tenant_or_fingerprint_is_refused_at_once(tmp_path):
    (tmp_path / "keys.toml").write_text(KEYS)
    keys = str(tmp_path / "keys.toml")
    body = HELLO | {"stream": True}
    async with (
        serve(tmp_path, api_keys_file=keys) as wire,
        serve(tmp_path, api_keys_file=keys, info={"fingerprint": "other weights"}) as other,
    ):
        whole = events_of(await resume(wire, "/", body, headers=ACME))
        last_id = id_of(whole[1])
        other.shards.running.clear()
        refusals = [
            await resume(wire, "/", body | {"inputs": "Hello!"}, last_id, ACME),
            await resume(wire, "/", HELLO, last_id, ACME),
            await resume(wire, "/invocations", body, last_id, ACME),
            await resume(wire, "/", body, last_id, BULK),
            await resume(other, "/", body, last_id, ACME),
        ]
        assert [(reply.status, reply.json["error_type"]) for reply in refusals] == [(409, "conflict")] * 5
        assert "fingerprint" in refusals[-1].json["error"]
        assert len(wire.shards.admits) == 1

        respelled = gzip.compress(json.dumps(body, indent=4).encode())
        headers = {"Last-Event-ID": last_id, "Content-Encoding": "gzip", **ACME}
        assert events_of(await wire.request("POST", "/", data=respelled, headers=headers)) == whole[2:]


@pytest.mark.parametrize("other_reply", [" the lighthouse world sleeps", " the"])
async def test_a_replica_that_generates_something_else_never_splices(tmp_path, monkeypatch, other_reply):
    async with serve(tmp_path) as wire, serve(tmp_path, other_reply) as other:
        last_id = id_of(events_of(await resume(wire, "/generate_stream", HELLO))[-2])
        refusal = await resume(other, "/generate_stream", HELLO, last_id)
        assert (refusal.status, refusal.json["error_type"]) == (409, "conflict")

        # A long catch-up needs keep-alives, and after the first of them the refusal can only be an event.
        monkeypatch.setattr(call, "KEEP_ALIVE_SECONDS", 0.01)
        other.shards.running.clear()
        async with other.session.post("/generate_stream", json=HELLO, headers={"Last-Event-ID": last_id}) as response:
            other.shards.running.set()
            events = [event async for event in moving_stream.server_sent_events(response)]
        assert [(list(event), json.loads(event["data"])) for event in events] == [(["data"], refusal.json)]


@pytest.mark.parametrize("last_id", ["1", "nonsense", "A" * 4000, "AAAA", "ü"])
async def test_an_id_that_is_none_of_ours_is_a_bad_request(tmp_path, last_id):
    async with serve(tmp_path) as wire:
        reply = await resume(wire, "/generate_stream", HELLO, last_id)
    assert reply.status == 400 and "Last-Event-ID" in reply.json["error"] and len(reply.data) < 1000


async def test_an_id_with_any_byte_damaged_is_refused(tmp_path):
    body = {"prompt": "Hello", "stream": True}
    async with serve(tmp_path) as wire:
        for path, request in (("/v1/completions", body), ("/generate_stream", HELLO)):
            last_id = base64.urlsafe_b64decode(id_of(events_of(await resume(wire, path, request))[0]))
            for index in range(len(last_id)):
                damaged = bytearray(last_id)
                damaged[index] ^= 1
                reply = await resume(wire, path, request, base64.urlsafe_b64encode(damaged).decode())
                assert reply.status in (400, 409), (path, index)


async def test_a_template_gets_the_date_on_which_the_stream_began(tmp_path, monkeypatch):
    write_tokenizer(
        tmp_path, chat_template="{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    body = {"messages": QUESTION, "stream": True}
    async with serve(tmp_path) as wire:
        with monkeypatch.context() as past:
            past.setattr(time, "time", datetime(2001, 6, 1).timestamp)
            last_id = id_of(events_of(await resume(wire, CHAT, body))[1])
        assert datetime.fromtimestamp(EventId.decode(last_id).created).year == 2001
        assert events_of(await resume(wire, CHAT, body, last_id))
        assert prompt_of(wire).startswith("2001")


async def test_a_response_is_stored_under_its_id_where_its_stream_ends(tmp_path):
    async with reasoner(tmp_path) as first, reasoner(tmp_path) as second:
        began = await resume(first, RESPONSES, BODIES[RESPONSES] | {"top_logprobs": 0})
        await resume(second, RESPONSES, BODIES[RESPONSES] | {"top_logprobs": 0}, id_of(events_of(began)[5]))
        response = began.events[-1]["response"]
        assert (await second.get(f"{RESPONSES}/{response['id']}")).json == response


async def test_a_page_may_send_the_header(tmp_path):
    asked = {"Origin": "https://app.example", "Access-Control-Request-Headers": "content-type,last-event-id"}
    async with serve(tmp_path, cors_allow_origin=("https://app.example",)) as wire:
        preflight = await wire.request("OPTIONS", CHAT, headers=asked)
    assert "last-event-id" in preflight.headers["Access-Control-Allow-Headers"]


async def test_the_example_client_rides_through_a_rolling_update(tmp_path):
    """Each replica stops after a few tokens and is cut off, as at the end of its grace period. The last one stays."""
    text = " one two three" * 20
    async with AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(serve(tmp_path, text)) for _ in range(3)]
        session = await stack.enter_async_context(aiohttp.ClientSession())
        urls = [f"http://127.0.0.1:{wire.port}/v1/completions" for wire in replicas]

        async def replace(wire, after_steps):
            receive, steps = wire.shards.receive, iter(range(after_steps, -1, -1))

            async def receive_a_few():
                if not next(steps):
                    wire.shards.running.clear()
                return await receive()

            wire.shards.receive = receive_a_few
            await until(lambda: not wire.shards.running.is_set())
            wire.service.draining = True
            wire.service.cut_off()

        async def read():
            body = {"prompt": "Hello", "stream": True}
            return [data async for data in moving_stream.stream(session, urls, body)]

        *_, received = await asyncio.gather(replace(replicas[0], 10), replace(replicas[1], 30), read())
        assert all(wire.shards.admits for wire in replicas)
        with pytest.raises(ValueError, match="cannot be empty"):
            await anext(moving_stream.stream(session, urls[2:], {"prompt": "", "stream": True}))

    assert received[-1] == "[DONE]"
    chunks = [json.loads(data) for data in received[:-1]]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_the_docs_show_the_example_client():
    (shown,) = (
        block.code for block in code_blocks("docs/resilience.md", "Moving a stream") if block.language == "python"
    )
    assert shown == inspect.getsource(moving_stream.stream)
