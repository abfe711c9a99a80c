"""How large a step and the KV cache are. This needs no weights, so `shardline check` runs the same code as a launch."""

import logging
from bisect import bisect_left
from collections.abc import Sequence

import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.execution.pools import arrange, leave_out, size_pools
from shardline_shard.execution.runner import Capacity
from shardline_shard.layers.cache import CacheSpec
from shardline_shard.models.interface import ModelSpec
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.traits import Traits
from shardline_shard.speculation.drafter import MAX_STEP_DRAFTS

logger = logging.getLogger(__name__)

CACHE_DTYPES = {"int8": torch.int8, "fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
DEFAULT_DRAFTS = 15
DEFAULT_LENGTH = 8192
"""The longest sequence of a model that has no limit of its own."""
MIN_STATES = 3
"""One sequence's recurrent state, the snapshot that it starts from, and one that it leaves."""
STATES_PER_SEQUENCE = 4
"""Its own recurrent state, and snapshots for the prefix cache."""
MAX_STATES_SHARE = 0.5
"""Of the cache's memory."""
MIN_TOKENS = 32
"""A cache must hold at least this many."""
MAX_SLOTS = 2**31 - 1
"""Slot indices are int32."""


def can_verify_drafts(spec: ModelSpec) -> bool:
    only_embeds = spec.pooling is not None and spec.pooling.only
    return spec.implementation != "stock" and not only_embeds


def step_capacity(settings: ShardSettings, spec: ModelSpec, traits: Traits) -> Capacity:
    length = settings.max_total_tokens or spec.max_positions or DEFAULT_LENGTH
    default_rows = traits.step_rows
    if spec.pooling is not None and spec.pooling.whole_inputs:
        default_rows = max(default_rows, min(length, DEFAULT_LENGTH))
    rows = settings.max_batch_prefill_tokens or default_rows
    if spec.max_positions:  # The router refuses a larger --max-total-tokens, but only after the warm-up.
        length = min(length, spec.max_positions)
    drafts = _max_drafts(spec, DEFAULT_DRAFTS if settings.speculate is None else settings.speculate)
    predicted_drafts = _max_drafts(spec, MAX_STEP_DRAFTS)
    sequences = min(settings.max_batch_size, rows)
    return Capacity(
        rows=rows,
        sequences=sequences,
        drafts=drafts,
        predicted_drafts=predicted_drafts,
        step_drafts=min(sequences * max(drafts, predicted_drafts), MAX_STEP_DRAFTS),
        length=length,
        buckets=_graph_sizes(settings, traits, rows, drafts),
    )


def _max_drafts(spec: ModelSpec, drafts: int) -> int:
    if not can_verify_drafts(spec):
        return 0
    for cache in spec.caches:
        if cache.max_drafts is not None:
            drafts = min(drafts, cache.max_drafts)
    return drafts


def _graph_sizes(settings: ShardSettings, traits: Traits, rows: int, drafts: int) -> tuple[int, ...]:
    """Return the row counts for which a graph is captured, where a step has at most `rows`."""
    if traits.unpadded_graph_rows:
        return tuple(range(1, traits.unpadded_graph_rows + 1))
    sizes = {size for size in settings.cuda_graphs if size > 0}
    largest_decode = max(settings.max_batch_size, traits.free_rows)  # Larger sizes are meant for prefill.
    if sizes and drafts and max(sizes) <= largest_decode:
        sizes.add(2 * max(sizes))  # The largest batch may have drafts too.
    ascending = sorted(sizes)
    return tuple(ascending[: bisect_left(ascending, rows) + 1])


def _cache_dtype(settings: ShardSettings, caches: Sequence[CacheSpec], ops: Ops, traits: Traits) -> torch.dtype:
    name = settings.kv_cache_dtype
    if name == "auto":
        return ops.dtype
    if name not in traits.kv_cache_dtypes:
        choices = ", ".join(("auto", *traits.kv_cache_dtypes))
        raise LaunchError(f"--kv-cache-dtype {name} is not available on this back end; choose one of {choices}")
    if name == "int8" and not all(cache.allows_int8 for cache in caches):
        raise LaunchError("--kv-cache-dtype int8 is not available for latent or sparse attention, or in the stock lane")
    return CACHE_DTYPES[name]


class CachePlan:
    """One rank's cache pools, and the memory that they take.

    A cache's size is two numbers: `blocks`, the blocks of tokens that every layer can keep, and `states`, the
    recurrent states.
    """

    def __init__(
        self, settings: ShardSettings, spec: ModelSpec, draft_caches: Sequence[CacheSpec], ops: Ops, traits: Traits
    ) -> None:
        self.settings = settings
        self.capacity = step_capacity(settings, spec, traits)
        self.pools = arrange(spec.caches, draft_caches)
        leave_out(self.pools, spec.absent_caches)
        self.dtype = _cache_dtype(settings, [*spec.caches, *draft_caches], ops, traits)
        self.block_size = ops.block_size
        self._source_length = spec.source_length
        self.block_bytes = [pool.block_bytes(ops, self.dtype) for pool in self.pools]

    def pool_sizes(self, blocks: int, states: int) -> list[int]:
        return size_pools(self.pools, blocks, states, self.capacity.rows, self.block_size)

    def cache_bytes(self, blocks: int, states: int) -> int:
        total = 0
        for size, block_bytes in zip(self.pool_sizes(blocks, states), self.block_bytes, strict=True):
            total += (size + 1) * block_bytes  # Each pool also has a scratch block.
        return total

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state in all layers, or 0 if the model has none."""
        return self.cache_bytes(0, states=1) - self.cache_bytes(0, states=0)

    def token_bytes(self, blocks: int) -> int:
        """One token's share of a cache of `blocks` blocks. A window with a pool of its own keeps only some tokens."""
        paged_bytes = self.cache_bytes(blocks, states=0) - self.cache_bytes(0, states=0)
        return paged_bytes // max(blocks * self.block_size, 1)

    def count_sequences(self, tokens: int, blocks: int, states: int) -> float:
        """Return how many decoding sequences of `tokens` tokens fit in a cache of this size."""
        tokens += self._source_length
        counts = []
        for pool, size in zip(self.pools, self.pool_sizes(blocks, states), strict=True):
            if pool.holds_states:
                counts.append(float(size))
            else:
                counts.append(size / pool.blocks_for(tokens, rows=1, block_size=self.block_size))
        return min(counts)

    def count_states(self, room: int) -> int:
        """Return how many recurrent states a cache of `room` bytes gets."""
        if not any(pool.holds_states for pool in self.pools):
            return 0
        wanted = STATES_PER_SEQUENCE * self.capacity.sequences
        affordable = int(MAX_STATES_SHARE * room) // max(self.state_bytes, 1)  # A pipeline stage may keep none.
        return max(min(wanted, affordable), MIN_STATES)

    def count_blocks(self, room: int, states: int = 0) -> int:
        """Return how many blocks fit in `room` bytes beside `states`, up to --max-batch-total-tokens."""

        def is_too_many(blocks: int) -> bool:
            slots = (max(self.pool_sizes(blocks, states)) + 1) * self.block_size
            return slots > MAX_SLOTS or self.cache_bytes(blocks, states) > room

        first_too_many = bisect_left(range(MAX_SLOTS // self.block_size), True, key=is_too_many)
        blocks = max(first_too_many - 1, 0)
        if self.settings.max_batch_total_tokens is None:
            return blocks
        wanted = -(-self.settings.max_batch_total_tokens // self.block_size)
        if 0 < blocks < wanted:
            tokens = blocks * self.block_size
            logger.warning("--max-batch-total-tokens is lowered to %d, which memory has room for", tokens)
        return min(blocks, wanted)

    def require_one_sequence(self, tokens: int, blocks: int, states: int, room: int) -> None:
        """Raise `LaunchError` if a cache of this size, made from `room` bytes, cannot hold `tokens` tokens."""
        tokens += self._source_length
        per_sequence = [pool.blocks_for(tokens, self.capacity.rows, self.block_size) for pool in self.pools]

        def is_enough(blocks: int) -> bool:
            sizes = self.pool_sizes(blocks, states)
            return all(size >= needed for size, needed in zip(sizes, per_sequence, strict=True))

        min_blocks = bisect_left(range(tokens + 1), True, key=is_enough)
        if blocks >= min_blocks and self.cache_bytes(0, states) <= room:
            return
        mebibytes = self.cache_bytes(min_blocks, states) >> 20
        raise LaunchError(
            f"too little memory: a KV cache for {tokens} tokens takes {mebibytes} MiB, "
            f"and {max(room, 0) >> 20} MiB are left for it beside the weights and one step. Lower --max-total-tokens, "
            "--max-batch-prefill-tokens or --max-concurrent-requests, use --quantize int8, or add memory or shards"
        )
