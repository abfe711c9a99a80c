"""The experts that each token was routed to, from the real router and engine, against transformers."""

import base64
import io
import json

import numpy as np
import pytest
import torch

from tests.checkpoints import shared_checkpoint, stock_model
from tests.harness import Shards, request
from tests.in_process import serve_checkpoint
from tests.overlap import Overlapped

TOKENS = "/inference/v1/generate"
PROMPT = [7 + 5 * index % 30 for index in range(50)]


@torch.no_grad()
def stock_routes(path, token_ids):
    """Each layer's experts in ascending order, or zeros for a layer without any."""
    model, chosen = stock_model(path), {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = int(name.split(".")[2])
            module.register_forward_pre_hook(lambda _, inputs, layer=layer: chosen.update({layer: inputs[1]}))
    model(torch.tensor([token_ids[:-1]]))
    no_experts = torch.zeros_like(next(iter(chosen.values())))
    layers = [chosen.get(layer, no_experts) for layer in range(model.config.num_hidden_layers)]
    return np.sort(torch.stack(layers, dim=1).numpy())


def routes_of(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


async def generate(wire, prompt=PROMPT, **parameters):
    parameters = {"max_tokens": 8, "ignore_eos": True, "seed": 1} | parameters
    reply = await wire.post(TOKENS, {"token_ids": prompt, "sampling_params": parameters})
    assert reply.status == 200, reply.data
    return reply.json


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", *(pytest.param(family, marks=pytest.mark.long) for family in ("nemotron_h", "gpt_oss", "olmoe"))],
)
async def test_routes_agree_with_transformers_for_every_sample_and_with_a_cached_prefix(family):
    path = shared_checkpoint(family)
    async with serve_checkpoint(path) as wire:
        plain = await generate(wire, n=3)
        whole = await generate(wire, n=3, return_routed_experts=True)
        later = await generate(wire, n=2, return_routed_experts=True, routed_experts_prompt_start=35)
        only_answer = await generate(wire, n=2, return_routed_experts=True, routed_experts_prompt_start=len(PROMPT))

    assert "routed_experts" not in plain["choices"][0]
    assert [choice["token_ids"] for choice in whole["choices"]] == [choice["token_ids"] for choice in plain["choices"]]
    assert later["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    for reply, start in ((whole, 0), (later, 35), (only_answer, len(PROMPT))):
        for choice in reply["choices"]:
            routes = routes_of(choice)
            assert routes.dtype == np.uint8
            np.testing.assert_array_equal(np.sort(routes), stock_routes(path, PROMPT + choice["token_ids"])[start:])


async def test_routes_are_right_with_drafts_preemption_and_a_stop_within_a_step():
    path = shared_checkpoint("qwen3_moe")
    shard = {"blocks": 14, "speculate": 3, "draft_model_path": str(shared_checkpoint("qwen3_moe"))}
    async with serve_checkpoint(path, shard=shard, enable_return_routed_experts=True) as wire:
        choices = (await generate(wire, n=4, max_tokens=70))["choices"]
        metrics = (await wire.get("/metrics")).data.decode()
        body = {"prompt": PROMPT, "max_tokens": 70, "seed": 1, "stream": True, "return_token_ids": True}
        stop = wire.service.tokenizer.decode(next([id] for id in choices[0]["token_ids"][5:] if 3 <= id < 97), False)
        stream = await wire.post("/v1/completions", body | {"ignore_eos": True, "stop": stop})

    counts = dict(line.split() for line in metrics.splitlines() if line.count(" ") == 1)
    assert (
        float(counts["shardline_preemptions_total"]) > 0 and float(counts["shardline_draft_tokens_accepted_total"]) > 0
    )
    chunks = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in stream.data.split(b"\n\n")[:-2]]
    stopped = chunks[-1] | {"token_ids": [token_id for chunk in chunks for token_id in chunk.get("token_ids", ())]}
    assert stopped["finish_reason"] == "stop"
    for choice in (*choices, stopped):
        np.testing.assert_array_equal(np.sort(routes_of(choice)), stock_routes(path, PROMPT + choice["token_ids"]))


def test_routes_are_the_same_on_two_shards_and_from_captured_or_repeated_steps():
    path, found = shared_checkpoint("deepseek_v3"), []
    for ranks, chunk in ((1, None), (1, 3), (2, None)):
        with Shards(path, ranks=ranks) as shards:
            (answer,) = shards.generate([request(PROMPT, 4, routes_from=0)], chunk)
        found.append(b"".join(generation.routes.experts for generation in answer.generations))
    with Shards(path) as shards:
        (answer,) = Overlapped(shards).generate([request(PROMPT, 4, routes_from=0)], repeats=3)
    found.append(b"".join(generation.routes.experts for generation in answer.generations))

    expected = stock_routes(path, PROMPT + answer.ids)
    np.testing.assert_array_equal(np.sort(np.frombuffer(found[0], np.uint8).reshape(expected.shape)), expected)
    assert found[0] == found[1] == found[2] == found[3]


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {}, "only for a mixture of experts"),
        ("qwen3_moe", {"routed_experts_prompt_start": 51}, "must be >= 0 and <= 50. Given: 51"),
        ("qwen3_moe", {"use_beam_search": True, "n": 2}, "a beam search cannot report"),
    ],
)
async def test_routes_that_cannot_be_given_are_refused(family, fields, message):
    async with serve_checkpoint(shared_checkpoint(family)) as wire:
        reply = await wire.post("/v1/completions", {"prompt": PROMPT, "return_routed_experts": True} | fields)
    assert reply.status == 400 and message in reply.json["error"]["message"]
