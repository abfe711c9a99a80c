"""From flags and variables to the settings that each process reads."""

import argparse
import json
from dataclasses import fields
from pathlib import Path

import pytest

from shardline_common.flags import flags_of
from shardline_common.process import gpus as gpus_module
from shardline_common.process.errors import LaunchError
from shardline_common.settings import SETTINGS_VARIABLE, Options, Prepared, RouterSettings, ShardSettings
from shardline_launcher.config import plan
from shardline_launcher.config.options import UsageError, add_flags, read_options, settle, split_words

PREPARED = Prepared(model_path="/model", tokenizer_path="/model/tokenizer.json", config_digest="0")
# Each flag of text-generation-launcher 3.3, with a value that it takes there; None for a switch.
TGI_FLAGS = {
    "model-id": "owner/name", "revision": "v1", "trust-remote-code": None, "num-shard": "2", "sharded": "true",
    "quantize": "gptq", "dtype": "bfloat16", "kv-cache-dtype": "fp8_e5m2", "speculate": "2", "lora-adapters": "a,b@v1",
    "max-input-tokens": "100", "max-input-length": "100", "max-total-tokens": "200", "max-batch-prefill-tokens": "300",
    "max-batch-total-tokens": "400", "max-batch-size": "5", "max-concurrent-requests": "6",
    "waiting-served-ratio": "1.2", "max-waiting-tokens": "7", "max-best-of": "1", "max-stop-sequences": "2",
    "max-top-n-tokens": "3", "max-client-batch-size": "4", "payload-limit": "1000", "validation-workers": "1",
    "enable-prefill-logprobs": None, "disable-grammar-support": None, "tokenizer-config-path": "/t.json",
    "watermark-gamma": "0.25", "watermark-delta": "1", "cuda-graphs": "0", "cuda-memory-fraction": "0.5",
    "disable-custom-kernels": None, "rope-scaling": "dynamic", "rope-factor": "2", "hostname": "::1", "port": "80",
    "prometheus-port": "9001", "api-key": "key", "cors-allow-origin": "https://a.example", "shard-uds-path": "/run/s",
    "master-addr": "node-0", "master-port": "1234", "huggingface-hub-cache": "/data", "weights-cache-override": "/w",
    "json-output": None, "otlp-endpoint": "collector:4317", "otlp-service-name": "llm",
    "graceful-termination-timeout": "5", "usage-stats": "off", "ngrok": None, "ngrok-authtoken": "t", "ngrok-edge": "e",
}  # fmt: skip


def read(line="", **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return read_options(parser.parse_args(line.split()), environment)


def settled(line="", gpus=0, **environment):
    return settle(read(line, **environment)[0], environment, gpus)


def settings_of(command):
    return json.loads(command.environment[SETTINGS_VARIABLE])


@pytest.mark.parametrize(("name", "value"), TGI_FLAGS.items())
def test_each_tgi_flag_and_its_variable_mean_the_same(name, value):
    from_flag, _ = read(f"--{name} {value or ''}")
    from_variable, _ = read(**{name.upper().replace("-", "_"): value or "true"})

    assert from_flag == from_variable != Options()


def test_the_command_line_wins_and_empty_variables_are_unset():
    options, _ = read("-p 81 -g 3 --cors-allow-origin a --cors-allow-origin b,c", PORT="80", QUANTIZE="", ENV="prod")

    assert options == Options(port=81, graceful_termination_timeout=3, cors_allow_origin=["a", "b", "c"])


def test_the_variables_of_sagemaker_and_vertex_win_over_the_plain_ones():
    options, _ = read(
        MODEL_ID="plain", HF_MODEL_ID="owner/name", HF_MODEL_REVISION="v1", SM_NUM_GPUS="4", HF_MODEL_QUANTIZE="awq",
        HF_MODEL_TRUST_REMOTE_CODE="true", PORT="80", AIP_HTTP_PORT="8080", AIP_PREDICT_ROUTE="/p",
    )  # fmt: skip

    assert options == Options(
        model_id="owner/name", revision="v1", num_shard=4, quantize="awq", trust_remote_code=True, port=8080,
        vertex_predict_route="/p", hostname="0.0.0.0",
    )  # fmt: skip
    assert read(SM_NUM_GPUS="0")[0] == Options()


@pytest.mark.parametrize("hostname", ["pod-7d9f", "localhost"])
def test_the_variables_of_kubernetes_do_no_harm(hostname):
    link = "tcp://192.0.2.1:80"
    options, notices = read(HOSTNAME=hostname, PORT=link, MASTER_PORT=link, PROMETHEUS_PORT=link)

    assert options == Options()
    assert len(notices) == 4
    assert read("--hostname localhost")[0].hostname == "127.0.0.1"


def test_what_has_no_effect_or_another_meaning_gets_one_notice_without_its_value():
    options, notices = read("--quantize eetq --ngrok-authtoken hunter2", MAX_WAITING_TOKENS="20", ATTENTION="paged")

    assert options.quantize == "int8"
    assert [notice.split()[0] for notice in notices] == [
        "--quantize", "--max-waiting-tokens", "--ngrok-authtoken", "ATTENTION",
    ]  # fmt: skip
    assert "hunter2" not in str(notices)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PORT", "eighty"), ("PORT", "70000"), ("JSON_OUTPUT", "maybe"), ("NUM_SHARD", "0"), ("ROPE_FACTOR", "nan")],
)
def test_an_unreadable_variable_is_named(variable, value):
    with pytest.raises(UsageError, match=f"{variable}: expected .*{value}"):
        read(**{variable: value})


