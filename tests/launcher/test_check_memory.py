"""`shardline check` plans the cache that a launch allocates."""

import pytest
import torch
from safetensors.torch import load_file

from shardline_common.settings import ShardSettings
from shardline_launcher.commands.check import memory as check
from shardline_shard.layers.cache import CacheKind
from shardline_shard.models.dry_run import dry_run_load
from shardline_shard.models.registry import load_model
from shardline_shard.parallel import Group
from shardline_shard.server import memory as launch
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.memory_plan import HOST_RESERVE
from tests.adapters import tiny_adapter
from tests.checkpoints import NATIVE, edit_config, tiny_checkpoint
from tests.embedders import describe_pooling, tiny_embedder
from tests.harness import Shards, cpu_ops, reference_ops
from tests.speculators import add_prediction_head

FREE = HOST_RESERVE + 64 * 2**20
WEIGHTS = 2**20


@pytest.mark.parametrize(
    ("family", "speculator"),
    [
        pytest.param("llama", "ngram", id="dense"),
        pytest.param("gemma3_text", "draft", id="windowed, with a draft model"),
        pytest.param("deepseek_v3", "mtp", id="latent, with an MTP head"),
        pytest.param("qwen3_5_text", "ngram", id="recurrent"),
    ],
)
def test_check_and_the_launch_size_the_same_cache(tmp_path, monkeypatch, family, speculator):
    path = tiny_checkpoint(family, tmp_path)
    if speculator == "mtp":
        add_prediction_head(path, like=1)
    settings = ShardSettings(
        model_path=str(path),
        tokenizer_path=str(path / "tokenizer.json"),
        draft_model_path=str(path) if speculator == "draft" else None,
        max_batch_size=8,
    )
    monkeypatch.setattr(check, "available_memory", lambda: FREE + WEIGHTS)
    monkeypatch.setattr(launch, "available_memory", lambda: FREE)

    dry_run = check.DryRun(settings, dry_run_load(settings))
    estimate = check.plan(settings, torch.device("cpu"), torch.float32, WEIGHTS, dry_run)
    engine = launch.start_engine(Assembly.load(settings, cpu_ops(), Group()))

    assert engine.drafter.speculator.name == speculator
    cache = engine.runner.cache
    assert estimate.cache.pool_sizes(estimate.blocks, estimate.states) == cache.sizes
    assert estimate.cache.block_bytes == cache.block_bytes
    facts = estimate.describe()
    assert ("States" in facts) == (family == "qwen3_5_text")
    assert "estimated" not in facts["KV cache"]


def test_check_and_the_launch_leave_the_same_room_for_adapters(tmp_path, monkeypatch):
    path = tiny_checkpoint("llama", tmp_path / "model")
    adapter = tiny_adapter(path, tmp_path / "adapter", modules_to_save=["lm_head"])
    monkeypatch.setattr(check, "available_memory", lambda: FREE + WEIGHTS)
    monkeypatch.setattr(launch, "available_memory", lambda: FREE)

    def room(**flags):
        settings = ShardSettings(model_path=str(path), tokenizer_path="", **flags)
        dry_run = check.DryRun(settings, dry_run_load(settings))
        estimate = check.plan(settings, torch.device("cpu"), torch.float32, WEIGHTS, dry_run)
        assert estimate.room == launch.host_room(Assembly.load(settings, cpu_ops(), Group())).cache
        return estimate.room

    with_slot = room(max_loaded_adapters=1)
    assert with_slot < room()
    head_bytes = load_file(path / "model.safetensors")["model.embed_tokens.weight"].nbytes
    assert room(max_loaded_adapters=1, lora_adapters={"saved": str(adapter)}) == with_slot - head_bytes


@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_the_tokens_that_check_reports_fill_the_cache(tmp_path, monkeypatch, family):
    settings = ShardSettings(model_path=str(tiny_checkpoint(family, tmp_path)), tokenizer_path="", speculate=0)
    monkeypatch.setattr(check, "available_memory", lambda: 2**32)
    dry_run = check.DryRun(settings, dry_run_load(settings))
    estimate = check.plan(settings, torch.device("cpu"), torch.float32, WEIGHTS, dry_run)

    tokens = estimate.blocks * estimate.cache.block_size
    assert tokens * estimate.cache.token_bytes(estimate.blocks) == pytest.approx(estimate.room, rel=0.02)


@pytest.mark.parametrize("whole_experts", [False, True])
def test_check_plans_the_layers_and_weights_that_each_stage_loads(tmp_path, whole_experts):
    path = tiny_checkpoint("deepseek_v3", tmp_path, num_hidden_layers=5)
    layout = {"pipeline_parallel_size": 2, "enable_expert_parallel": whole_experts}
    settings = ShardSettings(model_path=str(path), tokenizer_path="", world_size=4, **layout)
    stored = sum(tensor.numel() for tensor in load_file(path / "model.safetensors").values())
    dry_run = check.DryRun(settings, dry_run_load(settings))
    estimate = check.plan(settings, torch.device("cpu"), torch.float32, stored, dry_run)

    with Shards(path, 4, make_ops=reference_ops, **layout) as shards:
        for (blocks, weights), engine in zip(estimate.stages, shards.engines[::2], strict=True):
            model = engine.runner.model
            matrices = [each.weight for each in (*model.linears, model.head, model.embed.tokens)]
            held = [each for matrix in matrices for each in (matrix if isinstance(matrix, list) else [matrix]) if each]
            assert blocks == model.own_blocks
            assert weights == pytest.approx(sum(each.values.numel() for each in held), rel=0.02)
    assert estimate.describe()["Stages"].count("(") == 2


# Families with an indexer are published as safetensors, so they always get a dry run.
WITHOUT_INDEXER = [family for family, config in NATIVE.items() if not any(key.startswith("index") for key in config)]


@pytest.mark.long
@pytest.mark.parametrize("family", [*WITHOUT_INDEXER, "gpt_bigcode", "cohere2", "phi", "bert"])
def test_without_a_dry_run_the_config_gives_the_attention_layers(family, tmp_path):
    if family == "bert":
        tiny_embedder(family, tmp_path)
        describe_pooling(tmp_path, "mean")
        heads = check.read_config(tmp_path)["num_attention_heads"]
        edit_config(tmp_path, num_key_value_heads=heads)  # All tiny configs have fewer, and no real BERT does.
    else:
        tiny_checkpoint(family, tmp_path)
    settings = ShardSettings(model_path=str(tmp_path), tokenizer_path="")
    ops = reference_ops()

    def bytes_for_100_tokens(spec):
        layers = [cache for cache in spec.caches if cache.kind in (CacheKind.FULL, CacheKind.WINDOW)]
        return sum(cache.block_bytes(ops, torch.float32) * min(cache.window or 100, 100) for cache in layers)

    loaded = load_model(settings, ops, Group()).spec
    assert bytes_for_100_tokens(check.estimate_spec(settings)) == bytes_for_100_tokens(loaded)
