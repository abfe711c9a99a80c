"""Which layers form a cache group, and which groups draw on one pool of blocks.

A cache group is a set of layers that share a sequence's block table. A pool's memory is a set of columns, each the
cache tensor of one layer. The layers of a group use different columns, and a block id selects the same place in all of
them. The groups of a pool share its columns, and a block belongs to one group at a time. So the blocks that a sliding
window frees can hold the full history of a longer sequence.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.cache import CacheKind, CacheSpec
from shardline_shard.ops.interface import Ops

MAX_GROUPS_PER_POOL = 8
"""Each group costs the host a block table for every sequence."""
TYPICAL_LENGTH = 4096
"""Pools of different shapes cannot lend each other memory, so they are sized to fill up together at this length."""
MIN_WINDOW_BLOCKS = 8
"""What a pool plans for each sequence, however short the window: a few in use, and some for the prefix cache."""


class Column(NamedTuple):
    shape: Hashable
    number: int
    """Among the pool's columns of this shape."""


@dataclass(slots=True)
class CacheGroup:
    kind: CacheKind
    window: int = 0
    specs: list[CacheSpec] = field(default_factory=list)

    def columns(self) -> Iterator[tuple[Column, CacheSpec]]:
        seen: Counter[Hashable] = Counter()
        for spec in self.specs:
            yield Column(spec.shape, seen[spec.shape]), spec
            seen[spec.shape] += 1


@dataclass(slots=True)
class Pool:
    groups: list[CacheGroup]

    @property
    def holds_states(self) -> bool:
        return self.groups[0].kind == CacheKind.STATE

    def columns(self) -> dict[Column, CacheSpec]:
        """Return each column, with one of the layers that use it."""
        columns: dict[Column, CacheSpec] = {}
        for group in self.groups:
            columns.update(group.columns())
        return columns

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        return sum(spec.block_bytes(ops, dtype) for spec in self.columns().values())

    def blocks_for(self, tokens: int, rows: int, block_size: int) -> int:
        """Return the most blocks that a sequence holds in steps of `rows` rows, without its source and its state."""
        whole = -(-tokens // block_size)
        step_blocks = -(-rows // block_size)
        blocks = 0
        for group in self.groups:
            if group.kind == CacheKind.FULL:
                blocks += whole
            elif group.kind == CacheKind.WINDOW:
                window_blocks = -(-group.window // block_size)
                blocks += min(whole, window_blocks + step_blocks + 2)  # Each may start in the middle of a block.
        return blocks


def arrange(specs: Sequence[CacheSpec], drafting: Sequence[CacheSpec] = ()) -> list[Pool]:
    """Return the pools. The first holds keys and values, and groups are numbered across all pools.

    `drafting` are a speculator's layers. Only rank 0 has them, so they join the model's groups or come after them,
    and the numbers agree on all ranks. A speculator may fall behind, so it keeps every token even in window layers.
    """
    if any(spec.kind == CacheKind.STATE for spec in drafting):
        raise LaunchError("A model with recurrent layers cannot be a draft model: its guesses could not be undone.")
    states = [spec for spec in specs if spec.kind == CacheKind.STATE]
    paged = [spec for spec in specs if spec.kind != CacheKind.STATE]
    state_pools = []
    if states:
        state_pools.append(Pool([CacheGroup(CacheKind.STATE, specs=states)]))
    kinds = {spec.kind for spec in paged}
    if CacheKind.WINDOW not in kinds or CacheKind.SOURCE in kinds:
        return [_plain_pool([*paged, *drafting]), *state_pools]

    by_shape: dict[Hashable, list[CacheSpec]] = defaultdict(list)
    for spec in sorted(paged, key=lambda spec: spec.kind != CacheKind.FULL):  # full attention first
        by_shape[spec.shape].append(spec)
    pools = _merged([_windowed_pool(layers) for layers in by_shape.values()]) + state_pools
    if drafting:
        pools.append(_plain_pool(drafting))
    return pools


def leave_out(pools: Sequence[Pool], absent: Sequence[CacheSpec]) -> None:
    """Remove the layers of other pipeline stages. Every group stays, even an empty one, so that the numbers agree."""
    for pool in pools:
        for group in pool.groups:
            group.specs = [spec for spec in group.specs if spec not in absent]


def _plain_pool(specs: Sequence[CacheSpec]) -> Pool:
    """Return one group that keeps every token, and one for an encoder's output if there is cross-attention."""
    own = CacheGroup(CacheKind.FULL, specs=[spec for spec in specs if spec.kind != CacheKind.SOURCE])
    source = CacheGroup(CacheKind.SOURCE, specs=[spec for spec in specs if spec.kind == CacheKind.SOURCE])
    if source.specs:
        return Pool([own, source])
    return Pool([own])


def _windowed_pool(specs: Sequence[CacheSpec]) -> Pool:
    """Split layers of one shape into groups by their window, with the number of layers that wastes least memory."""
    by_window: dict[int, list[CacheSpec]] = defaultdict(list)
    for spec in specs:
        by_window[spec.window].append(spec)

    def groups_of(depth: int) -> list[CacheGroup]:
        groups = []
        for window, layers in by_window.items():
            count = -(-len(layers) // depth)
            # Dealt in turns, so that the consecutive layers of a pipeline stage fill all groups equally too.
            groups += [CacheGroup(layers[0].kind, window, layers[first::count]) for first in range(count)]
        return groups

    def padded_layers(depth: int) -> int:
        """A group with fewer than `depth` layers still takes blocks of `depth` columns."""
        return depth * len(groups_of(depth))

    max_groups = max(MAX_GROUPS_PER_POOL, len(by_window))
    depths = [depth for depth in range(len(specs), 0, -1) if len(groups_of(depth)) <= max_groups]
    return Pool(groups_of(min(depths, key=padded_layers)))


def _merged(pools: Sequence[Pool]) -> list[Pool]:
    """Join the pools that have a single group, where their windows are equal. They need the same blocks anyway."""
    merged: list[Pool] = []
    by_window: dict[int, CacheGroup] = {}
    for pool in pools:
        group = pool.groups[0]
        if len(pool.groups) == 1 and by_window.setdefault(group.window, group) is not group:
            by_window[group.window].specs += group.specs
        else:
            merged.append(pool)
    return merged


def size_pools(pools: Sequence[Pool], blocks: int, states: int, rows: int, block_size: int) -> list[int]:
    """Return each pool's blocks in a cache for `blocks * block_size` tokens, and `states` recurrent states."""
    sizes = []
    for pool in pools:
        groups = [group for group in pool.groups if group.kind != CacheKind.SOURCE]
        if pool.holds_states:
            sizes.append(states)
        elif pool is pools[0] or any(group.kind == CacheKind.FULL for group in groups):
            sizes.append(blocks * len(groups))
        else:
            # Only windows: enough for sequences of the typical length, and for one that fills the whole cache.
            kept_tokens = [max(group.window, MIN_WINDOW_BLOCKS * block_size) for group in groups]
            kept_share = sum(min(tokens / TYPICAL_LENGTH, 1) for tokens in kept_tokens)
            for_longest = pool.blocks_for(blocks * block_size, rows, block_size)
            sizes.append(max(int(blocks * kept_share), for_longest))
    return sizes