@pytest.mark.parametrize(
    ("value", "level"), [("WARN", "warn"), ("info,h2=off", "info"), ("text_generation_router=debug,a=warn", "debug")]
)
def test_log_level_takes_filter_expressions(value, level):
    assert read(LOG_LEVEL=value)[0].log_level == level


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-input-tokens 9 --max-input-length 9", "only one"),
        ("--max-input-length 9 --max-total-tokens 9", r"--max-input-tokens \(9\) must be less than"),
        ("--max-total-tokens 9 --max-batch-total-tokens 8", "at most --max-batch-total-tokens"),
        ("--max-batch-prefill-tokens 9 --max-batch-total-tokens 8", "at most --max-batch-total-tokens"),
        ("--sharded true", "at least 2"),
        ("--sharded false --num-shard 2", "one shard"),
        ("--quantize bitsandbytes-nf4", "not implemented"),
        ("--nnodes 2", "SHARDLINE_GROUP_SECRET"),
        ("--nnodes 2 --num-shard 3", "multiple of --nnodes"),
        ("--nnodes 2 --node-rank 2", "less than --nnodes"),
        ("--draft-model-id small --speculate 0", "unused"),
    ],
)
def test_options_that_contradict_each_other_stop_the_launch(line, message):
    with pytest.raises(LaunchError, match=message):
        settled(line)


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,3", "NVIDIA_VISIBLE_DEVICES": "0,1,2,3"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "0"}, 0),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,2"}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"}, 3),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, 7),
        ({}, 7),
    ],
)
def test_the_shard_count_defaults_to_the_visible_gpus(environment, count, monkeypatch):
    monkeypatch.setattr(gpus_module, "_ask_driver", lambda: 7)
    gpus = gpus_module.count_gpus(environment)

    assert gpus == count
    assert settled(gpus=gpus).num_shard == max(count, 1)
    assert settled("--nnodes 2", gpus, SHARDLINE_GROUP_SECRET="s").num_shard == 2 * max(count, 1)
    assert settled("--sharded false", gpus).num_shard == 1


@pytest.mark.parametrize(
    ("line", "slots"),
    [
        ("", 0),
        ("--lora-adapters a,b", 2),
        ("--lora-adapters a --allow-hub-adapters", 17),
        ("--lora-adapter-dir d --max-loaded-adapters 3", 3),
    ],
)
def test_there_are_adapter_slots_whenever_adapters_are_possible(line, slots):
    assert settled(line).max_loaded_adapters == slots


def test_every_setting_has_a_flag_or_is_worked_out():
    wiring = {"address", "shard_address", "rank", "world_size", "local_rank", "local_world_size", "rendezvous"}
    wiring |= {"http_socket", "launcher_socket", "model_set_file", "runtime_directory"}
    settings = {entry.name for entry in (*fields(RouterSettings), *fields(ShardSettings))}

    assert settings - flags_of(Options).keys() - {entry.name for entry in fields(Prepared)} == wiring


def test_flags_reach_the_process_that_needs_them():
    options = settled("--max-concurrent-requests 9 --rope-factor 2 --quantize gptq --api-key k --max-input-length 7")
    (shard,) = map(settings_of, plan.shard_commands(options, PREPARED, Path("/run"), "file:///run/r"))
    router = settings_of(plan.router_command(plan.router_settings(options, PREPARED, Path("/run"))))

    assert (shard["max_batch_size"], shard["rope_scaling"], shard["quantize"]) == (9, "linear", None)
    assert (router["api_key"], router["max_input_tokens"], router["shard_address"]) == ("k", 7, shard["address"])
    assert shard["api_key"] is None


def test_only_shards_on_other_nodes_listen_on_the_network():
    def shards(node):
        options = settled(f"--nnodes 2 --num-shard 4 --node-rank {node}", SHARDLINE_GROUP_SECRET="s")
        commands = plan.shard_commands(options, PREPARED, Path("/run"), "tcp://node-0:1")
        return [(each["rank"], each["local_rank"], each["address"]) for each in map(settings_of, commands)]

    assert shards(0) == [(0, 0, "unix:/run/shard-0"), (1, 1, "unix:/run/shard-1")]
    assert shards(1) == [(2, 0, "0.0.0.0:0"), (3, 1, "0.0.0.0:0")]


def test_hub_tokens_are_taken_in_the_order_of_tgi():
    def token(**environment):
        return plan.child_environment(Options(), environment).get("HF_TOKEN")

    assert token(HF_API_TOKEN="a", HF_TOKEN="b", HUGGING_FACE_HUB_TOKEN="c") == "a"
    assert token(HF_TOKEN="b", HUGGING_FACE_HUB_TOKEN="c") == "b"
    assert token(HF_TOKEN="", HUGGING_FACE_HUB_TOKEN="c") == "c"
    assert token() is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model-id x", "-p 81", "", "--json-output\n"], ["--model-id", "x", "-p", "81", "--json-output"]),
        (["--model-id=x --port=81"], ["--model-id=x", "--port=81"]),
        (["--model-id", "x\n  --port 81"], ["--model-id", "x", "--port", "81"]),
        (["--model-id", "/my models/x", "--api-key=two words", "--revision", ""], None),
    ],
)
def test_an_argument_that_holds_flags_is_split_as_in_tgis_image(arguments, words):
    assert split_words(arguments) == (words or arguments)
