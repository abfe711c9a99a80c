"""The CPU kernels of sparse attention and of residual streams."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from shardline_shard.ops.cpu import CpuOps, instruction_sets
from shardline_shard.ops.interface import Heads
from shardline_shard.ops.sparse import KeySet
from tests.harness import cpu_ops, reference_ops
from tests.shard.ops import checks, sparse_checks

# (rows, length): a decode, a whole prompt, a sequence without rows, and drafts.
SHAPES = [(1, 1100), (21, 21), (0, 9), (3, 129)]
attention = partial(sparse_checks.check_sparse_attention, shapes=SHAPES)
pooling = partial(sparse_checks.check_pooling, shapes=SHAPES, width=20)
CASES = {
    "rotation": partial(sparse_checks.check_rotation, heads=3, width=22, pairs=5),
    "mean of runs": partial(pooling, stride=3, gated=False),
    "overlapping runs": partial(pooling, stride=4, overlaps=True),
    "runs longer than a block": partial(pooling, stride=128),
    "latents": partial(attention, heads=Heads(37, 1, 94, latent=84), count=70, index=(5, 19)),
    "pooled keys and a window": partial(attention, heads=Heads(3, 1, 64, latent=64), count=4, stride=4, window=40),
    "chosen runs": partial(attention, heads=Heads(6, 2, 24), count=3, run=4, cache_dtype=torch.bfloat16),
    "streams": partial(sparse_checks.check_streams, count=3, width=37),
}


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_the_reference(name, instruction_set):
    checks.compare(CpuOps(torch.float32, 2, instruction_set), CASES[name])


@pytest.mark.parametrize("make_ops", [cpu_ops, reference_ops])
def test_ties_go_to_the_lower_position(make_ops):
    ops = make_ops()
    keys = sparse_checks.filled_entries(checks.Inputs(ops, 0), [(2, 40)], width=1)
    keys = replace(keys, layout=replace(keys.layout, blocks=torch.arange(3, dtype=torch.int32)))
    keys.memory.zero_().view(-1)[[7, 30, 39]] = 1
    assert ops.select_entries(torch.ones(2, 1), None, keys, 4, 40).tolist() == [[0, 1, 7, 30], [0, 7, 30, 39]]


def test_a_head_gets_the_same_bits_alone_and_on_any_threads_whatever_unchosen_keys_hold():
    ops, heads = cpu_ops(), Heads(40, 1, 48, latent=32)
    inputs = checks.Inputs(ops, 0)
    entries = sparse_checks.filled_entries(inputs, [(1, 200)], heads.width)
    key_sets = [KeySet(entries, chosen=torch.arange(0, 200, 4, dtype=torch.int32)[None])]
    queries = inputs.floats(1, heads.query * heads.width)
    together = ops.attend_entries(queries, heads, 0.1, key_sets)

    entries.memory[:, torch.arange(ops.block_size) % 4 > 0] = torch.nan
    alone = [ops.attend_entries(each, replace(heads, query=1), 0.1, key_sets) for each in queries.split(heads.width, 1)]
    assert torch.equal(torch.cat(alone, dim=1), together)
    assert torch.equal(CpuOps(torch.float32, 3).attend_entries(queries, heads, 0.1, key_sets), together)


def test_a_query_of_nan_still_chooses_keys_that_exist():
    ops = cpu_ops()
    keys = sparse_checks.filled_entries(checks.Inputs(ops, 0), [(1, 40)], width=4)
    nan = torch.full((1, 4), torch.nan)
    assert ops.select_entries(nan, nan[:, :1], keys, 3, 40).tolist() == [[0, 1, 2]]
