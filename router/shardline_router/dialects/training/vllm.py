"""vLLM's control routes."""

from typing import TypeVar

from aiohttp import web
from pydantic import Field, TypeAdapter

from shardline_router.core.errors import InvalidRequest
from shardline_router.dialects.training.replies import (
    IsPaused,
    IsSleeping,
    Outcome,
    ServerInfo,
    Status,
    UpdateOutcome,
    WeightInfo,
    WorldSize,
    done,
    updated,
)
from shardline_router.dialects.training.transfer import Backend, Rendezvous, Shape, Version, tensor_list
from shardline_router.http.body import Body, Strings, check
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.routes import Route
from shardline_router.service.control import PauseMode

OWN_TRANSPORT = (
    "vLLM's own NCCL communicator and its packed buffers are not supported. Broadcast each tensor over "
    'torch.distributed, with `backend` "gloo" or "nccl" in `init_info`, or use /update_weights_from_disk'
)

_Query = TypeVar("_Query", bound=Body)


class PauseQuery(Body):
    mode: PauseMode = "abort"
    wait_for_inflight_requests: bool = False
    """vLLM's older spelling of the mode `wait`."""
    clear_cache: bool = True


class SleepQuery(Body):
    level: int = 1
    mode: PauseMode = "abort"


class AbortRequests(Body):
    request_ids: Strings = Field(default_factory=list)
    """The `x-request-id` of each call to end. Without any, all calls end."""


class NewVersion(Body):
    new_version: Version = Field(examples=["step-100"])


class AdapterName(Body):
    lora_name: str = Field(min_length=1, max_length=200, examples=["policy"])


class LoadAdapter(AdapterName):
    lora_path: str = Field(min_length=1, examples=["/checkpoints/adapter-100"])
    """A directory on every node, as PEFT saves it."""
    load_inplace: bool = False
    """Replace the adapter of that name. Requests in flight finish with the old one."""
    weight_version: Version | None = None


class InitInfo(Rendezvous):
    backend: Backend | None = None
    """Required. It says that the trainer broadcasts in the default group of torch.distributed."""
    packed: bool = False


class InitTransfer(Body):
    init_info: InitInfo


class UpdateInfo(Body):
    names: list[str] = Field(fail_fast=True)
    dtype_names: list[str] = Field(fail_fast=True)
    shapes: list[Shape] = Field(fail_fast=True)
    packed: bool = False


class UpdateWeights(Body):
    update_info: UpdateInfo


class FinishUpdate(Body):
    weight_version: Version | None = None


def _read_query(call: Call, kind: type[_Query]) -> _Query:
    query: _Query = check(dict(call.http.query), TypeAdapter(kind))
    return query


async def pause(call: Call) -> web.Response:
    query = _read_query(call, PauseQuery)
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    await call.service.control.pause(mode, query.clear_cache)
    return call.json(Status(status="paused"))


async def resume(call: Call) -> web.Response:
    try:
        await call.service.weights.finish_buckets()
    finally:  # If they are refused, the old weights go on serving.
        await call.service.control.resume()
    return call.json(Status(status="resumed"))


async def is_paused(call: Call) -> web.Response:
    return call.json(IsPaused(is_paused=call.service.control.paused))


async def abort_requests(call: Call, body: AbortRequests) -> web.Response:
    count = call.service.control.abort(set(body.request_ids))
    return call.json(done(f"Answers that were aborted: {count}."))


async def sleep(call: Call) -> web.Response:
    query = _read_query(call, SleepQuery)
    await call.service.control.sleep(query.level, query.mode)
    return await is_sleeping(call)


async def wake_up(call: Call) -> web.Response:
    await call.service.control.wake(call.http.query.getall("tags", []))
    return await is_sleeping(call)


async def is_sleeping(call: Call) -> web.Response:
    return call.json(IsSleeping(is_sleeping=bool(call.service.control.asleep)))


async def reset_prefix_cache(call: Call) -> web.Response:
    await call.service.control.reset_prefix_cache()
    return call.json(done("The prefix cache is empty."))


