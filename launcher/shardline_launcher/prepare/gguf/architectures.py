"""The table of GGUF's architectures, and what those that are closest to Llama change in its config."""

from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf import deepseek, hybrids, without_rope
from shardline_launcher.prepare.gguf.decoder import (
    FULL,
    SLIDING,
    Architecture,
    Settings,
    Tensors,
    experts,
    like_llama,
    partial_rotation,
    per_layer,
)
from shardline_launcher.prepare.gguf.keys import Section
from shardline_launcher.prepare.gguf.rope import DEFAULT_BASE, as_proportional


def _sliding_window(keys: Section, config: Settings, window: int, period: int) -> Settings:
    """Every `period`th layer has full attention, unless the file has a period of its own or a flag for each layer."""
    pattern = keys.get("attention.sliding_window_pattern", period)
    if isinstance(pattern, list):
        slides = per_layer(keys, "attention.sliding_window_pattern", pattern, config)
    else:
        slides = [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(config["num_hidden_layers"])]
    layer_types = [SLIDING if window and each else FULL for each in slides]
    return {"sliding_window": window or None, "layer_types": layer_types}


def _expect_one_rope_base(keys: Section, config: Settings) -> None:
    base = config["rope_parameters"]["rope_theta"]
    keys.expect("rope.freq_base_swa", base, "since all layers of this architecture rotate alike")


