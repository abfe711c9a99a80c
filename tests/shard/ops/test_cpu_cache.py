"""The CPU kernels' KV cache of integer levels: int8, and the int16 in which some instruction sets hold bfloat16."""

import pytest
import torch
from torch.testing import assert_close

from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.interface import Heads, Rotation, Scores
from shardline_shard.ops.reference import ReferenceOps
from tests.shard.ops import cases
from tests.shard.ops.fixtures import *  # noqa: F403
from tests.shard.ops.sweeps import sweep_instruction_sets

reference = ReferenceOps(torch.device("cpu"), torch.float32)
WIDTH = 64


def attend(ops, dtype, queries, keys, values):
    rows = torch.cat([queries, keys, values], dim=1)
    case = cases.Attention(Heads(1, 1, WIDTH), Rotation(), Scores(WIDTH**-0.5), [rows])
    return case.run(ops, dtype, [[len(rows)]])[0]


def relative_error(actual, exact):
    return (actual - exact).norm() / exact.norm()


@pytest.mark.parametrize("kind", cases.ATTENTION)
@sweep_instruction_sets
def test_attention_on_an_int8_cache(instruction_set, kind):
    case, steps = cases.attention(kind, [1, 35, 530]), [[0, 17, 515], [1, 17, 14], [0, 0, 1], [0, 1, 0]]
    actual = case.run(CpuOps(torch.bfloat16, 2, instruction_set), torch.int8, steps)
    assert_close(actual, case.run(reference, torch.float32, steps), atol=0.1, rtol=0)
    assert relative_error(torch.cat(actual), torch.cat(case.run(reference, torch.float32, steps))) < 0.015


@pytest.mark.parametrize("sharpness", [0.01, 1, 4])
@pytest.mark.parametrize("outlier", [1, 20])
def test_int16_errs_less_than_rounding_to_bfloat16_would(instruction_set, sharpness, outlier):
    if instruction_set not in cases.BF16_AS_INTEGERS:
        pytest.skip("it keeps bfloat16")
    queries, keys, values = torch.randn(3, 700, WIDTH)
    keys[:, 3] *= outlier
    values *= 2.0 ** torch.randint(-3, 3, (700, 1))
    inputs = queries * sharpness, keys, values
    exact = attend(reference, torch.float32, *inputs)

    error = relative_error(attend(CpuOps(torch.bfloat16, 1, instruction_set), torch.bfloat16, *inputs), exact)

    assert error < 0.5 * relative_error(attend(reference, torch.bfloat16, *inputs), exact)


def test_in_int8_a_large_column_of_the_keys_does_not_coarsen_the_others(instruction_set):
    queries, keys, values = torch.randn(3, 200, WIDTH)
    queries[:, 3], keys[:, 3] = 0, 50  # Scaled by its largest column, a key would have 2.5 levels to a deviation.
    actual = attend(CpuOps(torch.bfloat16, 1, instruction_set), torch.int8, queries, keys, values)
    assert relative_error(actual, attend(reference, torch.float32, queries, keys, values)) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("size", [0, 1e-12, 1.999, 1e12])
def test_the_largest_sums_do_not_overflow(instruction_set, dtype, size):
    """Every query is parallel to every key, all weights are equal, and all values are at their largest level."""
    same = torch.full((520, WIDTH), 1.999)
    values = size * torch.tensor([1.0, -1.0]).repeat(520, WIDTH // 2)
    keys = same.clone()
    keys[0], values[0] = -keys[0], -values[0]  # It would outweigh the others if their scores wrapped around.

    actual = attend(CpuOps(torch.bfloat16, 1, instruction_set), dtype, same, keys, values)

    assert_close(actual, values, atol=0, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_nan_in_a_query_is_kept_and_spares_the_other_rows(instruction_set, dtype):
    queries, keys, values = torch.randn(3, 9, WIDTH)
    queries[4, 7] = torch.nan
    actual = attend(CpuOps(torch.bfloat16, 1, instruction_set), dtype, queries, keys, values)
    assert actual.isnan().any(dim=1).tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize(("dtype", "head_bytes"), [(torch.bfloat16, 128), (torch.int8, 66)])
def test_a_block_takes_the_bytes_that_were_planned(dtype, head_bytes):
    ops, spec = CpuOps(torch.bfloat16, 1), KeysAndValues(Heads(15, 5, WIDTH))
    (memory,) = ops.block_views(spec.allocate(ops, 3, dtype))
    assert memory[0].nbytes == spec.block_bytes(ops, dtype) == 16 * 5 * 2 * head_bytes


@pytest.mark.parametrize(("heads", "dtype"), [(Heads(2, 1, 48, 32), torch.int8), (Heads(1, 1, 16), torch.float8_e5m2)])
def test_other_caches_are_refused(heads, dtype):
    with pytest.raises(ValueError, match="no cache of"):
        CpuOps(torch.bfloat16, 1).allocate_cache(1, heads, dtype)
