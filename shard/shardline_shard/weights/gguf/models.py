"""The `Naming` of each language model, from the config that the launcher wrote for its file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_common.gguf_files import CLASSIFIER
from shardline_shard.weights.gguf.naming import GgufMapping, Join, Naming, Place, bare, less_one, paired

Config = Mapping[str, Any]


def _mlp(suffix: str, module: str, names: str = "gate_proj up_proj down_proj") -> dict[str, Place]:
    """`suffix` tells a dense MLP from the experts and from the shared expert."""
    kinds = ("gate", "up", "down")
    return {f"ffn_{kind}{suffix}": f"{module}.{name}" for kind, name in zip(kinds, names.split(), strict=True)}


def _log_of_negated(rates: Tensor) -> Tensor:
    return (-rates).log()


COMMON = Naming(
    {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        **_mlp("", "mlp"),
        "ffn_gate_inp": "mlp.gate",
        **_mlp("_exps", "mlp.experts.{expert}"),
        "ffn_gate_up_exps": "mlp.experts.{expert}.{half}_proj",
        "nextn.enorm": "enorm",
        "nextn.hnorm": "hnorm",
        "nextn.eh_proj": "eh_proj",
        "nextn.shared_head_norm": "shared_head.norm",
    },
)
SHARED_EXPERTS = COMMON.changed(
    exp_probs_b=bare("mlp.gate.e_score_correction_bias"), **_mlp("_shexp", "mlp.shared_experts")
)
GEMMA = COMMON.changed(ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm")
GEMMA3 = GEMMA.with_norms_less_one().with_model({"dense_2": "2_Dense.linear", "dense_3": "3_Dense.linear"})
GEMMA4 = GEMMA.with_model(
    {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
).with_layer(
    {
        "layer_output_scale": bare("layer_scalar"),
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": bare("router.scale"),
        **_mlp("_exps", "experts.{expert}"),
        "ffn_gate_up_exps": "experts.{expert}.{half}_proj",
        "ffn_down_exps.scale": bare("router.per_expert_scale"),
    }
)
GPT_OSS = COMMON.changed(ffn_gate_inp="mlp.router", attn_sinks=bare("self_attn.sinks"))
PHI3 = COMMON.changed(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj")
LFM2 = COMMON.with_model({"token_embd_norm": "model.embedding_norm"}).with_layer(
    {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        **_mlp("", "feed_forward", "w1 w3 w2"),
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b": bare("feed_forward.expert_bias"),
        **_mlp("_exps", "feed_forward.experts.{expert}", "w1 w3 w2"),
    }
)
GPT2 = Naming(
    {
        "token_embd": "transformer.wte",
        "position_embd": "transformer.wpe",
        "output_norm": "transformer.ln_f",
        "output": "lm_head",
    },
    {
        "attn_norm": "ln_1",
        "attn_qkv": GgufMapping("attn.c_attn", transposed=True),
        "attn_output": GgufMapping("attn.c_proj", transposed=True),
        "ffn_norm": "ln_2",
        "ffn_up": GgufMapping("mlp.c_fc", transposed=True),
        "ffn_down": GgufMapping("mlp.c_proj", transposed=True),
    },
    layers="transformer.h",
)


def _llama(config: Config) -> Naming:
    return COMMON.changed(
        attn_q=paired("self_attn.q_proj", config["num_attention_heads"], config["head_dim"]),
        attn_k=paired("self_attn.k_proj", config["num_key_value_heads"], config["head_dim"]),
    )


def _mixtral(config: Config) -> Naming:
    experts = _mlp("_exps", "block_sparse_moe.experts.{expert}", "w1 w3 w2")
    return _llama(config).changed(ffn_gate_inp="block_sparse_moe.gate", **experts)


def _qwen3(config: Config) -> Naming:
    """A reranker has a row for yes and one for no. The sigmoid of their difference is the probability of yes."""
    if "num_labels" not in config:
        return COMMON
    score = replace(bare("score.weight", (1, config["hidden_size"])), restore=lambda rows: rows[0] - rows[1])
    return COMMON.with_model({CLASSIFIER: score})


def _delta_net(config: Config, order: Callable[[int], Tensor]) -> Naming:
    """`order(width)` gives the file's index of each column of the value heads, if a head has that many."""
    before_values = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values, each_head = order(config["linear_value_head_dim"]), order(1)
    channels = torch.cat([torch.arange(before_values), before_values + values])
    is_in_order = torch.equal(values, torch.arange(len(values)))
    return COMMON.with_norms_less_one().changed(
        attn_qkv=GgufMapping("linear_attn.in_proj_qkv", rows=channels),
        attn_gate=GgufMapping("linear_attn.in_proj_z", rows=values),
        ssm_alpha=GgufMapping("linear_attn.in_proj_a", rows=each_head),
        ssm_beta=GgufMapping("linear_attn.in_proj_b", rows=each_head),
        ssm_a=GgufMapping("linear_attn.A_log", bare=True, rows=each_head, restore=_log_of_negated),
        ssm_dt=GgufMapping("linear_attn.dt_bias", bare=True, rows=each_head),
        ssm_conv1d=GgufMapping("linear_attn.conv1d", rows=channels),
        ssm_norm="linear_attn.norm",
        ssm_out=GgufMapping("linear_attn.out_proj", columns=None if is_in_order else values),
        ffn_gate_inp_shexp=GgufMapping("mlp.shared_expert_gate", shape=(1, config["hidden_size"])),
        **_mlp("_shexp", "mlp.shared_expert"),
    )


