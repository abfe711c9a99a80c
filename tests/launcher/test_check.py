"""`shardline check`, against what a launch finds."""

import json
import os

import pytest
import torch

from shardline_common.settings import ShardSettings
from shardline_launcher.commands.check import memory
from shardline_launcher.commands.cli import main
from shardline_shard.models.dry_run import dry_run_load, dry_run_native
from shardline_shard.server.memory_plan import HOST_RESERVE
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    FALLBACK,
    HYBRIDS,
    NATIVE,
    STOCK,
    edit_config,
    edit_tensors,
    tiny_checkpoint,
    write_tokenizer,
)
from tests.launcher.hub import using_hub
from tests.server import clean_environment
from tests.shard.weights.makers import VARIANTS, assemble

LLAMA = {
    **{"model_type": "llama", "dtype": "bfloat16", "vocab_size": 300, "max_position_embeddings": 4096},
    **{"hidden_size": 512, "num_hidden_layers": 10, "num_attention_heads": 8, "num_key_value_heads": 2},
}
TOKEN_BYTES = 10 * 2 * 2 * 64 * 2
COMMIT = "c" * 40


@pytest.fixture
def hub(monkeypatch, tmp_path):
    write_tokenizer(tmp_path)
    files = {"config.json": json.dumps(LLAMA), "pytorch_model.bin": "w" * 3000}
    files["tokenizer.json"] = json.dumps(json.loads((tmp_path / "tokenizer.json").read_text()))
    with using_hub(monkeypatch, tmp_path / "home", {"main": COMMIT}, {COMMIT: files}) as server:
        yield server


@pytest.fixture
def check(hub, monkeypatch, capsys):
    def run(flags="", **variables):
        monkeypatch.setattr(os, "environ", clean_environment() | {"PORT": "0", "DEVICE": "cpu"} | variables)
        monkeypatch.setattr(memory, "available_memory", lambda: HOST_RESERVE + 3000 + 10_000_000)
        status = main(["check", "--model-id", "owner/open", *flags.split()])
        assert "pytorch_model.bin" not in hub.fetched
        return status, capsys.readouterr().out

    return run


def test_it_prints_the_lane_the_memory_and_what_is_ignored(check):
    status, text = check(
        "--max-waiting-tokens 7 --speculate 0 --max-batch-size 1", MAX_TOTAL_TOKENS="1000", ATTENTION="flashinfer"
    )

    assert status == 0
    assert "Lane      native" in text
    assert "Download  3.0 kB" in text
    assert "Tensors   not checked" in text
    logits = 3 * 4 * LLAMA["vocab_size"] * 257  # of a step that verifies a predicted output
    blocks = int(0.8 * (10_000_000 - logits)) // (16 * TOKEN_BYTES) - 1  # without the scratch block
    assert f"{16 * blocks:,} tokens of 5.1 kB; 1.4 requests of 1,000 tokens (estimated from the config)" in text
    assert "--max-waiting-tokens has no effect" in text
    assert "ATTENTION has no effect" in text


@pytest.mark.long
@pytest.mark.parametrize(("model_type", "lane"), [("cohere", "paged"), ("mamba", "stock")])
def test_a_model_without_native_code_is_told_what_its_lane_lacks(check, hub, model_type, lane):
    hub.commits[COMMIT]["config.json"] = json.dumps(LLAMA | {"model_type": model_type})
    status, text = check()

    assert (status, f"Lane      {lane}, which lacks" in text) == (0, True), text
    assert check("--num-shard 2 --max-total-tokens 64")[0] == (lane == "stock")


def test_a_shards_warning_is_a_notice(check, hub):
    hub.commits[COMMIT]["config.json"] = json.dumps(LLAMA | {"model_type": "gemma2"})
    status, text = check("--dtype float16 --json-output")

    assert (status, json.loads(text)["refusals"]) == (0, [])
    assert "overflow float16" in json.loads(text)["notices"][0]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({}, "--max-total-tokens 2000", "a KV cache for 2000 tokens takes 9 MiB"),
        ({}, "--max-input-tokens 2000", "a KV cache for 2001 tokens"),
        ({}, "--max-total-tokens 5000", "only 4096 positions"),
        ({}, "--max-input-tokens 9 --max-total-tokens 9", "must be less than"),
        ({}, "--num-shard 3 --pipeline-parallel-size 2", "a multiple of --pipeline-parallel-size 2"),
        ({}, "--num-shard 18 --pipeline-parallel-size 2", "Use --num-shard 16 or fewer"),
        ({}, "--quantize exl2", "not implemented"),
        ({}, "--lora-adapters owner/missing", "was not found"),
        ({"model_type": "abacus"}, "", "abacus"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "", "spiral"),
    ],
)
def test_it_exits_with_1_if_the_launch_would_fail(check, hub, config, flags, message):
    hub.commits[COMMIT]["config.json"] = json.dumps(LLAMA | config)
    status, text = check(flags)

    assert status == 1
    assert any(line.startswith("Refused") and message in line for line in text.splitlines()), text


