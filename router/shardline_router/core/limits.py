"""The limits that follow from the flags and from what the shards report."""

from dataclasses import dataclass

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb

# On a CPU a step takes time in proportion to its rows. This many keep the kernels busy, and cut a prompt of 2,048
# tokens finely enough that even its last chunk, with the most attention, takes well under a fifth of the whole.
CPU_PREFILL_ROWS_BESIDE_DECODES = 192


@dataclass(frozen=True, slots=True)
class Limits:
    """Any request within these fits the cache when it runs alone."""

    max_input_tokens: int
    max_total_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    block_size: int
    num_blocks: int
    step_rows: int
    step_grants: int
    prefill_rows_beside_decodes: int
    """Keeps steps short while a client is waiting for its next token."""
    max_drafts: int
    steps_in_flight: int
    prefix_caching: bool


def derive_limits(settings: RouterSettings, info: pb.InfoResponse) -> Limits:
    # A source and its answer each end in a block of their own, and the answer has a start token before it.
    blocks = info.num_blocks - 2 if info.HasField("decoder_start_token_id") else info.num_blocks
    cache = blocks * info.block_size
    positions = info.max_positions or cache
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


def derive_capacity(settings: RouterSettings, info: pb.InfoResponse) -> Capacity:
    on_cpu = info.device == "cpu"
    return Capacity(
        block_size=info.block_size,
        num_blocks=info.num_blocks,
        step_rows=info.max_step_rows,
        step_grants=info.max_step_grants,
        prefill_rows_beside_decodes=CPU_PREFILL_ROWS_BESIDE_DECODES if on_cpu else info.max_step_rows,
        max_drafts=info.max_drafts,
        # A second step hides the router's work behind a GPU's. On a CPU it would only delay new arrivals.
        steps_in_flight=settings.steps_in_flight or (1 if on_cpu else 2),
        prefix_caching=settings.prefix_caching,
    )
