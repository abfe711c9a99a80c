"""Choosing a back end and sizing the cache."""

import json
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.execution.lora import Adapters
from shardline_shard.ops import cpu, select
from shardline_shard.parallel import Group
from shardline_shard.server import memory, memory_plan, warmup
from shardline_shard.server.assembly import Assembly
from shardline_shard.speculation.drafter import MAX_STEP_DRAFTS
from tests.checkpoints import tiny_checkpoint
from tests.harness import Shards, cpu_ops, reference_ops, request
from tests.speculators import constant_medusa, write_medusa

MIB = 2**20
BLOCK_BYTES = 2 * 2 * 3 * 16 * 4  # for each token: layers, keys and values, heads, width, float32


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def assemble(checkpoint, make_ops=cpu_ops, **settings):
    settings = ShardSettings(model_path=str(checkpoint), tokenizer_path=str(checkpoint / "tokenizer.json"), **settings)
    return Assembly.load(settings, make_ops(), Group())


@pytest.mark.parametrize("make_ops", [cpu_ops, reference_ops])
def test_the_cache_takes_most_of_free_memory_and_touches_none_of_it(checkpoint, monkeypatch, make_ops):
    monkeypatch.setattr(memory, "available_memory", lambda: 4096 * MIB)
    assembly = assemble(checkpoint, make_ops)
    before = psutil.Process().memory_info().rss

    engine = memory.start_engine(assembly)

    assert 2500 * MIB < engine.runner.cache.sizes[0] * assembly.ops.block_size * BLOCK_BYTES < 4096 * MIB
    assert psutil.Process().memory_info().rss - before < 100 * MIB


def test_adapter_slots_come_out_of_the_caches_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 4096 * MIB)
    assembly = assemble(checkpoint, max_loaded_adapters=3, max_lora_rank=8)
    Adapters(assembly.model, assembly.ops, assembly.settings)

    banks = [bank for linear in assembly.model.linears for _, bank in linear.lora]
    slot_bytes = sum(bank.down[1:].nbytes + bank.up[1:].nbytes for bank in banks)
    assert memory.host_room(assemble(checkpoint)).cache - memory.host_room(assembly).cache == slot_bytes > 0


def test_too_little_memory_is_one_clear_message(checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 200 * MIB)
    with pytest.raises(LaunchError, match=r"too little memory.*1000 tokens"):
        memory.start_engine(assemble(checkpoint, max_total_tokens=1000))


def test_a_gpus_cache_gets_what_the_worst_step_leaves(checkpoint, monkeypatch):
    """The card is a number here; the steps that are measured on it are real."""
    assembly = assemble(checkpoint, reference_ops, max_batch_prefill_tokens=300, max_batch_size=8, cuda_graphs=[2])
    sampled, sample = [], assembly.ops.sample
    monkeypatch.setattr(assembly.ops, "sample", lambda logits, c: sampled.append(len(logits)) or sample(logits, c))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((6 if sampled else 9) * 2**30, 10 * 2**30))
    assembly.settings = ShardSettings(**vars(assembly.settings) | {"cuda_memory_fraction": 0.75})

    held_logits = (8 + 8 + MAX_STEP_DRAFTS) * assembly.model.spec.vocab_size * 4
    assert memory.gpu_room(assembly).cache == 3.5 * 2**30 - memory_plan.GPU_RESERVE - held_logits
    assert sampled[-1] == 8 + MAX_STEP_DRAFTS


@pytest.mark.parametrize(("family", "medusa"), [("llama", False), ("llama", True), ("t5", False)])
def test_the_largest_warm_up_leaves_no_trace(tmp_path, family, medusa):
    checkpoint = tiny_checkpoint(family, tmp_path)
    asked = [request([0, 5, 6], **{"source_ids": [7, 8, 9]} if family == "t5" else {})]
    settings = {"max_total_tokens": 100, "max_batch_size": 4, "speculate": 2, "max_batch_prefill_tokens": 256}
    if medusa:
        settings["medusa_path"] = str(constant_medusa(checkpoint, tmp_path / "medusa", token=5))
    else:
        settings["draft_model_path"] = str(checkpoint)
    with Shards(checkpoint, **settings) as warm, Shards(checkpoint, **settings) as cold:
        warmup.run_largest(warm.engines[0], adapters=False)
        assert warm.generate(asked)[0].content == cold.generate(asked)[0].content


