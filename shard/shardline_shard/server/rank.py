"""The life of one rank: join the group, load, warm up, and serve the router's step streams."""

import logging
import os
from pathlib import Path
from urllib.parse import urlsplit

import torch

from shardline_common.identity import CheckpointIdentity
from shardline_common.process import lifeline
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import calm_collector, return_freed_memory_when_idle
from shardline_common.settings import ShardSettings
from shardline_shard.models.registry import checkpoint_dtype
from shardline_shard.ops.comparison import Comparison
from shardline_shard.ops.device import uses_nccl
from shardline_shard.ops.select import select_device, select_dtype, select_ops, share_of_cores
from shardline_shard.ops.traits import traits_of
from shardline_shard.parallel import join_group
from shardline_shard.server import kernel_check
from shardline_shard.server.control import ControlledService
from shardline_shard.server.resident import ResidentModel
from shardline_shard.server.service import make_server
from shardline_shard.server.trainer_group import own_address

logger = logging.getLogger(__name__)


def load(settings: ShardSettings, identity: CheckpointIdentity) -> ResidentModel:
    device = select_device(settings)
    group = join_group(settings, device, uses_nccl(device))
    ops = select_ops(settings, device, select_dtype(settings, device, checkpoint_dtype(settings.model_path)))
    resident = ResidentModel(settings, identity, ops, group)
    if traits_of(ops).is_accelerator:
        torch.set_num_threads(share_of_cores(settings))
        load_and_check(resident)
        # A step's work on the host is small. Idle threads would spin, on cores that the other ranks need.
        torch.set_num_threads(settings.threads or 1)
    else:
        resident.load_weights()
    resident.start_engine()
    return resident


def load_and_check(resident: ResidentModel) -> None:
    """Load the weights onto a GPU, and compare its kernels with the reference on them."""
    if resident.settings.disable_custom_kernels:
        resident.load_weights()
        return
    comparison = Comparison(resident.ops, resident.settings.max_loaded_adapters)
    with comparison.watching_weights():
        resident.load_weights()
    assert resident.assembly is not None
    kernel_check.check_kernels(resident.assembly, comparison)


def reachable_address(settings: ShardSettings, port: int) -> str:
    """Return the target at which node 0 finds this rank: the address from which this node reaches node 0."""
    if settings.address.startswith("unix:"):
        return settings.address
    master = urlsplit(settings.rendezvous)
    host = own_address(master.hostname, master.port)
    if ":" in host:
        host = f"[{host}]"
    return f"{host}:{port}"


def serve(settings: ShardSettings, identity: CheckpointIdentity) -> None:
    secret = None
    if settings.local_world_size < settings.world_size or not settings.address.startswith("unix:"):
        secret = os.environ.get("SHARDLINE_GROUP_SECRET")
        if not secret:
            raise LaunchError("a group of several nodes needs the same SHARDLINE_GROUP_SECRET on each")
    try:
        resident = load(settings, identity)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise LaunchError(
            "too little memory for the weights and one step. Use --quantize int8, a lower "
            f"--max-batch-prefill-tokens, or more memory or shards. {error}"
        ) from error
    service = ControlledService(resident, Path(settings.runtime_directory), secret)
    server, port = make_server(service, settings.address)
    info = service.info
    info.addresses.extend(resident.group.world.gather_text(reachable_address(settings, port)))
    calm_collector()
    return_freed_memory_when_idle()
    server.start()
    logger.info(
        "%s back end (%s), %s, KV cache of %d tokens",
        *(info.backend, info.instruction_set, info.quantization or info.dtype, resident.cache_tokens),
    )
    lacks = f", which lacks {info.implementation_lacks}" if info.implementation_lacks else ""
    logger.info("Serving %s in the %s lane%s", info.model_type, info.implementation, lacks)
    lifeline.report_ready()
    try:
        service.ended.result()
    finally:
        server.stop(grace=1).wait()
