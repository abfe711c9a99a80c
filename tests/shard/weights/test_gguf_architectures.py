"""Tiny random checkpoints as llama.cpp converts them, against llama.cpp's server and against transformers."""

import copy
import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardline_launcher.prepare.gguf.source import open_model
from tests import llama_cpp
from tests.checkpoints import (
    LATENT,
    ROUTED,
    VOCAB_SIZE,
    YARN,
    edit_config,
    edit_tensors,
    randomize,
    stock_model,
    tiny_checkpoint,
    write_tokenizer,
)
from tests.comparison import ask, assert_like_stock, random_prompts
from tests.embedders import describe_pooling, tiny_embedder
from tests.gguf_files import rewritten
from tests.harness import Shards, request
from tests.shard.models import test_deepseek_v4 as v4
from tests.shard.models.test_pooling import pool
from tests.shard.speculation.test_prediction_heads import stock_head
from tests.speculators import add_prediction_head, record_drafts

pytestmark = pytest.mark.long

Q8_0 = gguf.GGMLQuantizationType.Q8_0
SCALED = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
SIGMOID = {"scoring_func": "sigmoid"}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "moe_latent_size": 32, "rms_norm_eps": 1e-5}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1, 1.5, 2, 2, 3, 4], "long_factor": [2, 3, 5, 8, 13, 21]}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MODELS = {  # Each has only what a GGUF file can say.
    "qwen3next": ("qwen3_next", TWO_LAYERS | {"mlp_only_layers": [], "linear_value_head_dim": 16}),
    "glm4moe": ("glm4_moe", {"num_nextn_predict_layers": 1}),
    "deepseek2": ("deepseek_v3", SCALED | SIGMOID),
    "glm4.7-flash": ("glm4_moe_lite", LATENT | ROUTED | SIGMOID | {"first_k_dense_replace": 1}),
    "mistral4": ("mistral4", LATENT | ROUTED | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0}}),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "lfm2moe": ("lfm2_moe", {}),
    "phi": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 512}),
    "nemotron_h": ("nemotron_h", MAMBA | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]}),
    "nemotron_h_moe": ("nemotron_h", MAMBA | {"layers_block_type": ["linear_attention", "moe", "full_attention"]}),
    "gpt2": ("gpt2", {"n_ctx": 1024}),
    "bloom": ("bloom", {}),
    "t5": ("t5", {"relative_attention_max_distance": 128}),
    "deepseek32": ("deepseek_v32", SCALED | SIGMOID),
    "glm-dsa": ("glm_moe_dsa", SIGMOID),
    "deepseek4": ("deepseek_v4", {"compress_rates": None, "mlp_layer_types": ["hash_moe", "moe", "moe"]}),
    "qwen4exp": ("qwen4_exp_text", {"linear_value_head_dim": 32, "ple_embed_dim": 128}),
}
HEADS = {"qwen3next": "apart", "glm4moe": "inside"}
IN_LLAMA_SERVER = ("qwen3next", "glm4moe", "deepseek2", "lfm2", "lfm2moe", "phi", "nemotron_h", "nemotron_h_moe")
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 12, "use_bidirectional_attention": True}


def as_published(name, path):
    """Undo what transformers changes in a checkpoint that it saves, where the converter expects the original."""
    config, options = json.loads((path / "config.json").read_text()), {}
    if name.startswith("nemotron"):
        letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
        pattern = "".join(letters[kind] for kind in config["layers_block_type"])
        of_experts = [key for key in config if re.search("expert|moe|group$", key) and "E" not in pattern]
        edit_config(
            path, "layers_block_type", *of_experts, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern)
        )
        options["as_written"] = True
    elif name == "qwen3next":
        edit_config(path, full_attention_interval=2)
        options["as_written"] = True
    elif name == "qwen4exp":
        edit_config(path, layer_types=[kind.replace("indexed", "full") for kind in config["layer_types"]])
        options["as_written"] = True
    elif name == "mistral4":
        options["architecture"] = "Mistral3ForConditionalGeneration"
    elif name == "deepseek4":
        publish_deepseek_v4(path)
        options["as_written"] = True
    llama_cpp.conversion_options(path, head=HEADS.get(name), **options)


def publish_deepseek_v4(path):
    """Its experts must be in fp4, so the original's become what those stand for."""
    stored, exact = {}, {}
    for name, tensor in load_file(path / "model.safetensors").items():
        own = v4.published_name(name)
        stored[own] = exact[name] = tensor
        if re.search(v4.FP4, own):
            stored[own], scales, exact[name] = v4.as_fp4(tensor)
            stored[own.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    edit_tensors(path, lambda _: stored)
    edit_tensors(path / "original", lambda _: exact)
    edit_config(
        path,
        "rope_parameters",
        compress_ratios=[128, 0, 4, 0],
        num_hash_layers=1,
        qk_rope_head_dim=8,
        rope_scaling={"type": "yarn", "factor": YARN["factor"], "original_max_position_embeddings": 16},
    )


def write_mistral4(model_type, path, **settings):
    """No auto class builds its text model alone."""
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCAB_SIZE, **settings)
    model = transformers.Mistral4ForCausalLM(config)
    randomize(model, seed=0)
    model.save_pretrained(path)
    write_tokenizer(path)


