"""A fingerprint changes with everything that changes an answer, and with nothing else."""

import shutil
from dataclasses import fields
from functools import partial

import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import HardwareFlags, LimitFlags, ModelFlags, ServerFlags
from shardline_router.backend import adapter_sources
from shardline_router.backend.adapter_sources import Found
from shardline_router.service import fingerprint as router
from shardline_shard.server import fingerprint as shard
from tests.checkpoints import copied_checkpoint, edit_config, edit_tensors, shared_checkpoint
from tests.harness import Shards, cpu_ops, reference_ops
from tests.router.backend.test_adapters import write_adapter
from tests.router.fakes import fake_service, write_tokenizer
from tests.router.wire import serve

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
COUNTED_BY_THEIR_EFFECT = """model_id revision weights_cache_override tokenizer_config_path trust_remote_code dtype
quantize device num_shard sharded disable_custom_kernels disable_paged_lane max_input_length pipeline_parallel_size
enable_expert_parallel"""
ONLY_REFUSE = """max_best_of max_stop_sequences max_top_n_tokens max_client_batch_size payload_limit max_json_depth
max_grammar_bytes max_audio_seconds client_timeout api_key api_keys_file cors_allow_origin"""
CHANGE_NO_ANSWER = """served_model_name huggingface_hub_cache threads cuda_graphs cuda_memory_fraction hostname port
enable_training_api validation_workers max_stored_response_bytes compute_type vertex_predict_route vertex_health_route
graceful_termination_timeout step_timeout max_shard_restarts shard_uds_path enable_return_routed_experts"""


def test_a_flag_of_the_model_hardware_limits_or_server_is_hashed_or_known_not_to_need_it():
    names = {each.name for group in (ModelFlags, HardwareFlags, LimitFlags, ServerFlags) for each in fields(group)}
    unhashed = names - {*router.FLAGS, *shard.FLAGS, *shard.GPU_FLAGS}
    assert unhashed == {*COUNTED_BY_THEIR_EFFECT.split(), *ONLY_REFUSE.split(), *CHANGE_NO_ANSWER.split()}


def of_shards(path, **arguments):
    with Shards(path, **arguments) as shards:
        return shards.info.fingerprint


def test_the_shards_part_follows_the_bits(tmp_path):
    path = shared_checkpoint("llama")
    trained = copied_checkpoint("llama", tmp_path / "trained")
    edit_tensors(trained, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1})
    different = [
        of_shards(path),
        of_shards(trained),
        of_shards(edit_config(copied_checkpoint("llama", tmp_path / "edited"), rms_norm_eps=0.1)),
        of_shards(path, make_ops=partial(cpu_ops, torch.bfloat16)),
        of_shards(path, make_ops=reference_ops),
        of_shards(path, make_ops=reference_ops, ranks=2),
        of_shards(path, quantize="int8"),
        of_shards(path, rope_factor=2.0),
    ]
    assert len(set(different)) == len(different)
    moved = copied_checkpoint("llama", tmp_path / "moved")
    assert of_shards(moved, speculate=3, max_batch_size=4, blocks=64) == different[0]


def test_a_change_to_the_shards_own_code_changes_it(tmp_path, monkeypatch):
    path = shared_checkpoint("llama")
    fingerprints = [of_shards(path)]
    for number, changed in enumerate(
        [None, "layers/linear.py", "ops/cpu/kernels/linear.cpp", "ops/cpu/kernels/simd.h"]
    ):
        copy = shutil.copytree(shard.PACKAGE, tmp_path / str(number), ignore=shutil.ignore_patterns("*.so", "*.pyc"))
        if changed:
            (copy / changed).write_text((copy / changed).read_text() + "\n")
        with monkeypatch.context() as patch:
            patch.setattr(shard, "PACKAGE", copy)
            fingerprints.append(of_shards(path))
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 4


def test_a_checkpoints_own_code_counts_where_it_is_run(tmp_path):
    path = copied_checkpoint("falcon", tmp_path)
    with Shards(path, trust_remote_code=True) as shards:
        runner = shards.engines[0].runner
        (path / "modeling.py").write_text("SCALE = 2")
        assert shard.rank_fingerprint(runner.model, runner.ops, shards.settings) != shards.info.fingerprint


def test_adapters_that_could_not_be_read_do_not_pass_for_each_other(tmp_path, monkeypatch):
    def unreadable(file):
        raise LaunchError("Too many open files.")

    for name in "ab":
        write_adapter(tmp_path / name, f"weights of {name}")
    with monkeypatch.context() as patch:
        patch.setattr(adapter_sources, "file_digest", unreadable)
        first, second = (Found.of(name, [(tmp_path / name, 1.0)]) for name in "ab")
    assert first.contents != second.contents

    copy = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    assert Found.of("a", first.parts).contents == Found.of("copy", [(copy, 1.0)]).contents


async def test_the_router_adds_its_files_and_flags(tmp_path):
    async def of_service(name, files=None, shards="a", **settings):
        directory = tmp_path / name
        directory.mkdir()
        write_tokenizer(directory)
        for file, text in (files or {}).items():
            (directory / file).write_text(text)
        async with fake_service(directory, info={"fingerprint": shards}, **settings) as service:
            return service.fingerprint

    different = [
        await of_service("plain"),
        await of_service("weights", shards="b"),
        await of_service("template", {"chat_template.jinja": "{{ messages[0].content }}"}),
        await of_service("defaults", {"generation_config.json": '{"repetition_penalty": 1.1}'}),
        await of_service("controls", allow_control_tokens=True),
    ]
    assert len(set(different)) == len(different)
    assert await of_service("same", {"README.md": "new"}, max_concurrent_requests=3, model_id="b") == different[0]


async def test_replies_carry_it_and_an_adapter_adds_its_contents(tmp_path):
    first = tmp_path / "adapters" / "first"
    first.mkdir(parents=True)
    (first / "adapter_config.json").write_text("{}")
    (first / "adapter_model.safetensors").write_text("weights")
    shutil.copytree(first, first.with_name("copy"))

    async with serve(tmp_path, lora_adapter_dir=str(first.parent), info={"adapter_slots": 2}) as wire:

        async def of_reply(**changes):
            return (await wire.post("/v1/chat/completions", CHAT | changes)).json["system_fingerprint"]

        base = (await wire.get("/info")).json["fingerprint"]
        assert await of_reply() == base
        assert base.encode() in (await wire.post("/v1/chat/completions", CHAT | {"stream": True})).data

        adapted = await of_reply(model="first")
        assert adapted == await of_reply(model="copy") != base
        (first / "adapter_model.safetensors").write_text("other weights")
        assert await of_reply(model="first") not in (base, adapted)

        wire.service.info.fingerprint = "updated"
        assert await of_reply() == (await wire.get("/info")).json["fingerprint"] != base
