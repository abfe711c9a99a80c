"""The file of `--models`, and the plan for its memory."""

import itertools
import json
import os
import random

import pytest

from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options
from shardline_launcher.commands.check import memory
from shardline_launcher.commands.cli import main
from shardline_launcher.config import memory_plan
from shardline_launcher.config.memory_plan import Demand, plan_memory
from shardline_launcher.config.model_set import settle_models
from tests.checkpoints import tiny_checkpoint
from tests.embedders import tiny_embedder
from tests.server import clean_environment

GB = 10**9


@pytest.fixture
def read(tmp_path):
    def read(text, **flags):
        (tmp_path / "models.toml").write_text(text)
        return settle_models(Options(models=str(tmp_path / "models.toml"), device="cpu", **flags), {})

    return read


def test_a_table_has_flags_as_a_command_line_does_and_wins_over_it(read):
    chat, small = read(
        """
        [chat]
        model-id = "owner/chat"
        served-model-name = ["gpt-4o", "chat"]
        max-concurrent-requests = 4
        quantize = "eetq"
        lora-adapters = ["a=/x", "b=/y"]
        trust-remote-code = false

        ["qwen2.5:0.5b"]
        model-id = "owner/small"
        """,
        max_concurrent_requests=9,
        trust_remote_code=True,
    )

    assert (chat.model_names, small.model_names) == (["chat", "gpt-4o"], ["qwen2.5:0.5b"])
    assert (chat.max_batch_size, chat.quantize, chat.max_loaded_adapters) == (4, "int8", 2)
    assert (small.max_batch_size, small.quantize, small.model_id) == (9, None, "owner/small")
    assert (chat.trust_remote_code, small.trust_remote_code) == (False, True)


def test_a_file_may_be_saved_as_on_windows(read):
    (model,) = read("\ufeff[chat]\r\nmodel-id = 'owner/chat'\r\n")

    assert (model.model_names, model.model_id) == (["chat"], "owner/chat")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", {}, "names no model"),
        ("[a", {}, "not valid TOML"),
        ("threads = 2", {}, "`threads` is in no model's table"),
        ("[a]\nthreads = 2", {}, r"\[a\] needs a line model-id"),
        ("[qwen2.5]\nmodel-id = 'x'", {}, r'as in \["qwen2.5"\]'),
        ("[a]\nmodel-id = 'x'\nthread = 2", {}, "is no flag; the nearest is `threads`"),
        ("[a]\nmodel-id = 'x'\nmax-best-of = 0", {}, r"`max-best-of` of \[a\] is wrong: expected an integer"),
        ("[a]\nmodel-id = 'x'\napi-key = 'k'", {}, "applies to the whole server"),
        ("[a]\nmodel-id = 'x'\nquantize = 'exl2'", {}, r"\[a\] --quantize exl2 is not implemented"),
        ("[a]\nmodel-id = 'x'\n[b]\nmodel-id = 'x'\nserved-model-name = 'a'", {}, "both named 'a'"),
        ("[a]\nmodel-id = 'x'\n['a:latest']\nmodel-id = 'y'", {}, "both named 'a'"),
        ("[a]\nmodel-id = 'x'", {"served_model_name": ["b"]}, "Drop --served-model-name"),
        ("[a]\nmodel-id = 'x'", {"nnodes": 2}, "serves from one node"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_remedy(read, text, flags, message):
    with pytest.raises(LaunchError, match=message):
        read(text, **flags)


def test_any_models_that_may_be_loaded_together_fit_the_memory(monkeypatch):
    monkeypatch.setattr(memory_plan, "available_memory", lambda: 64 * GB)
    draw, refused = random.Random(0), 0
    for _ in range(200):
        most = draw.choice([None, 1, 2, 3])
        demands = []
        for _ in range(draw.randint(1, 5)):
            own = {"num_shard": draw.randint(1, 2), "max_cache_bytes": draw.choice([None, None, 2 * GB])}
            demands.append(Demand(Options(max_loaded_models=most, **own), int(10 ** draw.uniform(7, 10.6)), True))
        at_once = min(most or 5, len(demands))
        try:
            planned = plan_memory(demands)
        except LaunchError as error:
            assert sum(sorted(demand.fixed_bytes for demand in demands)[-at_once:]) >= 64 * GB
            assert "--max-loaded-models" in str(error)
            refused += 1
            continue
        totals = [
            demand.weight_bytes + options.num_shard * (options.max_cache_bytes + memory_plan.HOST_PROCESS_BYTES)
            for demand, options in zip(demands, planned, strict=True)
        ]
        fullest = max(map(sum, itertools.combinations(totals, at_once)))
        assert fullest <= 64 * GB
        assert fullest > 0.79 * 64 * GB or any(demand.options.max_cache_bytes for demand in demands)
    assert 0 < refused < 100


def test_models_on_the_host_and_on_gpus_are_planned_apart(monkeypatch):
    monkeypatch.setattr(memory_plan, "available_memory", lambda: 11 * GB + memory_plan.HOST_PROCESS_BYTES)
    monkeypatch.setattr(memory_plan, "gpu_memory", lambda: 80 * GB + memory_plan.GPU_PROCESS_BYTES)

    planned = plan_memory([Demand(Options(num_shard=2), 60 * GB, False), Demand(Options(), GB, True)])

    assert [options.max_cache_bytes for options in planned] == [40 * GB, 8 * GB]


def test_check_shows_the_plan_and_which_model_would_fail(tmp_path, monkeypatch, capsys):
    chat = tiny_checkpoint("llama", tmp_path / "chat")
    tiny_embedder("bert", tmp_path / "embed")
    tables = {"chat": chat, "embed": tmp_path / "embed", "lost": tmp_path / "nowhere"}
    (tmp_path / "models.toml").write_text("".join(f'[{name}]\nmodel-id = "{path}"\n' for name, path in tables.items()))
    monkeypatch.setattr(os, "environ", clean_environment() | {"PORT": "0", "DEVICE": "cpu"})
    for module in (memory, memory_plan):
        monkeypatch.setattr(module, "available_memory", lambda: 2 * GB)

    assert main(["check", "--models", str(tmp_path / "models.toml"), "--json-output"]) == 1

    found = json.loads(capsys.readouterr().out)
    assert (found["memory"], found["refusals"]) == ("2.0 GB for all of them", [])
    assert [bool(table["refusals"]) for table in found["tables"].values()] == [False, False, True]
    caches = [float(found["tables"][name]["kv_cache"].split()[1]) for name in ("chat", "embed")]
    assert caches == pytest.approx([0.8 * (2000 - 2 * 400 - 250), 250], abs=2)
