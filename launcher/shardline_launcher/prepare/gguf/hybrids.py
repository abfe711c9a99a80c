"""The architectures with recurrent layers: Qwen3.5 and its successors, LFM2, and Nemotron-H."""

from gguf import ExpertGatingFuncType

from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.decoder import (
    FULL,
    LINEAR,
    Settings,
    Tensors,
    attention_heads,
    check_key_heads,
    expect_shape,
    experts,
    grouped_experts,
    layers_with,
    partial_rotation,
    per_layer,
)
from shardline_launcher.prepare.gguf.keys import Section

NEMOTRON_LAYERS = {"M": "ssm_in.weight", "*": "attn_q.weight", "E": "ffn_gate_inp.weight", "-": "ffn_up.weight"}
"""For each letter of `hybrid_override_pattern`, a tensor that only such a layer has."""


def _recurrent_heads(keys: Section, tensors: Tensors) -> tuple[int, int, int, int]:
    """Return the key heads and their width, and the value heads and theirs."""
    key_heads, value_heads = keys["ssm.group_count"], keys["ssm.time_step_rank"]
    if value_heads % key_heads:
        raise keys.refusal("ssm.group_count", f"it must divide the {value_heads} value heads")
    value_dim, remainder = divmod(keys["ssm.inner_size"], value_heads)
    if remainder:
        raise keys.refusal("ssm.inner_size", f"it must be a multiple of the {value_heads} value heads")
    channels = 2 * key_heads * keys["ssm.state_size"] + keys["ssm.inner_size"]
    expect_shape(keys, tensors, ".ssm_conv1d.weight", (channels, keys["ssm.conv_kernel"]), "ssm.conv_kernel")
    return key_heads, keys["ssm.state_size"], value_heads, value_dim


