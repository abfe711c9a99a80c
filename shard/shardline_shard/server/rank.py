"""The life of one rank: join the group, load, warm up, and serve the router's step streams."""

import logging
import os
import socket
from urllib.parse import urlsplit

import torch

from shardline_common.identity import CheckpointIdentity
from shardline_common.process import lifeline
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import calm_collector, return_freed_memory, return_freed_memory_when_idle
from shardline_common.settings import ShardSettings
from shardline_shard.models.registry import checkpoint_dtype
from shardline_shard.ops.device import uses_nccl
from shardline_shard.ops.select import select_device, select_dtype, select_ops
from shardline_shard.parallel import join_group
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.fingerprint import rank_fingerprint
from shardline_shard.server.memory import start_engine
from shardline_shard.server.service import GenerateService, describe, make_server

logger = logging.getLogger(__name__)


def load(settings: ShardSettings, identity: CheckpointIdentity, secret: str | None) -> tuple[GenerateService, Assembly]:
    device = select_device(settings)
    group = join_group(settings, device, uses_nccl(device))
    ops = select_ops(settings, device, select_dtype(settings, device, checkpoint_dtype(settings.model_path)), group)
    assembly = Assembly.load(settings, ops, group)
    assembly.model.identity = identity  # It has been hashing since the process started.
    load_adapter = None
    if settings.max_loaded_adapters:
        from shardline_shard.execution.lora import Adapters

        load_adapter = Adapters(assembly.model, ops, settings).load
    return_freed_memory()
    logger.info("Warming up model")
    engine = start_engine(assembly)
    info = describe(engine, settings.max_loaded_adapters)
    info.fingerprint = rank_fingerprint(assembly.model, ops, settings)
    return GenerateService(engine, info, load_adapter, secret), assembly


def reachable_address(settings: ShardSettings, port: int) -> str:
    """Return the target at which node 0 finds this rank: the address from which this node reaches node 0."""
    if settings.address.startswith("unix:"):
        return settings.address
    master = urlsplit(settings.rendezvous)
    family, kind, _, _, address = socket.getaddrinfo(master.hostname, master.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route, and sends nothing
        host = probe.getsockname()[0]
    if family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{host}:{port}"


def serve(settings: ShardSettings, identity: CheckpointIdentity) -> None:
    secret = None
    if settings.local_world_size < settings.world_size or not settings.address.startswith("unix:"):
        secret = os.environ.get("SHARDLINE_GROUP_SECRET")
        if not secret:
            raise LaunchError("a group of several nodes needs the same SHARDLINE_GROUP_SECRET on each")
    try:
        service, assembly = load(settings, identity, secret)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise LaunchError(
            "too little memory for the weights and one step. Use --quantize int8, a lower "
            f"--max-batch-prefill-tokens, or more memory or shards. {error}"
        ) from error
    server, port = make_server(service, settings.address)
    info = service.info
    info.addresses.extend(assembly.group.gather_text(reachable_address(settings, port)))
    calm_collector()
    return_freed_memory_when_idle()
    server.start()
    tokens = info.pool_blocks[0] * info.block_size // assembly.plan.pool_sizes(1, 0)[0]
    logger.info(
        "%s back end (%s), %s, KV cache of %d tokens",
        *(info.backend, info.instruction_set, info.quantization or info.dtype, tokens),
    )
    lacks = f", which lacks {info.implementation_lacks}" if info.implementation_lacks else ""
    logger.info("Serving %s in the %s lane%s", info.model_type, info.implementation, lacks)
    lifeline.report_ready()
    try:
        service.ended.result()
    finally:
        server.stop(grace=1).wait()
