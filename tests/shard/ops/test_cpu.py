"""The CPU kernels against the reference, on every instruction set that this machine runs."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.cpu.native import Type
from shardline_shard.ops.interface import Activation, Heads, Layout, Rotation, Scores, Weight
from shardline_shard.ops.reference import FUNCTIONS, ReferenceOps, dequantize
from tests.shard.ops import cases
from tests.shard.ops.cases import BF16_AS_INTEGERS, ints
from tests.shard.ops.checks import Inputs, check_adjusting
from tests.shard.ops.fixtures import *  # noqa: F403
from tests.shard.ops.sweeps import sweep_instruction_sets

reference = ReferenceOps(torch.device("cpu"), torch.float32)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def close(actual, expected, tolerance=2e-5):
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(instruction_set, dtype):
    ops = CpuOps(dtype, 2, instruction_set)
    for rows, outputs, inputs in [(1, 64, 64), (0, 8, 8), (5, 1, 7), (13, 101, 333), (70, 96, 960)]:
        weight = cases.weight("plain", outputs, inputs)
        weight = replace(weight, values=weight.values.to(dtype))
        x = torch.randn(rows, inputs + 3).bfloat16().float()[:, 1:-2]  # only integer products round these
        tolerance = 2e-3 if instruction_set in BF16_AS_INTEGERS and dtype == torch.bfloat16 else 2e-5
        close(ops.linear(x, ops.pack(weight)), reference.linear(x, reference.pack(weight)), tolerance)


@pytest.mark.parametrize("outliers", [1, 1000])
def test_bfloat16_products_err_less_than_rounding_the_activations_would(instruction_set, outliers):
    ops, values, x = CpuOps(torch.bfloat16, 2, instruction_set), torch.randn(200, 960).bfloat16(), torch.randn(20, 960)
    x[:, ::300] *= outliers
    exact = x.double() @ values.double().T

    error = (ops.linear(x, ops.pack(Weight(values))) - exact).norm()

    rounding = (x.bfloat16().double() @ values.double().T - exact).norm()
    assert error < rounding * (1.01 if instruction_set.endswith("_bf16") else 0.2)


@pytest.mark.parametrize("kind", ["plain", "int8"])
def test_the_largest_sums_do_not_overflow_and_a_nan_is_kept(instruction_set, kind):
    ops, signs = CpuOps(torch.bfloat16, 1, instruction_set), torch.tensor([[1.0], [-1.0]]).expand(2, 512)
    plain, int8 = Weight((signs * 255).bfloat16()), Weight((signs * 127).to(torch.int8), scales=torch.ones(2, 1))
    weight, x = plain if kind == "plain" else int8, torch.full((2, 512), 255.0)
    x[1, 70] = torch.nan

    out = ops.linear(x, ops.pack(weight))

    close(out[0], 255 * weight.values.float().sum(1), 1e-3 if kind == "plain" else 2e-2)
    assert out[1].isnan().all()


def test_no_signs_or_sizes_of_activations_overflow_the_sums_of_byte_products(instruction_set):
    ops = CpuOps(torch.bfloat16, 1, instruction_set)
    x = (1 + torch.rand(400, 32) / 8) * (torch.rand(400, 32) < torch.rand(400, 1))
    x[200:] *= torch.randn(200, 32).sign()
    x[:31] = torch.eye(32)[1:] + torch.eye(32)[:-1]  # two neighbours, and nothing else
    largest = torch.where(torch.cat([x, -x]) > 0, 127, -128).to(torch.int8)  # each row of x meets its worst weights

    out = ops.linear(x, ops.pack(Weight(largest, scales=torch.ones(800, 1))))

    rounding = 128 * 32 * 1.125 / 62  # every activation is off by half a step, and the largest has 31 steps at least
    assert_close(out, x @ largest.float().T, atol=rounding, rtol=0)


@pytest.mark.parametrize("kind", cases.QUANTIZED)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)])
@sweep_instruction_sets
def test_quantized_linear_and_embed(instruction_set, kind, dtype, tolerance):
    ops = CpuOps(dtype, 2, instruction_set)
    for rows, outputs, inputs in [(1, 32, 32), (29, 75, 288)]:
        weight, x = cases.weight(kind, outputs, inputs), torch.randn(rows, inputs)
        packed = ops.pack(weight)
        close(ops.linear(x, packed), reference.linear(x, weight), tolerance)
        if weight.order is None:
            close(ops.embed(ints(range(outputs)), packed), dequantize(weight))


def test_an_outlier_coarsens_only_its_neighbours(instruction_set):
    ops, weight, x = CpuOps(torch.bfloat16, 1, instruction_set), cases.weight("int8", 64, 512), torch.randn(2, 512)
    weight.values[:, :64], x[:, 0] = 0, 1e4
    close(ops.linear(x, ops.pack(weight)), reference.linear(x, weight), 4e-2)


def test_twelve_bits_lose_nothing(instruction_set):
    ops, values = CpuOps(torch.bfloat16, 2, instruction_set), torch.randn(70, 1001)
    values *= 2.0 ** torch.randint(-30, 30, (70, 1))
    values[3], values[5, 7], values[6, 1000], values[7, 0] = 0, 0, 1e-30, -1e-25
    values[8, :6] = values[8].abs().max().log2().floor().exp2() * torch.tensor([1, -1, 1, -1, 1.01, -1.01]) / 2**15
    values = values.bfloat16()
    packed = ops.pack(Weight(values))

    assert packed.type is Type.BF12
    assert packed.nbytes < 0.76 * 96 * 1024 * 2
    assert torch.equal(ops.embed(ints(range(70)), packed), values.float())
    errors = (ops.linear(torch.eye(1001), packed).T - values).abs() / values.abs().amax(dim=1, keepdim=True)
    assert errors[8:].max() <= (2**-15 * 1.01 if instruction_set in BF16_AS_INTEGERS else 0)


def test_a_weight_that_dwarfs_its_row_does_not_coarsen_the_others(instruction_set):
    ops, values = CpuOps(torch.bfloat16, 1, instruction_set), torch.randn(64, 1024).bfloat16()
    values[0, 0], x = 1000, torch.randn(3, 1024).bfloat16().float()
    x[:, 0] = 0
    close(ops.linear(x, ops.pack(Weight(values))), x @ values.float().T, 1e-4)


@pytest.mark.parametrize("spoiler", [0.0, torch.inf])
def test_weights_that_do_not_fit_twelve_bits_keep_sixteen(instruction_set, spoiler):
    ops, values = CpuOps(torch.bfloat16, 2, instruction_set), torch.randn(40, 64).bfloat16()
    values[0, ::2] = spoiler
    packed, x = ops.pack(Weight(values)), torch.randn(50, 64).bfloat16().float()

    assert packed.type is Type.BF16
    assert torch.equal(ops.embed(ints(range(40)), packed), values.float())
    close(ops.linear(x, packed)[:, 1:], x @ values[1:].float().T)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_activation_alone_and_fused(instruction_set, function, gated):
    ops, activation = CpuOps(torch.float32, 2, instruction_set), Activation(function, gated)
    x = torch.randn(9, 74) * torch.tensor([1e-3, 0.1, 1, 2, 4, 10, 100, 1e3, 1e6])[:, None]
    close(ops.activate(x, activation), reference.activate(x, activation), 1e-4)
    for outputs in (128, 74):
        packed = ops.pack(cases.weight("plain", outputs, 74))
        assert torch.equal(ops.linear(x, packed, activation), ops.activate(ops.linear(x, packed), activation))


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_scales_adds_and_gives_zeros_outside(instruction_set, dtype):
    ops, weight = CpuOps(dtype, 2, instruction_set), Weight(torch.randn(45, 21).to(dtype))
    ids, add = ints([44, -1, 0, 45, 17]), torch.randn(5, 21)
    close(ops.embed(ids, ops.pack(weight), 3.0, add), reference.embed(ids, weight, 3.0, add))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [5, 64, 963])
def test_norms(instruction_set, centered, width):
    ops, norm = CpuOps(torch.float32, 2, instruction_set), cases.norm(width, centered)
    x, residual = (torch.randn(30, 2 * width) + 1).chunk(2, dim=1)
    close(ops.norm(x, norm), reference.norm(x, norm))
    close(ops.add_norm(x, residual, norm), reference.add_norm(x, residual, norm))


@pytest.mark.parametrize("dtype", DTYPES)
def test_lora(instruction_set, dtype):
    ops, bank = CpuOps(dtype, 2, instruction_set), cases.lora_bank([0, 16, 3, 21], 150, 77, dtype)
    slots, x, out = ints([1, 0, 2, 2, 3, *[1] * 7, 0, 3]), torch.randn(14, 77).bfloat16().float(), torch.randn(14, 160)
    expected = out.clone()
    ops.add_lora(out[:, 4:154], x, bank, slots)
    reference.add_lora(expected[:, 4:154], x, bank, slots)
    close(out, expected)


@pytest.mark.parametrize("kind", cases.ATTENTION)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2), (torch.float16, 1e-3)])
@sweep_instruction_sets
def test_attention(instruction_set, kind, dtype, tolerance):
    case, steps = cases.attention(kind, [1, 35, 530]), [[0, 17, 515], [1, 17, 14], [0, 0, 1], [0, 1, 0]]
    close(case.run(CpuOps(dtype, 2, instruction_set), dtype, steps), case.run(reference, dtype, steps), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(instruction_set, dtype):
    if dtype == torch.bfloat16 and instruction_set in BF16_AS_INTEGERS:
        pytest.skip("it holds int16 levels")
    ops, heads, zero = CpuOps(torch.float32, 1, instruction_set), Heads(1, 1, 2048), ints([0])
    values = torch.randn(1, 2048) * 2.0 ** torch.randint(-28, 20, (1, 2048))
    cache = ops.allocate_cache(1, heads, dtype)
    queries = ops.rotate_and_store(torch.cat([torch.zeros(1, 4096), values], 1), zero, zero, heads, Rotation(), cache)

    # With one key, attention returns its value.
    out = ops.attend(queries, heads, Scores(1.0), Layout(ints([0, 1]), ints([1]), zero, zero, 1), cache)

    limit = torch.finfo(dtype).max
    assert torch.equal(out, values.clamp(-limit, limit).to(dtype).float())


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0, "top_k": 3},
        {"temperature": 0.7},
        {"temperature": 1e-38, "top_p": 0.9},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 10**6},
        {"top_p": 0.95},
        {"top_p": 1e-30},
        {"min_p": 0.05},
        {"min_p": 1.0},
        {"typical_p": 0.6},
        {"temperature": 1.3, "top_k": 900, "top_p": 0.9, "typical_p": 0.9},
    ],
    ids=str,
)
@pytest.mark.parametrize("masked", [False, True])
@sweep_instruction_sets
def test_sample(instruction_set, settings, masked):
    logits = torch.randn(12, 3001) * torch.tensor([0.0, 0.01, 1, 3, 3, 10] * 2)[:, None]
    logits[6:] = logits[6:].round()  # ties
    choice = cases.choice(12, **settings)
    if masked:
        choice = replace(choice, allowed=torch.randint(-(2**31), 2**31, (12, 94), dtype=torch.int32))
    expected = logits.clone()

    assert torch.equal(
        CpuOps(torch.float32, 2, instruction_set).sample(logits, choice), reference.sample(expected, choice)
    )
    assert torch.equal(logits.isinf(), expected.isinf())
    close(logits.softmax(dim=1), expected.softmax(dim=1))


def test_adjust(instruction_set):
    (logits,), (expected,) = (
        check_adjusting(Inputs(ops, 0), 3001) for ops in (CpuOps(torch.float32, 2, instruction_set), reference)
    )
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("top_n", [0, 1, 20])
def test_score(instruction_set, top_n):
    logits, ids = (torch.randn(4, 1003) * 4).round(), ints([0, 1002, 5, 2])
    logits[3, 7:] = -torch.inf
    logprobs, top_ids, top_logprobs = CpuOps(torch.float32, 2, instruction_set).score(logits, ids, top_n)
    expected, expected_ids, expected_top = reference.score(logits, ids, top_n)

    close((logprobs, top_logprobs), (expected, expected_top))
    assert torch.equal(top_ids[expected_top.isfinite()], expected_ids[expected_top.isfinite()])


def test_a_row_of_nan_gets_some_token_and_spares_the_others(instruction_set):
    ops, logits = CpuOps(torch.float32, 2, instruction_set), torch.randn(4, 100)
    logits[0], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    ids = ops.sample(logits, cases.choice(4, top_k=5, top_p=0.9, typical_p=0.9))
    logprobs, _, _ = ops.score(logits, ids, 3)

    assert ((ids >= 0) & (ids < 100)).all()
    assert logprobs.isfinite().tolist() == [False, False, False, True]
