"""Models of real width are planned, compiled and served with default flags, and the heaviest requests fit the plan."""

import asyncio
import os
from itertools import product

import pytest
from PIL import Image

from tests.card.node import simulated_node

# isort: split
from shardline_common.settings import MOST_ALTERNATIVES
from shardline_shard.server.memory_plan import GPU_RESERVE
from tests.card.device import A100, H100, L4
from tests.card.shards import serve_on
from tests.card.wide import MODELS, PREPROCESSOR, skip_work_on_weights, wide_checkpoint
from tests.vision import encoded, markup

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

# Compiling takes most of the time, so each model gets one card. Those on the same card share some kernels.
SAMPLE = [
    ("llama-8b", H100, 1),
    ("llama-8b-awq", L4, 1),
    ("gpt-oss-20b", L4, 1),
    ("qwen3-30b-a3b-fp8", A100, 8),
    ("qwen3.5-9b", H100, 1),
    ("deepseek-v3.2", H100, 8),
    ("deepseek-v4", H100, 8),
    ("qwen4", H100, 8),
]
EVERYTHING = os.environ.get("SHARDLINE_CARD_ALL") == "1"
TOO_LARGE = [("deepseek-v3.2", L4, 1), ("deepseek-v4", L4, 1)]  # even the layers that these keep
MATRIX = [case for case in product(MODELS, [H100, A100, L4], [1, 8]) if case not in TOO_LARGE]
CASES = MATRIX if EVERYTHING else SAMPLE
COSTLIEST = {
    "temperature": 1,
    "top_k": 1000,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "logit_bias": {"7": 1},
    "logprobs": MOST_ALTERNATIVES,
    "min_tokens": 2,
    "ignore_eos": False,
}


async def send_heaviest_requests(rig):
    """The longest prompt, and with it a full batch that has every costly feature on and invites drafts."""
    limits = (await rig.get("/info")).json
    longest = rig.complete("a" * (limits["max_total_tokens"] - 2), 2)
    scored = rig.complete([10] * 300, 2, echo=True, **COSTLIEST)
    count = limits["max_concurrent_requests"] - 2
    # Every token of a hollow card is 0, so prompt lookup finds drafts in these.
    others = [rig.complete([11 + index, *[0] * 8], 4, **COSTLIEST) for index in range(count)]
    await asyncio.gather(scored, *others, longest)


async def send_largest_images(rig):
    """As many as the context holds, in one request, and then in requests of their own at once."""
    image_tokens = PREPROCESSOR["size"]["longest_edge"] // 32**2
    count = (await rig.get("/info")).json["max_input_tokens"] // (image_tokens + 2)
    images = [markup(encoded(Image.new("L", (4096, 4096), shade))) for shade in range(count)]
    for prompts in (["".join(images)], images[1:4]):
        for reply in await asyncio.gather(*(rig.generate(inputs=each, max_new_tokens=1) for each in prompts)):
            assert reply.status == 200, reply.data


@pytest.mark.parametrize(("name", "card", "ranks"), CASES, ids=lambda value: getattr(value, "name", None))
async def test_the_heaviest_requests_fit_the_plan(name, card, ranks, tmp_path, monkeypatch):
    skip_work_on_weights(monkeypatch)
    path = wide_checkpoint(name, tmp_path / "model")
    with simulated_node(card, kernels="compile") as node:
        async with serve_on(node, path, tmp_path, ranks) as rig:
            log = node.cards[0].new_log()
            await send_heaviest_requests(rig)
            if MODELS[name].vision and EVERYTHING:  # Decoding and resizing them takes the host long.
                await send_largest_images(rig)

    assert len(rig.launches) == 1, "a request has ended the shard"
    assert (log.compiled, log.captures) == ([], 0), "the warm-up has missed these"
    # A real card also needs room for fragmentation and workspaces. Far more would mean that the card was not filled.
    assert GPU_RESERVE / 2 < card.memory - log.peak_bytes < card.memory / 4