def _qwen35(config: Config) -> Naming:
    """The file has the first value head of every key head, then the second of every one, and so on."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    return _delta_net(
        config, lambda width: torch.arange(heads * width).view(-1, key_heads, width).transpose(0, 1).flatten()
    )


def _qwen3_next(config: Config) -> Naming:
    """Fused projections are stored by key head. Only early files have `ssm_in`."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    group = heads // key_heads

    def apart(*widths: int) -> list[Tensor]:
        rows = torch.arange(key_heads * sum(widths)).view(key_heads, -1)
        return [part.flatten() for part in rows.split(list(widths), dim=1)]

    keys, values = config["linear_key_head_dim"], group * config["linear_value_head_dim"]
    *qkv, z = apart(keys, keys, values, values)
    b, a = apart(group, group)
    return _delta_net(config, lambda width: torch.arange(heads * width)).changed(
        ssm_in=(
            GgufMapping("linear_attn.in_proj_qkv", rows=torch.cat(qkv)),
            GgufMapping("linear_attn.in_proj_z", rows=z),
        ),
        ssm_ba=(GgufMapping("linear_attn.in_proj_b", rows=b), GgufMapping("linear_attn.in_proj_a", rows=a)),
    )


def _qwen4(config: Config) -> Naming:
    """The file has the indexer's queries and its key apart."""
    width, columns = config["hidden_size"], config["hc_count"] * config["hidden_size"]
    key_rows = config["indexer_head_dim"]
    query_rows = config["indexer_n_heads"] * key_rows
    parts = {"indexer.q_proj.weight": (query_rows, width), "indexer.k_proj.weight": (key_rows, width)}
    join = Join("indexer.index_qk_proj.weight", (query_rows + key_rows, width), parts, torch.cat)

    def connection(stored: str, module: str) -> dict[str, Place]:
        return {
            f"{stored}_norm": less_one(f"{module}.hc_norm"),
            f"{stored}_down": f"{module}.input_mix_weight_down",
            f"{stored}_up": f"{module}.input_mix_weight_up",
            f"{stored}_inject": f"{module}.block_inject_weight",
        }

    model = connection("output_hc", "model.hyper_connection_mixer")
    for number in config["ple_layer_ids"]:
        model["per_layer_token_embd"] = f"model.layers.{number - 1}.ple.ple_embedding.ngram_embedding"
    layer = {
        **connection("hc_attn", "attn_hyper_connection"),
        **connection("hc_ffn", "mlp_hyper_connection"),
        **{f"indexer.{name}_proj": f"self_attn.indexer.{name}_proj" for name in "qk"},
        **{f"indexer.{name}_norm": less_one(f"self_attn.indexer.{name}_layernorm") for name in "qk"},
        **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
        **{f"ple_norm_{name}": less_one(f"ple.norm_{name}") for name in ("key", "query", "conv")},
        "ple_conv1d": GgufMapping("ple.conv1d", shape=(columns, 1, -1)),
    }
    return replace(_qwen35(config), joins=(join,)).with_model(model).with_layer(layer)


