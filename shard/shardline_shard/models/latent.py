"""Loads latent attention, as DeepSeek names and lays it out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.layers.latent import LatentAttention
from shardline_shard.layers.linear import Linear, Part
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Heads, Rotation, Scores, Weight
from shardline_shard.ops.reference import dense

LATENT_EPS = 1e-6
"""Of the norms of the latents, whatever the model's other norms have."""


def load_latent_attention(
    loader: Loader, module: str, config: Mapping[str, Any], scores: Scores, rotation: Rotation
) -> LatentAttention:
    width, count, latent = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    still, turning, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    split = loader.split_heads(count, count, value)

    def turning_first(start: int, size: int) -> list[range]:
        """Reorder a head that is stored as `size` columns, then those that turn. Ours turn in halves, not in pairs."""
        turns = range(start + size, start + size + turning)
        return [*([turns[::2], turns[1::2]] if config["rope_interleave"] else [turns]), range(start, start + size)]

    def query_part(name: str, inputs: int) -> Part:
        rows = [span for head in split.query for span in turning_first(head * (still + turning), still)]
        return Part(f"{module}.{name}", (count * (still + turning), inputs), rows, range(inputs))

    def head_parts(start: int, size: int) -> list[Part]:
        shape, starts = (count * (still + value), latent), (head * (still + value) + start for head in split.query)
        return [Part(f"{module}.kv_b_proj", shape, [range(first, first + size)], range(latent)) for first in starts]

    key = Part(f"{module}.kv_a_proj_with_mqa", (latent + turning, width), turning_first(0, latent), range(width))
    if rank := config["q_lora_rank"]:
        compress = loader.linear([Part(f"{module}.q_a_proj", (rank, width), [range(rank)], range(width)), key])
        query = loader.norm(f"{module}.q_a_layernorm", LATENT_EPS), loader.linear([query_part("q_b_proj", rank)])
    else:
        compress, query = loader.linear([query_part("q_proj", width), key]), None
    heads = Heads(len(split.query), 1, turning + latent, latent)
    return LatentAttention(
        loader.ops,
        loader.group,
        compress,
        query,
        into_latent=load_stack(loader, [replace(part, backwards=True, exact=True) for part in head_parts(0, still)]),
        out_of_latent=load_stack(loader, head_parts(still, value)),
        out=loader.linear([split.output(f"{module}.o_proj", width)]),
        heads=heads,
        scores=scores,
        rotation=replace(rotation, key_norm=loader.norm(f"{module}.kv_a_layernorm", LATENT_EPS)),
        cache_spec=KeysAndValues(heads),
    )


def load_stack(loader: Loader, parts: list[Part]) -> Linear:
    """A matrix that is applied backwards is widened, since its scales run the other way."""

    def read(part: Part) -> Weight:
        weight = loader.weight([part])
        return Weight(dense(weight).T.contiguous()) if part.backwards else weight

    loader.linears.append(Linear(loader.ops, loader.ops.pack_experts(map(read, parts)), parts, matrices=len(parts)))
    return loader.linears[-1]