def qwen35(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    key_heads, key_dim, value_heads, value_dim = _recurrent_heads(keys, tensors)
    return partial_rotation(keys, config) | {
        "model_type": "qwen3_5_text",
        "layer_types": [LINEAR if each else FULL for each in _delta_net_layers(keys, tensors, config)],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_dim,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
    }


def _delta_net_layers(keys: Section, tensors: Tensors, config: Settings) -> list[bool]:
    """The tensors tell. The file's list of layers, or without one its interval, must agree with them."""
    layers = range(config["num_hidden_layers"])
    recurrent = layers_with(tensors, "ssm_out.weight", config)
    problem = f"the layers with `ssm_out` are {[layer for layer in layers if recurrent[layer]]}"
    listed, interval = keys.get("attention.recurrent_layers"), keys.get("full_attention_interval")
    if listed is not None:
        if per_layer(keys, "attention.recurrent_layers", listed, config) != recurrent:
            raise keys.refusal("attention.recurrent_layers", problem)
    elif interval and [(layer + 1) % interval != 0 for layer in layers] != recurrent:
        raise keys.refusal("full_attention_interval", problem)
    return recurrent


def qwen4(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """What Qwen3.8-Next adds to the config of a Qwen3.5 with experts."""
    attends = [kind == FULL for kind in config["layer_types"]]
    settings = {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": keys["hyper_connection.count"],
        "hc_lowrank": keys["hyper_connection.low_rank"],
        "indexer_n_heads": keys["attention.indexer.head_count"],
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys["attention.indexer.key_length"],
        "indexer_budget": keys["attention.indexer.top_k"],
        "indexer_compress_ratio": _size_in_some_layers(keys, "attention.compress_ratios", attends, config),
        "ple_layer_ids": [],
    }
    if keys.get("ple.layers"):
        settings |= _ngram_embedding(keys, config)
    return settings


def _ngram_embedding(keys: Section, config: Settings) -> Settings:
    """The converter stores the hash's 64-bit constants as keys, since it would round them in a tensor."""
    layer, *others = keys["ple.layers"]
    if others or layer >= config["num_hidden_layers"]:
        raise keys.refusal("ple.layers", "the file has one table, which must be for one of its layers")
    longest, heads_each = keys["ple.ngram_size"], keys["ple.heads_per_ngram"]
    module = f"model.layers.{layer}.ple.ple_embedding"
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads_each,
        "ple_embed_dim": (longest - 1) * heads_each * keys["embedding_length_per_layer_input"],
        "ple_conv_kernel_size": keys["ple.conv_kernel"],
        "eos_token_id": [keys["ple.eos_token_id"]],
        "gguf_constants": {
            f"{module}.layer_multipliers": keys["ple.layer_multipliers"],
            f"{module}.ngram_heads_offsets": keys["ple.head_offsets"],
            f"{module}.ngram_heads_vocab_sizes": keys["ple.head_vocab_sizes"],
        },
    }


def _size_in_some_layers(keys: Section, name: str, wanted: list[bool], config: Settings) -> int:
    """Return the one size of the layers that need it. The file has 0 for the others."""
    sizes = per_layer(keys, name, keys[name], config)
    if [size > 0 for size in sizes] != wanted:
        layers = [layer for layer, each in enumerate(wanted) if each]
        raise keys.refusal(name, f"by the tensors it must be 0 for all layers but {layers}")
    if len(set(sizes) - {0}) > 1:
        raise keys.refusal(name, "this architecture needs one value for all layers that have one")
    return int(max(sizes))


def lfm2(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    attends = layers_with(tensors, "attn_q.weight", config)
    shape = (config["hidden_size"], keys["shortconv.l_cache"])
    expect_shape(keys, tensors, ".shortconv.conv.weight", shape, "shortconv.l_cache")
    return {
        "model_type": "lfm2",
        "layer_types": [FULL if each else "conv" for each in attends],
        "num_key_value_heads": _size_in_some_layers(keys, "attention.head_count_kv", attends, config),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    keys.expect("expert_gating_func", int(ExpertGatingFuncType.SIGMOID), "for the sigmoid")
    return {
        **lfm2(keys, tensors, config),
        **experts(keys, "num_experts"),
        "model_type": "lfm2_moe",
        "num_dense_layers": keys.get("leading_dense_block_count", 0),
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "use_expert_bias": any(layers_with(tensors, "exp_probs_b.bias", config)),
    }


def nemotron_h(keys: Section, tensors: Tensors, sizes: Settings) -> Settings:
    """The converter writes rotary keys, but the model has no positions."""
    for name in ("rope.dimension_count", "rope.freq_base"):
        keys.get(name)
    pattern = "".join(_nemotron_letter(keys, tensors, layer) for layer in range(sizes["num_hidden_layers"]))
    attends, has_mlp = [letter == "*" for letter in pattern], [letter in "E-" for letter in pattern]
    groups, state_size, heads, head_dim = _recurrent_heads(keys, tensors)
    epsilon = keys.get("attention.layer_norm_rms_epsilon")
    config = sizes | attention_heads(keys, tensors, sizes)
    config |= {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": _size_in_some_layers(keys, "attention.head_count_kv", attends, config),
        "intermediate_size": _size_in_some_layers(keys, "feed_forward_length", has_mlp, config),
        "layer_norm_epsilon": keys["attention.layer_norm_epsilon"] if epsilon is None else epsilon,
        "n_groups": groups,
        "ssm_state_size": state_size,
        "mamba_num_heads": heads,
        "mamba_head_dim": head_dim,
    }
    check_key_heads(keys, config)
    if keys.get("expert_count"):
        keys.expect("expert_gating_func", int(ExpertGatingFuncType.SIGMOID), "for the sigmoid")
        config |= grouped_experts(keys)
        config["moe_shared_expert_intermediate_size"] = keys.get("expert_shared_feed_forward_length")
        config["moe_latent_size"] = keys.get("moe_latent_size")
    return config


def _nemotron_letter(keys: Section, tensors: Tensors, layer: int) -> str:
    for letter, name in NEMOTRON_LAYERS.items():
        if f"blk.{layer}.{name}" in tensors:
            return letter
    raise LaunchError(f"`blk.{layer}` in {keys.path} has none of the tensors {', '.join(NEMOTRON_LAYERS.values())}.")
