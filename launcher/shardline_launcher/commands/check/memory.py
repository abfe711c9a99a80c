"""An estimate of one shard's memory, from the config. A launch measures it instead."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardline_common.model_files import read_config, text_config
from shardline_common.pooling import ENCODERS
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import available_memory
from shardline_common.settings import ShardSettings
from shardline_launcher.prepare import sizes
from shardline_shard.server.memory import GPU_RESERVE, HOST_RESERVE, HOST_SHARE

_KEEPING_TOKENS = ("full_attention", "attention", "sliding_attention", "chunked_attention", "hybrid")
_FEWEST_TOKENS = 32


@dataclass(frozen=True)
class CacheShape:
    entry_bytes: int
    """Of one token in one layer, on one shard."""
    windows: list[int]
    """Of each layer that keeps tokens; 0 where it keeps all."""

    def bytes_for(self, tokens: int) -> int:
        return self.entry_bytes * sum(min(window or tokens, tokens) for window in self.windows)


@dataclass(frozen=True)
class Plan:
    available: int
    weights: int
    cache: int
    shape: CacheShape | None
    longest: int | None
    """The most tokens in a request, if anything but the cache limits them."""

    def describe(self) -> dict[str, str]:
        facts = {"Memory": f"{show(self.available)} for each shard", "Weights": f"about {show(self.weights)}"}
        facts["KV cache"] = f"about {show(self.cache)}"
        if self.shape and self.cache:
            token = self.shape.bytes_for(1)
            facts["KV cache"] += f", or {self.cache // token:,} tokens of {show(token)}"
            if self.longest:
                count = self.cache / self.shape.bytes_for(self.longest)
                facts["KV cache"] += f"; {count:,.1f} requests of {self.longest:,} tokens"
        return facts

    def check(self, settings: ShardSettings) -> None:
        tokens = settings.max_total_tokens or max((settings.max_input_tokens or 0) + 1, _FEWEST_TOKENS)
        needed = self.shape.bytes_for(tokens) if self.shape else 1
        if needed > self.cache:
            raise LaunchError(
                f"Too little memory: the weights leave {show(self.cache)} for the KV cache, and a request of {tokens} "
                f"tokens takes {show(needed)}. Lower --max-total-tokens, use --quantize, or add memory or shards."
            )


def plan(settings: ShardSettings, device: torch.device, dtype: torch.dtype, weights: int) -> Plan:
    if device.type == "cuda":  # The whole card counts, since the server that is to be replaced may be filling it.
        available = int(torch.cuda.get_device_properties(0).total_memory * settings.cuda_memory_fraction)
        room = available - weights - GPU_RESERVE
    else:
        available = available_memory() // settings.local_world_size
        room = int(HOST_SHARE * (available - weights - HOST_RESERVE // settings.local_world_size))
    config = read_config(settings.model_path)
    shape = cache_shape(config, settings.world_size, dtype.itemsize if settings.kv_cache_dtype == "auto" else 1)
    if shape and settings.max_batch_total_tokens:
        room = min(room, settings.max_batch_total_tokens * shape.bytes_for(1))
    longest = settings.max_total_tokens or sizes.most_positions(text_config(config), settings)
    return Plan(available, weights, max(room, 0), shape, longest)


def cache_shape(config: Mapping[str, Any], shards: int, number_bytes: int) -> CacheShape | None:
    """None for a model without attention, or one whose config has names of its own for these sizes."""
    text = _with_defaults(config)

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    heads, layers = first("num_attention_heads"), first("num_decoder_layers", "num_hidden_layers")
    if not (isinstance(heads, int) and layers and first("head_dim", "hidden_size")):
        return None
    if rank := first("kv_lora_rank"):
        numbers = rank + (first("qk_rope_head_dim") or 0)
    else:
        shares_one = first("multi_query") and not first("new_decoder_architecture")
        kv_heads = 1 if shares_one else first("num_key_value_heads", "num_kv_heads") or heads
        numbers = 2 * -(-kv_heads // shards) * (first("head_dim") or text.hidden_size // heads)
    if config["model_type"] in ENCODERS:  # Its layers take turns on one layer's cache.
        layers = 1
    window = first("sliding_window") or 0
    kinds = first("layer_types", "layers_block_type") or ["sliding_attention"] * layers
    kinds = kinds[: len(kinds) - (first("num_kv_shared_layers") or 0)]
    windows = [window if kind == "sliding_attention" else 0 for kind in kinds if kind in _KEEPING_TOKENS]
    return CacheShape(numbers * number_bytes, windows) if windows else None


def _with_defaults(config: Mapping[str, Any]) -> Any:
    """Files leave out what equals a default, and each family has its own names; transformers knows both."""
    try:
        return transformers.AutoConfig.for_model(**config).get_text_config()
    except Exception:  # A type that it does not know, or a value that only the native family accepts.
        return None


def show(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"