def test_a_draft_model_is_warmed_up_on_a_prompt_too(checkpoint):
    with Shards(checkpoint, speculate=2, draft_model_path=str(checkpoint), max_batch_prefill_tokens=100) as shards:
        (engine,) = shards.engines
        model, lengths = engine.drafter.speculator.runner.model, []
        forward = model.forward
        model.forward = lambda batch, cache: (lengths.append(batch.layouts[0].max_rows), forward(batch, cache))[1]
        warmup.run_largest(engine, adapters=False)
    assert max(lengths) == 100


def test_medusa_heads_can_share_an_output_layer_that_is_sharded(checkpoint, tmp_path):
    width = json.loads((checkpoint / "config.json").read_text())["hidden_size"]
    path = write_medusa(tmp_path / "medusa", checkpoint, [(torch.zeros(width, width), torch.zeros(width))] * 2)
    hidden = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    asked = [request([5, 6, 7], 12)]
    with Shards(checkpoint, ranks=2) as plain, Shards(checkpoint, ranks=2, speculate=2, medusa_path=str(path)) as fast:
        expected = plain.on_every_rank(lambda engine: engine.runner.model.logits(hidden), plain.engines)[0]
        for head in fast.engines[0].drafter.speculator._heads:
            torch.testing.assert_close(head(hidden), expected)
        (answer,) = fast.generate(asked)
        assert answer.content == plain.generate(asked)[0].content
    assert any(generation.drafts_proposed for generation in answer.generations)


def test_medusa_heads_may_be_pickled_and_must_be_complete(checkpoint, tmp_path):
    path = constant_medusa(checkpoint, tmp_path / "medusa", token=5)
    tensors = {name: tensor.clone() for name, tensor in load_file(path / "medusa_lm_head.safetensors").items()}
    (path / "medusa_lm_head.safetensors").unlink()
    torch.save(tensors, path / "medusa_lm_head.pt")
    with Shards(checkpoint, speculate=2, medusa_path=str(path)) as shards:
        assert shards.generate([request([5, 6], logit_bias={5: 50.0})])[0].drafts_accepted

    del tensors["1.0.linear.bias"]
    torch.save(tensors, path / "medusa_lm_head.pt")
    with pytest.raises(LaunchError, match=r"1\.0\.linear\.bias' is missing"):
        assemble(checkpoint, medusa_path=str(path))


def test_the_warm_up_stays_within_the_models_positions(checkpoint):
    assembly = assemble(checkpoint, max_total_tokens=10**6)
    assert assembly.plan.capacity.length == assembly.model.spec.max_positions < 10**6


def test_missing_kernels_mean_a_warning_and_the_reference(monkeypatch, caplog):
    def missing(*_):
        raise cpu.KernelsMissing("the kernels were not built")

    monkeypatch.setattr(cpu, "CpuOps", missing)
    settings = ShardSettings(model_path="", tokenizer_path="", threads=torch.get_num_threads())
    assert select.select_ops(settings, torch.device("cpu"), torch.float32).name == "reference"
    assert "slow path" in caplog.text


def test_a_gpu_without_triton_is_refused_and_told_the_way_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "shardline_shard.ops.cuda", None)
    gpu, plain = torch.device("cuda"), {"model_path": "", "tokenizer_path": "", "threads": torch.get_num_threads()}
    with pytest.raises(LaunchError, match=r"(?s)need Triton.*--disable-custom-kernels"):
        select.select_ops(ShardSettings(**plain), gpu, torch.float16)
    ops = select.select_ops(ShardSettings(**plain, disable_custom_kernels=True), gpu, torch.float16)
    assert (ops.name, ops.device.type) == ("reference", "cuda")
    with pytest.raises(LaunchError, match=r"--reproducible needs .*--disable-custom-kernels"):
        select.select_ops(ShardSettings(**plain, disable_custom_kernels=True, reproducible=True), gpu, torch.float16)