@pytest.mark.parametrize(
    ("generation", "flags", "line"),
    [
        ({"penalty_alpha": 0.6}, "", "Notice    The model's generation_config.json asks for"),
        ({"top_k": "many"}, "", "Refused   In the model's generation_config.json, `top_k`"),
        ({"top_k": "many"}, "--ignore-generation-config", "Nothing here would stop the launch."),
    ],
)
def test_it_reads_the_generation_config(check, hub, generation, flags, line):
    hub.commits[COMMIT]["generation_config.json"] = json.dumps(generation)
    assert line in check(flags)[1]


def publish(hub, path):
    hub.commits[COMMIT] = {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize(
    ("kind", "stray"),
    [("llama", True), ("olmo", False), ("olmo", True), ("mamba", True), ("ct-int4-asymmetric", False)],
)
def test_the_headers_on_the_hub_show_a_tensor_that_would_go_unread(check, hub, tmp_path, kind, stray):
    path = tmp_path / "model"
    assemble(kind, path) if kind in VARIANTS else tiny_checkpoint(kind, path)
    if stray:
        edit_tensors(path, lambda tensors: tensors | {"linear.weight": torch.ones(2)})
    publish(hub, path)
    status, text = check("--max-total-tokens 64")

    assert (status, "does not use: `linear.weight`" in text) == (stray, stray), text
    assert not list((tmp_path / "home").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"num_hidden_layers": 3}, "has no tensor `model.layers.2."),
        ("llama", {"intermediate_size": 64}, "the model's config implies [64, 96]"),
        ("llama", {"hidden_act": "mish"}, "`mish` is not supported"),
        ("olmo", {"num_hidden_layers": 3}, "lacks 7 tensors, such as `model.layers.2."),
        ("olmo", {"intermediate_size": 8}, "the model's config implies [64, 8]"),
        ("mamba", {"use_bias": True}, "lacks 4 tensors, such as `backbone.layers.0.mixer.in_proj.bias`"),
    ],
)
def test_it_refuses_a_config_that_the_tensors_do_not_fit(check, hub, tmp_path, family, config, message):
    publish(hub, edit_config(tiny_checkpoint(family, tmp_path / "model"), **config))
    status, text = check()

    assert (status, message in text) == (1, True), text


def test_it_fits_adapters_to_the_model(check, hub, tmp_path):
    path, other = tiny_checkpoint("llama", tmp_path / "model"), tiny_checkpoint("qwen3", tmp_path / "other")
    own, foreign = tiny_adapter(path, tmp_path / "own"), tiny_adapter(other, tmp_path / "foreign")
    publish(hub, path)
    status, text = check(f"--lora-adapters own={own},foreign={foreign} --json-output")

    (refusal,) = json.loads(text)["refusals"]
    assert status == 1
    assert refusal.startswith("The adapter foreign cannot be served: it is for another model")


@pytest.mark.long
@pytest.mark.parametrize("kind", [*NATIVE, *FALLBACK, *HYBRIDS, *STOCK, *VARIANTS])
def test_a_dry_run_accepts_what_the_launch_serves(kind, tmp_path):
    assemble(kind, tmp_path) if kind in VARIANTS else tiny_checkpoint(kind, tmp_path)
    shards = 2 if kind in NATIVE else 1
    settings = ShardSettings(model_path=str(tmp_path), tokenizer_path="", world_size=shards)
    if kind in NATIVE:
        dry_run_native(settings)
    model = dry_run_load(settings).model
    assert (model.spec.implementation == "native") == (kind in NATIVE or kind in VARIANTS)


def test_the_size_of_the_weights_follows_the_tensors_type_and_not_the_configs(check, tmp_path):
    path = tiny_checkpoint("llama", tmp_path / "model", dtype=torch.bfloat16)
    size = memory.show((path / "model.safetensors").stat().st_size)
    _, text = check(f"--model-id {edit_config(path, 'dtype')} --dtype bfloat16")
    assert f"about {size}" in text
