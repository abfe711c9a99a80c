"""Loads multi-head latent attention (MLA), with DeepSeek's names and layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.layers.latent import LatentAttention
from shardline_shard.layers.linear import Part
from shardline_shard.models.experts import whole
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Heads, Rotation, Scores

LATENT_EPS = 1e-6
"""The epsilon of the latent norms, which ignore the config's `rms_norm_eps`."""


def load_latent_attention(
    loader: Loader, module: str, config: Mapping[str, Any], scores: Scores, rotation: Rotation
) -> LatentAttention:
    width, count, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope_width, rope_width = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    value_width = config["v_head_dim"]
    split = loader.split_heads(count, count, value_width)

    def rope_first(start: int, size: int) -> list[range]:
        """Return the rows of a head that is stored as `size` plain rows and then the rotary ones, rotary first."""
        plain = range(start, start + size)
        rotary = range(plain.stop, plain.stop + rope_width)
        if config["rope_interleave"]:  # Our kernels rotate the two halves of a head, not adjacent pairs.
            return [rotary[::2], rotary[1::2], plain]
        return [rotary, plain]

    def query_part(name: str, inputs: int) -> Part:
        head_width = nope_width + rope_width
        rows = []
        for head in split.query:
            rows += rope_first(head * head_width, nope_width)
        return Part(f"{module}.{name}", (count * head_width, inputs), rows, range(inputs))

    # For each head, `kv_b_proj` has the key's rows and then the value's.
    kv_width = nope_width + value_width

    def head_part(rows: range) -> Part:
        return Part(f"{module}.kv_b_proj", (count * kv_width, latent), [rows], range(latent), unsharded_outputs=[rows])

    key_matrices, value_matrices = [], []
    for head in split.query:
        rows = range(head * kv_width, (head + 1) * kv_width)
        key_matrices.append([replace(head_part(rows[:nope_width]), backwards=True, exact=True)])
        value_matrices.append([head_part(rows[nope_width:])])

    key = Part(f"{module}.kv_a_proj_with_mqa", (latent + rope_width, width), rope_first(0, latent), range(width))
    query_rank = config["q_lora_rank"]
    query = None
    if query_rank:
        compress = loader.linear([whole(f"{module}.q_a_proj", query_rank, width), key])
        query_norm = loader.norm(f"{module}.q_a_layernorm", LATENT_EPS)
        query = query_norm, loader.linear([query_part("q_b_proj", query_rank)])
    else:
        compress = loader.linear([query_part("q_proj", width), key])
    heads = Heads(query=len(split.query), kv=1, width=rope_width + latent, latent=latent)
    return LatentAttention(
        loader.ops,
        compress,
        query,
        into_latent=loader.stacked_linear(key_matrices),
        out_of_latent=loader.stacked_linear(value_matrices),
        out=loader.output_projection(split.output(f"{module}.o_proj", width), split.output_shares),
        heads=heads,
        scores=scores,
        rotation=replace(rotation, key_norm=loader.norm(f"{module}.kv_a_layernorm", LATENT_EPS)),
        cache_spec=KeysAndValues(heads),
    )
