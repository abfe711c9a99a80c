"""Problems for the Triton kernels. The same ones are interpreted, compiled for each architecture, and run on a GPU.

Between them they use every entry of the tile tables, and each compile-time switch both ways.
"""

from dataclasses import replace
from functools import partial

import torch

from shardline_shard.ops.cuda import TritonOps
from shardline_shard.ops.cuda.tiles import VENDOR_PRODUCTS
from shardline_shard.ops.interface import Activation, Heads, Routing
from tests.shard.ops import checks, expert_checks, recurrent_checks, sparse_checks
from tests.shard.ops.recurrent_checks import StepRows
from tests.shard.ops.samples import CODEBOOKS

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# (rows, length): a decode, a chunk of a prompt, a sequence without rows, and drafts.
MIXED = [(1, 70), (19, 50), (0, 9), (3, 17)]
SMALL = [(17, 35), (2, 5)]
# Two prompts beside a decode, one with drafts. Then one goes on from its state, and then all decode.
PROMPT_STEPS = (
    (StepRows(70, 2, 1), StepRows(1, 0, 0), StepRows(64, 0, 0)),
    (StepRows(1, 0, 0), StepRows(0, 0, 0), StepRows(66, 1, 0)),
    (StepRows(1, 0, 0), StepRows(1, 0, 0), StepRows(1, 0, 0)),
)


def attention(heads, shapes=SMALL, **options):
    return partial(checks.check_attention, shapes=shapes, heads=Heads(*heads), **options)


def matrix(dtype, shape, rows, **options):
    return partial(checks.check_matrix, rows=rows, shape=shape, dtype=dtype, **options)


def activation(function, gated):
    return partial(checks.check_activation, width=2200, activation=Activation(function, gated))


def routing(experts, biased=False, **options):
    return partial(expert_checks.check_routing, experts=experts, routing=Routing(**options), biased=biased)


def experts(rows, shape, activation, **options):
    return partial(
        expert_checks.check_experts, rows=rows, experts=(5, 2), shape=shape, activation=activation, **options
    )


def sparse_attention(heads, shapes=((1, 70), (2, 5)), **options):
    return partial(sparse_checks.check_sparse_attention, shapes=shapes, heads=Heads(*heads), **options)


def pooled_keys(stride, shapes, **options):
    return partial(sparse_checks.check_pooling, shapes=shapes, width=40, stride=stride, **options)


def latent_attention(heads, **options):
    return partial(expert_checks.check_latent_attention, shapes=SMALL, heads=Heads(*heads), **options)


def prompts(shape, **options):
    return partial(recurrent_checks.check_recurrence, shape=shape, steps=PROMPT_STEPS, **options)


def fp8_experts(inputs, rows):
    """Rounding activations to fp8 moves a result by a few percent of its size, so they are compared at an eighth."""
    return [out / 8 for out in experts(rows, (128, 128), Activation("silu", gated=True), kind=E4M3)(inputs)]


CLAMPED = Activation("silu", gated=True, sharpness=1.702, limit=0.8)

