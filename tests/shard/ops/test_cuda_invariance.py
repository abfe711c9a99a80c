"""`--reproducible`, in the interpreter. This shows the order of the sums, and not what a card's instructions do."""

import threading
from functools import partial

import pytest
import torch

from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter

# isort: split
from triton.runtime.interpreter import InterpretedFunction

from shardline_shard.ops.cuda import Hardware
from shardline_shard.ops.interface import Heads
from tests.checkpoints import tiny_checkpoint
from tests.harness import Shards, request
from tests.shard.ops import checks
from tests.shard.ops.cuda_invariance import SMALL, rows_that_differ
from tests.shard.ops.sweeps import sweep


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """float32 hides no difference by rounding it away, and here it gets all the tiles of the 16-bit types."""
    monkeypatch.setattr(Hardware, "has_tensor_cores", lambda *_: True)
    with strict_interpreter():
        yield


@pytest.mark.parametrize("name", sweep(SMALL, ["products", "attention"]))
def test_a_rows_bits_do_not_change_with_its_batch(name):
    assert rows_that_differ(interpreted_ops(torch.float32, reproducible=True), SMALL[name]) == 0


@pytest.mark.parametrize("name", sweep(["products", "experts", "adapters", "attention"], ["attention"]))
def test_without_the_flag_they_do(name):
    assert rows_that_differ(interpreted_ops(torch.float32), SMALL[name]) > 0


@pytest.mark.long
@pytest.mark.parametrize("reproducible", [True, False])
def test_two_shards_give_the_bits_of_one(tmp_path, monkeypatch, reproducible):
    """At this width, a slice by itself would be summed in more segments than its matrix."""
    turn, run = threading.Lock(), InterpretedFunction.run

    def run_in_turn(*arguments, **options):
        with turn:  # The interpreter has global state.
            return run(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_in_turn)
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    path = tiny_checkpoint("mixtral", tmp_path, num_hidden_layers=1, num_local_experts=2, **sizes)
    contents = []
    for ranks in (1, 2):
        with Shards(path, ranks, partial(interpreted_ops, reproducible=reproducible), blocks=2) as shards:
            (answer,) = shards.generate([request([5, 200, 9], 1, prefill=True, top_n=3)])
        assert len(answer.ids) == 1
        contents.append(answer.content)
    assert (contents[0] == contents[1]) == reproducible


@pytest.mark.long
def test_splitting_the_keys_of_a_prompt_changes_no_bit():
    problem = SMALL["attention"]
    whole, split = (
        problem(checks.Inputs(interpreted_ops(reproducible=True, kernels=kernels), seed=0), counts=[20])[0]
        for kernels in (frozenset(), frozenset({"split-prefill"}))
    )
    assert torch.equal(whole, split)


@pytest.mark.long
def test_keys_that_go_round_all_the_lanes_match_the_reference():
    def check(inputs):
        return checks.check_attention(inputs, [(17, 4400)], Heads(1, 1, 16))

    checks.compare(interpreted_ops(reproducible=True), check)
