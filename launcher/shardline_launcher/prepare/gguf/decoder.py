"""The settings that most of GGUF's architectures share."""

from collections.abc import Callable, Mapping
from typing import Any

from shardline_common.gguf_files import GgufTensor
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.keys import Section
from shardline_launcher.prepare.gguf.rope import rope_parameters

Tensors = Mapping[str, GgufTensor]
Settings = dict[str, Any]
Architecture = Callable[[Section, Tensors, Settings], Settings]
"""Takes the settings so far, and returns those that it adds or changes."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def like_llama(changes: Architecture) -> Architecture:
    """Return an architecture with grouped-query attention, RoPE and RMS norms, and with these changes."""

    def settings(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
        config = sizes | attention_heads(keys, tensors, sizes)
        config["rms_norm_eps"] = keys["attention.layer_norm_rms_epsilon"]
        config["rope_parameters"] = rope_parameters(keys, tensors, config["head_dim"])
        config |= changes(keys, tensors, config)
        check_key_heads(keys, config)
        if "partial_rotary_factor" not in config:
            full_head_dim = keys.get("attention.key_length", config["head_dim"])
            keys.expect("rope.dimension_count", full_head_dim, "since this architecture rotates whole heads")
        return config

    return settings


def attention_heads(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    heads = config["num_attention_heads"]
    head_dim = keys.get("attention.key_length", config["hidden_size"] // heads)
    check_heads(keys, tensors, heads, head_dim)
    keys.expect("attention.value_length", head_dim, "the length of a key")
    return {"num_key_value_heads": keys.get("attention.head_count_kv", heads), "head_dim": head_dim}


def check_heads(keys: Section, tensors: Tensors, heads: int, head_dim: int) -> None:
    """Tables of this size are made before any tensor is compared with them."""
    longest = max(max(tensor.shape, default=0) for tensor in tensors.values())
    if head_dim % 2 or not 0 < heads * head_dim <= longest:
        raise keys.refusal("attention.head_count", f"no tensor fits {heads} heads of width {head_dim}")


def check_key_heads(keys: Section, config: Settings) -> None:
    """Call this once the architecture has replaced a number that it lets differ between layers."""
    heads, key_heads = config["num_attention_heads"], config["num_key_value_heads"]
    if isinstance(key_heads, list):
        raise keys.refusal("attention.head_count_kv", "this architecture needs one value for all layers")
    if key_heads == 0 or heads % key_heads:
        raise keys.refusal("attention.head_count_kv", f"it must divide the {heads} query heads")


def partial_rotation(keys: Section, config: Settings) -> Settings:
    head_dim = config["head_dim"]
    rotary_dim = keys.get("rope.dimension_count", head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise keys.refusal("rope.dimension_count", f"it must be even and at most {head_dim}")
    return {"partial_rotary_factor": rotary_dim / head_dim}


def experts(keys: Section, count_name: str, used_name: str = "num_experts_per_tok") -> Settings:
    count, used = keys["expert_count"], keys["expert_used_count"]
    if not 0 < used <= count:
        raise keys.refusal("expert_used_count", f"it must be from 1 to the {count} of `{keys.prefix}expert_count`")
    return {count_name: count, used_name: used}


def grouped_experts(keys: Section) -> Settings:
    """DeepSeek V3's experts and routing, which GLM and Nemotron have too."""
    return experts(keys, "n_routed_experts") | {
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "n_shared_experts": keys.get("expert_shared_count", 0),
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
    }


def per_layer(keys: Section, name: str, value: Any, config: Settings) -> list[Any]:
    """Return a key's value for each layer. A file has one value for all, or a list with an entry for each block."""
    layers = config["num_hidden_layers"]
    if not isinstance(value, list):
        return [value] * layers
    if not layers <= len(value) <= keys["block_count"]:
        raise keys.refusal(name, f"it must have an entry for each of the {layers} layers")
    return value[:layers]


def layers_with(tensors: Tensors, name: str, config: Settings) -> list[bool]:
    """Return whether each layer has a tensor."""
    return [f"blk.{layer}.{name}" in tensors for layer in range(config["num_hidden_layers"])]


def expect_shape(keys: Section, tensors: Tensors, ending: str, shape: tuple[int, ...], key: str) -> None:
    """Refuse a tensor that contradicts `key`, for the tensors that the shard does not compare with its config."""
    for name, tensor in tensors.items():
        if name.endswith(ending) and tensor.shape != shape:
            raise LaunchError(
                f"`{name}` in {keys.path} has shape {list(tensor.shape)}, but `{keys.prefix}{key}` and the other "
                f"keys imply {list(shape)}."
            )