CASES = {
    "rms norm": (BF16, partial(checks.check_norm, width=4096, centered=False)),
    "layer norm": (F32, partial(checks.check_norm, width=1001, centered=True)),
    "gated silu": (BF16, activation("silu", gated=True)),
    "gated tanh gelu": (F32, activation("gelu_tanh", gated=True)),
    "gelu": (F16, activation("gelu", gated=False)),
    "relu": (F32, activation("relu", gated=False)),
    "attention, groups of 7": (BF16, attention((14, 2, 128), MIXED, turning=128, centered=False)),
    "attention, e4m3 and ALiBi": (BF16, attention((3, 1, 64), MIXED, cache_dtype=E4M3, alibi=True, sinks=True)),
    "attention, e4m3 with scales": (
        F16,
        attention((2, 1, 32), MIXED, cache_dtype=E4M3, cache_scales=(2**-6, 2**-4), soft_cap=3.0, sinks=True),
    ),
    "attention, e5m2 and distance bias": (F16, attention((2, 2, 80), cache_dtype=E5M2, causal=False, reach=6)),
    "attention, window and soft cap": (F16, attention((2, 1, 256), [(20, 140), (1, 99)], window=30, soft_cap=2.0)),
    "attention, wide heads": (BF16, attention((1, 1, 512))),
    "attention, a window that looks ahead": (
        F16,
        attention((2, 1, 32), [(20, 90), (3, 40)], turning=8, centered=False, extras=True, causal=False, window=12),
    ),
    "attention, partly rotated": (F32, attention((2, 1, 24), MIXED, turning=12, centered=True, sinks=True)),
    "unquantized matrix": (F32, matrix(None, (42, 1100), [1, 3], extras=True)),
    "int8": (BF16, matrix(torch.int8, (80, 400), [1, 2, 20, 40, 70, 140])),
    "int4 in groups": (F16, matrix(torch.uint8, (80, 384), [1, 5, 130], groups=3, extras=True)),
    "int4 in small groups": (F32, matrix(torch.uint8, (37, 144), [1, 18, 130], groups=9, extras=True)),
    "fp8 weights": (BF16, matrix(E4M3, (80, 192), [1, 2], groups=2)),
    "4-bit floats": (BF16, partial(checks.check_blocks, rows=[1, 3], shape=(21, 160), kinds=["mxfp4", "nvfp4"])),
    "codebooks": (F16, partial(checks.check_blocks, rows=[1], shape=(21, 160), kinds=CODEBOOKS)),
    "experts of two types": (
        F16,
        partial(
            expert_checks.check_experts,
            rows=[3],
            experts=(3, 2),
            shape=(64, 32),
            activation=Activation("silu", gated=True),
            kind="grid-of-8",
            gate_kind="q4_0",
        ),
    ),
    "k-quants": (F16, partial(checks.check_blocks, rows=[1, 3], shape=(21, 512), kinds=["q4_k", "q5_k", "q6_k"])),
    "blocks of 32": (F32, partial(checks.check_blocks, rows=[1, 130], shape=(21, 96), kinds=["q4_0", "q5_0", "q8_0"])),
    "adapters": (
        BF16,
        partial(checks.check_lora, slots=[2, 1] * 7 + [0, 3, 3, 1], ranks=[0, 64, 5, 16], shape=(304, 400)),
    ),
    "adapters of a high rank": (F32, partial(checks.check_lora, slots=[1, 0, 2], ranks=[0, 130, 3], shape=(50, 70))),
    "latent attention": (BF16, latent_attention((3, 1, 576, 512))),
    "latent attention, e4m3": (F32, latent_attention((2, 1, 30, 24), cache_dtype=E4M3)),
    "softmax routing": (BF16, routing(40, active=3, renormalize=False)),
    "hash routing": (F32, partial(expert_checks.check_hash_routing, experts=20, active=3)),
    "grouped routing": (F32, routing(30, True, active=4, function="sigmoid", scale=2.5, groups=6, kept_groups=2)),
    "experts": (BF16, experts([1, 50], (80, 48), Activation("silu", gated=True))),
    "experts in MXFP4": (BF16, experts([3, 50], (96, 64), CLAMPED, kind="mxfp4")),
    "experts with adapters": (
        F32,
        experts([3], (40, 24), Activation("relu2"), kind=torch.int8, extras=True, adapters=True),
    ),
    "heads": (F32, partial(expert_checks.check_heads, rows=[3], heads=3, shape=(40, 24), kept=6)),
    "gates": (F16, partial(checks.check_gate, width=1100)),
    "delta rule": (BF16, partial(recurrent_checks.check_recurrence, shape=(1, 2, 24, 40), delta=True)),
    "decays by row": (
        F32,
        partial(recurrent_checks.check_recurrence, shape=(1, 2, 24, 8), delta=True, given_decays=24),
    ),
    "mamba": (F32, partial(recurrent_checks.check_recurrence, shape=(2, 2, 16, 8), delta=False)),
    "chunked delta rule": (F16, prompts((1, 2, 80, 40), delta=True)),
    "chunked mamba": (F16, prompts((1, 2, 16, 8), delta=False)),
    "fp8 rows": (BF16, partial(checks.check_rounded_rows, rows=130, shape=(32, 128))),
    "fp8 rows for experts": (BF16, partial(fp8_experts, rows=[50])),
    "rotation": (F16, partial(sparse_checks.check_rotation, heads=3, width=22, pairs=5)),
    "pooled keys, overlapping": (F32, pooled_keys(4, [(2, 4), (0, 9), (1, 20)], overlaps=True)),
    "pooled keys, long runs": (BF16, pooled_keys(128, [(2, 129)])),
    "pooled keys, by the mean": (F16, pooled_keys(3, [(2, 18)], gated=False)),
    "sparse latents": (BF16, sparse_attention((17, 1, 576, 512), [(1, 600)], count=20, index=(64, 128))),
    "sparse attention and a window": (F32, sparse_attention((2, 1, 24, 24), count=5, stride=4, window=9)),
    "sparse attention to runs, e4m3": (F16, sparse_attention((4, 2, 24), count=3, run=4, cache_dtype=E4M3)),
    "residual streams": (BF16, partial(sparse_checks.check_streams, count=2, width=600)),
    "penalties": (F32, partial(checks.check_adjusting, vocabulary=2050)),
    "sampling": (F32, partial(checks.check_sampling, vocabulary=20011, masked=False)),
    "sampling under a mask": (F32, partial(checks.check_sampling, vocabulary=259, masked=True)),
    "reproducible attention": (BF16, attention((4, 1, 128), [(1, 300), (18, 270), (0, 9)], sinks=True)),
    "reproducible latent attention": (F16, latent_attention((2, 1, 576, 512))),
    "reproducible matrix": (BF16, matrix(None, (80, 272), [1, 40, 130], extras=True)),
    "reproducible int4": (F16, matrix(torch.uint8, (80, 256), [130], groups=2)),
    "split prefill": (BF16, attention((2, 1, 128), [(1, 20), (18, 200), (0, 9), (20, 20)], sinks=True)),
    "torch's int4": (BF16, matrix(torch.uint8, (48, 256), [1, 16], groups=2, extras=True)),
    "torch's int4 on blocks": (BF16, partial(checks.check_blocks, rows=[2], shape=(16, 256), kinds=["q4_0", "q4_k"])),
    "torch's fp8": (BF16, partial(checks.check_rounded_rows, rows=33, shape=(32, 2064))),
}
# By the start of a case's name: the fields of `Hardware` that it needs.
USES = {
    "reproducible": {"reproducible": True},
    "split prefill": {"kernels": frozenset({"split-prefill"})},
    "torch's int4": {"kernels": frozenset({"torch-int4"})},
    "torch's fp8": {"kernels": frozenset({"torch-fp8"})},
}


def ops_for(name, device, hardware):
    """Return the back end for a case, or None if the card lacks its kernel."""
    use = next((use for start, use in USES.items() if name.startswith(start)), {})
    hardware, dtype = replace(hardware, **use), CASES[name][0]
    if any(hardware.capability < VENDOR_PRODUCTS[kernel][0] for kernel in hardware.kernels & VENDOR_PRODUCTS.keys()):
        return None
    if hardware.capability < 89 and name.startswith("fp8 rows"):
        return None
    if hardware.capability < 80 and name.endswith("latent attention"):
        return None
    return TritonOps(device, F16 if dtype == BF16 and hardware.capability < 80 else dtype, hardware)
