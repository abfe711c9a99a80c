"""GGUF's types and layouts, against the gguf package, transformers' loader and llama.cpp's converter."""

import copy
import logging

import gguf
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from shardline_common.gguf_files import KEPT_TYPES
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.directory import write_directory
from shardline_shard.ops.reference import dequantize
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import weight_format
from tests import llama_cpp
from tests.checkpoints import DECODER, DELTA_NET, NATIVE, edit_config, edit_tensors, stock_model, tiny_checkpoint
from tests.comparison import ask, assert_like_stock, random_prompts
from tests.gguf_files import WIDTH, random_blocks, write_llama, write_mixtral
from tests.harness import Shards, cpu_ops
from tests.server import launch
from tests.shard.models.test_gemma4_and_mistral3 import SHAPES
from tests.shard.weights.makers import assemble, gpt_oss_in_mxfp4
from tests.vision_families import vary_buffers

WIDENED_TYPES = ("Q4_1", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("Q5_1", "TQ2_0")))
DOWN, DOWN_SHAPE = "model.layers.0.mlp.down_proj", (WIDTH, 2 * WIDTH)


def directory_of(file):
    return write_directory([file], file.with_suffix(""))


def from_gguf(file):
    """transformers widens the file's weights."""
    return transformers.AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)


@torch.no_grad()
def prompt_logprobs(model, prompt):
    return model(torch.tensor([prompt])).logits[0].log_softmax(dim=1)[range(len(prompt) - 1), prompt[1:]]


@pytest.mark.parametrize("kind", [*KEPT_TYPES, *WIDENED_TYPES])
def test_a_type_stands_for_what_the_gguf_package_says_and_takes_the_memory_that_is_announced(kind, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        checkpoint = Checkpoint(directory_of(write_llama(tmp_path / "model.gguf", [kind])))
    reader, stored = weight_format(checkpoint.config, None), random_blocks(kind, DOWN_SHAPE, seed=8)
    expected = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))

    for rows, columns in [(slice(None), slice(None)), (slice(3, 40), slice(128, 384)), (slice(9), slice(7, 50))]:
        torch.testing.assert_close(dequantize(reader.read(checkpoint, DOWN, rows, columns)), expected[rows, columns])
    x = torch.randn(13, 2 * WIDTH, generator=torch.Generator().manual_seed(0))
    for dtype, error in [(torch.float32, 1e-5), (torch.bfloat16, 0.02)]:
        ops = cpu_ops(dtype)
        packed = ops.pack(reader.read(checkpoint, DOWN))
        assert (ops.linear(x, packed) - x @ expected.T).norm() < error * (x @ expected.T).norm()
    for rows in (1, 4):  # A row alone, a tile, and several tiles each decode in their own way.
        assert torch.equal(ops.linear(x[:rows], packed), ops.linear(x, packed)[:rows])

    if kind in KEPT_TYPES:
        assert packed.nbytes <= 1.13 * stored.nbytes
        assert "which are widened" not in caplog.text
    else:
        assert 8 * packed.nbytes <= 1.05 * 16 * expected.numel()
        assert f"{kind}, which are widened" in caplog.text


@pytest.mark.parametrize(
    "kinds", [pytest.param(("Q4_K", "Q6_K"), marks=pytest.mark.long), ("Q8_0", "Q4_0", "Q5_K", "Q2_K")]
)
def test_a_llama_of_mixed_types_answers_as_in_transformers(kinds, tmp_path):
    file = write_llama(tmp_path / "model.gguf", kinds)
    stock, directory = from_gguf(file), directory_of(file)
    for ranks in (1, 2):
        with Shards(directory, ranks) as shards:
            assert shards.info.quantization == "gguf"
            assert_like_stock(shards, stock)


def test_an_experts_gate_and_up_keep_their_different_types(tmp_path):
    file = write_mixtral(tmp_path / "model.gguf", ("IQ2_XS", "Q3_K", "Q4_K"))
    floats = directory_of(file)
    edit_config(floats, quantization_config=None)  # The gguf package then widens every matrix.
    with Shards(floats) as shards:
        (expected,) = ask(shards, random_prompts(20), 2, prefill=True)

    with Shards(write_directory([file], tmp_path / "kept"), ranks=2) as shards:
        (answer,) = ask(shards, random_prompts(20), 2, prefill=True)
        stacks = shards.engines[0].runner.model.blocks[0].mlp.experts.up.weight
    assert [stack.each[0].buffers["panels"].nbytes / (WIDTH * WIDTH / 8) for stack in stacks] == [2.5, 3.5]
    assert answer.prefill_logprobs == pytest.approx(expected.prefill_logprobs, abs=1e-3)


