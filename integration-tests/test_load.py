"""Clients that leave, overload, huge inputs, starvation and a drain, through the real launcher."""

import http.client
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.error import HTTPError

import pytest

from shardline_common.settings import DEFAULT_MODEL
from tests.checkpoints import tiny_checkpoint
from tests.server import events, launch

pytestmark = pytest.mark.long

LONG = {"inputs": "Sing:", "parameters": {"max_new_tokens": 900, "grammar": {"type": "regex", "value": "( la){900}"}}}
GAUGES = ("tgi_batch_current_size", "tgi_queue_size", "shardline_concurrent_requests", "shardline_kv_blocks_used")


@pytest.fixture(scope="module")
def shared_server(hub_model):
    """Three requests run and one more waits. Without drafts, a long request stays long."""
    flags = ("--max-concurrent-requests", 4, "--max-batch-size", 3, "--speculate", 0)
    with launch(hub_model(DEFAULT_MODEL), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    wait_for_gauges(shared_server, 0, 0, 0, 0)
    return shared_server


def wait_for_gauges(server, *expected, timeout=30):
    def reached():
        metrics = server.metrics()
        return all(metrics[name] == value for name, value in zip(GAUGES, expected, strict=False))

    server.wait_for(reached, timeout)


def send(server, path, body):
    """Send a request and read nothing. Leaving the block hangs up."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return closing(connection)


def status_of(server, path, body=None):
    try:
        with server.open(path, body) as response:
            response.read()
            return response.status
    except HTTPError as error:
        return error.code


def slowest_health_check(server, futures):
    slowest = 0.0
    while not all(future.done() for future in futures):
        start = time.monotonic()
        assert status_of(server, "/health") == 200
        slowest = max(slowest, time.monotonic() - start)
        time.sleep(0.02)
    return slowest


def test_clients_that_leave_free_all_they_held(server):
    before = server.generate("The ferry leaves at", max_new_tokens=8)
    for round_ in range(50):
        with ExitStack() as clients:
            for path in ("/generate_stream", "/generate") * 2:
                clients.enter_context(send(server, path, LONG))
            wait_for_gauges(server, 3, 1)
            if round_ == 0:
                time.sleep(1)
        wait_for_gauges(server, 0, 0, 0, 0, timeout=2)

    assert server.metrics()["tgi_request_failure"] >= 200
    assert server.generate("The ferry leaves at", max_new_tokens=8) == before


def test_overload_gets_429_at_once_and_health_stays_quick(server):
    def refused_in():
        start = time.monotonic()
        assert [status_of(server, "/generate", LONG) for _ in range(10)] == [429] * 10
        return (time.monotonic() - start) / 10

    with ExitStack() as clients, ThreadPoolExecutor(12) as pool:
        for _ in range(4):
            clients.enter_context(send(server, "/generate", LONG))
        wait_for_gauges(server, 3, 1)
        excess = [pool.submit(refused_in) for _ in range(12)]

        assert slowest_health_check(server, excess) < 1
        assert max(future.result() for future in excess) < 1


def test_a_huge_input_stalls_nothing(server):
    text = "pebble " * 215_000
    bodies = {
        "/generate": {"inputs": text},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
        "/tokenize": {"inputs": text},
    }
    endless = {"inputs": "Sing:", "parameters": {"max_new_tokens": 8000, "ignore_eos": True}}
    with server.open("/generate_stream", endless) as response, ThreadPoolExecutor(4) as pool:
        stream = events(response)
        next(stream)
        huge = [pool.submit(status_of, server, path, body) for path, body in bodies.items()]
        health = pool.submit(slowest_health_check, server, huge)
        arrivals = [time.monotonic()]
        while not health.done():
            assert "token" in next(stream)
            arrivals.append(time.monotonic())

    assert [future.result() for future in huge] == [422, 400, 200]
    assert health.result() < 0.25
    assert max(later - earlier for earlier, later in itertools.pairwise(arrivals)) < 1
    assert status_of(server, "/generate", {"inputs": text * 2}) == 413


def test_a_long_request_is_not_starved_by_short_ones(tmp_path):
    stop, answered = threading.Event(), []

    def keep_asking(server, client):
        for index in itertools.count():
            server.generate(f"{'a shared prefix, ' * 4}{client}-{index}", max_new_tokens=30 + client, ignore_eos=True)
            answered.append(client)
            if stop.is_set():
                return

    with launch(tiny_checkpoint("llama", tmp_path), "--max-batch-total-tokens", 1024) as server:
        with ThreadPoolExecutor(8) as pool:
            try:
                clients = [pool.submit(keep_asking, server, client) for client in range(8)]
                server.wait_for(lambda: len(answered) > 16)
                before = len(answered)
                reply = server.generate("z" * 700, max_new_tokens=20, ignore_eos=True)
                overtaken = len(answered) - before
            finally:
                stop.set()
        for client in clients:
            client.result()

    assert reply["details"]["generated_tokens"] == 20
    assert overtaken <= 40


def test_sigterm_finishes_all_that_was_accepted(server):
    """This one ends the shared server, so it comes last."""
    with ThreadPoolExecutor(4) as pool:
        accepted = [pool.submit(server.generate, f"Day {n}:", max_new_tokens=80, ignore_eos=True) for n in range(4)]
        wait_for_gauges(server, 3, 1)
        server.process.terminate()
        server.wait_for(lambda: status_of(server, "/health") == 503, timeout=5)

        assert status_of(server, "/generate", {"inputs": "Too late"}) == 503
        assert status_of(server, "/live") == 200
        assert [future.result()["details"]["generated_tokens"] for future in accepted] == [80] * 4
    assert server.process.wait(10) == 0
    assert "Day 1" not in server.logs
    assert "Traceback" not in server.logs
