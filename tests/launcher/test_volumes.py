"""Caches as TGI and failed downloads leave them, beside a Hub that moves on or is busy."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from shardline_common.model_files import weight_files
from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.prepare import checks
from tests.launcher.hub import using_hub

OLD, NEW, OTHER = "a" * 40, "b" * 40, "c" * 40
CONFIG = {"model_type": "llama", "vocab_size": 8, "num_attention_heads": 4}
SMALL = {"config.json": json.dumps(CONFIG), "tokenizer.json": "{}"}
SHARDS = {f"model-0000{number}-of-00002.safetensors": "w" * 500 for number in (1, 2)}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))})}
MISTRALS = {"consolidated.safetensors": "the same again"}
FILES = SMALL | INDEX | SHARDS | MISTRALS


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def hub(monkeypatch, data):
    with using_hub(monkeypatch, data, {"main": OLD}, {OLD: dict(FILES), NEW: dict(FILES)}) as server:
        yield server


@pytest.fixture
def served(hub, tmp_path, monkeypatch):
    def prepare(name="owner/open", offline=False, **flags):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        return Path(checks.prepare(Options(model_id=name, **flags), tmp_path, on_cpu=True).model_path)

    return prepare


def fill(cache, commit, files, name="open", ref="main"):
    folder = cache / f"models--owner--{name}"
    snapshot = folder / "snapshots" / commit
    snapshot.mkdir(parents=True)
    for file, content in files.items():
        (snapshot / file).write_text(content)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs" / ref).write_text(commit)
    return snapshot


def refuse_writes(cache):
    """Permissions would not stop root. Every download starts by taking a lock in this folder."""
    (cache / ".locks").write_text("")


@pytest.mark.parametrize("folder", ["hub", "."], ids=["since 2.3", "before 2.3"])
@pytest.mark.parametrize("state", ["offline", "read-only", "writable"])
def test_tgis_volume_is_served_as_it_is(hub, served, data, folder, state):
    snapshot = fill(data / folder, OLD, SMALL | SHARDS | MISTRALS)  # TGI takes every *.safetensors, and no index
    if state == "read-only":
        refuse_writes(data / folder)

    assert served(offline=state == "offline") == snapshot
    assert [path.name for path in weight_files(snapshot)] == list(SHARDS)
    assert hub.fetched <= INDEX.keys()


def test_safetensors_that_tgi_made_of_pickles_spare_a_download(hub, served, data):
    hub.commits[OLD] = SMALL | {"pytorch_model.bin": "pickle"}
    snapshot = fill(data / "hub", OLD, SMALL | {"model.safetensors": "converted"})

    assert served() == snapshot
    assert not hub.fetched


@pytest.mark.parametrize("obstacle", ["read-only", "gated", "only the weights fail"])
def test_a_commit_that_cannot_be_had_leaves_the_last_one_serving(hub, served, data, caplog, obstacle):
    name = "gated" if obstacle == "gated" else "open"
    snapshot = fill(data / "hub", OLD, FILES, name)
    hub.branches["main"] = NEW
    if obstacle == "read-only":
        refuse_writes(data / "hub")
    elif obstacle != "gated":
        hub.forbidden.add(max(SHARDS))

    assert served(f"owner/{name}") == snapshot
    assert f"Using the cached copy of owner/{name}, commit {OLD}" in caplog.text
    assert served(f"owner/{name}", offline=True) == snapshot
    assert try_to_load_from_cache(f"owner/{name}", max(SHARDS)) == str(snapshot / max(SHARDS))  # as TGI would, too


def test_a_commit_that_can_be_had_takes_over(hub, served, data):
    fill(data / "hub", OLD, FILES)
    hub.branches["main"] = NEW

    assert served().name == served(offline=True).name == NEW
    assert hub.fetched == FILES.keys() - MISTRALS.keys()


def test_a_ref_that_a_failed_download_moved_is_passed_over_but_not_for_another_branch(served, data, caplog):
    complete = fill(data / "hub", OLD, FILES)
    os.utime(complete, (0, 0))
    fill(data / "hub", OTHER, FILES, ref="awq")
    fill(data / "hub", NEW, SMALL | {min(SHARDS): "w"})

    assert served(offline=True) == complete
    assert "last complete copy" in caplog.text
    assert served(offline=True, revision=OLD) == complete
    shutil.rmtree(complete)
    with pytest.raises(LaunchError, match="incomplete: only 1 of the 2"):
        served(offline=True)


@pytest.mark.parametrize(
    "request_", [("GET", ""), ("HEAD", "config.json"), ("HEAD", min(SHARDS)), ("GET", min(SHARDS))]
)
def test_a_busy_hub_is_asked_again(hub, served, monkeypatch, request_):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.busy[request_] = 2

    assert (served() / min(SHARDS)).read_text() == SHARDS[min(SHARDS)]
    assert hub.busy[request_] == 0


def test_a_single_file_wins_over_a_stale_index(hub, served):
    hub.commits[OLD] = SMALL | INDEX | {"model.safetensors": "whole"}

    assert [path.name for path in weight_files(served())] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "abacus"}, {}, "abacus"),
        ({"quantization_config": {"quant_method": "exl2"}}, {}, "exl2"),
        ({"rope_scaling": {"rope_type": "spiral"}}, {}, "spiral"),
        ({"model_type": "bloom"}, {"rope_factor": 2}, "no rotary positions"),
        ({"model_type": "t5"}, {"dtype": "float16"}, "overflow float16"),
        ({}, {"dtype": "float32"}, "Too little memory"),
    ],
)
def test_what_cannot_be_served_costs_no_weights(hub, served, monkeypatch, config, flags, message):
    monkeypatch.setattr(checks, "available_memory", lambda: 1500)
    hub.commits[OLD]["config.json"] = json.dumps(CONFIG | {"dtype": "bfloat16"} | config)

    with pytest.raises(LaunchError, match=message):
        served(**flags)
    assert not hub.fetched & SHARDS.keys()


def test_a_model_whose_weights_lie_elsewhere_is_served_without_the_hub_too(hub, served, tmp_path):
    weights = tmp_path / "weights"
    weights.mkdir()
    (weights / "model.safetensors").write_text("ours")

    served(weights_cache_override=str(weights))
    hub.busy["GET", ""] = 100
    merged = served(weights_cache_override=str(weights), offline=True)

    assert (merged / "model.safetensors").read_text() == "ours"
    assert not hub.fetched & SHARDS.keys()


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["model_00001-of-00002.safetensors", "model_00002-of-00002.safetensors", "adapter_model.safetensors"], 2),
        ([f"model-0000{number}-of-00002.safetensors" for number in range(3)], 3),  # gpt-oss counts from 0
        (["pytorch_model-00001-of-00001.bin", "training_args.bin", "consolidated.00.safetensors"], 1),
        (["pytorch_model.bin", "model-00001-of-00002.safetensors"], 1),  # a conversion that was interrupted
        (["gptq_model-4bit-128g.safetensors"], 1),
        (["consolidated.safetensors"], 0),
    ],
)
def test_weights_are_found_without_an_index(tmp_path, files, chosen):
    if chosen:
        assert [path.name for path in weight_files(tmp_path, files)] == files[:chosen]
    else:
        with pytest.raises(LaunchError, match="no weights"):
            weight_files(tmp_path, files)
