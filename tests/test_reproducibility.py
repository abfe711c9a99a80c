"""The promise: an answer depends on its request alone, to the last bit.

The router's scheduler drives the real engine here, through a cache so small that it has to preempt, with random
arrivals, chunking, late replies and shared prefixes. Each answer is compared with that request run alone and plainly.
"""

import random
from collections import Counter, deque
from functools import partial

import pytest
import torch
from llguidance import LLMatcher

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_shard.speculation import self_draft
from tests.adapters import tiny_adapter
from tests.checkpoints import EOS, PAD, tiny_checkpoint
from tests.harness import Answer, Shards, cpu_ops, request
from tests.overlap import Overlapped
from tests.speculators import add_prediction_head, constant_medusa, nearby_model

SMALL_CACHE = {"blocks": 8, "states": 10}


def random_request(rng, prefixes, encoder_decoder, adapters):
    tokens = rng.choice(prefixes)[: rng.randint(1, 40)] + rng.choices([40, 41, 42], k=rng.randint(0, 12))
    options = {
        "temperature": rng.choice([0.5, 1.0]),
        "top_k": 20,
        "top_p": 0.9,
        "typical_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.05,
        "watermark": {"gamma": 0.5, "delta": 1.0},
        "logit_bias": {40: 9.0, 41: 8.0},
        "min_new_tokens": 5,
        "grammar": LLMatcher.grammar_from_regex("([A-Z]{2,6} ){4}"),
        "top_n": 3,
        "raw": True,
        "adapter_slot": rng.randint(0, adapters),
    }
    fields = {name: value for name, value in options.items() if rng.random() < 0.45}
    if encoder_decoder:
        tokens, fields["source_ids"] = [PAD], tokens
    prefill = len(tokens) > 1 and rng.random() < 0.2
    return request(
        tokens,
        rng.randint(30, 60),
        eos=[EOS, rng.choice([EOS, 41])],
        seed=rng.getrandbits(64),
        prefill=prefill,
        **fields,
    )


def serve_together(shards, requests, rng, seen, ahead):
    info = shards.info
    scheduler = Scheduler(
        ShardCapacity(
            block_size=info.block_size,
            pool_blocks=info.pool_blocks,
            groups=info.cache_groups,
            step_rows=rng.choice([23, 70, 200]),
            step_grants=8,
            prefill_rows_beside_decodes=rng.choice([5, 37]),
            max_drafts=info.max_drafts,
            max_predicted_drafts=info.max_predicted_drafts,
            steps_in_flight=2 if ahead else rng.choice([1, 2]),
            prefix_caching=True,
        )
    )
    answers = {Sequence(admit, {0: bytes([admit.adapter_slot])}): Answer() for admit in requests}
    arrivals, replies, overlapped = deque(answers), deque(), Overlapped(shards)
    while arrivals or scheduler.waiting or scheduler.running or scheduler.in_flight:
        if arrivals and rng.random() < 0.5:
            scheduler.add(arrivals.popleft())
        if ahead:
            scheduler.repeats.count = rng.choice([0, 0, 0, 1, 4])
            if drafter := shards.engines[0].drafter:
                drafter.stall = rng.choice([0, 0.5, 4])  # steps, so that lookups pay only at times
        for step in iter(scheduler.plan, None):
            seen["preemptions"] += step.preemptions
            seen["prefix hits"] += sum(admit.cached_length > 0 for admit in step.message.admit)
            if ahead:
                overlapped.send(step.message)
            else:
                replies.append(shards.step(step.message))
        if scheduler.in_flight:
            for sequence, generation in scheduler.confirm(overlapped.receive() if ahead else replies.popleft()):
                answers[sequence].generations.append(generation)
                seen["accepted drafts"] += generation.drafts_accepted
    seen.update(overlapped.seen)
    return list(answers.values())


