"""Quantized weights, against checkpoints that each format's makers packed and unpacked."""

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.interface import Weight
from shardline_shard.ops.reference import dequantize
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import concatenate, weight_format
from tests.checkpoints import copied_checkpoint, edit_tensors, stock_model
from tests.comparison import assert_like_stock
from tests.harness import Shards, cpu_ops, reference_ops, request
from tests.shard.weights.makers import VARIANTS, assemble

DOWN = "model.layers.0.mlp.down_proj"


def score(path, prompt, **options):
    with Shards(path, **options) as shards:
        return shards.generate([request(prompt, 1, prefill=True)])[0].prefill_logprobs


def matrix_of(weight, inputs):
    ops = reference_ops()
    return ops.linear(torch.eye(inputs), ops.pack(weight)).T


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.long)])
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
            if "fp4" not in variant or columns == slice(0, 32):  # a block of 4-bit floats that is cut is widened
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
    path = copied_checkpoint(family, tmp_path)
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


@pytest.mark.parametrize(("kind", "bits", "error"), [("int4", 4.6, 0.085), ("fp8", 8.1, 0.03)])
def test_rounding_on_load_has_its_size_and_error_and_is_the_same_for_any_slice(kind, bits, error):
    matrix = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 1, 64)[:, None]
    matrix[5], matrix[6] = 0, 0.25
    rounding = weight_format({}, kind)
    whole = dequantize(rounding.convert(matrix))

    assert ((whole - matrix).norm(dim=1) <= error * matrix.norm(dim=1)).all()
    assert 8 * cpu_ops().pack(rounding.convert(matrix)).nbytes <= bits * matrix.numel()
    assert torch.equal(dequantize(rounding.convert(matrix, slice(7, 60), slice(96, 512))), whole[7:60, 96:512])


def test_int4_is_most_exact_on_small_columns_since_their_inputs_are_large():
    generator, sizes = torch.Generator().manual_seed(0), torch.ones(512)
    sizes[::16] = 0.1
    matrix = torch.randn(256, 512, generator=generator) * sizes

    errors = dequantize(weight_format({}, "int4").convert(matrix)) - matrix

    assert errors[:, sizes < 1].std() < 0.6 * errors[:, sizes == 1].std()


def test_int4_fits_blocks_that_lie_far_from_zero():
    matrix = torch.tensor([[1.0], [-1.0]]) + 0.02 * torch.randn(2, 256, generator=torch.Generator().manual_seed(0))

    assert (dequantize(weight_format({}, "int4").convert(matrix)) - matrix).abs().max() < 0.06


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", "fp8"),
        ("mixtral", "int4"),
        pytest.param("gpt2", "int4", marks=pytest.mark.long),
        pytest.param("mixtral", "fp8", marks=pytest.mark.long),
    ],
)
def test_a_model_rounded_on_load_answers_as_transformers_does_with_the_rounded_weights(family, kind, tmp_path):
    model, rounding = stock_model(copied_checkpoint(family, tmp_path)).requires_grad_(False), weight_format({}, kind)
    for name, matrices in model.named_parameters():
        if matrices.ndim > 1 and not name.endswith((".gate.weight", "wpe.weight")):
            own = rounding if "layers." in name or ".h." in name else rounding.for_vocabulary()
            rows = matrices.T if ".c_" in name else matrices.flatten(0, -2)
            experts = len(matrices) if matrices.ndim == 3 else 1
            for matrix in rows.chunk(2 * experts if "gate_up" in name else experts):  # as the checkpoint has them
                matrix.copy_(dequantize(own.convert(matrix)))

    with Shards(tmp_path, 2, quantize=kind) as shards:
        assert shards.info.quantization == kind
        assert_like_stock(shards, model)


@pytest.mark.parametrize(
    ("variant", "leaf"),
    [("modelopt-nvfp4", "weight_scale"), ("modelopt-nvfp4", "weight_scale_2"), ("ct-nvfp4", "weight_global_scale")],
)
def test_a_matrix_that_lacks_a_scale_is_refused_by_name(variant, leaf, tmp_path):
    assemble(variant, tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if name != f"{DOWN}.{leaf}"})

    with pytest.raises(LaunchError, match=DOWN):
        Shards(tmp_path)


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
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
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
