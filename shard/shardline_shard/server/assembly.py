"""From settings to a warm engine whose cache takes the memory that is left."""

import gc
import logging
from dataclasses import replace
from pathlib import Path

import torch

from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import available_memory
from shardline_common.settings import ShardSettings
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.runner import Capacity, Runner
from shardline_shard.models.interface import Model
from shardline_shard.models.registry import load_model
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group
from shardline_shard.sampling.sampler import Sampler
from shardline_shard.server import warmup
from shardline_shard.speculation.costs import Costs
from shardline_shard.speculation.draft import DraftModelSpeculator
from shardline_shard.speculation.drafter import Drafter
from shardline_shard.speculation.interface import Speculator
from shardline_shard.speculation.medusa import MedusaSpeculator, load_heads, make_local
from shardline_shard.speculation.ngram import NgramSpeculator

logger = logging.getLogger(__name__)

FP8_DTYPES = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
STEP_ROWS = {"cpu": 512, "cuda": 4096}
FREE_ROWS = {"cpu": 24, "cuda": 192}
DEFAULT_DRAFTS = 15
# For a model that has no limit of its own.
DEFAULT_LENGTH = 8192
CPU_RECORDED_ROWS = 64
# For the router, the page cache and whatever else shares the machine or the card.
HOST_SHARE, HOST_RESERVE = 0.8, 256 * 2**20
GPU_RESERVE = 2**30
# A vision tower's activations, which the warm-up does not reach.
VISION_RESERVE = 2 * 2**30


class Assembly:
    """The parts of an engine that do not depend on the size of the cache."""

    def __init__(self, settings: ShardSettings, model: Model, ops: Ops, group: Group) -> None:
        self.settings, self.model, self.ops, self.group = settings, model, ops, group
        self.drafts = DEFAULT_DRAFTS if settings.speculate is None else settings.speculate
        self._draft_model: Model | None = None
        self._heads = []
        if self.drafts and settings.draft_model_path is not None:
            if group.rank == 0:
                self._draft_model = self._load_draft_model(settings.draft_model_path)
        elif self.drafts and settings.medusa_path is not None:
            heads = load_heads(Path(settings.medusa_path), model, ops) if group.rank == 0 else []
            self._heads = make_local(heads, model, ops, group)

    def _load_draft_model(self, path: str) -> Model:
        alone = replace(self.settings, model_path=path, rank=0, world_size=1, rope_scaling=None, rope_factor=None)
        draft = load_model(alone, self.ops, Group())
        if (draft.spec.decoder_start_token_id is None) != (self.model.spec.decoder_start_token_id is None):
            raise LaunchError("the model and the draft model must both be encoder-decoder models, or neither")
        return draft

    def capacity(self, blocks: int) -> Capacity:
        settings, device = self.settings, self.ops.device.type
        rows = settings.max_batch_prefill_tokens or STEP_ROWS[device]
        positions = self.model.spec.max_positions
        length = settings.max_total_tokens or positions or DEFAULT_LENGTH
        return Capacity(
            rows=rows,
            sequences=min(settings.max_batch_size, rows),
            drafts=self.drafts,
            length=min(length, positions or length),  # The router refuses more, but only after the warm-up.
            blocks=blocks,
            cache_dtype=self._cache_dtype(),
            buckets=self._buckets(),
        )

    def _cache_dtype(self) -> torch.dtype:
        if self.settings.kv_cache_dtype == "auto":
            return self.ops.dtype
        if self.ops.name == "cpu":
            raise LaunchError("--kv-cache-dtype needs a GPU; the CPU kernels keep the cache in the model's own type")
        return FP8_DTYPES[self.settings.kv_cache_dtype]

    def _buckets(self) -> tuple[int, ...]:
        if self.ops.name == "cpu":
            # Recording costs nothing here and a padding row does, so each count has its own. gloo cannot be recorded.
            return tuple(range(1, CPU_RECORDED_ROWS + 1)) if self.group.size == 1 else ()
        sizes = {size for size in self.settings.cuda_graphs if size > 0}
        if sizes and self.drafts:
            sizes.add(2 * max(sizes))  # the largest batch may have drafts too
        return tuple(sorted(sizes))

    def block_bytes(self) -> int:
        models = [model for model in (self.model, self._draft_model) if model is not None]
        per_token = sum(2 * heads.kv * heads.width for model in models for heads in model.spec.cache_heads)
        return per_token * self.ops.block_size * self._cache_dtype().itemsize

    def engine(self, blocks: int, costs: Costs | None = None) -> Engine:
        capacity = self.capacity(blocks)
        runner = Runner(self.model, self.ops, capacity)
        if self.group.rank != 0:
            return Engine(runner, self.group, sampler=None)
        sampler = Sampler(self.ops, self.model.spec.vocab_size, self.settings.tokenizer_path)
        drafter = None
        if self.drafts:
            drafter = Drafter(self._speculator(capacity), self.drafts, costs or Costs(FREE_ROWS[self.ops.device.type]))
        return Engine(runner, self.group, sampler, drafter)

    def _speculator(self, capacity: Capacity) -> Speculator:
        if self._draft_model is not None:
            runner = Runner(self._draft_model, self.ops, replace(capacity, drafts=1))
            return DraftModelSpeculator(runner, self.model.spec.vocab_size)
        return MedusaSpeculator(self._heads, self.ops, self.model.spec.width) if self._heads else NgramSpeculator()