CASES = {
    "sliding window": {"family": "gemma2", "dtype": torch.bfloat16},
    "sliding window and draft model": {"family": "gemma3_text", "speculator": "draft"},
    "alibi": {"family": "bloom"},
    "three ranks": {"ranks": 3, "crowd": 4},
    "draft model on two ranks": {"speculator": "draft", "ranks": 2, "dtype": torch.bfloat16},
    "self-draft": {"speculator": "self", "dtype": torch.bfloat16, "adapters": 1},
    "self-draft and sliding window, running ahead": {"speculator": "self", "family": "gemma2", "ahead": True},
    "medusa in float16": {"speculator": "medusa", "dtype": torch.float16},
    "adapters": {"adapters": 2, "dtype": torch.bfloat16},
    "int8": {"quantize": "int8", "dtype": torch.bfloat16},
    "int8 cache and sliding window": {"kv_cache_dtype": "int8", "family": "gemma2", "dtype": torch.bfloat16},
    "experts": {"family": "qwen3_moe", "dtype": torch.bfloat16},
    "delta net": {"family": "qwen3_5_text", "dtype": torch.bfloat16, "adapters": 1},
    "mamba on two ranks, running ahead": {"family": "nemotron_h", "ranks": 2, "ahead": True},
    "short convolution": {"family": "lfm2", "speculator": "medusa"},
    "latent attention and prediction head": {"family": "deepseek_v3", "speculator": "mtp", "dtype": torch.bfloat16},
    "delta net and prediction head, running ahead": {"family": "qwen3_5_moe_text", "speculator": "mtp", "ahead": True},
    "head on two ranks, running ahead": {
        "family": "qwen3_5_text",
        "speculator": "mtp",
        "ahead": True,
        "ranks": 2,
    },
    "shared indexers and prediction head": {"family": "glm_moe_dsa", "speculator": "mtp", "dtype": torch.bfloat16},
    "pooled keys, streams and prediction head": {"family": "deepseek_v4", "speculator": "mtp", "adapters": 1},
    "n-grams and chosen runs, running ahead": {"family": "qwen4_exp_text", "speculator": "mtp", "ahead": True},
    "sinks and quantized experts": {"family": "gpt_oss", "quantize": "int4", "crowd": 10},
    "t5": {"family": "t5"},
    "running ahead in bfloat16": {"ahead": True, "dtype": torch.bfloat16},
}
SLOW_CASES = [
    "three ranks",
    "head on two ranks, running ahead",
    "mamba on two ranks, running ahead",
    "pooled keys, streams and prediction head",
    "n-grams and chosen runs, running ahead",
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if name in SLOW_CASES else name for name in CASES]
)
def test_an_answer_depends_on_its_request_alone(tmp_path, monkeypatch, name):
    if CASES[name].get("speculator") == "self":
        monkeypatch.setattr(self_draft, "MIN_WEIGHTS", 0)
    check_case(tmp_path, random.Random(name), **CASES[name])


@pytest.mark.long
@pytest.mark.parametrize(("name", "ranks"), [("adapters", 1), ("sliding window and draft model", 2)])
def test_that_holds_with_more_requests_than_a_step_has_room_for(tmp_path, name, ranks):
    check_case(tmp_path, random.Random(name), crowd=16, ranks=ranks, **CASES[name])


def check_case(
    tmp_path, rng, family="llama", dtype=torch.float32, speculator=None, adapters=0, ahead=False, crowd=7, **settings
):
    checkpoint = tiny_checkpoint(family, tmp_path / "model", dtype=dtype)
    settings |= {"make_ops": partial(cpu_ops, dtype), "max_loaded_adapters": adapters}
    speculation = {"speculate": 5}
    if speculator == "draft":
        speculation["draft_model_path"] = str(nearby_model(checkpoint, tmp_path / "draft"))
    elif speculator == "medusa":
        speculation["medusa_path"] = str(constant_medusa(checkpoint, tmp_path / "medusa", token=40))
    elif speculator == "mtp":
        add_prediction_head(checkpoint, like=1)
    prefixes = [rng.choices(range(3, 259), k=70) for _ in range(2)]
    seen = Counter()
    needed = ["preemptions", "accepted drafts"]
    if family != "t5":
        needed.append("prefix hits")
    if ahead:
        needed += ["steps ahead", "repeats"]
    if ahead and speculator == "mtp":
        needed.append("drafts after unread drafts")

    with Shards(checkpoint, **settings) as plain, Shards(checkpoint, **settings, **speculation, **SMALL_CACHE) as busy:
        assert busy.info.speculator == (speculator or "ngram")
        for slot in range(1, adapters + 1):
            adapter = tiny_adapter(checkpoint, tmp_path / f"adapter{slot}", seed=slot)
            plain.load_adapter(slot, adapter)
            busy.load_adapter(slot, adapter)
        for _ in range(16):
            requests = [random_request(rng, prefixes, family == "t5", adapters) for _ in range(crowd)]
            for asked, answer in zip(requests, serve_together(busy, requests, rng, seen, ahead), strict=True):
                assert answer.finish != pb.FINISH_REASON_ERROR
                assert answer.content == plain.generate([asked])[0].content
            if all(seen[event] for event in needed):
                return
    pytest.fail(f"the mixes were too tame to show anything: {seen}")


@pytest.mark.long
@pytest.mark.parametrize(("family", "ahead"), [("jamba", True), ("bart", False)])
def test_in_the_stock_lane_only_the_rounding_depends_on_chunks_and_preemption(tmp_path, family, ahead):
    rng, seen, checkpoint = random.Random(family), Counter(), tiny_checkpoint(family, tmp_path)
    prefixes = [rng.choices(range(3, 259), k=70)]
    requests = [random_request(rng, prefixes, family == "bart", adapters=0) for _ in range(8)]
    with Shards(checkpoint) as plain, Shards(checkpoint, **SMALL_CACHE) as busy:
        for asked, answer in zip(requests, serve_together(busy, requests, rng, seen, ahead), strict=True):
            (alone,) = plain.generate([asked])
            assert (answer.ids, answer.finish, answer.error) == (alone.ids, alone.finish, "")
            assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
            assert answer.prefill_logprobs == pytest.approx(alone.prefill_logprobs, abs=1e-4)
    assert seen["preemptions"] and not seen["prefix hits"]
