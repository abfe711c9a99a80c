"""With `--enable-expert-parallel` each rank has whole experts, and the answers are still those of one shard."""

from types import SimpleNamespace

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.models.dry_run import dry_run_load
from shardline_shard.ops.cpu import transport
from shardline_shard.ops.interface import Activation, ExpertLora, ExpertSplit, LoraBank, Weight
from tests.adapters import tiny_adapter
from tests.checkpoints import shared_checkpoint
from tests.harness import Shards, reference_ops
from tests.shard.execution.test_expert_adapters import STACKS
from tests.shard.ops.cuda_interpreter import interpreted_ops, strict_interpreter
from tests.shard.weights.makers import gpt_oss_in_mxfp4
from tests.test_shard_counts import answers, check, quick

MIXTURES = ["deepseek_v3", "deepseek_v4", "gpt_oss", "mixtral", "nemotron_h", "qwen3_5_moe_text"]


def experts_of(engine):
    """Return the names of the experts' matrices that a rank holds, each of which must be whole."""
    parts = [part for linear in engine.runner.model.linears for part in linear.parts if ".experts." in part.name]
    assert all(part.widths == part.shape[::-1] for part in parts)
    return [part.name for part in parts]


@pytest.mark.parametrize("family", quick(MIXTURES, "nemotron_h"))
def test_each_expert_is_on_one_rank_and_the_bits_are_those_of_one_shard(family):
    def observe(shards):
        return sorted(name for engine in shards.engines for name in experts_of(engine)), answers(shards)

    check(shared_checkpoint(family), observe, counts=(2, 3), enable_expert_parallel=True)


def test_an_adapter_of_the_experts(tmp_path):
    path = shared_checkpoint("qwen3_moe")
    adapter = tiny_adapter(path, tmp_path, target_modules=[], target_parameters=STACKS)
    found = []
    for ranks in (1, 2):
        with Shards(path, ranks, enable_expert_parallel=True, max_loaded_adapters=1) as shards:
            shards.load_adapter(1, adapter)
            found.append([answers(shards, [[5, 6, 7], [8]], adapter_slot=slot) for slot in (0, 1)])
    assert found[0] == found[1]
    assert found[0][0] != found[0][1]


@pytest.mark.long
def test_quantized_experts(tmp_path):
    gpt_oss_in_mxfp4(tmp_path)
    check(tmp_path, counts=[2], enable_expert_parallel=True)
    check(shared_checkpoint("qwen3_moe"), quantize="int4", enable_expert_parallel=True)


def test_a_back_end_that_is_not_reproducible_adds_partial_sums():
    found = []
    for ranks in (1, 3):
        with Shards(shared_checkpoint("nemotron_h"), ranks, reference_ops, enable_expert_parallel=True) as shards:
            found.append(torch.tensor(next(prompt_logprobs for *_, prompt_logprobs, _ in answers(shards))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("reproducible", [True, False])
def test_the_triton_kernels(reproducible):
    """The interpreter cannot run on several threads, so the ranks take turns, and the last sees the merged outputs."""
    torch.manual_seed(0)
    ops, shares, merged = interpreted_ops(reproducible=reproducible), (range(3), range(3, 5)), torch.zeros(6, 32)
    up, down = torch.randn(5, 32, 32), torch.randn(5, 32, 16)
    x, chosen, weights = torch.randn(3, 32), torch.tensor([[4, 0], [1, 2], [3, 4]]).int(), torch.rand(3, 2)
    banks = [(torch.randn(10, 16, inputs), torch.randn(10, 16, 32)) for inputs in (32, 16)]

    def run(own, split=None):
        stacks = [ops.pack_experts(Weight(matrices[expert]) for expert in own) for matrices in (up, down)]
        slots, ranks = slice(2 * own.start, 2 * own.stop), torch.tensor([0, 4] * len(own)).int()
        first, second = (LoraBank(a[slots], b[slots], ranks, torch.ones(len(ranks))) for a, b in banks)
        lora = ExpertLora([first], second, torch.tensor([1, 0, 1]).int())
        return ops.experts(x, chosen, weights, *stacks, Activation("silu", gated=True), lora, split=split)

    with strict_interpreter():
        whole, parts = run(range(5)), []
        for rank, own in enumerate(shares):
            group = SimpleNamespace(rank=rank, merge=lambda updates: updates.copy_(merged.add_(updates)))
            parts.append(run(own, ExpertSplit(group, shares, columns=range(16, 32))))
    if reproducible:
        assert torch.equal(parts[-1], whole[:, 16:])
    else:
        torch.testing.assert_close(sum(parts), whole)


def test_ranks_that_share_no_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(transport, "SHARED_MEMORY", tmp_path / "missing")
    check(shared_checkpoint("mixtral"), enable_expert_parallel=True)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("llama", "this llama model has no experts"),
        ("mixtral", "cannot divide 4 experts among 5 shards"),
        ("gpt_neox", "needs a native family, and gpt_neox is not one"),
    ],
)
def test_refusals(family, message):
    path = str(shared_checkpoint(family))
    with pytest.raises(LaunchError, match=message):
        dry_run_load(ShardSettings(model_path=path, tokenizer_path="", world_size=5, enable_expert_parallel=True))
