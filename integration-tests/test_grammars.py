"""Runaway and random grammars through the real launcher, with its default budgets and speculator."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
from tokenizers import Tokenizer

from tests.checkpoints import tiny_checkpoint
from tests.grammars import check_answer, random_lark, random_schema
from tests.server import SERVE, events, free_port, start

pytestmark = pytest.mark.long

# The stack is as large as the host allows. Memory is capped, so that a broken budget fails the test and not the host.
PARENT = ["bash", "-c", 'ulimit -s hard && ulimit -d 3000000 && exec "$@"', "-"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def server(model):
    port = free_port()
    flags = ["--model-id", model, "--hostname", "127.0.0.1", "--port", port, "--max-batch-total-tokens", 8192]
    with start([*PARENT, *SERVE, *flags], port) as server:
        server.wait_until_ready()
        children = server.children()
        yield server
        assert server.is_healthy() and server.children() == children


def lark(text):
    return {"type": "lark", "value": text}


def test_a_runaway_grammar_ends_alone_while_others_are_answered(server):
    runaway = lark(f'start: /[xy]{{60}}/ e{{100000}}\ne: "{"z" * 2000}"')
    others = {"max_new_tokens": 8, "grammar": lark("start: /[a-f]{6}/")}
    alone = server.generate("Once", **others)
    body = {"inputs": "Once", "parameters": {"grammar": runaway, "do_sample": True, "max_new_tokens": 400}}

    with server.open("/generate_stream", body) as response, ThreadPoolExecutor() as threads:
        stream = events(response)
        assert all(next(stream)["token"]["text"] in "xy" for _ in range(60))
        last = threads.submit(next, stream)
        answered = 0
        while not last.done():
            assert server.generate("Once", **others)["generated_text"] == alone["generated_text"]
            answered += 1

    assert "too complex" in last.result()["error"]
    assert answered > 1


def test_a_long_chain_of_rules_is_refused_whatever_the_stack(server):
    rules = [f'r{index}: "a" r{index + 1}' for index in range(5000)]
    with pytest.raises(HTTPError) as refusal:
        server.generate("Once", grammar=lark("\n".join(["start: r0", *rules, 'r5000: "b"'])))
    assert refusal.value.code == 422
    assert "too deeply nested" in json.load(refusal.value)["error"]


def test_random_grammars_are_followed_to_their_ends(server, model):
    token_of = Tokenizer.from_file(str(model / "tokenizer.json")).token_to_id
    closers = {token_of(character): 4 for character in '"]},;'}

    def answer(grammar, seed):
        """Its text and the keywords that are not enforced, if it has ended."""
        parameters = {"grammar": grammar, "seed": seed, "logit_bias": closers, "max_new_tokens": 200}
        body = {"inputs": "Once", "parameters": parameters | {"do_sample": True, "details": True}}
        with server.open("/generate", body) as response:
            reply, unenforced = json.load(response), response.headers.get("x-unenforced-keywords", "")
        if reply["details"]["finish_reason"] == "eos_token":
            return reply["generated_text"], set(re.findall(r"[$\w]+", unenforced))

    def follows_schema(seed):
        schema = random_schema(random.Random(seed))
        try:
            ended = answer({"type": "json", "value": schema}, seed)
        except HTTPError as error:
            assert error.code == 422, (schema, error.read())  # Many allow nothing.
            return False
        if ended:
            check_answer(schema, *ended)
        return bool(ended)

    def follows_lark(seed):
        text, pattern = random_lark(random.Random(seed))
        if ended := answer(lark(text), seed):
            assert re.fullmatch(pattern, ended[0]), text
        return bool(ended)

    with ThreadPoolExecutor(16) as threads:
        assert sum(threads.map(follows_schema, range(200))) > 100
        assert sum(threads.map(follows_lark, range(100))) > 50
