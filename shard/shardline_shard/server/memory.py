"""Measures a rank's free memory, and starts an engine whose KV cache takes what the `MemoryPlan` gives it."""

import gc
from pathlib import Path

from shardline_common.process.memory import available_memory
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.lora import Adapters
from shardline_shard.ops.device import free_and_total_memory, release_unused_memory
from shardline_shard.parallel import Group
from shardline_shard.server import warmup
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.cache_plan import MIN_TOKENS
from shardline_shard.server.memory_plan import MemoryPlan, Room, count_bank_bytes


def start_engine(assembly: Assembly, adapters: Adapters | None = None) -> Engine:
    """Size the cache, build and warm up the engine that will serve, and limit what requests add to its memory."""
    on_gpu = assembly.traits.is_accelerator
    room = gpu_room(assembly) if on_gpu else host_room(assembly)
    cache_room = room.cache
    # The router has accepted requests for the first cache, so a restarted rank makes one of the same size.
    directory = assembly.settings.runtime_directory
    size_file = Path(directory, f"cache-size-{assembly.settings.rank}")
    if directory and size_file.is_file():
        cache_room = int(size_file.read_text())
    states = assembly.plan.count_states(cache_room)
    blocks = assembly.plan.count_blocks(cache_room, states)
    assembly.plan.require_one_sequence(assembly.settings.max_total_tokens or MIN_TOKENS, blocks, states, cache_room)
    engine = assembly.engine(blocks, states=states)
    if on_gpu:
        warmup.run_largest(engine, adapters=assembly.settings.max_loaded_adapters > 0)
    else:
        warmup.run_smallest(engine)

    room = room.with_cache(assembly.plan.cache_bytes(blocks, states))
    engine.encoders.output_room = least_of_all(assembly.group, room.encoder_outputs)
    engine.encoders.tower_room = least_of_all(assembly.group, room.towers)
    if adapters is not None:
        adapters.room = least_of_all(assembly.group, room.saved_modules)
    if directory and not size_file.exists():
        unfinished = size_file.with_suffix(".new")
        unfinished.write_text(str(cache_room))
        unfinished.rename(size_file)
    return engine


def least_of_all(group: Group, size: float) -> float:
    """Ranks that share a limit queue and refuse the same requests, with no word between them."""
    return min(map(float, group.world.gather_text(str(size))))


def host_room(assembly: Assembly) -> Room:
    assembly.group.world.gather_text("")  # A barrier: the weights of every rank must count as used.
    return _plan(assembly).on_host(available_memory())


def gpu_room(assembly: Assembly) -> Room:
    """Measure the card after the largest step with a trial cache."""
    trial = assembly.engine(blocks=1)
    warmup.run_largest(trial, adapters=assembly.settings.max_loaded_adapters > 0)
    free, total = free_and_total_memory(assembly.ops.device)
    del trial
    gc.collect()
    release_unused_memory()
    return _plan(assembly).on_gpu(free, total, available_memory())


def _plan(assembly: Assembly) -> MemoryPlan:
    settings, model, itemsize = assembly.settings, assembly.model, assembly.ops.dtype.itemsize
    return MemoryPlan(
        settings=settings,
        spec=model.spec,
        capacity=assembly.plan.capacity,
        itemsize=itemsize,
        residual_width=model.residual_width,
        bank_bytes=count_bank_bytes(settings, model.linears, itemsize),
    )
