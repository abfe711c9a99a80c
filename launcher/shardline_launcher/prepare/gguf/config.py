"""The config.json for a GGUF file's metadata.

What the metadata leaves out has the value that llama.cpp gives it, since files are made to be right there.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardline_common.gguf_files import GgufTensor, Metadata
from shardline_common.process.errors import LaunchError

Tensors = Mapping[str, GgufTensor]
Settings = dict[str, Any]

ROTARY_TABLE = "rope_freqs.weight"
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


def model_config(metadata: Metadata, tensors: Tensors) -> Settings:
    architecture = metadata["general.architecture"]
    if (kind := metadata.get("general.type", "model")) != "model" or architecture == "clip":
        raise LaunchError(f"{metadata.path} holds no language model, but a part for one: its type is {kind}.")
    if architecture not in ARCHITECTURES:
        raise LaunchError(
            f"{metadata.path} has the architecture {architecture}, and GGUF files are served for "
            f"{', '.join(ARCHITECTURES)}. Use the checkpoint that it was made from."
        )
    if "token_embd.weight" not in tensors:
        raise LaunchError(f"{metadata.path} has no tensor `token_embd.weight`, so it holds no whole model.")
    if not metadata.get("{arch}.attention.causal", True):
        raise LaunchError(f"{metadata.path} attends in both directions: it makes embeddings and cannot generate text.")
    try:
        config = _decoder(metadata, tensors)
        _check_sizes(config, tensors)
        config |= ARCHITECTURES[architecture](metadata, tensors, config)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise LaunchError(f"The metadata of {metadata.path} describe no {architecture} model: {error}.") from error
    if any(tensor.type not in DTYPES for tensor in tensors.values()):
        return config | {"quantization_config": {"quant_method": "gguf"}, "dtype": "bfloat16"}
    return config | {"dtype": DTYPES[tensors["token_embd.weight"].type]}


def _decoder(metadata: Metadata, tensors: Tensors) -> Settings:
    width, heads = metadata["{arch}.embedding_length"], metadata["{arch}.attention.head_count"]
    if not isinstance(heads, int) or heads < 1:
        raise LaunchError(f"{metadata.path} gives {heads} as its number of attention heads, which is not supported.")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": metadata.get("{arch}.feed_forward_length"),
        "num_hidden_layers": metadata["{arch}.block_count"] - metadata.get("{arch}.nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.get("{arch}.attention.head_count_kv", heads),
        "head_dim": metadata.get("{arch}.attention.key_length", width // heads),
        "max_position_embeddings": metadata["{arch}.context_length"],
        "rms_norm_eps": metadata["{arch}.attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(metadata, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _check_sizes(config: Settings, tensors: Tensors) -> None:
    """Lists and tables of these sizes are made before any tensor is compared with them."""
    layers, width = config["num_hidden_layers"], config["head_dim"]
    if not 0 < layers <= len(tensors):
        raise ValueError(f"{len(tensors)} tensors cannot make {layers} layers")
    longest = max(max(tensor.shape, default=0) for tensor in tensors.values())
    for heads in (config["num_attention_heads"], np.max(config["num_key_value_heads"]).item()):
        if not isinstance(heads * width, int) or width % 2 or not 0 < heads * width <= longest:
            raise ValueError(f"no tensor fits {heads} heads of width {width}")


def _rope(metadata: Metadata, tensors: Tensors) -> Settings:
    rope = {"rope_type": "default", "rope_theta": metadata.get("{arch}.rope.freq_base", 10_000.0)}
    factor = metadata.get("{arch}.rope.scaling.factor") or metadata.get("{arch}.rope.scale_linear")
    kind = metadata.get("{arch}.rope.scaling.type", "linear")
    if stretches := tensors.get(ROTARY_TABLE):
        # Llama 3's scaling, worked out for each pair of columns. That is LongRoPE with one table and no gain.
        table = np.fromfile(stretches.path, np.float32, stretches.shape[0], offset=stretches.offset).tolist()
        return rope | {"rope_type": "longrope", "short_factor": table, "long_factor": table, "attention_factor": 1.0}
    if not factor or kind == "none":
        return rope
    keys = {ours: f"{{arch}}.rope.scaling.{theirs}" for ours, theirs in YARN_KEYS.items() if kind == "yarn"}
    return rope | {"rope_type": kind, "factor": factor} | _present(metadata, keys)


def _present(metadata: Metadata, keys: Mapping[str, str]) -> Settings:
    return {ours: metadata[theirs] for ours, theirs in keys.items() if theirs in metadata}


def _experts(metadata: Metadata, count_key: str) -> Settings:
    return {count_key: metadata["{arch}.expert_count"], "num_experts_per_tok": metadata["{arch}.expert_used_count"]}


def _layer_types(metadata: Metadata, config: Settings, period: int) -> list[str]:
    """Every `period`th layer sees all keys, unless the file has a period of its own or a flag for each layer."""
    pattern = metadata.get("{arch}.attention.sliding_window_pattern", period)
    layers = range(config["num_hidden_layers"])
    sliding = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in layers]
    windowed = config.get("sliding_window") or metadata.get("{arch}.attention.sliding_window")
    return ["sliding_attention" if windowed and sliding[layer] else "full_attention" for layer in layers]


def _llama(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    """Mistral and Mixtral are stored as Llama."""
    if metadata.get("{arch}.expert_count"):
        return {"model_type": "mixtral"} | _experts(metadata, "num_local_experts")
    return {"model_type": "llama"}


def _mistral3(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    keys = {
        "mscale_all_dim": "{arch}.rope.scaling.yarn_log_multiplier",
        "llama_4_scaling_beta": "{arch}.attention.temperature_scale",
    }
    rope = config["rope_parameters"] | {"mscale": 1.0} | _present(metadata, keys)
    return {"model_type": "ministral3", "rope_parameters": rope}


def _qwen2(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    return {"model_type": "qwen2"}


def _qwen3(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    return {"model_type": "qwen3"}


def _qwen3_moe(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    dense = [layer for layer in range(config["num_hidden_layers"]) if f"blk.{layer}.ffn_up.weight" in tensors]
    return _experts(metadata, "num_experts") | {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": metadata["{arch}.expert_feed_forward_length"],
        "mlp_only_layers": dense,
        "norm_topk_prob": True,
    }


def _qwen35(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    heads = metadata["{arch}.ssm.time_step_rank"]
    recurrent = (f"blk.{layer}.ssm_out.weight" in tensors for layer in range(config["num_hidden_layers"]))
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "partial_rotary_factor": metadata["{arch}.rope.dimension_count"] / config["head_dim"],
        "linear_num_key_heads": metadata["{arch}.ssm.group_count"],
        "linear_key_head_dim": metadata["{arch}.ssm.state_size"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": metadata["{arch}.ssm.inner_size"] // heads,
    }


def _qwen35_moe(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    return {
        **_qwen35(metadata, tensors, config),
        **_qwen3_moe(metadata, tensors, config),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": metadata["{arch}.expert_shared_feed_forward_length"],
    }


def _gemma_query_scalar(config: Settings, layers_of_27b: int) -> int:
    """The files do not have it. It is a head's width in all sizes but one."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return int(config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"])


