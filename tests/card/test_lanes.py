"""Tiny models of every lane start and serve on simulated cards, through the real `cuda` branches."""

import os

import pytest

from tests.card.node import simulated_node

# isort: split
from shardline_proto.v1 import generate_pb2 as pb
from tests.adapters import tiny_adapter
from tests.card.shards import CardShards
from tests.checkpoints import FALLBACK, HYBRIDS, NATIVE, STOCK, copied_checkpoint, shared_checkpoint
from tests.embedders import describe_pooling, tiny_embedder
from tests.harness import Shards, reference_ops, request
from tests.shard.models.test_whisper import PROMPT as WHISPER_PROMPT
from tests.speculators import add_prediction_head, constant_medusa, nearby_model
from tests.speech import shared_whisper
from tests.vision import encoded, image_prompt, markup, picture
from tests.vision_families import FAMILIES as VISION
from tests.vision_families import tiny_family

EVERYTHING = os.environ.get("SHARDLINE_CARD_ALL") == "1"


def sample(families, *quick):
    return families if EVERYTHING else quick


def traffic(family=None):
    """A prompt that takes several steps and invites drafts, one with every filter, and one with a mask."""
    prompts = [[7, 8] * 10, [5, 6, 9], [11]]
    options = [
        {"logit_bias": {7: 30.0}, "top_n": 2},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3, "repetition_penalty": 1.2},
        {"min_new_tokens": 4, "eos": [1]},
    ]
    if family in ("t5", "mt5", "bart"):
        return [request([0], 4, source_ids=prompt, **own) for prompt, own in zip(prompts, options, strict=True)]
    return [request(prompt, 4, prefill=True, **own) for prompt, own in zip(prompts, options, strict=True)]


def serve_and_check(node, shards, requests):
    """The card raises at what CUDA would refuse. This adds what would only make a real server stall."""
    logs = [card.new_log() for card in node.cards]
    answers = shards.generate(requests)
    assert [answer.error for answer in answers] == [""] * len(requests)
    assert (shards.info.device, shards.info.backend) == ("cuda", "triton")
    for log in logs:
        assert (log.compiled, log.captures) == ([], 0), "the warm-up has missed these"
        assert log.collectives == logs[0].collectives
        assert bool(log.collectives) == (len(logs) > 1)
    return logs[0]


@pytest.mark.parametrize("family", sample(NATIVE, "gpt_oss", "deepseek_v4"))
def test_a_native_family_on_two_cards(family):
    with simulated_node(cards=2) as node:
        log = serve_and_check(node, CardShards(node, shared_checkpoint(family)), traffic(family))
    assert "all-reduce" in log.replayed


@pytest.mark.parametrize("family", sample(VISION, "qwen3.5"))
def test_a_native_family_with_images_on_two_cards(family, tmp_path):
    path = tiny_family(family, tmp_path)
    prompt = image_prompt(path, "See " + markup(encoded(picture())))
    spans = getattr(prompt, "spans", ())
    with simulated_node(cards=2) as node:
        shards = CardShards(node, path, max_batch_prefill_tokens=128 if family.startswith("gemma") else 16)
        log = serve_and_check(node, shards, [request(prompt.token_ids, 3, media=prompt.media, spans=spans)])
    assert shards.info.modalities == ["image"] and "graph" in log.launches


def test_whisper():
    with simulated_node() as node:
        shards = CardShards(node, shared_whisper())
        window = pb.Media(modality="audio", source_length=shards.info.source_length)
        log = serve_and_check(node, shards, [request(WHISPER_PROMPT, 3, media=[window])])
    assert "graph" in log.launches


def test_an_embedding_model(tmp_path):
    tiny_embedder("bert", tmp_path)
    describe_pooling(tmp_path, "mean", "Normalize")
    with simulated_node() as node:
        pooled = request([5, 6, 7], 0, pooling=pb.Pooling(), spans=[pb.Span(length=3)])
        log = serve_and_check(node, CardShards(node, tmp_path), [pooled])
    assert "attention_kernel" in log.launches + log.replayed


def head(tmp_path):
    return add_prediction_head(copied_checkpoint("qwen3_5_text", tmp_path / "model"), like=1), {}


def draft_model(tmp_path):
    path = shared_checkpoint("llama")
    return path, {"draft_model_path": str(nearby_model(path, tmp_path / "draft"))}


def medusa(tmp_path):
    path = shared_checkpoint("llama")
    return path, {"medusa_path": str(constant_medusa(path, tmp_path / "medusa", token=7))}


@pytest.mark.parametrize("make", sample([head, draft_model, medusa], head))
def test_a_speculator_on_the_first_of_two_cards(make, tmp_path):
    path, flags = make(tmp_path)
    with simulated_node(cards=2) as node:
        shards = CardShards(node, path, **flags)
        serve_and_check(node, shards, traffic())
        (answer,) = shards.generate([request([5, 6, 9], 8)])
    assert shards.info.speculator not in ("", "ngram")
    assert any(generation.drafts_proposed for generation in answer.generations)


LAYOUTS = {
    "pipeline": {"pipeline_parallel_size": 2},
    "experts": {"enable_expert_parallel": True},
    "reproducible": {"reproducible": True},
    "int4": {"quantize": "int4", "kv_cache_dtype": "fp8_e4m3fn"},
}


@pytest.mark.parametrize("layout", sample(LAYOUTS, "pipeline"))
def test_other_layouts_on_two_cards(layout):
    with simulated_node(cards=2) as node:
        shards = CardShards(node, shared_checkpoint("qwen3_moe"), **LAYOUTS[layout])
        log = serve_and_check(node, shards, traffic())
    assert "graph" in log.launches


def test_an_adapter_is_applied_inside_the_graphs(tmp_path):
    path = shared_checkpoint("llama")
    adapter = tiny_adapter(path, tmp_path)
    with simulated_node() as node:
        shards = CardShards(node, path, max_loaded_adapters=1, max_lora_rank=8)
        shards.load_adapter(1, adapter)
        log = serve_and_check(node, shards, [request([5, 6], 3, adapter_slot=slot) for slot in (0, 1)])
    assert "down_kernel" in log.replayed


@pytest.mark.parametrize("family", sample(FALLBACK | HYBRIDS, "granitemoehybrid"))
def test_the_paged_lane(family):
    with simulated_node() as node:
        shards = CardShards(node, shared_checkpoint(family))
        log = serve_and_check(node, shards, traffic())
    assert shards.info.implementation == "paged" and log.launches


@pytest.mark.parametrize("family", sample(STOCK, "mpt"))
def test_the_stock_lane_gives_the_tokens_of_a_cpu(family):
    path, requests = shared_checkpoint(family), traffic(family)[:2]
    flags = {"dtype": "float32", "disable_custom_kernels": True, "max_batch_size": 2, "max_batch_prefill_tokens": 8}
    with simulated_node(kernels="interpret") as node:
        shards = CardShards(node, path, **flags)
        answers = shards.generate(requests)
    with Shards(path, make_ops=reference_ops) as on_cpu:
        expected = on_cpu.generate(requests)

    assert (shards.info.device, shards.info.implementation) == ("cuda", "stock")
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.ids == wanted.ids
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
