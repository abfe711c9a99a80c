"""Encoders, decoders that embed, and cross-encoders, against transformers' hidden states and logits."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from shardline_common.process.errors import LaunchError
from shardline_proto.v1 import generate_pb2 as pb
from tests.checkpoints import edit_config, edit_tensors, stock_model, tiny_checkpoint
from tests.comparison import assert_like_stock, random_prompts
from tests.embedders import describe_pooling, tiny_embedder
from tests.harness import Shards, cpu_ops, reference_ops, request

PROMPTS = random_prompts(37, 1, 18, 90)


def pool(shards, prompts, types=None, skip=0, chunk=None):
    whole = shards.info.pooler.whole_inputs
    requests = [
        request(
            prompt,
            0,
            pooling=pb.Pooling(skip=skip, token_types=types and types(prompt)),
            spans=[pb.Span(length=len(prompt))] * whole,
        )
        for prompt in prompts
    ]
    answers = shards.generate(requests, chunk=chunk)
    assert [answer.error for answer in answers] == [""] * len(prompts)
    return [np.frombuffer(answer.generations[-1].vector, "<f4") for answer in answers]


@torch.no_grad()
def states(stock, prompt):
    return stock(input_ids=torch.tensor([prompt])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("family", "ranks"), [("bert", 1), ("xlm-roberta", 2), ("mpnet", 2), ("distilbert", 1), ("camembert", 1)]
)
def test_a_bare_encoder_gives_its_mean_with_the_same_bits_alone_and_in_a_batch(tmp_path, family, ranks):
    stock = tiny_embedder(family, tmp_path)
    with Shards(tmp_path, ranks) as shards:
        for prompt, vector in zip(PROMPTS, pool(shards, PROMPTS), strict=True):
            np.testing.assert_allclose(vector, states(stock, prompt).mean(0), atol=1e-4)
            assert pool(shards, [prompt])[0].tobytes() == vector.tobytes()


def test_every_mode_then_a_dense_layer_after_an_instruction(tmp_path):
    stock = tiny_embedder("bert", tmp_path)
    describe_pooling(tmp_path, ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"], "Dense")
    dense = torch.nn.Linear(6 * 64, 10).requires_grad_(False)
    save_file(dense.state_dict(prefix="linear."), tmp_path / "2_Dense" / "model.safetensors")
    (tmp_path / "2_Dense" / "config.json").write_text(json.dumps({"in_features": 6 * 64, "out_features": 10}))
    with Shards(tmp_path) as shards:
        (vector,) = pool(shards, PROMPTS[:1], skip=5)
    rows, weights = states(stock, PROMPTS[0])[5:], torch.arange(6.0, 38)
    modes = [rows[0], rows.amax(0), rows.mean(0), rows.sum(0) / 32**0.5, weights @ rows / weights.sum(), rows[-1]]
    np.testing.assert_allclose(vector, dense(torch.cat(modes)).tanh(), atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3", "olmo2"], ids=["native", "paged"])
def test_a_decoder_without_a_head_gives_its_last_token_in_any_chunks(tmp_path, family):
    stock = tiny_embedder(family, tmp_path)
    describe_pooling(tmp_path, "lasttoken")
    with Shards(tmp_path, speculate=3) as shards:
        assert (shards.info.pooler.only, shards.info.pooler.whole_inputs, shards.info.max_drafts) == (True, False, 0)
        for prompt, vector in zip(PROMPTS, pool(shards, PROMPTS, chunk=13), strict=True):
            np.testing.assert_allclose(vector, states(stock, prompt)[-1], atol=1e-4)
        assert "only pools" in shards.generate([request([5, 6])])[0].error


def test_a_decoder_with_a_head_both_generates_and_embeds(tmp_path):
    stock = stock_model(tiny_checkpoint("llama", tmp_path))
    describe_pooling(tmp_path, "mean")
    with Shards(tmp_path, speculate=3) as shards:
        assert_like_stock(shards, stock)
        np.testing.assert_allclose(pool(shards, PROMPTS)[0], states(stock.model, PROMPTS[0]).mean(0), atol=1e-4)
        unspanned = request(PROMPTS[0], 0, pooling=pb.Pooling())
        assert "one span" in shards.generate([unspanned])[0].error


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "qwen2"])
def test_a_cross_encoder_gives_its_logit(tmp_path, family):
    stock = tiny_embedder(family, tmp_path, reranks=True)

    def types(prompt):
        return [int(family == "bert" and place > 6) for place in range(len(prompt))]

    with Shards(tmp_path) as shards, torch.no_grad():
        for prompt, vector in zip(PROMPTS, pool(shards, PROMPTS, types), strict=True):
            more = {"token_type_ids": torch.tensor([types(prompt)])} if family == "bert" else {}
            np.testing.assert_allclose(vector, stock(input_ids=torch.tensor([prompt]), **more).logits[0], atol=1e-4)


def triton_ops():
    return pytest.importorskip("tests.shard.ops.cuda_interpreter").interpreted_ops()


@pytest.mark.parametrize(
    ("make_ops", "ranks", "length"),
    [(cpu_ops, 2, 700), (reference_ops, 1, 90), pytest.param(triton_ops, 1, 70, marks=pytest.mark.long)],
)
def test_a_window_on_both_sides_on_every_back_end(tmp_path, make_ops, ranks, length):
    # The CPU kernels take 512 keys at a time, so the longest input has a run of keys that are all hidden.
    edit_config(tiny_checkpoint("gemma3_text", tmp_path), use_bidirectional_attention=True)
    describe_pooling(tmp_path, "mean")
    stock, prompts = stock_model(tmp_path).model, random_prompts(length, 3)
    with Shards(tmp_path, ranks, make_ops) as shards:
        assert shards.info.pooler.only
        for prompt in prompts:
            (vector,) = pool(shards, [prompt])
            np.testing.assert_allclose(vector, states(stock, prompt).mean(0), atol=1e-4)


def test_a_decoder_without_a_causal_mask_never_generates(tmp_path):
    with pytest.raises(LaunchError, match="gpt2 model attends in both directions"):
        Shards(edit_config(tiny_checkpoint("gpt2", tmp_path), is_causal=False))


def write_logit_score(path):
    kinds = {"": "Transformer", "1_LogitScore": "LogitScore"}
    listed = [{"path": folder, "type": f"sentence_transformers.models.{kind}"} for folder, kind in kinds.items()]
    (path / "modules.json").write_text(json.dumps(listed))
    (path / "sentence_bert_config.json").write_text(json.dumps({"transformer_task": "text-generation"}))
    (path / "1_LogitScore").mkdir()
    (path / "1_LogitScore" / "config.json").write_text(json.dumps({"true_token_id": 250, "false_token_id": 7}))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_logit_score_takes_its_rows_of_the_head_from_any_rank(tmp_path, quantize):
    write_logit_score(tiny_checkpoint("qwen3", tmp_path))
    with torch.no_grad():
        logits = stock_model(tmp_path)(torch.tensor(PROMPTS[:1])).logits[0, -1]
    with Shards(tmp_path, 2, quantize=quantize) as shards:
        (score,) = pool(shards, PROMPTS[:1], chunk=13)
    np.testing.assert_allclose(score, [logits[250] - logits[7]], rtol=0.05 if quantize else 1e-4)


def test_an_old_checkpoint_with_a_prefix_and_tensorflows_names(tmp_path):
    stock = tiny_embedder("bert", tmp_path)

    def respell(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_tensors(tmp_path, lambda tensors: {respell(name): tensor for name, tensor in tensors.items()})
    with Shards(edit_config(tmp_path, architectures=["BertForMaskedLM"])) as shards:
        np.testing.assert_allclose(pool(shards, PROMPTS)[0], states(stock, PROMPTS[0]).mean(0), atol=1e-4)


def test_what_would_be_computed_differently_is_refused(tmp_path):
    tiny_embedder("bert", tmp_path)
    describe_pooling(tmp_path, "mean", "LSTM")
    with pytest.raises(LaunchError, match="LSTM`, which is for models without attention"):
        Shards(tmp_path)
    describe_pooling(tmp_path, "median")
    with pytest.raises(LaunchError, match="pooling mode `median`"):
        Shards(tmp_path)
    describe_pooling(tmp_path, "mean")
    with pytest.raises(LaunchError, match="relative_key"):
        Shards(edit_config(tmp_path, position_embedding_type="relative_key"))
    with pytest.raises(LaunchError, match="sets `is_decoder`"):
        Shards(edit_config(tmp_path, is_decoder=True))
    with pytest.raises(LaunchError, match="must number its labels from 0 to 1"):
        Shards(
            edit_config(
                tmp_path,
                architectures=["BertForSequenceClassification"],
                is_decoder=False,
                id2label={1: "no", 2: "yes"},
            )
        )
