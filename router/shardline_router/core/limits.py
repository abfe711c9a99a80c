"""The limits that follow from the flags and from what the shards report."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb

# On a CPU a step takes time in proportion to its rows. This many keep the kernels busy, and cut a prompt of 2,048
# tokens finely enough that even its last chunk, with the most attention, takes well under a fifth of the whole.
CPU_PREFILL_ROWS_BESIDE_DECODES = 192
NO_ROUTES = "routed experts are reported only for a mixture of experts in the native or the paged lane"


@dataclass(frozen=True, slots=True)
class Limits:
    """Any request within these fits the cache when it runs alone."""

    max_input_tokens: int
    max_total_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardCapacity:
    """What the scheduler may ask of the shards."""

    block_size: int
    pool_blocks: Sequence[int]
    groups: Sequence[pb.CacheGroup]
    step_rows: int
    step_grants: int
    prefill_rows_beside_decodes: int
    """Keeps steps short while a client is waiting for its next token. The decodes take up to half of these rows."""
    max_drafts: int
    max_predicted_drafts: int = 0
    steps_in_flight: int
    stages: int = 1
    prefix_caching: bool
    block_bytes: Sequence[int] = ()
    """For each pool, if the shards can give memory back to the host."""
    offload: pb.OffloadInfo = field(default_factory=pb.OffloadInfo)
    fingerprint: str = ""
    """Offloaded blocks are stored under it."""

    @property
    def most_running(self) -> int:
        return min(self.step_grants, self.step_rows)

    @property
    def rows_cost_time(self) -> bool:
        """Whether a step is much quicker for having fewer rows, as on a CPU."""
        return self.prefill_rows_beside_decodes < self.step_rows

    def blocks_for(self, rows: int) -> int:
        return -(-rows // self.block_size)

    def most_blocks(self, group: pb.CacheGroup, length: int) -> int:
        """What one sequence must be able to hold in a group, on its way to `length` tokens."""
        if group.kind == pb.CACHE_KIND_WINDOW:
            # Both the window and the step may begin and end within a block.
            return min(self.blocks_for(length), self.blocks_for(group.window) + self.blocks_for(self.step_rows) + 2)
        if group.kind == pb.CACHE_KIND_FULL:
            return self.blocks_for(length)
        return 0

    def longest_sequence(self, has_source: bool) -> int:
        """The most tokens, those of its source included, that fit the cache when alone."""
        pools = list(self.pool_blocks)
        if has_source:
            pools[0] -= 2  # A source and its answer each end in a block of their own, and the answer has a start token.

        def overflows(length: int) -> bool:
            needed = [0] * len(pools)
            for group in self.groups:
                needed[group.pool] += self.most_blocks(group, length)
            return any(count > size for count, size in zip(needed, pools, strict=True))

        lengths = range(self.pool_blocks[0] * self.block_size + 1)
        first_too_long = bisect_left(lengths, True, key=overflows)
        return first_too_long - 1


def derive_limits(settings: RouterSettings, info: pb.InfoResponse) -> Limits:
    cache = derive_capacity(settings, info).longest_sequence(info.HasField("decoder_start_token_id"))
    cache -= info.source_length  # A window of audio does not count among a request's tokens.
    if settings.enable_return_routed_experts and not info.HasField("route_shape"):
        raise LaunchError(f"Leave out --enable-return-routed-experts: {NO_ROUTES}.")
    positions = info.max_positions
    total = settings.max_total_tokens or min(cache, positions)
    if total > cache or total < 2:
        raise LaunchError(
            f"The KV cache holds {max(cache, 0)} tokens, too few for a request of {max(total, 2)}. "
            "Lower --max-total-tokens, or give the cache more room."
        )
    if total > positions:
        raise LaunchError(f"--max-total-tokens is {total}, but the model has only {positions} positions.")
    longest_input = settings.max_input_tokens or total - 1
    if longest_input >= total:
        raise LaunchError(
            f"--max-input-tokens is {longest_input}, but must be less than the {total} tokens that a request can have."
        )
    return Limits(longest_input, total)


def cache_tokens(info: pb.InfoResponse) -> int:
    """The tokens that the cache holds of short sequences. With sliding windows it holds more of long ones."""
    groups = [group for group in info.cache_groups if group.pool == 0 and group.kind != pb.CACHE_KIND_SOURCE]
    return info.pool_blocks[0] // len(groups) * info.block_size


def derive_capacity(settings: RouterSettings, info: pb.InfoResponse) -> ShardCapacity:
    stages = max(info.stages, 1)
    if info.device == "cpu":
        prefill_rows = CPU_PREFILL_ROWS_BESIDE_DECODES
        steps_in_flight = stages  # One more would only delay new arrivals.
    else:
        prefill_rows = info.max_step_rows
        steps_in_flight = stages + 1  # The last hides the router's work behind the GPU's.
    return ShardCapacity(
        block_size=info.block_size,
        pool_blocks=list(info.pool_blocks),
        groups=list(info.cache_groups),
        step_rows=info.max_step_rows,
        step_grants=info.max_step_grants,
        prefill_rows_beside_decodes=prefill_rows,
        max_drafts=info.max_drafts,
        max_predicted_drafts=info.max_predicted_drafts,
        steps_in_flight=settings.steps_in_flight or steps_in_flight,
        stages=stages,
        prefix_caching=settings.prefix_caching,
        block_bytes=list(info.pool_block_bytes),
        offload=info.offload,
        fingerprint=info.fingerprint,
    )


def check_replacement(settings: RouterSettings, old: pb.InfoResponse, new: pb.InfoResponse) -> None:
    """Raise LaunchError unless new shards can finish every request that was accepted for the old ones.

    Their cache may have another size, as long as it holds the longest request.
    """
    for name in pb.InfoResponse.DESCRIPTOR.fields_by_name:
        if name not in ("addresses", "pool_blocks") and getattr(old, name) != getattr(new, name):
            raise LaunchError(
                f"The new shards differ from the old ones in {name}. Restart the server to serve changed files."
            )
    accepted = derive_limits(settings, old)
    derive_limits(replace(settings, max_total_tokens=accepted.max_total_tokens), new)
