"""Weights that a trainer broadcasts over gloo. The trainer's side of each group is made by torch's own functions."""

import asyncio
import shutil
from datetime import timedelta

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from tests.checkpoints import shared_checkpoint, stock_model
from tests.server import free_port
from tests.shard.models.test_reload import DOWN, edited_copy, trained
from tests.training.rig import fresh_bits, serve

TIMEOUT = timedelta(seconds=60)


@pytest.fixture(autouse=True)
def torch_groups(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if distributed.is_initialized():
        distributed.destroy_process_group()


async def join_default_group(rig, ranks):
    port = free_port()
    meeting = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": ranks + 1}
    await asyncio.gather(
        rig.ok("/init_weight_transfer_engine", {"init_info": meeting | {"backend": "gloo"}}),
        asyncio.to_thread(distributed.init_process_group, "gloo", f"tcp://127.0.0.1:{port}", TIMEOUT, ranks + 1, 0),
    )


async def join_named_group(rig, ranks):
    """As SGLang's trainers do it: beside their default group, with torch's private helper."""

    def create():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        store, _, _ = next(distributed.rendezvous(f"tcp://127.0.0.1:{port}", 0, ranks + 1, timeout=TIMEOUT))
        store = distributed.PrefixStore("actor", store)
        group, _ = c10d._new_process_group_helper(ranks + 1, 0, [], "gloo", store, "actor", timeout=TIMEOUT)
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(ranks + 1)}
        return group

    port = free_port()
    meeting = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": ranks + 1}
    _, group = await asyncio.gather(
        rig.ok("/init_weights_update_group", meeting | {"backend": "gloo", "group_name": "actor"}),
        asyncio.to_thread(create),
    )
    return group


async def broadcast(tensors, group=None):
    for tensor in tensors:
        await asyncio.to_thread(distributed.broadcast, tensor, 0, group)


def describe(tensors, types_field):
    types = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()]
    return {"names": list(tensors), types_field: types, "shapes": [list(each.shape) for each in tensors.values()]}


async def update(rig, *buckets):
    await rig.ok("/start_weight_update")
    for tensors in buckets:
        body = {"update_info": describe(tensors, "dtype_names")}
        await asyncio.gather(rig.ok("/update_weights", body), broadcast(tensors.values()))
    return await rig.post("/finish_weight_update")


async def send_bucket(rig, group, tensors, flattened=False):
    body = describe(tensors, "dtypes") | {"group_name": "actor", "weight_version": "v1"}
    sent = tensors.values()
    if flattened:
        body["load_format"] = "flattened_bucket"
        sent = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in sent])]
    reply, _ = await asyncio.gather(rig.post("/update_weights_from_distributed", body), broadcast(sent, group))
    return reply


def halves(tensors):
    items = list(tensors.items())
    return dict(items[::2]), dict(items[1::2])


async def test_an_update_takes_effect_at_its_finish_and_outlives_the_shards(tmp_path):
    old = shared_checkpoint("llama")
    new = edited_copy(old, tmp_path / "new", trained)
    expected = await fresh_bits(new, tmp_path, ranks=2)
    first, second = halves(load_file(new / "model.safetensors"))
    async with serve(old, tmp_path, ranks=2) as rig:
        before = await rig.bits()
        assert (await rig.get("/get_world_size")).json == {"world_size": 2}
        await join_default_group(rig, 2)

        refusal = await update(rig, first, second | {DOWN: torch.ones(3, 3)})
        assert refusal.status == 400 and "has shape [3, 3]" in refusal.json["error"]
        assert (await update(rig)).status == 400
        assert (await rig.bits(cache_salt="cold"), rig.staged) == (before, [])

        assert (await update(rig, first, second)).status == 200
        assert await rig.bits() == expected != before
        rig.launches[-1].kill()
        assert await rig.bits() == expected

        await rig.ok("/start_weight_update")
        lost_group = await rig.post("/update_weights", {"update_info": describe(first, "dtype_names")})
        assert lost_group.status == 400 and "set the group up again" in lost_group.json["error"]
        assert (await rig.post("/finish_weight_update")).status == 400


