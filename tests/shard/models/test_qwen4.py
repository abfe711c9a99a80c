"""Qwen4, beyond what every native family is tested for."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from shardline_common.model_files import read_config
from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.prepare.sizes import weight_bytes
from tests.checkpoints import (
    EOS,
    QWEN4,
    QWEN4_MOE,
    copied_checkpoint,
    edit_config,
    edit_tensors,
    stock_model,
    tiny_checkpoint,
)
from tests.comparison import ask, assert_greedy, assert_like_stock, random_prompts
from tests.harness import Shards, request
from tests.speculators import add_prediction_head, record_drafts

TABLE = "ngram_embedding.shard_"


def test_the_dense_family_with_runs_that_cross_blocks_matches_transformers(tmp_path):
    options = {"indexer_compress_ratio": 3, "indexer_budget": 9, "layer_types": ["full_attention"] * 3}
    path = tiny_checkpoint("qwen4_text", tmp_path, **QWEN4 | options)
    with Shards(path) as shards:
        assert shards.info.implementation == "native"
        assert_like_stock(shards, stock_model(path), lengths=(37,))


def test_an_fp8_table_stays_mapped_and_its_ngrams_stop_at_an_end_of_text(tmp_path):
    def quantized(tensors):
        table = {name: (tensor * 64).to(torch.float8_e4m3fn) for name, tensor in tensors.items() if TABLE in name}
        scale = next(iter(table)).partition("shard_")[0] + "weight_scale"
        return tensors | table | {scale: torch.tensor([1 / 64])}

    def rounded(tensors):
        stored = quantized(tensors)
        return {name: stored[name].float() / 64 if TABLE in name else tensor for name, tensor in tensors.items()}

    plain, served = (copied_checkpoint("qwen4_exp_text", tmp_path / name) for name in ("plain", "served"))
    edit_tensors(plain, rounded)
    edit_tensors(served, quantized)
    prompt = [40, 41, EOS, 42, 43, EOS, EOS, 44, 45, 46]
    with Shards(served) as shards:
        (answer,) = ask(shards, [prompt], chunk=3)
        with open("/proc/self/maps") as maps:
            assert str(served / "model.safetensors") in maps.read()
    assert_greedy(stock_model(plain), prompt, answer.ids, answer.logprobs)


def test_ngrams_stop_at_the_text_models_end_token_and_not_the_wrappers(tmp_path):
    path = copied_checkpoint("qwen4_exp_text", tmp_path)
    stock, text = stock_model(path), json.loads((path / "config.json").read_text())
    wrapper = {"model_type": "qwen4_exp", "text_config": text, "eos_token_id": 41}
    (path / "config.json").write_text(json.dumps(wrapper))
    prompt = [40, 41, 42, EOS, 43]
    with Shards(path) as shards:
        (answer,) = ask(shards, [prompt])
    assert_greedy(stock, prompt, answer.ids, answer.logprobs)


def test_the_table_does_not_count_as_memory_that_the_weights_need(tmp_path):
    path = tiny_checkpoint("qwen4_exp_text", tmp_path, ngram_vocab_size_base=20_000)
    tensors = load_file(path / "model.safetensors")
    held = sum(tensor.nbytes for name, tensor in tensors.items() if TABLE not in name)
    stored = sum(tensor.nbytes for tensor in tensors.values())
    assert weight_bytes(stored, read_config(path), Options(model_id="")) == pytest.approx(held, rel=0.02)


def test_a_table_that_lacks_a_part_is_refused(tmp_path):
    path = copied_checkpoint("qwen4_exp_text", tmp_path)
    edit_tensors(path, lambda tensors: {name: tensor for name, tensor in tensors.items() if f"{TABLE}3" not in name})
    with pytest.raises(LaunchError, match="has 384 rows, and its hashes need"):
        Shards(path)


def test_the_first_draft_equals_that_of_transformers_head(tmp_path, monkeypatch):
    """transformers' head returns one hidden state and not the streams, so it makes no further draft."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
    path = tiny_checkpoint("qwen4_moe_text", tmp_path, **QWEN4_MOE | layers)
    edit_config(add_prediction_head(path, like=1), mtp_num_hidden_layers=1)
    edit_config(path, "num_mtp_layers", "mtp_layer_types")
    drafted = record_drafts(monkeypatch)
    with Shards(path, speculate=2) as shards:
        shards.generate([request(prompt, 5) for prompt in random_prompts(21, 2)], chunk=13)

    model, streams = stock_model(path), []
    head = MtpModel.from_pretrained(model)
    model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    assert len(drafted) > 3
    for tokens, drafts in drafted:
        with torch.no_grad():
            model.model(torch.tensor([tokens[:-1]]), use_cache=False)
            positions = torch.arange(len(tokens) - 1).expand(4, 1, -1)
            states = head.forward_layer(0, streams[-1], positions, None, input_ids=torch.tensor([tokens[1:]]))
        assert drafts[0] == model.lm_head(states[0, -1]).argmax()
