"""What trainers ask for with each answer, from the real router and engine, against transformers."""

import json

import pytest
import pytest_asyncio
import torch

from shardline_router.admission.parameters import choice_seed
from shardline_router.core.sampling import Sampling
from tests.checkpoints import shared_checkpoint, stock_model
from tests.in_process import count_work, serve_checkpoint

pytestmark = pytest.mark.asyncio(loop_scope="module")

TOKENS, COMPLETIONS = "/inference/v1/generate", "/v1/completions"
PROMPT = [7 + 5 * index % 90 for index in range(21)]


@pytest.fixture(scope="module")
def path():
    return shared_checkpoint("llama")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def wire(path):
    async with serve_checkpoint(path) as wire:
        yield wire


async def post(wire, route, **body):
    reply = await wire.post(route, body)
    assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, reply.data
    if not body.get("stream"):
        return reply.json
    return [json.loads(event.removeprefix(b"data: ")) for event in reply.data.split(b"\n\n")[:-2]]


@torch.no_grad()
def stock_logits(path, token_ids):
    return stock_model(path)(torch.tensor([token_ids])).logits[0]


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"])
async def test_each_logprobs_mode_reports_what_transformers_computes(path, mode):
    parameters = {"max_tokens": 6, "ignore_eos": True, "temperature": 0.5, "top_k": 4, "logit_bias": {"9": 3}}
    parameters |= {"seed": 1, "logprobs": 6, "prompt_logprobs": 0}
    async with serve_checkpoint(path, logprobs_mode=mode) as wire:
        reply = await post(wire, TOKENS, token_ids=PROMPT, sampling_params=parameters)
        native = await wire.generate(max_new_tokens=2, top_k=1, details=True)

    (choice,) = reply["choices"]
    logits = stock_logits(path, PROMPT + choice["token_ids"])
    of_prompt, of_answer = logits[: len(PROMPT) - 1], logits[len(PROMPT) - 1 : -1]
    if mode.startswith("processed"):
        of_answer[:, 9] += 3
        of_answer = of_answer.masked_fill(of_answer < of_answer.topk(4).values[:, -1:], -torch.inf) / 0.5
    if mode.endswith("logprobs"):
        of_prompt, of_answer = of_prompt.log_softmax(1), of_answer.log_softmax(1)
    for entry, token_id, expected in zip(choice["logprobs"]["content"], choice["token_ids"], of_answer, strict=True):
        assert (entry["token_id"], entry["logprob"]) == (token_id, pytest.approx(float(expected[token_id]), abs=1e-3))
        best = [other for other in expected.topk(6).indices.tolist() if expected[other].isfinite()]
        top = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
        assert list(top) == list(dict.fromkeys([*best, token_id]))
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=1e-3)
    scored = [entry[str(id)]["logprob"] for id, entry in zip(PROMPT[1:], reply["prompt_logprobs"][1:], strict=True)]
    assert scored == pytest.approx(of_prompt[range(len(scored)), PROMPT[1:]].tolist(), abs=1e-3)
    assert [token["logprob"] for token in native.json["details"]["tokens"]] == [0, 0]


async def test_every_prompt_logprob_has_its_rank_among_100_alternatives(wire, path):
    reply = await post(wire, COMPLETIONS, prompt=PROMPT, max_tokens=1, prompt_logprobs=100)

    ranks = stock_logits(path, PROMPT).argsort(dim=1, descending=True).argsort(dim=1) + 1
    entries = reply["choices"][0]["prompt_logprobs"][1:]
    for token_id, entry, expected in zip(PROMPT[1:], entries, ranks[:-1], strict=True):
        assert entry[str(token_id)]["rank"] == expected[token_id]
        assert {each["rank"] for each in entry.values()} == {*range(1, 101), int(expected[token_id])}
    assert {len(entry) for entry in entries} == {100, 101}


async def test_the_token_route_gives_the_tokens_of_the_completion_that_trl_asks_for(wire):
    parameters = {"n": 64, "max_tokens": 3, "seed": 3, "logprobs": 0, "top_k": 0, "min_p": 0.0}
    by_id = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    completion = await post(wire, COMPLETIONS, prompt=[PROMPT], **parameters, **by_id)
    whole = await post(wire, TOKENS, token_ids=PROMPT, sampling_params=parameters, request_id="mine", cache_salt="v1")
    chunks = await post(wire, TOKENS, token_ids=PROMPT, sampling_params=parameters, stream=True)

    assert (whole["request_id"], whole["prompt_token_ids"], len(whole["choices"])) == ("mine", PROMPT, 64)
    for expected, choice in zip(completion["choices"], whole["choices"], strict=True):
        logprobs, content = expected["logprobs"], choice["logprobs"]["content"]
        names = [f"token_id:{token_id}" for token_id in expected["token_ids"]]
        assert logprobs["tokens"] == names == [entry["token"] for entry in content]
        assert logprobs["top_logprobs"] == [{entry["token"]: entry["logprob"]} for entry in content]
        assert (choice["token_ids"], choice["finish_reason"]) == (expected["token_ids"], expected["finish_reason"])
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert [token_id for part in parts for token_id in part["token_ids"]] == choice["token_ids"]
        assert [entry for part in parts for entry in part["logprobs"]["content"]] == content


