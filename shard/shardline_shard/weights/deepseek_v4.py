"""DeepSeek V4 is published under the names of its makers' own code. Models and adapters use transformers' names."""

import re

from shardline_shard.weights.checkpoint import Checkpoint

WHOLE_PREFIXES = {"embed.": "embed_tokens.", "head.": "lm_head.", "hc_head_": "hc_head.hc_"}
PARTS = {
    ".attn.": ".self_attn.",
    ".ffn.": ".mlp.",
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".hc_attn_": ".attn_hc.",
    ".hc_ffn_": ".ffn_hc.",
    ".hc_head_": ".hc_head.hc_",
    ".attn_sink": ".sinks",
    ".indexer.compressor.": ".indexer.",
    ".self_attn.indexer.": ".self_attn.compressor.indexer.",
    ".indexer.weights_proj.": ".indexer.scorer.weights_proj.",
    ".self_attn.norm.": ".self_attn.kv_norm.",
    ".compressor.norm.": ".compressor.kv_norm.",
    ".indexer.norm.": ".indexer.kv_norm.",
    ".ape": ".position_bias",
    ".wq_a.": ".q_a_proj.",
    ".wq_b.": ".q_b_proj.",
    ".q_norm.": ".q_a_norm.",
    ".wkv.": ".kv_proj.",
    ".wgate.": ".gate_proj.",
    ".wo_a.": ".o_a_proj.",
    ".wo_b.": ".o_b_proj.",
    ".gate.bias": ".gate.e_score_correction_bias",
    ".shared_experts.w1.": ".shared_experts.gate_proj.",
    ".shared_experts.w2.": ".shared_experts.down_proj.",
    ".shared_experts.w3.": ".shared_experts.up_proj.",
}
"""Replaced in this order."""


def transformers_name(stored: str) -> str:
    """A name that is already transformers' stays, and so does the prefix of the prediction head, `mtp.`."""
    name = stored.removeprefix("model.")
    for old, new in WHOLE_PREFIXES.items():
        if name.startswith(old):
            name = new + name.removeprefix(old)
    for old, new in PARTS.items():
        name = name.replace(old, new)
    name = re.sub(r"(?<!_hc)\.scale$", ".weight_scale_inv", name)
    if name.startswith(("lm_head.", "mtp.")):
        return name
    return f"model.{name}"


def add_transformers_names(checkpoint: Checkpoint) -> None:
    checkpoint.add_names({transformers_name(name): name for name in checkpoint})
