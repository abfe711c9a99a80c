"""Models that run on transformers' own forward pass and cache, against one pass of transformers without a cache."""

import functools

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_common.vision.processor import with_token_breaks
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.models.hf import stock
from shardline_shard.models.hf.stock_processor import splitting_at_token_breaks
from shardline_shard.models.registry import choose_lane
from tests.checkpoints import EOS, STOCK, stock_model, tiny_checkpoint
from tests.comparison import ask, assert_greedy, assert_like_stock, random_prompts
from tests.harness import Shards, cpu_ops, request

LONG = pytest.mark.long
QUICK = {"bart", "falcon", "mamba"}
"""One family for each reason to be in this lane. Other tests below run `mpt` and `jamba`."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("family", [pytest.param(family, marks=() if family in QUICK else LONG) for family in STOCK])
def test_family_matches_transformers_with_its_cache(checkpoint, caplog, family):
    path = checkpoint(family)
    with Shards(path, speculate=3) as shards:
        assert (shards.info.implementation, shards.info.max_drafts) == ("stock", 0)
        assert all(group.private for group in shards.info.cache_groups)
        assert_like_stock(shards, stock_model(path))
    assert "whole past" not in caplog.text
    assert "runs in the slower stock lane, because " in caplog.text


@pytest.mark.parametrize("family", ["bart", "mamba", "mpt"])
def test_the_lane_is_known_without_the_weights(checkpoint, family):
    assert choose_lane(ShardSettings(model_path=str(checkpoint(family)), tokenizer_path="")) == "stock"


@pytest.mark.parametrize(
    ("family", "dtype", "quantize", "error"),
    [("mpt", torch.float32, None, 1e-4), ("mamba", torch.float32, None, 1e-4), ("mamba", torch.bfloat16, "int8", 0.2)],
)
def test_prompt_logprobs_across_chunks(checkpoint, family, dtype, quantize, error):
    (prompt,) = random_prompts(30)
    with Shards(checkpoint(family), make_ops=lambda: cpu_ops(dtype), quantize=quantize) as shards:
        (answer,) = ask(shards, [prompt], 1, prefill=True, chunk=13)
    with torch.no_grad():
        logprobs = stock_model(checkpoint(family))(torch.tensor([prompt])).logits[0].log_softmax(dim=1)
    assert (torch.tensor(answer.prefill_logprobs) - logprobs[range(29), prompt[1:]]).abs().median() < error


@pytest.mark.parametrize("family", ["mpt", pytest.param("mamba", marks=LONG), "jamba", "bart"])
def test_the_blocks_that_a_sequence_is_charged_cover_what_transformers_keeps(checkpoint, family):
    with Shards(checkpoint(family)) as shards:
        engine, step, kept = shards.engines[0], shards.step, []

        def watch(message):
            response, cache = step(message), engine.runner.cache
            for sequence in engine._sequences.values():
                tables = zip(cache.groups, sequence.tables, strict=True)
                charged = sum(len(table) * cache.block_bytes[group.pool] for group, table in tables)
                kept.append((sequence.memo.kept.decoding.nbytes(), charged))
            return response

        shards.step = watch
        ask(shards, random_prompts(190), 10)
    assert all(used <= charged for used, charged in kept)
    used, charged = kept[-1]
    assert charged < 1.5 * used


def test_adapters_are_refused_at_launch(checkpoint):
    with pytest.raises(LaunchError, match="stock lane, which takes no adapters"):
        Shards(checkpoint("mpt"), max_loaded_adapters=1)


def test_a_sequence_that_transformers_fails_on_fails_alone(checkpoint):
    path, (short, beyond_its_positions) = checkpoint("mpt"), random_prompts(20, 300)
    with Shards(path) as shards:
        good, bad = ask(shards, [short, beyond_its_positions])
    assert "transformers failed on this request" in bad.error
    assert_greedy(stock_model(path), short, good.ids, good.logprobs)


def test_an_encoder_runs_in_time_slices_and_can_be_dropped_between_them(checkpoint, monkeypatch):
    monkeypatch.setattr(stock, "SLICE_SECONDS", 0)
    path, (source,) = checkpoint("bart"), random_prompts(16)
    with Shards(path) as shards:
        for _ in range(3):  # more than may be under way at once
            admit = request([EOS], source_ids=source)
            grant = pb.Grant(max_rows=1, new_blocks=[pb.Blocks(group=0, ids=[1]), pb.Blocks(group=1, ids=[0])])
            (generation,) = shards.step(pb.StepRequest(admit=[admit], grants=[grant], encoder_rows=1)).generations
            assert generation.encoding
            shards.step(pb.StepRequest(release=[0]))
        assert_like_stock(shards, stock_model(path))


@pytest.mark.parametrize("normalized", [False, True])
def test_a_typed_control_token_stays_text_although_the_unigram_model_has_it(normalized):
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["</s>", *"▁a</s>"]]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens([AddedToken("</s>", normalized=normalized)])
    text, before = f"a{with_token_breaks('<')}/s>a</s>", tokenizer.to_str()

    with splitting_at_token_breaks(tokenizer, [text]):
        assert tokenizer.encode(text).tokens == [*"▁a</s>a", "</s>"]
    assert tokenizer.to_str() == before
