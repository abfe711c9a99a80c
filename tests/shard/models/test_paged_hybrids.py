"""The paged lane beyond plain attention: recurrent layers, sinks, chunks, unequal widths, and a wrapper's images."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.models.hf import paged, paged_attention, paged_images, paged_mixers, stock_processor
from shardline_shard.models.interface import SourceMedia
from tests.checkpoints import HYBRIDS, VOCAB_SIZE, randomize, shared_checkpoint, stock_model, tiny_checkpoint
from tests.comparison import assert_like_stock, random_prompts
from tests.harness import Shards, cpu_ops, request
from tests.stock_vision import EYE, TOKENS, tiny_stock_vision
from tests.test_offload import OTHER, PROMPT, ask, no_delay, server  # noqa: F401  (`no_delay` is a fixture)
from tests.test_reproducibility import SMALL_CACHE, random_request, serve_together
from tests.vision import encoded, picture

LONG = pytest.mark.long
QUICK = {("granitemoehybrid", 1), ("kimi_linear", 1), ("llama4_text", 1), ("mimo_v2_flash", 2), ("olmo_hybrid", 1)}
CASES = [case for case in product(HYBRIDS, [1, 2]) if case[1] == 1 or case[0] not in ("falcon_h1", "mamba2")]
"""Those two have no plan for sharding."""


@pytest.mark.parametrize(
    ("family", "ranks"), [pytest.param(*case, marks=() if case in QUICK else LONG) for case in CASES]
)
def test_family_matches_transformers(family, ranks):
    path = shared_checkpoint(family)
    with Shards(path, ranks) as shards:
        assert shards.info.implementation == "paged"
        assert_like_stock(shards, stock_model(path), lengths=(61, 1, 18))


@pytest.mark.parametrize(
    "family",
    ["granitemoehybrid", *(pytest.param(each, marks=LONG) for each in ("kimi_linear", "llama4_text"))],
)
def test_drafts_prefix_hits_and_preemption_change_only_the_rounding(family):
    rng, seen, path = random.Random(family), Counter(), shared_checkpoint(family)
    prefixes = [rng.choices(range(3, VOCAB_SIZE), k=70)]
    with Shards(path) as plain, Shards(path, speculate=5, **SMALL_CACHE) as busy:
        for _ in range(8):
            requests = [random_request(rng, prefixes, encoder_decoder=False, adapters=0) for _ in range(6)]
            answers = serve_together(busy, requests, rng, seen, ahead=False)
            for answer, expected in zip(answers, plain.generate(requests), strict=True):
                assert (answer.ids, answer.finish, answer.error) == (expected.ids, expected.finish, "")
                assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
            if all(seen[event] for event in ("preemptions", "prefix hits", "accepted drafts")):
                return
    pytest.fail(f"the mixes were too tame to show anything: {seen}")


@LONG
@pytest.mark.parametrize("family", ["granitemoehybrid", "llama4_text"])
async def test_a_conversation_goes_on_after_a_restart(tmp_path, family):
    path = shared_checkpoint(family)
    async with server(path, tmp_path, speculate=2) as service:
        first = await ask(service, new_tokens=30)
        next_turn = [*PROMPT, *(token for token, _ in first.tokens), *OTHER[:5]]
        cold = await ask(service, next_turn, cache_salt="cold")
    async with server(path, tmp_path, speculate=2) as service:
        warm = await ask(service, next_turn)
    assert (cold.cached, warm.cached) == (0, 128)
    torch.testing.assert_close(warm.tokens, cold.tokens, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["granitemoehybrid", pytest.param("llama4_text", marks=LONG)])
def test_lower_precision_passes_the_start_up_check(family):
    with Shards(shared_checkpoint(family), make_ops=lambda: cpu_ops(torch.bfloat16), quantize="int8") as shards:
        assert shards.info.implementation == "paged"


def test_a_scan_that_we_lack_is_found_however_loose_the_tolerance(tmp_path, monkeypatch, caplog):
    """MiniMax has lightning attention."""
    monkeypatch.setattr(paged, "has_known_scan", lambda network: True)
    monkeypatch.setattr(paged, "check_logits", lambda *_: None)
    with Shards(
        tiny_checkpoint("minimax", tmp_path), make_ops=lambda: cpu_ops(torch.bfloat16), quantize="int8"
    ) as shards:
        assert shards.info.implementation == "stock"
    assert "mixes tokens in a way that our kernels lack" in caplog.text


def without_skip(module, read=paged_mixers.read_mamba2_rule):
    rule = read(module)
    return replace(rule, skip=torch.zeros_like(rule.skip))


@pytest.mark.parametrize(
    ("family", "config", "fault"),
    [
        ("llama4_text", {"attention_chunk_size": 256}, (paged_attention, "split_into_chunks", lambda whole, *_: whole)),
        pytest.param("granite_swa", {}, (paged_attention, "own_sinks", lambda *_: None), marks=LONG),
        pytest.param("mamba2", {}, (paged_mixers, "read_mamba2_rule", without_skip), marks=LONG),
    ],
    ids=["chunks longer than the probe", "sinks", "scan"],
)
def test_the_start_up_check_notices_a_lost_feature(tmp_path, monkeypatch, caplog, family, config, fault):
    monkeypatch.setattr(*fault)
    with Shards(tiny_checkpoint(family, tmp_path, **config)) as shards:
        assert shards.info.implementation == "stock"
    assert "its logits differ" in caplog.text


@LONG
def test_the_start_up_check_notices_lost_positions_of_an_image(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(paged_images, "position_offsets", lambda *_: None)
    tiny_stock_vision("qwen2_vl", tmp_path)
    with Shards(tmp_path) as shards:
        assert shards.info.implementation == "stock"
    assert "its logits differ" in caplog.text


def assert_sees_an_image(shards, stock, processor):
    data, question = encoded(picture(0, (61, 37))), " What is in this picture?"
    model = shards.engines[0].runner.model
    prompt = model.expand([SourceMedia(data, 0, (), "Look: ", question, add_special_tokens=True)])
    span = {"start": prompt.span.start, "length": len(prompt.span), "extent": prompt.extent}
    media = pb.Media(data=data, text_before="Look: ", text_after=question, add_special_tokens=True, **span)
    answer, _ = shards.generate([request(prompt.token_ids, 5, media=[media]), request(random_prompts(9)[0])], chunk=13)

    text = f"Look: {processor.image_token}{question}"
    inputs = processor(text=[text], images=[[picture(0, (61, 37))]], return_tensors="pt")
    output = stock.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(output.logits).log_softmax(dim=1).max(dim=1)
    assert (shards.info.implementation, answer.ids) == ("paged", expected.indices.tolist())
    assert answer.logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


@LONG
def test_images_on_two_shards(tmp_path):
    stock, processor = tiny_stock_vision("llava_next", tmp_path)
    with Shards(tmp_path, ranks=2) as shards:
        assert_sees_an_image(shards, stock, processor)


@LONG
def test_a_wrapper_in_16_bits_passes_the_start_up_check(tmp_path):
    tiny_stock_vision("idefics2", tmp_path)
    with Shards(tmp_path, make_ops=lambda: cpu_ops(torch.bfloat16)) as shards:
        assert (shards.info.implementation, bool(shards.info.modalities)) == ("paged", True)


@LONG
def test_a_wrapper_whose_text_model_has_the_head(tmp_path, monkeypatch):
    """Llama 4's own image processor needs torchvision, so LLaVA's makes the pixels and the placeholders."""
    _, other = tiny_stock_vision("llava_next", tmp_path)
    square = {"height": 32, "width": 32}
    pixels = transformers.CLIPImageProcessorPil(size=square, crop_size=square)
    processor = transformers.LlavaProcessor(pixels, other.tokenizer, patch_size=16)
    widths = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
    config = transformers.Llama4Config(
        text_config=HYBRIDS["llama4_text"] | TOKENS,
        vision_config=EYE | widths | {"intermediate_size": 128},
        image_token_index=processor.image_token_id,
    )
    stock = transformers.Llama4ForConditionalGeneration(config).eval()
    randomize(stock, seed=0)
    stock.get_output_embeddings().weight.data[processor.image_token_id :] = 0
    stock.save_pretrained(tmp_path)
    monkeypatch.setattr(stock_processor, "read_processor", lambda settings: processor)
    with Shards(tmp_path) as shards:
        assert_sees_an_image(shards, stock, processor)
