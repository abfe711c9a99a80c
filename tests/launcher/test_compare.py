"""`shardline compare` between real routers over scripted models, and between servers whose logprobs are given."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from shardline_launcher.commands.cli import main
from tests.router.wire import serve
from tests.server import free_port

MESSAGES = [{"role": "user", "content": "Hi"}]
GENERATING = [
    ("/generate", {"inputs": "Hi", "parameters": {"details": True}}),
    ("/generate", {"inputs": "Hi", "parameters": {"temperature": 0.7, "return_full_text": True}}),
    ("/generate_stream", {"inputs": "Hi"}),
    ("/", {"inputs": "Hi"}),
    ("/v1/completions", {"prompt": ["Hi", "Ho"], "temperature": 0, "logprobs": 2}),
    ("/v1/chat/completions", {"messages": MESSAGES, "temperature": 0}),
    ("/v1/chat/completions", {"messages": MESSAGES, "stream": True}),
    ("/v1/responses", {"input": "Hi", "temperature": 0}),
    ("/v1/messages", {"messages": MESSAGES, "stream": True}),
    ("/invocations", {"messages": MESSAGES}),
    ("/vertex", {"instances": [{"inputs": "Hi"}]}),
    ("/lightllm/generate", {"inputs": "Hi"}),
]
OTHERS = [("/tokenize", {"inputs": "Hello"}), ("/info", None), ("/generate", {"inputs": 3})]


@pytest.fixture
def compare(tmp_path, capsys):
    async def run(requests, old_port, new_port, *flags):
        lines = [{"method": "POST" if body else "GET", "url": url, "body": body} for url, body in requests]
        path = tmp_path / "requests.jsonl"
        path.write_text("".join(json.dumps(line) + "\r\n\r\n" for line in lines), encoding="utf-8-sig")
        urls = [f"http://127.0.0.1:{port}" for port in (old_port, new_port)]
        status = await asyncio.to_thread(main, ["compare", str(path), *urls, *flags])
        return status, "".join(capsys.readouterr())

    return run


async def test_servers_that_say_the_same_agree_on_every_route(compare, tmp_path):
    async with serve(tmp_path, "Hello there") as old, serve(tmp_path, "Hello there", info={"max_drafts": 2}) as new:
        status, text = await compare(GENERATING + OTHERS, old.port, new.port)

    assert status == 0, text
    assert f"{len(GENERATING) + 2} same\n     1 refused by both" in text
    assert "new/old" in text


async def test_another_answer_is_found_on_every_route(compare, tmp_path):
    async with serve(tmp_path, "Hello there") as old, serve(tmp_path, "Hello world") as new:
        status, text = await compare(GENERATING, old.port, new.port)

    assert status == 1
    assert f"{len(GENERATING)} different" in text, text
    assert text.count("Hello ': 'there' before, and 'world' now") == len(GENERATING), text


async def test_a_status_a_key_and_a_server_that_is_down(compare, tmp_path):
    request = [("/generate", {"inputs": "Hi"})]
    async with serve(tmp_path, api_key="a") as old, serve(tmp_path, api_key="b") as new:
        assert (await compare(request, old.port, new.port, "--api-key", "a", "--new-api-key", "b"))[0] == 0
        status, text = await compare(request, old.port, new.port, "--api-key", "a")
        assert (status, "status: 200 before, and 401" in text) == (1, True)
        status, text = await compare(request, old.port, new.port)
        assert (status, "refused every request" in text) == (2, True)
        status, text = await compare(request, old.port, free_port())
        assert (status, "cannot reach the new server" in text) == (2, True)


@asynccontextmanager
async def answering(reply):
    async def handle(request):
        return web.json_response(reply(request.path, await request.json()))

    app = web.Application()
    app.add_routes([web.post("/{path:.*}", handle)])
    async with TestServer(app) as server:
        yield server.port


def model(*positions):
    """Each position maps tokens to logprobs. As in TGI, `/v1/completions` has none."""
    tops = [[{"text": text, "logprob": top[text], "special": text == "</s>"} for text in top] for top in positions]
    tokens = [max(top, key=lambda token: token["logprob"]) for top in tops]
    text = "".join(token["text"] for token in tokens if not token["special"])

    def entry(token):
        return {"token": token["text"], "logprob": token["logprob"]}

    def reply(path, body):
        if path == "/generate":
            details = {"tokens": tokens, "top_tokens": tops} if "top_n_tokens" in body.get("parameters", {}) else None
            return {"generated_text": text} | ({"details": details} if details else {})
        if path == "/v1/completions":
            return {"choices": [{"index": 0, "text": text, "logprobs": None}]}
        content = [entry(a) | {"top_logprobs": list(map(entry, b))} for a, b in zip(tokens, tops, strict=True)]
        if path == "/v1/responses":
            part = {"text": text, "logprobs": content if body.get("top_logprobs") else []}
            return {"output": [{"type": "message", "content": [part]}]}
        logprobs = {"content": content} if body.get("logprobs") else None
        return {"choices": [{"index": 0, "message": {"content": text}, "logprobs": logprobs}]}

    return reply


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ([{" cat": -1.0, " car": -1.05}, {"s": -0.1}], [{" cat": -1.02, " car": -1.0}, {"go": -0.1}], "near-tie"),
        ([{" c": -1.0, " car": -1.05}, {"at": -0.1}], [{" c": -1.02, " car": -1.0}], "near-tie"),
        ([{"</s>": -1.0, " cat": -1.1}], [{"</s>": -1.1, " cat": -1.0}], "near-tie"),
        ([{" cat": -0.1, " car": -3.0}], [{" cat": -3.0, " car": -0.1}], "different"),
        ([{" cat": -1.0, " car": -1.05}], [{" cat": -4.0, " car": -0.1}], "different"),
        ([{" cat": -1.0, " dog": -1.01}], [{" dog": -1.01, " car": -1.0}], "different"),
    ],
)
async def test_logprobs_tell_a_near_tie_from_a_real_difference(compare, old, new, outcome):
    requests = [
        ("/generate", {"inputs": "Hi"}),
        ("/v1/completions", {"prompt": "Hi", "temperature": 0}),
        ("/v1/chat/completions", {"messages": MESSAGES, "temperature": 0}),
        ("/v1/responses", {"input": "Hi", "temperature": 0}),
    ]
    start = {"A": -0.5, "The": -0.51}  # A tie at which they do not part says nothing.
    async with answering(model(start, *old)) as old_port, answering(model(start, *new)) as new_port:
        status, text = await compare(requests, old_port, new_port)

    assert (status, f"4 {outcome}" in text) == (outcome == "different", True), text


@pytest.mark.parametrize(
    "request_",
    [("/generate", {"inputs": "Hi"}), ("/v1/responses", {"input": "Hi", "text": {"format": {"type": "text"}}})],
)
async def test_a_body_that_samples_by_default_is_judged_by_a_greedy_copy(compare, request_):
    def drawing(noise):
        def reply(_, body):
            is_greedy = body.get("temperature") == 0 or "parameters" in body
            return {"generated_text": "the best" if is_greedy else noise}

        return answering(reply)

    async with drawing("one") as old_port, drawing("another") as new_port:
        status, text = await compare([request_], old_port, new_port)

    assert status == 0, text


@pytest.mark.parametrize(
    ("url", "old", "new", "expected", "finding"),
    [
        ("/generate", {"generated_text": "a", "seed": 1}, {"generated_text": "a"}, 1, "body.seed is missing"),
        ("/generate", {"generated_text": "a", "seed": 1}, {"generated_text": "a", "seed": "1"}, 1, "is a string"),
        ("/generate", {"generated_text": "a"}, {"generated_text": "a", "seed": 1}, 0, "new server sends body.seed"),
        ("/generate", {"finish_reason": "length"}, {"finish_reason": "stop"}, 1, "ending:"),
        ("/tokenize", [{"id": 1}], [{"id": 2}], 1, "[0].id was 1, and is 2"),
        ("/v1/responses/input_tokens", {"input_tokens": 7}, {"input_tokens": 8}, 1, "was 7, and is 8"),
        ("/forward/", {"nll": 1.5}, {"nll": 2.5}, 1, "nll was 1.5, and is 2.5"),
        ("/embed", [[0.6, 0.8]], [[0.6001, 0.7999]], 0, "1 same"),
        ("/embed", [[0.6, 0.8]], [[0.8, 0.6]], 1, "cosine of 0.9600"),
        ("/rerank", [{"index": 0, "score": 0.9}], [{"index": 0, "score": 0.5}], 1, "score was 0.9"),
    ],
)
async def test_shapes_and_values(compare, url, old, new, expected, finding):
    async with answering(lambda *_: old) as old_port, answering(lambda *_: new) as new_port:
        status, text = await compare([(url, {"inputs": "Hi"})], old_port, new_port)

    assert (status, finding in text) == (expected, True), text
