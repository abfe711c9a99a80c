"""Quantized weights, against checkpoints that each format's makers packed and unpacked."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.interface import Weight
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import concatenate, weight_format
from tests.checkpoints import stock_model, tiny_checkpoint, write_tokenizer
from tests.harness import Shards, cpu_ops, reference_ops, request

FIXTURES = Path(__file__).parent / "quantized"
VARIANTS = sorted(file.stem for file in FIXTURES.glob("*.safetensors") if file.stem != "shared")
DOWN = "model.layers.0.mlp.down_proj"


def assemble(variant, directory):
    """Write a variant's checkpoint, and return its prompt and the logprobs that its makers' weights give."""
    tensors, config = {}, {}
    for name in ("shared", variant):
        with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
            config |= json.loads(file.metadata()["config"])
        tensors |= load_file(FIXTURES / f"{name}.safetensors")
    prompt, expected = tensors.pop("prompt"), tensors.pop("expected")
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    write_tokenizer(directory)
    return prompt.tolist(), expected.tolist()


def score(path, prompt, **options):
    with Shards(path, **options) as shards:
        return shards.generate([request(prompt, 1, prefill=True)])[0].prefill_logprobs


def matrix_of(weight, inputs):
    ops = reference_ops()
    return ops.linear(torch.eye(inputs), ops.pack(weight)).T


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_are_those_of_the_makers_weights(variant, ranks, tmp_path):
    prompt, expected = assemble(variant, tmp_path)

    assert score(tmp_path, prompt, ranks=ranks, make_ops=reference_ops) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cpu_kernels_take_every_format_sharded(variant, tmp_path):
    prompt, expected = assemble(variant, tmp_path)

    # The kernels may round the activations of an integer product too.
    assert score(tmp_path, prompt, ranks=2, make_ops=cpu_ops) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_slice_stays_quantized_and_stands_for_the_same_numbers(variant, tmp_path):
    assemble(variant, tmp_path)
    checkpoint = Checkpoint(tmp_path)
    reader = weight_format(checkpoint.config, None)
    whole = matrix_of(reader.read(checkpoint, DOWN), 96)

    for rows in (slice(5, 22), torch.tensor([40, 3, 4, 63])):
        for columns in (slice(0, 32), slice(16, 96), slice(7, 50), slice(33, 41), slice(95, 96)):
            weight = reader.read(checkpoint, DOWN, rows, columns)
            assert weight.values.dtype == torch.uint8 if "int4" in variant else weight.values.element_size() == 1
            assert torch.equal(matrix_of(weight, columns.stop - columns.start), whole[rows][:, columns])


def test_joined_matrices_keep_their_own_groups_zeros_and_biases():
    values = torch.randint(-100, 100, (2, 3, 32), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    first = Weight(values[0], bias=torch.ones(3), scales=torch.full((3, 1), 0.5))
    second = Weight(values[1], scales=torch.arange(6.0).view(3, 2), zeros=torch.full((3, 2), 2.0))

    assert torch.equal(
        matrix_of(concatenate([first, second]), 32), torch.cat([matrix_of(first, 32), matrix_of(second, 32)])
    )
    with pytest.raises(LaunchError, match="different types"):
        concatenate([first, Weight(torch.zeros(3, 32))])


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
def test_int8_on_load_rounds_each_row_the_same_on_any_shard_count(family, tmp_path):
    path = tiny_checkpoint(family, tmp_path)
    prompt = list(range(3, 60))
    model = stock_model(path).requires_grad_(False)
    for name, matrix in model.named_parameters():
        if matrix.ndim > 1 and not name.endswith((".gate.weight", "wpe.weight")):
            scales = matrix.abs().amax(dim=0 if ".c_" in name else -1, keepdim=True) / 127
            matrix.copy_((matrix / scales).round() * scales)
    ids = torch.tensor([prompt])
    expected = model(ids).logits[0, :-1].log_softmax(dim=1).gather(1, ids[0, 1:, None])[:, 0].tolist()

    assert score(path, prompt, make_ops=reference_ops) != pytest.approx(expected, abs=1e-3)
    for ranks in (1, 2):
        assert score(path, prompt, ranks=ranks, make_ops=reference_ops, quantize="int8") == pytest.approx(
            expected, abs=1e-3
        )


def test_a_row_of_zeros_survives_int8():
    weight = weight_format({}, "int8").convert(torch.tensor([[0.0, 0.0], [1.0, -0.5]]))

    assert matrix_of(weight, 2).flatten().tolist() == pytest.approx([0, 0, 1, -0.5], abs=0.005)


def compressed(weights, **config):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | config


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*--quantize int8"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemm layout only"),
        (compressed({"num_bits": 2}), "int2"),
        (compressed({"num_bits": 4, "type": "float"}, format="nvfp4-pack-quantized"), "nvfp4"),
        (compressed({"num_bits": 4}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed({"num_bits": 4}, transform_config={"config_groups": {"u": {}}}), "transforms"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(section, cause):
    with pytest.raises(LaunchError, match=cause):
        weight_format({"quantization_config": section}, None)


def test_a_checkpoint_is_not_quantized_twice():
    with pytest.raises(LaunchError, match="already quantized with awq"):
        weight_format({"quantization_config": {"quant_method": "awq"}}, "int8")


@pytest.mark.parametrize("variant", ["awq", "ct-fp8-tensor", "ct-int4-asymmetric"])
def test_quantized_tensors_without_their_config_are_refused(variant, tmp_path):
    assemble(variant, tmp_path)

    with pytest.raises(LaunchError, match="no quantization_config"):
        weight_format({}, None).read(Checkpoint(tmp_path), DOWN)
