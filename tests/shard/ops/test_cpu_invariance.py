"""On the CPU kernels a row's bits depend on nothing but the row."""

import random

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Activation, Layout, Weight
from tests.shard.ops import cases
from tests.shard.ops.cases import ints
from tests.shard.ops.fixtures import *  # noqa: F403
from tests.shard.ops.sweeps import sweep_instruction_sets

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize(
    ("kind", "dtype"), [*(("plain", dtype) for dtype in DTYPES), *((kind, torch.bfloat16) for kind in cases.QUANTIZED)]
)
@sweep_instruction_sets
def test_linear_at_every_row_count(instruction_set, kind, dtype):
    alone, together = CpuOps(dtype, 1, instruction_set), CpuOps(dtype, 3, instruction_set)
    weight, x, activation = cases.weight(kind, 192, 416), torch.randn(130, 416), Activation("silu", gated=True)
    packed = alone.pack(weight)
    expected = torch.cat([alone.linear(row[None], packed, activation) for row in x])
    for rows in [*range(2, 30), 49, 130]:
        assert torch.equal(together.linear(x[-rows:], packed, activation), expected[-rows:]), rows


def test_float32_weights_that_fit_float16_take_half_the_bytes_and_give_the_same_bits(instruction_set):
    ops, values = CpuOps(torch.float32, 1, instruction_set), (torch.randn(320, 192) ** 5 / 100).half().float()
    unfit = values.clone()
    unfit[-1, -1] = 1 / 3
    narrow, wide = ops.pack(Weight(values)), ops.pack(Weight(unfit))
    assert 2 * narrow.nbytes == wide.nbytes
    for rows in (1, 5, 70):
        x = torch.randn(rows, 192)
        assert torch.equal(ops.linear(x, narrow)[:, :-1], ops.linear(x, wide)[:, :-1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_lora_in_any_company(instruction_set, dtype):
    ops, bank = CpuOps(dtype, 3, instruction_set), cases.lora_bank([0, 16, 5], 150, 77, dtype)
    slots, x = ints([1] * 27 + [2, 2, 2, 0, 1, 2, 2]), torch.randn(34, 77)
    together, alone = torch.zeros(2, 34, 150)
    ops.add_lora(together, x, bank, slots)
    for row in range(34):
        ops.add_lora(alone[row][None], x[row][None], bank, slots[row][None])
    assert torch.equal(together, alone)


@pytest.mark.parametrize("kind", [kind for kind in cases.ATTENTION if kind != "encoder"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@sweep_instruction_sets
def test_attention_under_any_chunking(instruction_set, kind, dtype):
    lengths, generator = [1100, 70, 3], random.Random(0)
    case, left, steps = cases.attention(kind, lengths), lengths, []
    while any(left):
        steps.append([min(rows, generator.choice([0, 1, 1, 2, 5, 33, 120])) for rows in left])
        left = [rows - taken for rows, taken in zip(left, steps[-1], strict=True)]

    whole = case.run(CpuOps(torch.bfloat16, 1, instruction_set), dtype, [lengths])
    chunked = case.run(CpuOps(torch.bfloat16, 3, instruction_set), dtype, steps, seed=1)

    assert torch.equal(torch.cat(chunked), torch.cat(whole))


def test_a_replay_reads_its_inputs_again_and_gives_the_same_bits(instruction_set):
    ops, case = CpuOps(torch.bfloat16, 2, instruction_set), cases.attention("llama", [32])
    embedding, qkv, back = (ops.pack(cases.weight("plain", *shape)) for shape in [(50, 96), (640, 96), (96, 384)])
    norm, caches = cases.norm(96), [ops.allocate_cache(3, case.heads, torch.bfloat16) for _ in range(3)]
    ids, positions, slots = torch.zeros(3, 4, dtype=torch.int32)
    layout = Layout(ints([0, 0, 0]), ints([0, 0]), ints([0, 0]), ints([0, 1]), 4)

    def forward():
        hidden = residual = ops.embed(ids, embedding)
        for cache in caches:
            queries = ops.rotate_and_store(ops.linear(hidden, qkv), positions, slots, case.heads, case.rotation, cache)
            attended = ops.attend(queries, case.heads, case.scores, layout, cache)
            hidden, residual = ops.add_norm(ops.linear(attended, back), residual, norm)
        return hidden

    replay, other = ops.capture(forward), ops.capture(lambda: ops.embed(ids, embedding, 2.0))
    for start in range(0, 30, 3):
        ids.random_(50)
        positions[:3] = slots[:3] = ints(range(start, start + 3))
        slots[3], layout.row_starts[1:], layout.lengths[0] = 32, 3, start + 3  # the last row is padding
        other()
        assert torch.equal(replay()[:3], forward()[:3])
