"""The architectures with DeepSeek's experts: GLM-4.5, those with latent attention, and DeepSeek V4."""

from gguf import ExpertGatingFuncType

from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.decoder import (
    Settings,
    Tensors,
    attention_heads,
    check_heads,
    grouped_experts,
    layers_with,
    partial_rotation,
    per_layer,
)
from shardline_launcher.prepare.gguf.keys import Section
from shardline_launcher.prepare.gguf.rope import rope_parameters

SOFTMAX, SIGMOID = int(ExpertGatingFuncType.SOFTMAX), int(ExpertGatingFuncType.SIGMOID)
V4_SCORING = {SIGMOID: "sigmoid", 4: "sqrtsoftplus"}
GLM_5_2_POSITIONS = 1 << 20
"""llama.cpp knows GLM-5.2 by its context, in a file that does not say which layers share an indexer."""


def _mixtures(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """Many files lack the gating function. The models whose routers have a bias use the sigmoid."""
    has_bias = any(layers_with(tensors, "exp_probs_b.bias", config))
    if has_bias:
        keys.expect("expert_gating_func", SIGMOID, "for the sigmoid, since the routers have a bias")
    else:
        keys.expect("expert_gating_func", SOFTMAX, "for the softmax, since the routers have no bias")
    return grouped_experts(keys) | {
        "first_k_dense_replace": keys.get("leading_dense_block_count", 0),
        "scoring_func": "sigmoid" if has_bias else "softmax",
    }


def glm4_moe(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return {
        **_mixtures(keys, tensors, config),
        **partial_rotation(keys, config),
        "model_type": "glm4_moe",
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def deepseek2(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
    """DeepSeek V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral Small 4. The last has the code for softmax routing."""
    config = sizes | _latent_attention(keys, tensors, sizes) | _mixtures(keys, tensors, sizes)
    if config["scoring_func"] == "sigmoid":
        return config | {"model_type": "deepseek_v3"}
    rope = config["rope_parameters"]
    rope["llama_4_scaling_beta"] = keys.get("attention.temperature_scale", 0.0)
    original = rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    keys.expect("attention.temperature_length", original, "the length of the original context")
    return config | {"model_type": "mistral4"}


def _latent_attention(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    heads, latent, rotary = config["num_attention_heads"], keys["attention.kv_lora_rank"], keys["rope.dimension_count"]
    if "attention.key_length_mla" in keys:  # The usual keys then describe the cache.
        key_dim, value_dim = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
        keys.expect("attention.key_length", latent + rotary, "the latent and the rotary columns")
        keys.expect("attention.value_length", latent, "the length of the latent")
        keys.expect("attention.head_count_kv", 1, "since all heads share the latent")
    else:
        key_dim, value_dim = keys["attention.key_length"], keys["attention.value_length"]
        keys.expect("attention.head_count_kv", heads, "the number of query heads")
    check_heads(keys, tensors, heads, key_dim)
    if rotary % 2 or rotary >= key_dim:
        raise keys.refusal("rope.dimension_count", f"it must be even and below {key_dim}")

    keys.expect("rope.scaling.attn_factor", 1.0, "since this architecture scales by its log multiplier")
    rope = rope_parameters(keys, tensors, rotary)
    if "mscale_all_dim" in rope:  # The converter stores a tenth of it. Every published model has the two equal.
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    return {
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope,
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": latent,
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": key_dim - rotary,
        "v_head_dim": value_dim,
    }


def _indexer(keys: Section) -> Settings:
    return {
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_head_dim": keys["attention.indexer.key_length"],
        "index_topk": keys["attention.indexer.top_k"],
    }


def deepseek32(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
    config = sizes | _latent_attention(keys, tensors, sizes) | _mixtures(keys, tensors, sizes)
    return config | _indexer(keys) | {"model_type": "deepseek_v32"}


def glm_dsa(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
    config: Settings = deepseek32(keys, tensors, sizes) | {"model_type": "glm_moe_dsa"}
    if "attention.indexer.types" in keys:
        own = per_layer(keys, "attention.indexer.types", keys["attention.indexer.types"], config)
        return config | {"indexer_types": ["full" if each else "shared" for each in own]}
    if config["max_position_embeddings"] >= GLM_5_2_POSITIONS:
        return config | {"index_skip_topk_offset": 3, "index_topk_freq": 4}
    return config


def deepseek4(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
    config = sizes | attention_heads(keys, tensors, sizes) | grouped_experts(keys) | _indexer(keys)
    keys.expect("attention.head_count_kv", 1, "since all heads share one key")
    keys.expect("expert_shared_count", 1, "as in every such model")
    keys.expect("expert_weights_norm", True, "as in every such model")
    for name in ("expert_group_count", "expert_group_used_count"):
        keys.expect(name, 1, "since this architecture has no groups of experts")
    if keys["expert_gating_func"] not in V4_SCORING:
        raise keys.refusal("expert_gating_func", f"only these are supported: {V4_SCORING}")
    limits = {
        limit
        for name in ("swiglu_clamp_exp", "swiglu_clamp_shexp")
        for limit in per_layer(keys, name, keys[name], config)
    }
    if len(limits) > 1:
        raise LaunchError(f"{keys.path} must have one limit in all of `{keys.prefix}swiglu_clamp_exp` and `_shexp`.")
    # llama.cpp's output is the residual streams, side by side.
    streams = keys["hyper_connection.count"]
    keys.expect("embedding_length_out", streams * config["hidden_size"], "the width of all residual streams")

    keys.expect("rope.scaling.attn_factor", 1.0, "since this architecture does not scale the rotary amplitude")
    scaling = rope_parameters(keys, tensors, config["head_dim"])
    return (
        config
        | partial_rotation(keys, config)
        | {
            "model_type": "deepseek_v4",
            "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
            "rope_theta": scaling.pop("rope_theta"),
            "rope_scaling": scaling,
            "compress_rope_theta": keys["attention.compress_rope_freq_base"],
            "compress_ratios": _compress_ratios(keys, config),
            "sliding_window": keys["attention.sliding_window"],
            "q_lora_rank": keys["attention.q_lora_rank"],
            "o_groups": keys["attention.output_group_count"],
            "o_lora_rank": keys["attention.output_lora_rank"],
            "hc_mult": streams,
            "hc_sinkhorn_iters": keys["hyper_connection.sinkhorn_iterations"],
            "hc_eps": keys["hyper_connection.epsilon"],
            "num_hash_layers": keys["hash_layer_count"],
            "scoring_func": V4_SCORING[keys["expert_gating_func"]],
            "swiglu_limit": limits.pop(),
        }
    )


def _compress_ratios(keys: Section, config: Settings) -> list[int]:
    """The list has an entry for the prediction head even in a file without it."""
    ratios: list[int] = keys["attention.compress_ratios"]
    if len(ratios) < config["num_hidden_layers"]:
        raise keys.refusal("attention.compress_ratios", "it must have an entry for each layer")
    return ratios
