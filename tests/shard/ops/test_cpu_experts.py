"""The C++ kernels of mixtures of experts and of latent attention."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.shard.ops import cuda_interpreter

# isort: split
from shardline_shard.ops.cpu import CpuOps, instruction_sets
from shardline_shard.ops.interface import Activation, ExpertLora, Heads, Routing, Weight
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.ops.reference_experts import mix_experts
from tests.shard.ops import cases, checks, expert_checks
from tests.shard.ops.sweeps import sweep_instruction_sets

GATED = Activation("silu", gated=True)
CLAMPED = Activation("silu", gated=True, sharpness=1.702, limit=0.8)
GROUPED = Routing(4, "sigmoid", scale=2.5, groups=6, kept_groups=2)
LATENT = partial(expert_checks.check_latent_attention, shapes=[(1, 1100), (70, 530), (0, 9), (3, 17)])


def experts(activation, shape=(72, 64), **options):
    arguments = {"rows": [0, 1, 5, 300], "experts": (7, 3), "shape": shape, "activation": activation}
    return partial(expert_checks.check_experts, **arguments | options)


CHECKS = {
    "softmax": partial(expert_checks.check_routing, experts=5, routing=Routing(2)),
    "softmax over all": partial(expert_checks.check_routing, experts=130, routing=Routing(9, renormalize=False)),
    "softmax in groups": partial(expert_checks.check_routing, experts=18, routing=replace(GROUPED, function="softmax")),
    "sigmoid": partial(expert_checks.check_routing, experts=33, routing=Routing(1, "sigmoid", renormalize=False)),
    "by token": partial(expert_checks.check_hash_routing, experts=20, active=3),
    "biased groups": partial(expert_checks.check_routing, experts=30, routing=GROUPED, biased=True),
    "gated": experts(GATED),
    "clamped, with biases": experts(CLAMPED, extras=True),
    "clamped, in part of a panel": experts(CLAMPED, shape=(50, 22)),
    "squared, with adapters": experts(Activation("relu2"), adapters=True),
    "int4, with adapters": experts(GATED, kind=torch.uint8, extras=True, adapters=True),
    "gate and up of two types": experts(GATED, shape=(96, 32), kind="planes", gate_kind="q4_k", adapters=True),
    "heads": partial(expert_checks.check_heads, rows=[0, 1, 19], heads=3, shape=(40, 24), kept=6),
    "int8 heads": partial(expert_checks.check_heads, rows=[9], heads=2, shape=(24, 64), kept=0, kind=torch.int8),
    "latent attention": partial(LATENT, heads=Heads(5, 1, 80, latent=64)),
    "odd latents": partial(LATENT, heads=Heads(2, 1, 27, latent=21)),
}


@pytest.fixture(params=instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture
def cpu(instruction_set):
    torch.manual_seed(0)
    return partial(CpuOps, instruction_set=instruction_set, threads=2)


@pytest.mark.parametrize("name", CHECKS)
def test_kernel_matches_the_reference(cpu, name):
    checks.compare(cpu(torch.float32), CHECKS[name])


def test_latent_attention_in_bfloat16(cpu):
    check = partial(CHECKS["latent attention"], cache_dtype=torch.bfloat16)
    (found,), (wanted,) = (
        check(checks.Inputs(ops, 0)) for ops in (cpu(torch.bfloat16), ReferenceOps(torch.device("cpu"), torch.float32))
    )
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("kind", ["plain", "int8", "int4-zeros-order", "fp8-grouped", "mxfp4", "q4_k"])
@sweep_instruction_sets
def test_experts_have_the_bits_of_a_loop_of_linears_in_any_batch(cpu, kind):
    ops, count, rows = cpu(torch.bfloat16), 5, 400
    ups, downs = ([cases.weight(kind, outputs, 256) for _ in range(count)] for outputs in (512, 256))
    ups[1] = Weight(torch.randn(512, 256) ** 9 / 1e4)  # too uneven for 12 bits, so the stack mixes formats
    up, down = ops.pack_experts(ups), ops.pack_experts(downs)
    x = torch.randn(rows, 256)
    chosen, weights = ops.route(torch.randn(rows, count), Routing(2))
    banks = [cases.lora_bank([0, 4] * count, 256, 256, torch.bfloat16) for _ in range(3)]
    for lora in (None, ExpertLora(banks[:2], banks[2], torch.randint(2, (rows,), dtype=torch.int32))):
        whole = ops.experts(x, chosen, weights, up, down, GATED, lora)
        assert torch.equal(whole, mix_experts(ops, x, chosen, weights, up.each, down.each, GATED, lora))
        for part in (slice(0, 1), slice(1, 9)):
            own = lora and replace(lora, slots=lora.slots[part])
            assert torch.equal(ops.experts(x[part], chosen[part], weights[part], up, down, GATED, own), whole[part])


@pytest.mark.parametrize(("count", "active"), [(4, 2), (8, 2), (60, 4), (128, 8), (100, 20)])
def test_softmax_routing_has_the_bits_of_torch(count, active):
    ops = CpuOps(torch.float32, 1)
    if not ops.instruction_set.startswith(torch.backends.cpu.get_cpu_capability().lower()):
        pytest.skip("torch adds up in vectors of another width")
    logits = torch.randn(500, count, generator=torch.Generator().manual_seed(0)) * 3
    best, chosen = logits.topk(active, dim=1)
    for renormalize, weights in ((True, best.softmax(dim=1)), (False, logits.softmax(dim=1).gather(1, chosen))):
        found = ops.route(logits, Routing(active, renormalize=renormalize))
        assert torch.equal(found[0], chosen.int())
        assert torch.equal(found[1], weights)


@pytest.mark.parametrize("routing", [Routing(4), GROUPED])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
@sweep_instruction_sets
def test_a_broken_row_still_gets_distinct_experts(cpu, routing, value):
    logits = torch.full((2, 12), value)
    logits[1, ::5] = 1.0
    for ops in (cpu(torch.float32), cuda_interpreter.interpreted_ops()):
        with cuda_interpreter.strict_interpreter():
            chosen, _ = ops.route(logits, routing)
        assert all(len(set(row) & set(range(12))) == 4 for row in chosen.tolist())
