"""Recurrent hybrids, beyond what every native family is tested for."""

from functools import partial

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_shard.ops.cpu import CpuOps, instruction_sets
from tests.checkpoints import RECURRENT, copied_checkpoint, stock_model, tiny_checkpoint
from tests.comparison import assert_like_stock, random_prompts
from tests.harness import Shards
from tests.shard.ops import checks, recurrent_checks


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("shape", "delta"), [((2, 4, 16, 32), True), ((1, 3, 21, 45), True), ((2, 6, 9, 7), False)])
def test_the_cpu_kernels_equal_the_reference(instruction_set, shape, delta):
    ops = CpuOps(torch.float32, 2, instruction_set)
    checks.compare(ops, partial(checks.check_gate, width=shape[3]))
    checks.compare(ops, partial(recurrent_checks.check_recurrence, shape=shape, delta=delta))
    if delta:
        for decays in (1, shape[2]):
            checks.compare(
                ops, partial(recurrent_checks.check_recurrence, shape=shape, delta=True, given_decays=decays)
            )


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@torch.no_grad()
def test_the_tiny_models_remember_beyond_their_convolutions(tmp_path, family):
    """Or the comparisons with transformers would say little of the state."""
    stock, ids = stock_model(copied_checkpoint(family, tmp_path)), torch.tensor(random_prompts(30))
    before = stock(ids).logits
    for name, parameter in stock.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(9)
    assert (stock(ids).logits - before).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen3_next", 3), ("nemotron_h", 3), pytest.param("lfm2", 4, marks=pytest.mark.long)]
)
def test_ranks_may_outnumber_the_key_heads(tmp_path, family, ranks):
    path = copied_checkpoint(family, tmp_path)
    with Shards(path, ranks) as shards:
        assert_like_stock(shards, stock_model(path))


def test_a_recurrent_draft_model_is_refused(tmp_path):
    path = tiny_checkpoint(next(iter(RECURRENT)), tmp_path)
    with pytest.raises(LaunchError, match="cannot be a draft model"):
        Shards(path, speculate=2, draft_model_path=str(path))
