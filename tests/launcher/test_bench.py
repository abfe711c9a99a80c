"""`shardline bench` against a server whose behaviour is known."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from shardline_launcher.commands.bench.clients import Level, Timing
from shardline_launcher.commands.bench.report import summarize
from shardline_launcher.commands.cli import main

FIRST_TOKEN_SECONDS = 0.05


class Model:
    """Streams what it is asked for, to two clients at a time."""

    def __init__(self):
        self.running = 0
        self.prompts = []

    async def stream(self, request):
        body = await request.json()
        if request.headers.get("Authorization") != "Bearer key":
            return web.json_response({"error": "no key"}, status=401)
        if self.running == 2:
            return web.json_response({"error": "full"}, status=429)
        if "inputs" in body:
            events = [{"token": {"id": 1}}] * body["parameters"]["max_new_tokens"]
        else:
            count = body["max_tokens"]
            events = [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": {"completion_tokens": count}}]
        self.prompts.append(body.get("inputs") or body["prompt"])
        self.running += 1
        await asyncio.sleep(FIRST_TOKEN_SECONDS)
        self.running -= 1
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")


@pytest.fixture
async def bench(tmp_path):
    model, app = Model(), web.Application()
    app.add_routes([web.post(path, model.stream) for path in ("/v1/completions", "/generate_stream")])
    async with TestServer(app) as server:

        async def run(flags):
            files = ["--json", str(tmp_path / "out.json"), "--plot", str(tmp_path / "out.png")]
            return await asyncio.to_thread(main, ["bench", str(server.make_url("/")), *files, *flags.split()])

        yield run, model


@pytest.mark.parametrize("api", ["openai", "tgi"])
async def test_a_sweep_writes_a_table_json_and_a_plot(bench, tmp_path, capsys, api):
    run, model = bench

    assert await run(f"--api {api} --api-key key --concurrency 1,2 --requests 2 --output-tokens 5") == 0

    levels = json.loads((tmp_path / "out.json").read_text())["levels"]
    assert [(each["concurrency"], each["requests"], each["output_tokens"]) for each in levels] == [
        (1, 2, 10),
        (2, 4, 20),
    ]
    assert all(each["time_to_first_token_ms"]["p50"] >= 900 * FIRST_TOKEN_SECONDS for each in levels)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert f"{levels[1]['tokens_per_second']:.1f}" in capsys.readouterr().out
    assert len(set(model.prompts)) == len(model.prompts) == 7


async def test_failures_are_counted_and_named(bench, capsys):
    run, _ = bench

    assert await run("--api-key wrong") == 1
    assert "answered 401" in capsys.readouterr().err
    assert await run("--api-key key --concurrency 16 --requests 1") == 1
    assert "failed at 16 clients" in capsys.readouterr().out


def test_the_figures_of_a_level():
    summary = summarize(Level(2, 4.0, [Timing([1.0, 1.5, 2.0], 3), Timing([3.0, 4.0], 5)]))

    assert summary.tokens_per_second == 2
    assert summary.time_to_first_token_ms == pytest.approx({"p50": 2000, "p90": 2800, "p99": 2980})
    assert summary.time_between_tokens_ms["p50"] == 500
    assert summary.request_tokens_per_second["p50"] == 1.375
