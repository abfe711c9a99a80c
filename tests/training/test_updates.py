"""After a weight update the server has the bits of one that was started on the new weights, or else its old ones."""

import asyncio
import errno
import gc
import shutil
import weakref
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_router.backend.beams import BeamSet
from shardline_shard.models.reload import Reload
from shardline_shard.speculation import self_draft
from tests.adapters import tiny_adapter, trained_adapter
from tests.checkpoints import edit_config, shared_checkpoint, stock_model, tiny_checkpoint
from tests.router.fakes import until
from tests.shard.models.test_reload import DOWN, cut_off, edited_copy, trained, with_tensor, without
from tests.speculators import add_prediction_head
from tests.training.rig import PROMPT, fresh_bits, serve

UPDATE = "/update_weights_from_disk"


@pytest.fixture
def old():
    return shared_checkpoint("llama")


@pytest.fixture
def new(old, tmp_path):
    return edited_copy(old, tmp_path / "new", trained)


@pytest.mark.parametrize("ranks", [1, 2])
async def test_an_update_from_disk_outlives_its_files_and_the_shards(old, new, tmp_path, ranks):
    async with serve(new, tmp_path, ranks) as fresh:
        expected, shards_fingerprint = await fresh.bits(), fresh.service.info.fingerprint
    async with serve(old, tmp_path, ranks) as rig:
        before, fingerprint = await rig.bits(), await rig.fingerprint()
        assert (await rig.complete())["usage"]["prompt_tokens_details"]["cached_tokens"]

        reply = await rig.ok(UPDATE, {"model_path": str(new), "weight_version": 7})
        assert (reply["success"], reply["weight_version"]) == (True, "7")
        assert await rig.bits() == expected != before
        assert rig.service.info.fingerprint == shards_fingerprint
        assert (await rig.get("/weight_info")).json == {"weight_version": "7", "fingerprint": await rig.fingerprint()}
        assert await rig.fingerprint() != fingerprint

        save_file(load_file(old / "model.safetensors"), new / "model.safetensors")  # as a trainer saves its next step
        rig.launches[-1].kill()
        assert await rig.bits() == expected
        assert len(rig.launches) == 2

        await rig.ok(UPDATE, {"model_path": str(old)})
        assert (await rig.bits(), await rig.fingerprint()) == (before, fingerprint)
        assert len(rig.staged) == 1


