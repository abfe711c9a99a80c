"""What one shard's memory would hold. Free memory is estimated, and the launch's own plans divide it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import transformers

from shardline_common.model_files import read_config, text_config
from shardline_common.pooling import ENCODERS
from shardline_common.process.memory import available_memory
from shardline_common.settings import ShardSettings
from shardline_launcher.commands.check.shares import Share, find_shares
from shardline_launcher.prepare import sizes
from shardline_shard.layers.cache import CacheSpec, KeysAndValues
from shardline_shard.models.interface import ModelSpec
from shardline_shard.models.loader import DryLoader
from shardline_shard.models.registry import LoadedModel
from shardline_shard.ops.interface import Heads
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.ops.traits import CPU_KERNELS, GPU, HOST, Traits
from shardline_shard.parallel import Group
from shardline_shard.server.assembly import plan_engine
from shardline_shard.server.cache_plan import MIN_TOKENS, CachePlan
from shardline_shard.server.memory_plan import MemoryPlan, count_bank_bytes
from shardline_shard.speculation.interface import Target

_ATTENTION_LAYERS = ("full_attention", "attention", "sliding_attention", "chunked_attention", "hybrid")


@dataclass(frozen=True)
class DryRun:
    """A model that was loaded from its files' headers."""

    settings: ShardSettings
    """Their paths lead to the headers of the model, and of its draft model."""
    loaded: LoadedModel


@dataclass(frozen=True)
class MemoryEstimate:
    """All sizes are in bytes, and of one shard."""

    available: int
    weights: int
    room: int
    """What is left for the cache."""
    cache: CachePlan
    blocks: int
    states: int
    from_config: bool
    """The cache's layers are estimated from the config, because no dry run has built them."""
    stages: Sequence[tuple[range, int]] = ()
    """With several pipeline stages: the blocks of each, and the weights of one of its shards."""

    def describe(self) -> dict[str, str]:
        facts = {
            "Memory": f"{show(self.available)} for each shard",
            "Weights": f"about {show(self.weights)}",
            "KV cache": self._describe_cache(),
        }
        if self.stages:
            each = [f"{len(blocks)} ({show(weights)})" for blocks, weights in self.stages]
            facts["Stages"] = f"layers, and weights for each shard: {', '.join(each)}"
        if self.states:
            facts["States"] = f"{self.states:,} recurrent states of {show(self.cache.state_bytes)}, within that"
        return facts

    def _describe_cache(self) -> str:
        cache, settings = self.cache, self.cache.settings
        token_bytes = cache.token_bytes(self.blocks)
        if not token_bytes:
            return f"about {show(max(self.room, 0))}"
        size = cache.cache_bytes(self.blocks, self.states)
        text = f"about {show(size)}, or {self.blocks * cache.block_size:,} tokens of {show(token_bytes)}"
        config = text_config(read_config(settings.model_path))
        longest = settings.max_total_tokens or sizes.most_positions(config, settings)
        if longest:
            requests = cache.count_sequences(longest, self.blocks, self.states)
            text += f"; {requests:,.1f} requests of {longest:,} tokens"
        if self.from_config:
            text += " (estimated from the config)"
        return text

    def check(self, settings: ShardSettings) -> None:
        """Raise the `LaunchError` of a launch whose cache cannot hold the longest request."""
        tokens = settings.max_total_tokens
        if tokens is None:
            tokens = max((settings.max_input_tokens or 0) + 1, MIN_TOKENS)
        self.cache.require_one_sequence(tokens, self.blocks, self.states, self.room)


def plan(
    settings: ShardSettings,
    device: torch.device,
    dtype: torch.dtype,
    weights: int,
    dry_run: DryRun | None,
    draft_weights: int = 0,
) -> MemoryEstimate:
    """Return the estimate for the shard with the smallest cache. The weights are the bytes of the whole models."""
    ops = ReferenceOps(torch.device("cpu"), dtype)
    traits = _traits(settings, device)
    draft_caches: tuple[CacheSpec, ...] = ()
    if dry_run is not None and dry_run.loaded.model.spec.implementation == "native":
        model, family = dry_run.loaded
        speculation, _ = plan_engine(Target(dry_run.settings, model, ops, Group(), family, DryLoader), traits)
        if speculation is not None:
            draft_caches = speculation.caches
        shares, from_config = find_shares(dry_run.settings, model), False
    else:
        shares, from_config = [Share(estimate_spec(settings), 1 / settings.world_size)], True

    residual_width = bank_bytes = 0
    if dry_run is not None:
        model = dry_run.loaded.model
        residual_width = model.residual_width
        # With tensor parallelism this is too high, since a shard has only its share of one half of each bank.
        bank_bytes = count_bank_bytes(settings, model.linears, dtype.itemsize) // settings.pipeline_parallel_size

    estimates = []
    for share in shares:
        cache = CachePlan(settings, share.spec, draft_caches, ops, traits)
        held = int(share.weights * weights) + draft_weights
        memory = MemoryPlan(
            settings=settings,
            spec=share.spec,
            capacity=cache.capacity,
            itemsize=dtype.itemsize,
            residual_width=residual_width,
            bank_bytes=bank_bytes,
        )
        estimates.append(_estimate(device, memory, cache, held, from_config))
        draft_caches, draft_weights = (), 0  # Only the first shard drafts.
    tightest = min(estimates, key=lambda estimate: (estimate.blocks, estimate.room))
    stages = [(share.blocks, each.weights) for share, each in zip(shares, estimates, strict=True) if share.blocks]
    return replace(tightest, states=min(estimate.states for estimate in estimates), stages=stages)


