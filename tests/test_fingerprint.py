"""A fingerprint changes with everything that changes an answer, and with nothing else."""

import shutil
from functools import partial

import torch

from tests.checkpoints import copied_checkpoint, edit_config, edit_tensors, shared_checkpoint
from tests.harness import Shards, cpu_ops, reference_ops
from tests.router.fakes import fake_service, write_tokenizer
from tests.router.wire import serve

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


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

        async def of_reply(**fields):
            return (await wire.post("/v1/chat/completions", CHAT | fields)).json["system_fingerprint"]

        base = (await wire.get("/info")).json["fingerprint"]
        assert await of_reply() == base
        assert base.encode() in (await wire.post("/v1/chat/completions", CHAT | {"stream": True})).data

        adapted = await of_reply(model="first")
        assert adapted == await of_reply(model="copy") != base
        (first / "adapter_model.safetensors").write_text("other weights")
        assert await of_reply(model="first") not in (base, adapted)

        wire.service.info.fingerprint = "updated"
        assert await of_reply() == (await wire.get("/info")).json["fingerprint"] != base