async def test_a_checkpoint_on_another_file_system_is_copied(old, new, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    expected = await fresh_bits(new, tmp_path)
    async with serve(old, tmp_path) as rig:
        await rig.ok(UPDATE, {"model_path": str(new)})
        cut_off(new)
        rig.launches[-1].kill()
        assert await rig.bits() == expected


async def test_a_wake_does_not_serve_weights_that_were_written_over_those_of_an_update(old, new, tmp_path):
    async with serve(old, tmp_path) as rig:
        before = await rig.bits()
        await rig.ok(UPDATE, {"model_path": str(new)})
        await rig.ok("/sleep")
        shutil.copyfile(old / "model.safetensors", new / "model.safetensors")
        try:
            reply = await rig.post("/wake_up")
            assert reply.status == 400 and "overwritten" in reply.json["message"]
            await rig.ok(UPDATE, {"model_path": str(new)})
            assert await rig.ok("/wake_up") == {"is_sleeping": False}
        finally:
            gc.unfreeze()
        assert await rig.bits() == before


async def test_a_bad_checkpoint_gets_a_400_and_disturbs_no_request(old, tmp_path):
    faults = [
        (shutil.rmtree, "is not a directory"),
        (cut_off, "Cannot read"),
        (lambda path: (path / "model.safetensors").unlink(), "has no weights"),
        (lambda path: (path / "config.json").write_text("{"), "not valid JSON"),
        (lambda path: edit_config(path, num_attention_heads="six"), ""),
        (without(DOWN), f"has no tensor `{DOWN}`"),
        (with_tensor(DOWN, 96, 64), "has shape [96, 64]"),
    ]
    async with serve(old, tmp_path, ranks=2) as rig:
        expected, fingerprint = await rig.bits(max_tokens=12), await rig.fingerprint()
        async with rig.in_flight(rig.bits(max_tokens=12)) as running:
            for spoil, cause in faults:
                bad = edited_copy(old, tmp_path / "bad", trained)
                spoil(bad)
                reply = await rig.post(UPDATE, {"model_path": str(bad), "abort_all_requests": True})
                assert (reply.status, reply.json["success"]) == (400, False)
                assert cause in reply.json["message"] and "node-0" not in reply.json["message"]
            assert not running.done()
        assert await running == expected
        assert (await rig.fingerprint(), rig.staged, len(rig.launches)) == (fingerprint, [], 1)


async def test_no_rank_takes_an_update_that_one_node_cannot(old, new, tmp_path):
    async with serve(old, tmp_path, ranks=2, nodes=2) as rig:
        before = await rig.bits()
        rig.directories[1].rmdir()
        assert (await rig.post(UPDATE, {"model_path": str(new)})).status == 400
        assert await rig.bits(cache_salt="cold") == before
        assert not any(rig.directories[0].iterdir())


async def test_a_rank_that_fails_halfway_through_its_weights_is_replaced(old, new, tmp_path, monkeypatch):
    apply, failures = Reload.apply, iter([True, True])

    def fail_twice(reload):
        if next(failures, False):
            reload.matrices[0].new.pack(reload.matrices[0].old)
            raise MemoryError
        return apply(reload)

    monkeypatch.setattr(Reload, "apply", fail_twice)
    async with serve(old, tmp_path) as rig:
        before = await rig.bits()
        assert (await rig.post(UPDATE, {"model_path": str(new)})).status == 500
        assert await rig.bits() == before
        assert (len(rig.launches), rig.staged) == (3, [])


async def test_an_update_waits_for_the_requests_in_flight_unless_a_pause_keeps_them(old, new, tmp_path):
    async with serve(old, tmp_path) as rig:
        old_ids, _ = await rig.bits(max_tokens=12)
        async with rig.in_flight(rig.complete(max_tokens=12)) as running:
            await rig.ok(UPDATE, {"model_path": str(new), "weight_version": "new"})
        (choice,) = (await running)["choices"]
        fingerprints = [(await running)["system_fingerprint"], await rig.fingerprint()]
        assert choice["token_ids"] == old_ids
        assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 12}]

        new_ids, _ = await rig.bits(max_tokens=12)
        async with rig.in_flight(rig.complete(max_tokens=12)) as running:
            await rig.ok("/pause?mode=keep&clear_cache=false")
        queued = asyncio.create_task(rig.complete())
        await rig.ok(UPDATE, {"model_path": str(old), "weight_version": "old"})
        await rig.ok("/resume")
        (choice,) = (await running)["choices"]
        assert (await running)["system_fingerprint"] not in fingerprints
        assert (await queued)["system_fingerprint"] == fingerprints[0]
        first, second = choice["weight_versions"]
        cut = first["end"]
        assert (first["version"], second) == ("new", {"version": "old", "start": cut, "end": 12})
        assert choice["token_ids"][:cut] == new_ids[:cut]
        rest = choice["token_ids"][cut:], choice["logprobs"]["token_logprobs"][cut:]
        assert rest == await rig.bits(prompt=PROMPT + new_ids[:cut], max_tokens=12 - cut, cache_salt="cold")


async def test_a_beams_tokens_have_the_version_of_the_round_that_computed_them(old, tmp_path, monkeypatch):
    async with serve(old, tmp_path) as rig:
        advance, rounds = BeamSet.advance, count(1)

        def rename_the_weights(beams, *arguments):
            rig.service.weights.version = str(next(rounds))
            return advance(beams, *arguments)

        monkeypatch.setattr(BeamSet, "advance", rename_the_weights)
        (choice,) = (await rig.complete(max_tokens=3, use_beam_search=True, best_of=3))["choices"]
    assert [span["version"] for span in choice["weight_versions"]] == ["default", "1", "2"]