def _gemma2(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    window = {"sliding_window": metadata.get("{arch}.attention.sliding_window", 4096)}
    return window | {
        "model_type": "gemma2",
        "layer_types": _layer_types(metadata, config | window, 2),
        "query_pre_attn_scalar": _gemma_query_scalar(config, 46),
        "attn_logit_softcapping": metadata.get("{arch}.attn_logit_softcapping", 50.0),
        "final_logit_softcapping": metadata.get("{arch}.final_logit_softcapping", 30.0),
    }


def _gemma3(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    local = {"rope_type": "default", "rope_theta": metadata.get("{arch}.rope.freq_base_swa", 10_000.0)}
    return {
        "model_type": "gemma3_text",
        "sliding_window": metadata.get("{arch}.attention.sliding_window"),
        "layer_types": _layer_types(metadata, config, 6),
        "query_pre_attn_scalar": _gemma_query_scalar(config, 62),
        "final_logit_softcapping": metadata.get("{arch}.final_logit_softcapping") or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
    }


def _gemma4(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    """Sizes may be lists with an entry for each layer, and the rotary table stops the columns that do not turn."""
    settings = _gemma3(metadata, tensors, config)
    sliding, full = (settings["layer_types"].index(kind) for kind in ("sliding_attention", "full_attention"))
    kv_heads, inner = (
        np.broadcast_to(config[name], config["num_hidden_layers"]).tolist()
        for name in ("num_key_value_heads", "intermediate_size")
    )
    rope = config["rope_parameters"]
    turning = rope["short_factor"].count(1.0) / len(rope["short_factor"])
    proportional = {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": turning}
    return settings | {
        "model_type": "gemma4_text",
        "rope_parameters": settings["rope_parameters"] | {"full_attention": proportional},
        "head_dim": metadata["{arch}.attention.key_length_swa"],
        "num_key_value_heads": kv_heads[sliding],
        "per_layer_config": {str(full): {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[full]}},
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": metadata.get("{arch}.attention.shared_kv_layers", 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": metadata.get("{arch}.embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(metadata.get("{arch}.expert_count")),
        "num_experts": metadata.get("{arch}.expert_count"),
        "top_k_experts": metadata.get("{arch}.expert_used_count"),
        "moe_intermediate_size": metadata.get("{arch}.expert_feed_forward_length"),
    }


def _gpt_oss(metadata: Metadata, tensors: Tensors, config: Settings) -> Settings:
    return _experts(metadata, "num_local_experts") | {
        "model_type": "gpt_oss",
        "intermediate_size": metadata["{arch}.expert_feed_forward_length"],
        "sliding_window": metadata["{arch}.attention.sliding_window"],
        "layer_types": _layer_types(metadata, config, 2),
        "rope_parameters": config["rope_parameters"] | {"truncate": False},  # as published; the file cannot say so
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors, Settings], Settings]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": _qwen2,
    "qwen2vl": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": _qwen3,
    "qwen3vlmoe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
"""By `general.architecture`: what to change in the settings that all decoders share. The shard's `weights/gguf.py` has
the names of the tensors."""