def _llama(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """Mistral and Mixtral are stored as Llama."""
    if keys.get("expert_count"):
        return {"model_type": "mixtral"} | experts(keys, "num_local_experts")
    return {"model_type": "llama"}


def _mistral3(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    rope = dict(config["rope_parameters"])
    beta = keys.get("attention.temperature_scale")
    if beta:
        original_length = keys.get("rope.scaling.original_context_length", config["max_position_embeddings"])
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original_length}
    return {"model_type": "ministral3", "rope_parameters": rope}


def _phi3(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    window = keys.get("attention.sliding_window") or None
    return partial_rotation(keys, config) | {"model_type": "phi3", "sliding_window": window}


def _qwen2(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return {"model_type": "qwen2"}


def _qwen3(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return {"model_type": "qwen3"}


def _qwen3_moe(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    dense = [layer for layer in range(config["num_hidden_layers"]) if f"blk.{layer}.ffn_up.weight" in tensors]
    return experts(keys, "num_experts") | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "mlp_only_layers": dense,
        "norm_topk_prob": True,
    }


def _qwen35_moe(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return {
        **hybrids.qwen35(keys, tensors, config),
        **_qwen3_moe(keys, tensors, config),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": keys["expert_shared_feed_forward_length"],
    }


def _qwen3_next(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return _qwen35_moe(keys, tensors, config) | {"model_type": "qwen3_next"}


def _qwen4_exp(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    settings = _qwen35_moe(keys, tensors, config)
    return settings | hybrids.qwen4(keys, tensors, config | settings)


def _gemma_query_scalar(config: Settings, layers_of_27b: int) -> int:
    """Files do not store it. It is the head size in every model but the 27B, which llama.cpp knows by its depth."""
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _gemma2(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    _expect_one_rope_base(keys, config)
    return _sliding_window(keys, config, keys.get("attention.sliding_window", 4096), period=2) | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": _gemma_query_scalar(config, 46),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    keys.expect("rope.scaling.attn_factor", 1.0, "since the sliding layers of this architecture are not scaled")
    sliding_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", DEFAULT_BASE)}
    return _sliding_window(keys, config, keys.get("attention.sliding_window", 0), period=6) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _gemma_query_scalar(config, 62),
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: sliding_rope},
    }


def _gemma_embedding(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    keys.expect("attention.causal", False, "since this model attends in both directions")
    return _gemma3(keys, tensors, config) | {"use_bidirectional_attention": True}


def _gemma4(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    settings = _gemma3(keys, tensors, config)
    settings["rope_parameters"][FULL] = as_proportional(keys, config["rope_parameters"])
    settings |= _gemma4_attention(keys, tensors, config, settings["layer_types"])
    settings |= _gemma4_mlp(keys, config, settings["num_kv_shared_layers"])
    return settings | {
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _gemma4_attention(keys: Section, tensors: Tensors, config: Settings, layer_types: list[str]) -> Settings:
    """Sliding and full layers each have their own head size and number of key heads."""
    if set(layer_types) != {SLIDING, FULL}:
        raise LaunchError(
            f"{keys.path} must have both sliding and full attention layers, by `{keys.prefix}attention.sliding_window` "
            "and its pattern."
        )
    sliding, full = layer_types.index(SLIDING), layer_types.index(FULL)
    kv_heads = per_layer(keys, "attention.head_count_kv", config["num_key_value_heads"], config)
    if kv_heads != [kv_heads[layer_types.index(kind)] for kind in layer_types]:
        raise keys.refusal("attention.head_count_kv", "layers with the same kind of attention must agree")

    head_dim = keys["attention.key_length_swa"]
    if head_dim % 2 or head_dim > config["head_dim"]:
        raise keys.refusal("attention.key_length_swa", f"it must be even and at most {config['head_dim']}")
    keys.expect("attention.value_length_swa", head_dim, "the length of a key")
    keys.expect("rope.dimension_count_swa", head_dim, "since sliding layers rotate whole heads")

    shared = keys.get("attention.shared_kv_layers", 0)
    if shared >= len(layer_types) - max(sliding, full):
        raise keys.refusal("attention.shared_kv_layers", "a layer of each kind must compute its own keys")
    return {
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[sliding],
        "per_layer_config": {str(full): {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[full]}},
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": shared,
    }


def _gemma4_mlp(keys: Section, config: Settings, shared_layers: int) -> Settings:
    sizes = per_layer(keys, "feed_forward_length", keys["feed_forward_length"], config)
    size = sizes[0]
    doubled = len(set(sizes)) > 1
    if doubled and sizes != [size] * (len(sizes) - shared_layers) + [2 * size] * shared_layers:
        raise keys.refusal("feed_forward_length", "only the layers that share keys may differ, by being twice as wide")
    settings = {
        "intermediate_size": size,
        "use_double_wide_mlp": doubled,
        "enable_moe_block": bool(keys.get("expert_count")),
    }
    if settings["enable_moe_block"]:
        settings |= experts(keys, "num_experts", "top_k_experts")
        settings["moe_intermediate_size"] = keys["expert_feed_forward_length"]
    else:
        # The converter copies these from a config even if its experts are switched off.
        settings["top_k_experts"] = keys.get("expert_used_count")
        settings["moe_intermediate_size"] = keys.get("expert_feed_forward_length")
    return settings


def _gpt_oss(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    _expect_one_rope_base(keys, config)
    return {
        **experts(keys, "num_local_experts"),
        **_sliding_window(keys, config, keys["attention.sliding_window"], period=2),
        "model_type": "gpt_oss",
        "intermediate_size": keys["expert_feed_forward_length"],
        # The published checkpoints have this setting, for which GGUF has no key.
        "rope_parameters": config["rope_parameters"] | {"truncate": False},
    }


ARCHITECTURES: dict[str, Architecture] = {
    "llama": like_llama(_llama),
    "mistral3": like_llama(_mistral3),
    "mistral4": deepseek.deepseek2,
    "phi3": like_llama(_phi3),
    "qwen2": like_llama(_qwen2),
    "qwen2vl": like_llama(_qwen2),
    "qwen3": like_llama(_qwen3),
    "qwen3moe": like_llama(_qwen3_moe),
    "qwen3vl": like_llama(_qwen3),
    "qwen3vlmoe": like_llama(_qwen3_moe),
    "qwen3next": like_llama(_qwen3_next),
    "qwen35": like_llama(hybrids.qwen35),
    "qwen35moe": like_llama(_qwen35_moe),
    "qwen4exp": like_llama(_qwen4_exp),
    "gemma2": like_llama(_gemma2),
    "gemma3": like_llama(_gemma3),
    "gemma4": like_llama(_gemma4),
    "gemma-embedding": like_llama(_gemma_embedding),
    "gpt-oss": like_llama(_gpt_oss),
    "glm4moe": like_llama(deepseek.glm4_moe),
    "glm-dsa": deepseek.glm_dsa,
    "deepseek2": deepseek.deepseek2,
    "deepseek32": deepseek.deepseek32,
    "deepseek4": deepseek.deepseek4,
    "lfm2": like_llama(hybrids.lfm2),
    "lfm2moe": like_llama(hybrids.lfm2_moe),
    "nemotron_h": hybrids.nemotron_h,
    "nemotron_h_moe": hybrids.nemotron_h,
    "gpt2": without_rope.gpt2,
    "bloom": without_rope.bloom,
    "bert": without_rope.bert,
    "t5": without_rope.t5,
}
"""By `general.architecture`. Each returns the whole config. The shard's `weights/gguf/models.py` names the tensors."""