async def test_weights_in_another_layout_drop_the_captures_of_the_model_and_its_self_draft(tmp_path, monkeypatch):
    def untied(tensors):
        tensors = trained(tensors)
        tensors[DOWN].view(-1)[::17][:500] = 1e-20  # It no longer packs in 12 bits.
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}

    monkeypatch.setattr(self_draft, "MIN_WEIGHTS", 0)
    old, options = shared_checkpoint("qwen2"), {"speculate": 3, "dtype": "bfloat16"}
    new = edited_copy(old, tmp_path / "new", untied)
    async with serve(old, tmp_path, **options) as rig:
        await rig.bits(max_tokens=20)
        draft_graphs = rig.resident.engine.drafter.speculator.runner._graphs
        assert draft_graphs
        await rig.ok(UPDATE, {"model_path": str(new)})
        assert not draft_graphs
        assert await rig.bits() == await fresh_bits(new, tmp_path, **options)


@pytest.mark.long
async def test_a_prediction_head_that_the_trainer_dropped_stops_drafting(tmp_path):
    headless = shared_checkpoint("glm4_moe")
    old = add_prediction_head(shutil.copytree(headless, tmp_path / "old"), like=1)
    new = edited_copy(headless, tmp_path / "new", trained)
    async with serve(old, tmp_path, speculate=3) as rig:
        speculator, asked = rig.resident.engine.drafter.speculator, []
        offer = speculator.acceptance_probabilities
        speculator.acceptance_probabilities = lambda *arguments: asked.append(True) or offer(*arguments)
        await rig.ok(UPDATE, {"model_path": str(new)})
        expected = await fresh_bits(new, tmp_path)
        assert (await rig.bits(), asked) == (expected, [])
        await rig.ok(UPDATE, {"model_path": str(old)})
        await rig.bits()
        assert asked

        await rig.ok(UPDATE, {"model_path": str(new)})
        await rig.ok("/sleep")
        await rig.ok("/wake_up")
        assert await rig.bits() == expected
        rig.launches[-1].kill()
        assert await rig.bits() == expected


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
async def test_sleep_frees_the_model_and_waking_brings_back_the_latest_weights(old, new, tmp_path, ranks):
    adapter = tiny_adapter(old, tmp_path / "adapter")
    load = {"lora_name": "policy", "lora_path": str(adapter)}
    async with serve(new, tmp_path, ranks, max_loaded_adapters=1) as fresh:
        await fresh.ok("/v1/load_lora_adapter", load)
        expected = [await fresh.bits(), await fresh.bits(model="policy")]
    try:
        async with serve(old, tmp_path, ranks, max_loaded_adapters=1) as rig:
            await rig.ok("/v1/load_lora_adapter", load)
            await rig.bits(model="policy")
            held = [weakref.ref(rig.resident.assembly.model), weakref.ref(rig.resident.engine.runner.cache)]
            assert await rig.ok("/sleep?level=1") == {"is_sleeping": True}
            assert [reference() for reference in held] == [None, None]
            waiting = asyncio.gather(rig.bits(), rig.bits(model="policy"))
            assert "asleep" in (await rig.post(UPDATE, {"model_path": str(new)})).json["message"]

            assert await rig.ok("/wake_up?tags=weights") == {"is_sleeping": True}
            await rig.ok(UPDATE, {"model_path": str(new)})
            shutil.rmtree(new)
            assert not waiting.done()
            assert await rig.ok("/wake_up?tags=kv_cache") == {"is_sleeping": False}
            assert await waiting == expected

            await rig.ok("/sleep?level=2")
            await rig.ok("/wake_up")
            assert [await rig.bits(), await rig.bits(model="policy")] == expected

            await rig.ok("/sleep")
            await rig.service.drain()
            await rig.service.shards.finish()
            assert [service.ended.exception(10) for service in rig.launches[0].services] == [None] * ranks
    finally:
        gc.unfreeze()