def write_embedding_gemma(path):
    tiny_embedder("gemma3_text", path, num_hidden_layers=6, **GEMMA)
    describe_pooling(path, "mean", "Dense", "Dense", "Normalize")
    for folder, (inputs, outputs) in {"2_Dense": (64, 96), "3_Dense": (96, 64)}.items():
        save_file({"linear.weight": torch.randn(outputs, inputs) / 8}, path / folder / "model.safetensors")
        (path / folder / "config.json").write_text(json.dumps({"in_features": inputs, "out_features": outputs}))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    home = tmp_path_factory.mktemp("architectures")
    torch.manual_seed(0)
    for name, (model_type, config) in MODELS.items():
        path = home / name
        write = write_mistral4 if name == "mistral4" else tiny_checkpoint
        write(model_type, path, **copy.deepcopy(config))
        if name in HEADS:
            add_prediction_head(path, like=1)
        shutil.copytree(path, home / "original")
        (home / "original").rename(path / "original")
        as_published(name, path)
    tiny_embedder("bert", home / "bert", num_key_value_heads=None, num_labels=2)
    describe_pooling(home / "bert", "cls")
    tiny_embedder("roberta", home / "roberta", reranks=True, num_key_value_heads=None, type_vocab_size=1)
    write_embedding_gemma(home / "gemma-embedding")
    # The converter keeps Qwen4's names for an indexer once it has used them, so DeepSeek and GLM must come before.
    llama_cpp.convert_tiny(sorted(home.iterdir()), "F32")
    return home


def prepared(file):
    return open_model(str(file), None, file.with_suffix(""), code=False, online=False).path


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_its_checkpoint_does(converted, name):
    load = transformers.Mistral4ForCausalLM.from_pretrained if name == "mistral4" else stock_model
    with Shards(prepared(converted / name / "F32.gguf")) as shards:
        assert_like_stock(shards, load(converted / name / "original"), lengths=(37,))


@pytest.mark.parametrize("name", IN_LLAMA_SERVER)
def test_a_model_has_the_logprobs_of_llama_cpp(converted, name):
    file, prompts = converted / name / "F32.gguf", random_prompts(40, 7)
    with Shards(prepared(file)) as shards:
        answers = ask(shards, prompts, 1, top_n=5)
    for answer, expected in zip(answers, llama_cpp.top_logprobs(file, prompts), strict=True):
        assert dict(answer.top[0]) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("name", ["qwen3next", "deepseek2", "nemotron_h_moe", "gpt2", "bloom", "qwen4exp"])
def test_a_quantized_model_on_two_shards_answers_as_its_widened_weights_do(converted, name, tmp_path):
    """Of the models whose quantized tensors are cut, joined, transposed or mapped."""

    def quantize(name, data):
        if data.ndim < 2 or data.shape[-1] % 32:
            return name, data, None
        return name, gguf.quantize(data, Q8_0), Q8_0

    def widen(name, data):
        return name, gguf.dequantize(data, Q8_0) if data.dtype == np.uint8 else data, None

    file = rewritten(converted / name / "F32.gguf", tmp_path / "kept.gguf", quantize)
    floats = rewritten(file, tmp_path / "widened.gguf", widen)
    with Shards(prepared(file), ranks=2) as kept, Shards(prepared(floats)) as widened:
        found, expected = (ask(shards, random_prompts(20), 1, prefill=True)[0] for shards in (kept, widened))
    assert found.prefill_logprobs == pytest.approx(expected.prefill_logprobs, abs=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_a_prediction_head_drafts_as_its_checkpoints_does(converted, name, monkeypatch):
    drafted = record_drafts(monkeypatch)
    with Shards(prepared(converted / name / "F32.gguf"), speculate=2) as shards:
        assert shards.info.speculator == "mtp"
        shards.generate([request(prompt, 4) for prompt in random_prompts(21)])

    guesses = stock_head(converted / name / "original")
    assert len(drafted) > 1
    for tokens, drafts in drafted:
        assert drafts == guesses(tokens, len(drafts))


@torch.no_grad()
def test_encoders_give_the_vectors_and_scores_of_their_checkpoints(converted):
    (prompt,) = random_prompts(37)

    def ours(name):
        with Shards(prepared(converted / name / "F32.gguf")) as shards:
            return torch.tensor(pool(shards, [prompt])[0])

    def theirs(name, auto=transformers.AutoModel):
        return auto.from_pretrained(converted / name)(torch.tensor([prompt]))[0][0]

    def same_direction(found, expected):
        torch.testing.assert_close(found / found.norm(), expected / expected.norm(), atol=1e-4, rtol=0)

    same_direction(ours("bert"), theirs("bert")[0])
    score = theirs("roberta", transformers.AutoModelForSequenceClassification)
    torch.testing.assert_close(ours("roberta"), score, atol=1e-4, rtol=0)
    vector = theirs("gemma-embedding").mean(dim=0)
    for folder in ("2_Dense", "3_Dense"):
        vector = load_file(converted / "gemma-embedding" / folder / "model.safetensors")["linear.weight"] @ vector
    same_direction(ours("gemma-embedding"), vector)
