"""Two replicas behind the real vllm-router, with its cache-aware policy."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import clients
from tests.checkpoints import tiny_checkpoint
from tests.server import events, free_port, launch, start

pytestmark = pytest.mark.long

COMPLETIONS = "/v1/completions"
DOCUMENTS = [f"{letter} " * 60 for letter in "abcdefgh"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = tiny_checkpoint("llama", tmp_path_factory.mktemp("model"))
    flags = ["--served-model-name", "chat", "--threads", 1, "--max-batch-total-tokens", 4096]
    with ExitStack() as stack:
        replicas = [stack.enter_context(launch(model, *flags, wait=False)) for _ in range(2)]
        for replica in replicas:
            replica.wait_until_ready()
        port = free_port()
        command = [clients.program("vllm-router"), "--policy", "cache_aware", "--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--worker-urls", *(replica.url for replica in replicas)]
        balancer = stack.enter_context(start(command, port, clients.environment()))
        balancer.wait_until_ready()
        yield balancer, replicas


def body(document, **fields):
    return {"model": "chat", "prompt": document, "max_tokens": 24, "temperature": 0, "ignore_eos": True} | fields


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_prompt_comes_back_to_the_replica_that_has_it_and_its_salt_comes_along(fleet):
    balancer, replicas = fleet
    with ThreadPoolExecutor(len(DOCUMENTS)) as pool:
        first = list(pool.map(lambda document: balancer.post(COMPLETIONS, body(document)), DOCUMENTS))
    again = [balancer.post(COMPLETIONS, body(document)) for document in DOCUMENTS]
    salted = balancer.post(COMPLETIONS, body(DOCUMENTS[0], cache_salt="another tenant"))
    with balancer.open(COMPLETIONS, body(DOCUMENTS[0], stream=True)) as response:
        streamed = "".join(chunk["choices"][0]["text"] for chunk in events(response))

    assert all(replica.metrics()["tgi_request_success"] for replica in replicas)
    assert not any(map(cached_tokens, [*first, salted]))
    assert all(cached_tokens(reply) > reply["usage"]["prompt_tokens"] / 2 for reply in again)
    assert streamed == first[0]["choices"][0]["text"]
    assert [card["id"] for card in balancer.get("/v1/models")["data"]] == ["chat"]


def test_when_a_replica_is_killed_under_load_every_request_still_gets_its_answer(fleet):
    balancer, (victim, survivor) = fleet
    expected = {document: survivor.post(COMPLETIONS, body(document))["choices"] for document in DOCUMENTS}
    done = threading.Event()

    def ask_on_and_on(document):
        for count in itertools.count():
            if done.is_set():
                return count
            assert balancer.post(COMPLETIONS, body(document))["choices"] == expected[document]

    with ThreadPoolExecutor(len(DOCUMENTS)) as pool:
        users = [pool.submit(ask_on_and_on, document) for document in DOCUMENTS]
        try:
            victim.wait_for(lambda: victim.metrics()["vllm:num_requests_running"])
            for process in (*victim.children(), victim.process):
                process.kill()
            served = survivor.metrics()["tgi_request_success"]
            survivor.wait_for(lambda: survivor.metrics()["tgi_request_success"] > served + 60, timeout=60)
        finally:
            done.set()

    assert all(user.result() > 1 for user in users)