async def test_dora_and_saved_modules_are_worked_out_again_for_the_new_weights(old, new, tmp_path):
    kind = {"target_modules": ["down_proj", "lm_head"], "use_dora": True, "modules_to_save": ["k_proj", "model.norm"]}
    trained_adapter(stock_model(old), tmp_path / "adapter", **kind)
    flags = {"max_loaded_adapters": 1, "lora_adapters": {"policy": str(tmp_path / "adapter")}}
    async with serve(new, tmp_path, **flags) as fresh:
        expected = await fresh.bits(model="policy")
    async with serve(old, tmp_path, **flags) as rig:
        before = await rig.bits(model="policy")
        await rig.ok(UPDATE, {"model_path": str(new)})
        assert await rig.bits(model="policy") == expected != before

        # The shards load it for these weights, and the router hears of that only once an update has stopped the steps.
        shards, loaded = rig.service.shards, asyncio.Event()
        load = shards.load_adapter

        async def load_slowly(*arguments):
            shards.load_adapter = load
            await load(*arguments)
            loaded.set()
            await until(lambda: rig.service.weights.version == "last" or not rig.service.adapters._not_held.is_set())

        await rig.ok(UPDATE, {"model_path": str(new)})
        shards.load_adapter = load_slowly
        loading = asyncio.create_task(rig.bits(model="policy"))
        await loaded.wait()
        await rig.ok(UPDATE, {"model_path": str(old), "weight_version": "last"})
        await loading
        assert await rig.bits(model="policy", cache_salt="cold") == before


async def test_a_request_for_an_adapter_waits_out_a_sleep_but_not_a_drain(old, tmp_path):
    flags = {"max_loaded_adapters": 1, "lora_adapters": {"policy": str(tiny_adapter(old, tmp_path / "adapter"))}}
    async with serve(old, tmp_path, **flags) as rig:
        adapters = rig.service.adapters
        await rig.ok(UPDATE, {"model_path": str(old)})  # It empties the idle slot.
        await rig.ok("/sleep")
        adapters._load_seconds = 0
        waiting = asyncio.create_task(rig.post("/v1/completions", {"model": "policy", "prompt": "a"}))
        await until(lambda: adapters.waiting or waiting.done())
        assert (await rig.get("/is_sleeping")).json["is_sleeping"] and adapters.waiting

        adapters._load_seconds = 300
        await asyncio.wait_for(rig.service.drain(), 20)
        assert (await waiting).status == 503


async def test_an_adapter_is_loaded_replaced_and_unloaded_by_name(old, tmp_path):
    async def version(rig):
        (span,) = (await rig.complete(model="policy"))["choices"][0]["weight_versions"]
        return span["version"]

    path = tiny_adapter(old, tmp_path / "adapter", seed=1)
    load = {"lora_name": "policy", "lora_path": str(path)}
    async with serve(old, tmp_path, max_loaded_adapters=2) as rig:
        await rig.ok("/v1/load_lora_adapter", load)
        first, first_version = await rig.bits(model="policy"), await version(rig)
        assert first != await rig.bits()
        assert [model["id"] for model in (await rig.get("/v1/models")).json["data"]] == ["tiny", "policy"]

        other = tiny_checkpoint("llama", tmp_path / "wider", hidden_size=192, dtype=torch.float32)
        tiny_adapter(other, path)
        for body, cause in [
            (load, "loaded already"),
            (load | {"load_inplace": True}, "cannot be served"),
            (load | {"lora_name": "tiny"}, "base model"),
            ({"lora_name": "new", "lora_path": str(tmp_path / "nothing")}, "not a directory"),
        ]:
            reply = await rig.post("/v1/load_lora_adapter", body)
            assert reply.status == 400 and cause in reply.json["error"]
        tiny_adapter(old, path, seed=2)
        assert await rig.bits(model="policy") == first

        await rig.ok("/v1/load_lora_adapter", load | {"load_inplace": True})
        await rig.ok("/v1/load_lora_adapter", load | {"lora_name": "twin", "weight_version": "v2"})
        assert await rig.bits(model="policy") == await rig.bits(model="twin", cache_salt="cold") != first
        assert await version(rig) != first_version
        assert (await rig.complete(model="twin"))["choices"][0]["weight_versions"][0]["version"] == "v2"

        await rig.ok("/v1/unload_lora_adapter", {"lora_name": "policy"})
        assert (await rig.post("/v1/completions", {"model": "policy", "prompt": "a"})).status == 404
        assert (await rig.post("/v1/unload_lora_adapter", {"lora_name": "policy"})).status == 404
