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


def run_ahead(shards, first, second, seen):
    """Two steps as on a GPU: where rank 0 may, it launches the second before it has read the tokens of the first."""

    def run(engine):
        step = engine.launch(first)
        engine.sample(step)
        ahead = engine.may_run_ahead(step)
        if not ahead:
            engine.finish(step)
        following = engine.launch(second, step if ahead else None)
        if ahead:
            seen["steps ahead"] += 1
            engine.finish(step)
        engine.sample(following)
        engine.finish(following)
        return [step.to_response(), following.to_response()]

    return shards.on_every_rank(run, shards.engines)[0]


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
    arrivals, replies = deque(answers), deque()
    while arrivals or scheduler.waiting or scheduler.running or replies:
        if arrivals and rng.random() < 0.5:
            scheduler.add(arrivals.popleft())
        steps = list(iter(scheduler.plan, None))
        for step in steps:
            seen["preemptions"] += step.preemptions
            seen["prefix hits"] += sum(admit.cached_length > 0 for admit in step.message.admit)
        messages = [step.message for step in steps]
        replies += run_ahead(shards, *messages, seen) if ahead and len(messages) == 2 else map(shards.step, messages)
        for _ in range(len(replies) if ahead else min(len(replies), 1)):
            for sequence, generation in scheduler.confirm(replies.popleft()):
                answers[sequence].generations.append(generation)
                seen["accepted drafts"] += generation.drafts_accepted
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
    "shared indexers and prediction head": {"family": "glm_moe_dsa", "speculator": "mtp", "dtype": torch.bfloat16},
    "pooled keys, streams and prediction head": {"family": "deepseek_v4", "speculator": "mtp", "adapters": 1},
    "n-grams and chosen runs, running ahead": {"family": "qwen4_exp_text", "speculator": "mtp", "ahead": True},
    "sinks and quantized experts": {"family": "gpt_oss", "quantize": "int4", "crowd": 10},
    "t5": {"family": "t5"},
    "running ahead in bfloat16": {"ahead": True, "dtype": torch.bfloat16},
}
SLOW_CASES = [
    "three ranks",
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
        needed.append("steps ahead")

    with Shards(checkpoint, **settings) as plain, Shards(checkpoint, **settings, **speculation, **SMALL_CACHE) as busy:
        assert busy.info.speculator == (speculator or "ngram")
        if ahead:
            busy.engines[0].drafter.stall = 0.5  # of a step, so that drafts pay in some steps and not in others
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