def _nemotron_h(config: Config) -> Naming:
    return Naming(
        {"token_embd": "model.embeddings", "output_norm": "model.norm_f", "output": "lm_head"},
        {
            "attn_norm": "norm",
            "attn_q": paired("mixer.q_proj", config["num_attention_heads"], config["head_dim"]),
            "attn_k": paired("mixer.k_proj", config["num_key_value_heads"], config["head_dim"]),
            "attn_v": "mixer.v_proj",
            "attn_output": "mixer.o_proj",
            "ssm_in": "mixer.in_proj",
            "ssm_conv1d": "mixer.conv1d",
            "ssm_dt": bare("mixer.dt_bias"),
            "ssm_a": replace(bare("mixer.A_log", (-1,)), restore=_log_of_negated),
            "ssm_d": bare("mixer.D", (-1,)),
            "ssm_norm": GgufMapping("mixer.norm", shape=(-1,)),
            "ssm_out": "mixer.out_proj",
            **_mlp("", "mixer"),
            "ffn_gate_inp": "mixer.gate",
            "exp_probs_b": bare("mixer.gate.e_score_correction_bias"),
            **_mlp("_exps", "mixer.experts.{expert}"),
            **_mlp("_shexp", "mixer.shared_experts"),
            "ffn_latent_down": "mixer.fc1_latent_proj",
            "ffn_latent_up": "mixer.fc2_latent_proj",
        },
    )


def _latent_attention(config: Config) -> Naming:
    """All but early files have each head's key and value rows of `kv_b_proj` apart, with the key's transposed."""
    heads, latent = config["num_attention_heads"], config["kv_lora_rank"]
    key_width, value_width = config["qk_nope_head_dim"], config["v_head_dim"]
    join = Join(
        "kv_b_proj.weight",
        (heads * (key_width + value_width), latent),
        {"k_b_proj.weight": (heads, latent, key_width), "v_b_proj.weight": (heads, value_width, latent)},
        lambda parts: torch.cat([parts[0].mT, parts[1]], dim=1),
    )
    return replace(SHARED_EXPERTS, joins=(join,)).with_layer(
        {
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            **{f"attn_{name}_b": f"self_attn.{name}_b_proj" for name in ("kv", "k", "v")},
            "indexer.attn_q_b": "self_attn.indexer.wq_b",
            "indexer.attn_k": "self_attn.indexer.wk",
            "indexer.k_norm": "self_attn.indexer.k_norm",
            "indexer.proj": "self_attn.indexer.weights_proj",
        }
    )


def _deepseek_v4(config: Config) -> Naming:
    def connection(stored: str, prefix: str) -> dict[str, Place]:
        return {f"{stored}_{name}": bare(prefix + name) for name in ("fn", "base", "scale")}

    def compressor(stored: str, module: str) -> dict[str, Place]:
        return {
            f"{stored}_kv": f"{module}.kv_proj",
            f"{stored}_gate": f"{module}.gate_proj",
            f"{stored}_norm": f"{module}.kv_norm",
            f"{stored}_ape": bare(f"{module}.position_bias"),
        }

    return SHARED_EXPERTS.with_model(connection("output_hc", "model.hc_head.hc_")).with_layer(
        {
            **connection("hc_attn", "attn_hc."),
            **connection("hc_ffn", "ffn_hc."),
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_norm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv": "self_attn.kv_proj",
            "attn_kv_a_norm": "self_attn.kv_norm",
            "attn_sinks": bare("self_attn.sinks"),
            "attn_output_a": "self_attn.o_a_proj",
            "attn_output_b": "self_attn.o_b_proj",
            **compressor("attn_compressor", "self_attn.compressor"),
            **compressor("indexer_compressor", "self_attn.compressor.indexer"),
            "indexer.attn_q_b": "self_attn.compressor.indexer.q_b_proj",
            "indexer.proj": "self_attn.compressor.indexer.scorer.weights_proj",
            "ffn_gate_tid2eid": bare("mlp.gate.tid2eid"),
        }
    )