@pytest.mark.parametrize(
    ("matrices", "cause"),
    [
        ({"blk.0.ffn_up": None}, r"no tensor `model.layers.0.mlp.up_proj.weight`"),
        ({"blk.0.ffn_sideways": (32, 32)}, r"`blk.0.ffn_sideways.weight`, which is unknown"),
        ({"cls.output": (2, WIDTH)}, r"`cls.output.weight`, which is unknown"),
        ({"blk.0.rope_freqs": (32,)}, r"`blk.0.rope_freqs.weight`, which is unknown"),
        ({"blk.0.attn_q_norm": (64,)}, r"does not use: `model.layers.0.self_attn.q_norm.weight`"),
        ({"blk.0.post_attention_norm": (WIDTH,)}, r"both `blk.0.post_attention_norm.weight` and `blk.0.ffn_norm"),
        ({"blk.0.attn_k": (32, WIDTH)}, r"has 32 rows, and its metadata implies 128"),
        ({"blk.0.ffn_down": (WIDTH, WIDTH)}, r"has shape \[256, 256\], but the model's config implies \[256, 512\]"),
        ({"blk.0.ffn_up_exps": (32,)}, r"`blk.0.ffn_up_exps.weight` .* no stack of experts"),
    ],
)
def test_tensors_that_do_not_fit_the_metadata_are_refused_by_name(matrices, cause, tmp_path):
    with pytest.raises(LaunchError, match=cause):
        Shards(directory_of(write_llama(tmp_path / "model.gguf", matrices=matrices)))


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "original_max_position_embeddings": 16}
MINISTRAL = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
AS_PUBLISHED = {"query_pre_attn_scalar": 32}
DELTA = {"linear_value_head_dim": 32, "linear_num_value_heads": 6}
LAYOUTS = {  # Each has only what a GGUF file can say.
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "head_dim": 32}),
    "mixtral": ("mixtral", {}),
    "ministral3": ("ministral3", DECODER | {"head_dim": 16, "rope_parameters": MINISTRAL}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", NATIVE["qwen3_5_moe_text"] | DELTA),
    "gemma2": ("gemma2", AS_PUBLISHED),
    "gemma3": ("gemma3_text", AS_PUBLISHED | {"num_hidden_layers": 6, "layer_types": None}),
    "gemma4": SHAPES["dense"],
    "gemma4-moe": SHAPES["experts"],
    "gemma4-e": SHAPES["small"],
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0}),
}
READ_BY_LLAMA_CPP = ["ct-fp8-block", "ct-nvfp4", "fp8", "modelopt-fp8", "modelopt-nvfp4"]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    home = tmp_path_factory.mktemp("layouts")
    for name, (model_type, config) in LAYOUTS.items():
        edit_tensors(tiny_checkpoint(model_type, home / name, **copy.deepcopy(config)), vary_buffers)
    gpt_oss_in_mxfp4(home / "mxfp4", swiglu_limit=7.0)
    for variant in READ_BY_LLAMA_CPP:
        assemble(variant, home / variant)
        edit_config(home / variant, architectures=["LlamaForCausalLM"])
        # Its blocks of NVFP4 have 64 inputs, and this matrix has 96.
        edit_tensors(home / variant, lambda tensors: {name: t for name, t in tensors.items() if DOWN not in name})
    llama_cpp.convert_tiny(list(home.iterdir()), "F32", "Q8_0")
    return home


@pytest.mark.long
@pytest.mark.parametrize("name", LAYOUTS)
def test_what_llama_cpp_converts_answers_as_its_checkpoint_does(converted, name):
    stock, (prompt,) = stock_model(converted / name), random_prompts(40)
    with Shards(directory_of(converted / name / "F32.gguf")) as shards:
        assert_like_stock(shards, stock)
    with Shards(directory_of(converted / name / "Q8_0.gguf"), ranks=2) as shards:
        (answer,) = ask(shards, [prompt], 1, prefill=True)
    assert 0 < (torch.tensor(answer.prefill_logprobs) - prompt_logprobs(stock, prompt)).abs().median() < 0.1


@pytest.mark.long
def test_gpt_oss_keeps_its_mxfp4_through_llama_cpp(converted):
    directory = directory_of(converted / "mxfp4" / "F32.gguf")
    assert "model.layers.0.mlp.experts.0.down_proj.blocks_MXFP4" in Checkpoint(directory)
    with Shards(directory, ranks=2) as shards:
        assert_like_stock(shards, stock_model(converted / "mxfp4" / "unpacked"))


@pytest.mark.long
@pytest.mark.parametrize("variant", READ_BY_LLAMA_CPP)
def test_llama_cpp_reads_the_same_numbers_from_a_quantized_checkpoint(converted, variant):
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(converted / variant / "F32.gguf").tensors}
    matrix, scale = tensors["blk.0.ffn_up.weight"], tensors.get("blk.0.ffn_up.scale")
    expected = gguf.dequantize(matrix.data, matrix.tensor_type) * (1 if scale is None else scale.data)

    checkpoint = Checkpoint(converted / variant)
    found = weight_format(checkpoint.config, None).floats(checkpoint, "model.layers.0.mlp.up_proj")
    torch.testing.assert_close(found, torch.from_numpy(expected))


@pytest.mark.long
def test_smollm2_as_llama_cpp_quantizes_it_is_served_with_the_logprobs_of_transformers():
    model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    file = llama_cpp.quantized(model_id, "Q4_K_M")
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot_download(model_id, allow_patterns=["*.json"]))
    messages = [{"role": "user", "content": "In 1889, which city got a 300 m tower? Réponds ☺"}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    with launch(file, "--dtype", "float32", "--max-batch-total-tokens", 512, "--max-total-tokens", 512) as server:
        details = server.generate(text, max_new_tokens=8, decoder_input_details=True)["details"]
        chat = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "temperature": 0})

    tokens = details["prefill"] + details["tokens"]
    ids = [token["id"] for token in tokens]
    assert ids[: len(details["prefill"])] == tokenizer(text).input_ids
    expected = prompt_logprobs(from_gguf(file), ids)
    assert [token["logprob"] for token in tokens[1:]] == pytest.approx(expected.tolist(), abs=2e-3)
    assert chat["choices"][0]["message"]["content"] == tokenizer.decode(ids[-8:], skip_special_tokens=True)