def _estimate(
    device: torch.device, memory: MemoryPlan, cache: CachePlan, weights: int, from_config: bool
) -> MemoryEstimate:
    settings = cache.settings
    if device.type == "cuda":  # The whole card counts, since the server that is to be replaced may be filling it.
        total = torch.cuda.get_device_properties(0).total_memory
        available = int(total * settings.cuda_memory_fraction)
        room = memory.on_gpu(total - weights - memory.bank_bytes, total, available_memory()).cache
    else:
        free = available_memory()
        available = free // settings.local_world_size
        room = memory.on_host(free - weights * settings.local_world_size).cache
    states = cache.count_states(room)
    return MemoryEstimate(available, weights, room, cache, cache.count_blocks(room, states), states, from_config)


def _traits(settings: ShardSettings, device: torch.device) -> Traits:
    if device.type == "cuda":
        return GPU
    if settings.disable_custom_kernels:
        return HOST
    return CPU_KERNELS


def estimate_spec(settings: ShardSettings) -> ModelSpec:
    """Guess a model's attention layers from its config, for when no dry run can build them.

    Pickled weights on the Hub have no headers to read, and the transformers back end learns its caches by running
    the model. Configs have no common names for the sizes of recurrent states, so those are left out.
    """
    config = read_config(settings.model_path)
    try:  # Files leave out defaults, and each family has its own names. transformers knows both.
        text = transformers.AutoConfig.for_model(**config).get_text_config()
    except Exception:  # A type that it does not know, or a value that only the native family accepts.
        text = None
    caches = _attention_caches(text, settings.tensor_parallel_size)
    caches = caches[: -(-len(caches) // settings.pipeline_parallel_size)]
    if config["model_type"] in ENCODERS:  # An encoder's layers take turns on one layer's cache.
        caches = caches[:1]
    return ModelSpec(
        model_type=config["model_type"],
        vocab_size=_number(text, "vocab_size"),
        width=_number(text, "hidden_size"),
        max_positions=None,
        caches=caches,
    )


def _attention_caches(text: object, shards: int) -> list[CacheSpec]:
    heads = _heads(text, shards)
    if heads is None:
        return []
    layer_types = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    if not layer_types:
        layer_types = ["sliding_attention"] * _number(text, "num_decoder_layers", "num_hidden_layers")
    storing_layers = len(layer_types) - _number(text, "num_kv_shared_layers")
    caches: list[CacheSpec] = []
    for layer_type in layer_types[:storing_layers]:
        if layer_type == "sliding_attention":
            caches.append(KeysAndValues(heads, _number(text, "sliding_window")))
        elif layer_type in _ATTENTION_LAYERS:
            caches.append(KeysAndValues(heads))
    return caches


def _heads(text: object, shards: int) -> Heads | None:
    """Return the heads that one shard caches, or None if the config does not tell."""
    query_heads = _number(text, "num_attention_heads")
    if not query_heads:
        return None
    latent = _number(text, "kv_lora_rank")
    if latent:
        return Heads(query_heads, 1, latent + _number(text, "qk_rope_head_dim"), latent)
    kv_heads = _number(text, "num_key_value_heads", "num_kv_heads", "num_attention_heads")
    if _number(text, "multi_query") and not _number(text, "new_decoder_architecture"):
        kv_heads = 1
    width = _number(text, "head_dim") or _number(text, "hidden_size") // query_heads
    return Heads(query_heads, -(-kv_heads // shards), width)


def _number(config: object, *names: str) -> int:
    """Return the first of these settings that is a nonzero integer, or else 0."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int) and value:
            return value
    return 0


def show(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