def _bloom(config: Config) -> Naming:
    """The file has all queries, then all keys, then all values. The checkpoint has them by head."""
    by_head = torch.arange(3 * config["hidden_size"]).view(3, config["num_attention_heads"], -1).transpose(0, 1)
    return Naming(
        {
            "token_embd": "transformer.word_embeddings",
            "token_embd_norm": "transformer.word_embeddings_layernorm",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        {
            "attn_norm": "input_layernorm",
            "attn_qkv": GgufMapping("self_attention.query_key_value", rows=by_head.flatten()),
            "attn_output": "self_attention.dense",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        layers="transformer.h",
    )


def _bert(config: Config) -> Naming:
    """llama.cpp's quantizer stores a matrix of one row as a vector."""
    rows = (-1, config["hidden_size"])
    return Naming(
        {
            "token_embd": "embeddings.word_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_types": GgufMapping("embeddings.token_type_embeddings", shape=rows),
            "token_embd_norm": "embeddings.LayerNorm",
            "cls": "classifier.dense",
            "cls.output": "classifier.out_proj",
            CLASSIFIER: bare("classifier.out_proj.weight", rows),
        },
        {
            "attn_q": "attention.self.query",
            "attn_k": "attention.self.key",
            "attn_v": "attention.self.value",
            "attn_output": "attention.output.dense",
            "attn_output_norm": "attention.output.LayerNorm",
            "ffn_up": "intermediate.dense",
            "ffn_down": "output.dense",
            "layer_output_norm": "output.LayerNorm",
        },
        layers="encoder.layer",
    )


def _t5(config: Config) -> Naming:
    def attention(stored: str, index: int, module: str) -> dict[str, Place]:
        names = {"q": "q", "k": "k", "v": "v", "o": "o", "rel_b": "relative_attention_bias"}
        places: dict[str, Place] = {f"{stored}_{own}": f"layer.{index}.{module}.{name}" for own, name in names.items()}
        return places | {f"{stored}_norm": f"layer.{index}.layer_norm"}

    def stack(stored: str, name: str, mlp_index: int) -> Naming:
        names = "wi_0 wi_1 wo" if config["feed_forward_proj"].startswith("gated") else "wi_0 wi wo"
        layer = attention("attn", 0, "SelfAttention") | _mlp("", f"layer.{mlp_index}.DenseReluDense", names)
        layer["ffn_norm"] = f"layer.{mlp_index}.layer_norm"
        return Naming({f"{stored}.output_norm": f"{name}.final_layer_norm"}, layer, f"{stored}.blk", f"{name}.block")

    decoder = stack("dec", "decoder", 2).with_layer(attention("cross_attn", 1, "EncDecAttention"))
    encoder = stack("enc", "encoder", 1).with_model({"token_embd": "shared", "output": "lm_head"})
    return replace(encoder, second_stack=decoder)


NAMINGS: dict[str, Naming | Callable[[Config], Naming]] = {
    "bert": _bert,
    "bloom": _bloom,
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "mistral4"), _latent_attention),
    "deepseek_v4": _deepseek_v4,
    "gemma2": GEMMA.with_norms_less_one(),
    "gemma3_text": GEMMA3,
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), GEMMA4),
    "glm4_moe": SHARED_EXPERTS,
    "gpt2": GPT2,
    "gpt_oss": GPT_OSS,
    **dict.fromkeys(("lfm2", "lfm2_moe"), LFM2),
    **dict.fromkeys(("llama", "ministral3"), _llama),
    "mixtral": _mixtral,
    "nemotron_h": _nemotron_h,
    "phi3": PHI3,
    **dict.fromkeys(("qwen2", "qwen2_5_vl_text", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"), COMMON),
    "qwen3": _qwen3,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _qwen35),
    "qwen3_next": _qwen3_next,
    "qwen4_exp_text": _qwen4,
    "t5": _t5,
}
"""By the text model's type."""


def model_naming(config: Config) -> Naming:
    naming = NAMINGS[config["model_type"]]
    return naming if isinstance(naming, Naming) else naming(config)