async def server_info(call: Call) -> web.Response:
    """The parts of vLLM's config that trainers read."""
    settings, shards = call.settings, call.service.info
    ranks = len(shards.addresses)
    config = {
        "model_config": {
            "model": settings.model_id,
            "dtype": f"torch.{shards.dtype}",
            "max_model_len": call.service.limits.max_total_tokens,
            "max_logprobs": settings.max_top_n_tokens,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "parallel_config": {
            "tensor_parallel_size": ranks // settings.pipeline_parallel_size,
            "pipeline_parallel_size": settings.pipeline_parallel_size,
            "data_parallel_size": 1,
            "world_size": ranks,
        },
        "lora_config": {"max_lora_rank": settings.max_lora_rank, "max_loras": shards.adapter_slots},
        # This means vLLM's own transport. TRL stops at once without it, and would otherwise wait for ever to join.
        "weight_transfer_config": None,
    }
    return call.json(ServerInfo(vllm_config=config))


async def get_world_size(call: Call) -> web.Response:
    return call.json(WorldSize(world_size=len(call.service.info.addresses)))


async def weight_info(call: Call) -> web.Response:
    return call.json(WeightInfo(weight_version=call.service.weights.version, fingerprint=call.service.fingerprint))


async def update_weight_version(call: Call, body: NewVersion) -> web.Response:
    call.service.weights.version = body.new_version
    return call.json(updated(body.new_version))


async def load_adapter(call: Call, body: LoadAdapter) -> web.Response:
    call.service.control.check_has_weights()
    await call.service.adapters.register(body.lora_name, body.lora_path, body.weight_version, body.load_inplace)
    return call.json(done(f"The adapter {body.lora_name!r} is loaded."))


async def unload_adapter(call: Call, body: AdapterName) -> web.Response:
    if not call.service.adapters.unregister(body.lora_name):
        raise ApiError(404, "not_found", f"no adapter was loaded under the name {body.lora_name!r}", "lora_name")
    return call.json(done(f"The adapter {body.lora_name!r} is unloaded."))


async def init_transfer(call: Call, body: InitTransfer) -> web.Response:
    info = body.init_info
    if info.backend is None or info.packed:  # Joining would leave both sides waiting for each other.
        raise InvalidRequest(OWN_TRANSPORT, "init_info")
    await call.service.weights.join_group(info.to_group("", info.backend))
    return call.json(done("The shards have joined the group."))


async def start_update(call: Call) -> web.Response:
    await call.service.weights.begin("the broadcast")
    return call.json(done("The update is open."))


async def update_weights(call: Call, body: UpdateWeights) -> web.Response:
    info = body.update_info
    if info.packed:
        raise InvalidRequest(OWN_TRANSPORT, "update_info")
    await call.service.weights.add_tensors(tensor_list(info.names, info.dtype_names, info.shapes, group=""))
    return call.json(done("The tensors have arrived."))


async def finish_update(call: Call, body: FinishUpdate) -> web.Response:
    await call.service.weights.finish(body.weight_version)
    return call.json(updated(call.service.weights.version))


ROUTES = [
    Route("POST", "/pause", pause, "Stop generating; `?mode=` is abort, wait or keep", reply=Status),
    Route("POST", "/resume", resume, "Generate again", reply=Status),
    Route("GET", "/is_paused", is_paused, "Whether /pause holds", reply=IsPaused),
    Route("POST", "/abort_requests", abort_requests, "End calls in flight", body=AbortRequests, reply=Outcome),
    Route("POST", "/sleep", sleep, "Free the weights and the cache, unless `?level=0`", reply=IsSleeping),
    Route("POST", "/wake_up", wake_up, "Bring back everything, or `?tags=weights` alone", reply=IsSleeping),
    Route("GET", "/is_sleeping", is_sleeping, "Whether anything is still to be woken", reply=IsSleeping),
    Route("POST", "/reset_prefix_cache", reset_prefix_cache, "Empty the prefix cache", reply=Outcome),
    Route("GET", "/server_info", server_info, "The settings that trainers check", reply=ServerInfo),
    Route("GET", "/get_world_size", get_world_size, "The number of shards", reply=WorldSize),
    Route("GET", "/weight_info", weight_info, "The version of the weights", reply=WeightInfo),
    Route("POST", "/update_weight_version", update_weight_version, "Rename it", body=NewVersion, reply=UpdateOutcome),
    Route("POST", "/v1/load_lora_adapter", load_adapter, "Serve an adapter by name", body=LoadAdapter, reply=Outcome),
    Route("POST", "/v1/unload_lora_adapter", unload_adapter, "Stop serving it", body=AdapterName, reply=Outcome),
    Route(
        "POST",
        "/init_weight_transfer_engine",
        init_transfer,
        "Join a trainer's default torch.distributed group",
        body=InitTransfer,
        reply=Outcome,
    ),
    Route("POST", "/start_weight_update", start_update, "Open an update", reply=Outcome),
    Route("POST", "/update_weights", update_weights, "Receive some of its tensors", body=UpdateWeights, reply=Outcome),
    Route("POST", "/finish_weight_update", finish_update, "Apply it", body=FinishUpdate, reply=UpdateOutcome),
]