async def test_logprobs_may_be_true_or_false_and_an_echo_is_named_by_ids_too(wire):
    body = {"prompt": PROMPT, "max_tokens": 2, "seed": 1, "echo": True, "return_tokens_as_token_ids": True}
    true, one, false = [(await post(wire, COMPLETIONS, **body, logprobs=x))["choices"][0] for x in (True, 1, False)]

    assert true == one and false["logprobs"] is None
    assert true["logprobs"]["tokens"][: len(PROMPT)] == [f"token_id:{token_id}" for token_id in PROMPT]


async def test_a_chat_names_its_tokens_by_id(wire):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "top_logprobs": 1, "temperature": 0}
    reply = await post(wire, "/v1/chat/completions", **body, return_token_ids=True, return_tokens_as_token_ids=True)

    (choice,) = reply["choices"]
    names = [(entry["token"], entry["top_logprobs"][0]["token"]) for entry in choice["logprobs"]["content"]]
    assert names == [(f"token_id:{token_id}",) * 2 for token_id in choice["token_ids"]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"token_ids": []}, "`token_ids` cannot be empty"),
        ({"token_ids": [10**6]}, "`token_ids` token ids must be"),
        ({"features": {"mm_hashes": {}}}, "`features` is not supported"),
        ({"sampling_params": {"logprobs": 101}}, "--max-top-n-tokens"),
        ({"sampling_params": {"logprobs": -1}}, "`sampling_params.logprobs` should be greater"),
    ],
)
async def test_the_token_route_names_what_it_refuses(wire, fields, message):
    reply = await wire.post(TOKENS, {"token_ids": PROMPT} | fields)
    assert reply.status == 400 and message in reply.json["error"]["message"]


async def test_a_limit_that_is_set_holds_on_every_route(path):
    async with serve_checkpoint(path, max_top_n_tokens=30, max_best_of=20) as wire:
        native = await wire.generate(max_new_tokens=1, top_n_tokens=30, best_of=20, do_sample=True)
        statuses = [(await wire.post(COMPLETIONS, {"prompt": "a"} | x)).status for x in ({"n": 21}, {"logprobs": 31})]
    assert (native.status, statuses) == (200, [400, 400])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"prefix_caching": False}),
        ("lfm2", {}),
        pytest.param("deepseek_v4", {}, marks=pytest.mark.long),
        pytest.param("qwen4_exp_text", {}, marks=pytest.mark.long),
        pytest.param("mamba", {}, marks=pytest.mark.long),
    ],
)
async def test_the_samples_of_a_prompt_compute_it_once_and_equal_those_asked_for_alone(family, settings, monkeypatch):
    prompts, count = [PROMPT * 2, PROMPT[:5]], 64 if family == "llama" else 5
    body = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    async with serve_checkpoint(shared_checkpoint(family), **settings) as wire:
        work = count_work(monkeypatch)
        reply = await post(wire, COMPLETIONS, prompt=prompts, n=count, seed=1, **body)
        assert work.rows == sum(len(prompt) - 1 + count * 3 for prompt in prompts)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

        seed = choice_seed(Sampling(seed=1), 1, count - 1)
        (alone,) = (await post(wire, COMPLETIONS, prompt=prompts[0], seed=seed, cache_salt="new", **body))["choices"]
    last = reply["choices"][count - 1]
    assert last["token_ids"] == alone["token_ids"]
    tolerance = 1e-4 if family == "mamba" else 0  # The stock lane promises no bits.
    assert last["logprobs"]["token_logprobs"] == pytest.approx(
        alone["logprobs"]["token_logprobs"], abs=tolerance, rel=0
    )


@pytest.mark.parametrize("family", ["t5", pytest.param("bart", marks=pytest.mark.long)])
async def test_an_encoder_decoder_encodes_the_source_of_all_samples_once(family, monkeypatch):
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    async with serve_checkpoint(shared_checkpoint(family)) as wire:
        work = count_work(monkeypatch)
        choices = (await post(wire, COMPLETIONS, n=4, seed=1, **body))["choices"]
        assert (work.encodings, work.rows) == (1, 1 + 4 * 3)

        for index, choice in enumerate(choices):
            seed = choice_seed(Sampling(seed=1), 1, index)
            (alone,) = (await post(wire, COMPLETIONS, seed=seed, **body))["choices"]
            assert choice | {"index": 0} == alone
        await wire.service.drain()
        assert wire.service.load.cache_usage == 0


async def test_a_scored_prompt_is_computed_once_but_for_its_last_block(path, monkeypatch):
    async with serve_checkpoint(path) as wire:
        work = count_work(monkeypatch)
        reply = await post(wire, COMPLETIONS, prompt=PROMPT * 2, n=8, max_tokens=1, prompt_logprobs=0)
    assert work.rows == 42 + (41 - 32) + 7
    assert all(len(choice["prompt_logprobs"]) == 42 for choice in reply["choices"])


async def test_many_prompts_are_each_computed_once_in_a_cache_that_holds_few_of_them(path, monkeypatch):
    prompts = [[first, *PROMPT] for first in range(3, 33)]
    async with serve_checkpoint(path, shard={"blocks": 24}) as wire:
        work = count_work(monkeypatch)
        await post(wire, COMPLETIONS, prompt=prompts, n=4, max_tokens=2, ignore_eos=True)
    assert work.rows == len(prompts) * (21 + 4 * 2)