def start_engine(assembly: Assembly) -> Engine:
    """Size the cache, then build and warm the engine that will serve."""
    on_gpu = assembly.ops.device.type == "cuda"
    room = gpu_room(assembly) if on_gpu else host_room(assembly)
    engine = assembly.engine(count_blocks(assembly, room))
    if on_gpu:
        warmup.run_largest(engine, adapters=assembly.settings.max_loaded_adapters > 0)
    else:
        warmup.run_smallest(engine)
    return engine


def host_room(assembly: Assembly) -> int:
    """Return this rank's share of free memory, less what a step's logits and the adapters may come to."""
    settings, capacity = assembly.settings, assembly.capacity(0)
    assembly.group.gather_text("")  # wait until the weights of every rank count as used
    logits = 3 * 4 * assembly.model.spec.vocab_size * warmup.most_samples(capacity.sequences, capacity.drafts)
    banks = [bank for linear in assembly.model.linears for _, bank in linear.lora]
    adapters = sum(bank.down[1:].nbytes + bank.up[1:].nbytes for bank in banks)  # untouched, so not yet counted as used
    return int(HOST_SHARE * (available_memory() - HOST_RESERVE - logits) / settings.local_world_size) - adapters


def gpu_room(assembly: Assembly) -> int:
    """Return what stays free on the card while an engine with the smallest cache holds all that a step can need."""
    settings = assembly.settings
    trial = assembly.engine(blocks=1)
    warmup.run_largest(trial, adapters=settings.max_loaded_adapters > 0)
    free, total = torch.cuda.mem_get_info(assembly.ops.device)  # what torch holds for reuse counts as taken
    del trial
    gc.collect()
    torch.cuda.empty_cache()
    left_to_others = int((1 - settings.cuda_memory_fraction) * total)
    return free - left_to_others - GPU_RESERVE - VISION_RESERVE * assembly.model.spec.accepts_images


def count_blocks(assembly: Assembly, room: int) -> int:
    settings, block_size, block_bytes = assembly.settings, assembly.ops.block_size, assembly.block_bytes()
    blocks = room // block_bytes - 1  # the scratch block
    if settings.max_batch_total_tokens is not None:
        wanted = -(-settings.max_batch_total_tokens // block_size)
        if wanted > blocks > 0:
            logger.warning("--max-batch-total-tokens is lowered to %d, which memory has room for", blocks * block_size)
        blocks = min(blocks, wanted)
    needed = settings.max_total_tokens or 2 * block_size
    if blocks * block_size < needed:
        raise LaunchError(
            f"too little memory: a KV cache for {needed} tokens takes {needed * block_bytes // block_size >> 20} MiB, "
            f"and {max(room, 0) >> 20} MiB are left for it beside the weights and one step. Lower --max-total-tokens, "
            "--max-batch-prefill-tokens or --max-concurrent-requests, use --quantize int8, or add memory or shards"
        )
    return min(blocks, (2**31 - 1) // block_size - 1)  # slots are int32
