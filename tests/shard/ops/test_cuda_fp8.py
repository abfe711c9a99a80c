"""Products on the fp8 tensor cores, in the interpreter."""

import pytest
import torch

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from shardline_shard.ops.interface import Activation
from shardline_shard.ops.reference import dequantize
from tests.shard.ops import checks
from tests.shard.ops.cuda_cases import E4M3, F16


@pytest.fixture(autouse=True)
def launches():
    with strict_interpreter() as launches:
        yield launches


def rounded(x):
    """Dynamic quantization in groups of 128, as DeepSeek-V3's report describes it."""
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(dim=-1, keepdim=True) / 448
    return ((groups / scales).to(E4M3).float() * scales).flatten(-2)


def relative_error(result, expected):
    return float((result.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("groups", [1, 3])
def test_many_rows_are_rounded_in_groups(groups):
    ops = interpreted_ops(F16, capability=89)
    inputs = checks.Inputs(ops, seed=0)
    weight, x = inputs.weight(40, 384, E4M3, groups, extras=False), inputs.activations(130, 384)
    x[:, 128:256] *= 3

    out = ops.linear(x, ops.pack(weight))

    assert relative_error(out, rounded(x) @ dequantize(weight).T) < 1e-3
    assert 0.01 < relative_error(out, x.float() @ dequantize(weight).T) < 0.04


def test_experts_round_both_their_inputs():
    ops = interpreted_ops(F16, capability=90)
    inputs = checks.Inputs(ops, seed=0)
    ups, downs = ([inputs.weight(*s, E4M3, s[1] // 128, False) for _ in range(3)] for s in ((256, 128), (128, 256)))
    x, weights = inputs.activations(30, 128), inputs.floats(30, 2).softmax(dim=1)
    chosen = inputs.floats(30, 3).argsort(dim=1)[:, :2]

    out = ops.experts(x, chosen.int(), weights, ops.pack_experts(ups), ops.pack_experts(downs), Activation("relu"))

    up, down = (torch.stack([dequantize(weight) for weight in stack])[chosen] for stack in (ups, downs))
    inner = torch.einsum("ri,reoi->reo", rounded(x), up).half().relu()
    assert relative_error(out, torch.einsum("rei,reoi,re->ro", rounded(inner), down, weights)) < 3e-3


def test_a_nan_reaches_its_own_row_and_no_other():
    ops = interpreted_ops(F16, capability=89)
    inputs = checks.Inputs(ops, seed=0)
    x = inputs.activations(129, 128)
    x[5, 7], x[6] = torch.nan, 0

    out = ops.linear(x, ops.pack(inputs.weight(16, 128, E4M3, 1, extras=False)))

    assert (~out.isfinite()).any(dim=1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize(
    ("rows", "groups", "use"),
    [
        (128, 1, {}),
        (129, 2, {}),
        (129, 1, {"capability": 80}),
        (129, 1, {"reproducible": True}),
        (129, 1, {"kernels": frozenset({"w8a16"})}),
    ],
    ids=str,
)
def test_otherwise_rows_keep_their_bits(rows, groups, use):
    ops = interpreted_ops(F16, **{"capability": 89} | use)
    inputs = checks.Inputs(ops, seed=0)
    weight, x = inputs.weight(16, 128, E4M3, groups, extras=False), inputs.activations(rows, 128)
    assert relative_error(ops.linear(x, ops.pack(weight)), x.float() @ dequantize(weight).T) < 1e-3