async def test_buckets_within_a_pause_are_one_update_and_others_are_their_own(tmp_path):
    old = shared_checkpoint("llama")
    new = edited_copy(old, tmp_path / "new", trained)
    first, second = halves(load_file(new / "model.safetensors"))
    mixed = edited_copy(old, tmp_path / "mixed", lambda tensors: tensors | first)
    async with serve(old, tmp_path) as rig:
        before = await rig.bits()
        group = await join_named_group(rig, 1)

        await rig.ok("/pause_generation", {"mode": "in_place"})
        assert (await send_bucket(rig, group, first)).status == 200
        assert (await send_bucket(rig, group, {DOWN: torch.ones(3, 3)})).status == 200
        assert (await rig.post("/continue_generation", {})).status == 400
        assert await rig.bits(cache_salt="cold") == before

        assert (await send_bucket(rig, group, first)).status == 200
        assert await rig.bits() == await fresh_bits(mixed, tmp_path)
        await rig.ok("/pause_generation")
        assert (await send_bucket(rig, group, second, flattened=True)).status == 200
        await rig.ok("/continue_generation")
        assert await rig.bits() == await fresh_bits(new, tmp_path)
        assert (await rig.get("/weight_info")).json["weight_version"] == "v1"

        await rig.ok("/begin_weight_update", {})
        for bucket in halves(load_file(old / "model.safetensors")):
            await send_bucket(rig, group, bucket)
        assert await rig.bits() != before
        await rig.ok("/end_weight_update", {})
        assert await rig.bits() == before
        await rig.ok("/destroy_weights_update_group", {"group_name": "actor"})


async def test_a_trainer_that_dies_in_a_broadcast_changes_nothing(tmp_path):
    old = shared_checkpoint("llama")
    tensors = trained(load_file(old / "model.safetensors"))
    async with serve(old, tmp_path) as rig:
        before = await rig.bits()
        await join_default_group(rig, 1)
        await rig.ok("/start_weight_update")
        reply = asyncio.create_task(rig.post("/update_weights", {"update_info": describe(tensors, "dtype_names")}))
        await broadcast(list(tensors.values())[:3])
        distributed.destroy_process_group()
        assert "The broadcast failed" in (await reply).json["error"]
        assert (await rig.post("/finish_weight_update")).status == 400
        assert (await rig.bits(cache_salt="cold"), rig.staged) == (before, [])


async def test_the_next_trainer_does_not_inherit_half_an_update(tmp_path):
    old = shared_checkpoint("llama")
    first, _ = halves(trained(load_file(old / "model.safetensors")))
    async with serve(old, tmp_path) as rig:
        before = await rig.bits()
        group = await join_named_group(rig, 1)
        await rig.ok("/pause_generation")
        assert (await send_bucket(rig, group, first)).status == 200
        distributed.destroy_process_group()

        await join_named_group(rig, 1)
        await rig.ok("/continue_generation")
        assert (await rig.bits(cache_salt="cold"), rig.staged) == (before, [])


@pytest.mark.parametrize("family", ["qwen2", pytest.param("qwen3_moe", marks=pytest.mark.long)])
async def test_a_trainers_own_layout_and_type(tmp_path, family):
    """Its parameters are float32, with no tied head and with stacked experts. The checkpoint is otherwise."""

    def narrow(tensors):
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        return {name: tensor.bfloat16() for name, tensor in tensors.items()}

    new = edited_copy(shared_checkpoint(family), tmp_path / "new", lambda tensors: narrow(trained(tensors)))
    old = edited_copy(shared_checkpoint(family), tmp_path / "old", narrow)
    parameters = {name: value.detach().float() for name, value in stock_model(new).named_parameters()}
    assert parameters.keys() != load_file(old / "model.safetensors").keys()
    expected = await fresh_bits(new, tmp_path, dtype="bfloat16")
    shutil.rmtree(new)
    async with serve(old, tmp_path, dtype="bfloat16") as rig:
        await join_default_group(rig, 1)
        assert (await update(rig, parameters)).status == 200
        assert await rig.bits() == expected
