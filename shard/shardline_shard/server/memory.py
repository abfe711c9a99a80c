"""Measures the memory that is left for the KV cache, and starts an engine whose cache takes it."""

import gc
from heapq import nlargest
from pathlib import Path

from shardline_common.process.memory import available_memory
from shardline_common.settings import ShardSettings
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.runner import Capacity
from shardline_shard.models.interface import ModelSpec
from shardline_shard.ops.device import free_and_total_memory, release_unused_memory
from shardline_shard.server import warmup
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.cache_plan import MIN_TOKENS
from shardline_shard.weights.peft import count_saved_values

# These leave memory for the router, the page cache and whatever else shares the machine or the card.
HOST_SHARE = 0.8
HOST_RESERVE = 256 * 2**20
GPU_RESERVE = 2**30
VISION_RESERVE = 2 * 2**30
"""For a vision tower's activations, which the warm-up does not run."""
BYTES_PER_LOGIT = 3 * 4
"""Sampling holds up to three float32 copies of a step's logits."""


def start_engine(assembly: Assembly) -> Engine:
    """Size the cache, then build and warm up the engine that will serve."""
    on_gpu = assembly.traits.is_accelerator
    room = gpu_room(assembly) if on_gpu else host_room(assembly)
    room -= saved_module_bytes(assembly)
    room = min(room, assembly.settings.max_cache_bytes or room)
    # The router has accepted requests for the first cache, so a restarted rank makes one of the same size.
    directory = assembly.settings.runtime_directory
    size_file = Path(directory, f"cache-size-{assembly.settings.rank}")
    if directory and size_file.is_file():
        room = int(size_file.read_text())
    states = assembly.plan.count_states(room)
    blocks = assembly.plan.count_blocks(room, states)
    assembly.plan.require_one_sequence(assembly.settings.max_total_tokens or MIN_TOKENS, blocks, states, room)
    engine = assembly.engine(blocks, states=states)
    if on_gpu:
        warmup.run_largest(engine, adapters=assembly.settings.max_loaded_adapters > 0)
    else:
        warmup.run_smallest(engine)
    if directory and not size_file.exists():
        unfinished = size_file.with_suffix(".new")
        unfinished.write_text(str(room))
        unfinished.rename(size_file)
    return engine


def saved_module_bytes(assembly: Assembly) -> int:
    """Return the most that the saved modules of `--lora-adapters` take at once. They are loaded after the cache."""
    settings = assembly.settings
    counts = (count_saved_values(Path(path)) for path in settings.lora_adapters.values())
    return sum(nlargest(settings.max_loaded_adapters, counts)) * assembly.ops.dtype.itemsize


def host_room(assembly: Assembly) -> int:
    """Return the bytes of host memory that this rank's cache may take."""
    assembly.group.world.gather_text("")  # A barrier: the weights of every rank must count as used.
    # Empty adapter slots have not been touched, so the operating system still counts them as free.
    adapter_bytes = 0
    for linear in assembly.model.linears:
        for _, bank in linear.lora:
            adapter_bytes += bank.down[1:].nbytes + bank.up[1:].nbytes
    room = host_share(available_memory(), assembly.settings, assembly.model.spec, assembly.plan.capacity)
    return room - adapter_bytes


def host_share(free: int, settings: ShardSettings, spec: ModelSpec, capacity: Capacity) -> int:
    """Return one rank's share of the host's `free` bytes, after the reserve and the logits of the largest step."""
    logits_bytes = BYTES_PER_LOGIT * spec.vocab_size * warmup.most_samples(capacity)
    reserved = HOST_RESERVE + logits_bytes + (settings.max_host_cache_bytes or 0)
    return int(HOST_SHARE * (free - reserved) / settings.local_world_size)


def gpu_room(assembly: Assembly) -> int:
    """Return the bytes that the cache may take on the card, measured after the largest step with a trial cache."""
    settings = assembly.settings
    trial = assembly.engine(blocks=1)
    warmup.run_largest(trial, adapters=settings.max_loaded_adapters > 0)
    free, total = free_and_total_memory(assembly.ops.device)
    del trial
    gc.collect()
    release_unused_memory()
    return gpu_share(free, total, settings, assembly.model.spec) - sent_bytes(assembly)


def sent_bytes(assembly: Assembly) -> int:
    """Return the most that a pipeline stage keeps of the steps that it has passed on. A warm-up has one large step."""
    step_bytes = assembly.plan.capacity.rows * assembly.model.residual_width * assembly.ops.activation_dtype.itemsize
    return (assembly.group.pipeline.stages - 1) * step_bytes


def gpu_share(free: int, total: int, settings: ShardSettings, spec: ModelSpec) -> int:
    """Return what is left of a card's `free` bytes after --cuda-memory-fraction and the reserves."""
    reserved = GPU_RESERVE + int((1 - settings.cuda_memory_fraction) * total)
    if spec.modalities:
        reserved += VISION_RESERVE
    return free - reserved
