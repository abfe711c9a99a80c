"""SGLang's control routes."""

from typing import Literal

from aiohttp import web
from pydantic import Field

from shardline_router.dialects.training import vllm
from shardline_router.dialects.training.replies import Outcome, Status, UpdateOutcome, done, updated
from shardline_router.dialects.training.transfer import Backend, Rendezvous, Shape, Version, tensor_list
from shardline_router.http.body import Body
from shardline_router.http.call import Call
from shardline_router.http.routes import Route
from shardline_router.service.control import PauseMode

DEFAULT_GROUP = "weight_update_group"


class WeightUpdate(Body):
    weight_version: Version | None = None
    abort_all_requests: bool = False
    """Otherwise the update waits for the requests in flight, unless the server is paused."""
    flush_cache: bool = True
    """Without effect: an update always empties the prefix cache."""

    @property
    def mode(self) -> PauseMode:
        return "abort" if self.abort_all_requests else "wait"


class UpdateFromDisk(WeightUpdate):
    model_path: str = Field(min_length=1, examples=["/checkpoints/step-100"])
    """A directory on every node, as `save_pretrained` writes it."""


class UpdateFromDistributed(WeightUpdate):
    names: list[str] = Field(fail_fast=True)
    dtypes: list[str] = Field(fail_fast=True)
    shapes: list[Shape] = Field(fail_fast=True)
    group_name: str = DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None
    """With it, the bytes of all the tensors come in one broadcast."""
    selector: Literal["target", "all"] = "all"
    """A separate draft model cannot be updated."""


class GroupName(Body):
    group_name: str = Field(DEFAULT_GROUP, min_length=1)


class InitGroup(Rendezvous, GroupName):
    backend: Backend = "nccl"


class PauseGeneration(Body):
    mode: Literal["abort", "retract", "in_place"] = "abort"
    """`retract` and `in_place` both keep the requests in flight."""


async def update_from_disk(call: Call, body: UpdateFromDisk) -> web.Response:
    weights = call.service.weights
    await weights.load_checkpoint(body.model_path, body.weight_version, body.mode)
    return call.json(updated(weights.version))


async def init_group(call: Call, body: InitGroup) -> web.Response:
    await call.service.weights.join_group(body.to_group(body.group_name, body.backend))
    return call.json(done("The shards have joined the group."))


async def destroy_group(call: Call, body: GroupName) -> web.Response:
    await call.service.weights.leave_group(body.group_name)
    return call.json(done("The shards have left the group."))


async def update_from_distributed(call: Call, body: UpdateFromDistributed) -> web.Response:
    tensors = tensor_list(body.names, body.dtypes, body.shapes, body.group_name)
    tensors.flattened = body.load_format == "flattened_bucket"
    await call.service.weights.add_bucket(tensors, body.weight_version, body.mode)
    return call.json(done("The tensors have arrived."))


async def pause_generation(call: Call, body: PauseGeneration) -> web.Response:
    await call.service.control.pause("abort" if body.mode == "abort" else "keep", clear_cache=False)
    return call.json(Status(status="ok"))


ROUTES = [
    Route(
        "POST",
        "/update_weights_from_disk",
        update_from_disk,
        "Replace the weights with a checkpoint's",
        body=UpdateFromDisk,
        reply=UpdateOutcome,
    ),
    Route(
        "POST",
        "/init_weights_update_group",
        init_group,
        "Join a trainer's torch.distributed group",
        body=InitGroup,
        reply=Outcome,
    ),
    Route(
        "POST",
        "/update_weights_from_distributed",
        update_from_distributed,
        "Receive tensors, which take effect at the end of the open update or of the pause, or else at once",
        body=UpdateFromDistributed,
        reply=Outcome,
    ),
    Route("POST", "/begin_weight_update", vllm.start_update, "As /start_weight_update", reply=Outcome),
    Route(
        "POST",
        "/end_weight_update",
        vllm.finish_update,
        "As /finish_weight_update",
        body=vllm.FinishUpdate,
        reply=UpdateOutcome,
    ),
    Route("POST", "/destroy_weights_update_group", destroy_group, "Leave the group", body=GroupName, reply=Outcome),
    Route("POST", "/pause_generation", pause_generation, "As /pause", body=PauseGeneration, reply=Status),
    Route("POST", "/continue_generation", vllm.resume, "As /resume", reply=Status),
    Route("GET", "/flush_cache", vllm.reset_prefix_cache, "As /reset_prefix_cache", reply=Outcome),
    Route("POST", "/flush_cache", vllm.reset_prefix_cache, "As /reset_prefix_cache", reply=Outcome),
]
