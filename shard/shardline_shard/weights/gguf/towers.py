"""The `Naming` of each vision tower in an `mmproj` file, from the config that the launcher wrote for its model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardline_shard.weights.gguf.naming import GgufMapping, Join, Naming, Place, bare, less_one, paired

Config = Mapping[str, Any]

NOT_OF_THE_TOWER = re.compile(r"a\.|mm\.a\.|v\.token_embd\.")
"""The audio encoder, which is not served, and copies of the text model's embeddings."""


def _tower(layers: str, model: Mapping[str, Place], layer: Mapping[str, Place], *joins: Join) -> Naming:
    return Naming(model, layer, "v.blk", layers, joins)


def _siglip(prefix: str, projector: Mapping[str, Place]) -> Naming:
    model = {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }
    layer = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")}
    layer |= {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    return _tower(f"{prefix}.encoder.layers", {**model, **projector}, layer)


def _idefics3(vision: Config) -> Naming:
    return _siglip("vision_model", {"mm.model.fc": "connector.modality_projection.proj"})


def _gemma3(vision: Config) -> Naming:
    projector = {
        "mm.input_projection": bare("multi_modal_projector.mm_input_projection_weight"),
        "mm.soft_emb_norm": less_one("multi_modal_projector.mm_soft_emb_norm"),
    }
    return _siglip("vision_tower.vision_model", projector)


def _qwen(vision: Config, model: Mapping[str, Place], layer: Mapping[str, Place], *joins: Join) -> Naming:
    """The file has the patch embedding of each of two frames apart."""
    width, edge = vision["hidden_size"], vision["patch_size"]
    frames = dict.fromkeys(("proj.first_frame", "proj.second_frame"), (width, 3, edge, edge))
    patches = {
        "v.patch_embd.weight": bare("visual.patch_embed.proj.first_frame"),
        "v.patch_embd.weight.1": bare("visual.patch_embed.proj.second_frame"),
        "v.patch_embd.bias": bare("visual.patch_embed.proj.bias"),
    }
    join = Join("proj.weight", (width, 3, 2, edge, edge), frames, lambda parts: torch.stack(parts, dim=2))
    layer = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", **layer}
    return _tower("visual.blocks", {**patches, **model}, layer, join, *joins)


def _qwen25(vision: Config) -> Naming:
    width = vision["hidden_size"]
    joins = [
        Join(f"qkv.{kind}", (3 * width, *rest), {f"{name}_third.{kind}": (width, *rest) for name in "qkv"}, torch.cat)
        for kind, rest in (("weight", [width]), ("bias", []))
    ]
    model = {"v.post_ln": "visual.merger.ln_q", "mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2"}
    layer = {f"attn_{name}": f"attn.{name}_third" for name in "qkv"}
    layer |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    return _qwen(vision, model, layer, *joins)


def _qwen3(vision: Config) -> Naming:
    model = {
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    for index, layer in enumerate(vision.get("deepstack_visual_indexes", ())):
        for stored, name in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
            model[f"v.deepstack.{layer}.{stored}"] = f"visual.deepstack_merger_list.{index}.{name}"
    return _qwen(vision, model, {"attn_qkv": "attn.qkv", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"})


def _pixtral(vision: Config) -> Naming:
    heads, head_dim = vision["num_attention_heads"], vision["head_dim"]
    model = {
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    }
    layer: dict[str, Place] = {
        "ln1": "attention_norm",
        "attn_q": paired("attention.q_proj", heads, head_dim),
        "attn_k": paired("attention.k_proj", heads, head_dim),
        "attn_v": "attention.v_proj",
        "attn_out": "attention.o_proj",
        "ln2": "ffn_norm",
        **{f"ffn_{name}": f"feed_forward.{name}_proj" for name in ("gate", "up", "down")},
    }
    return _tower("vision_tower.transformer.layers", model, layer)


def _gemma4(vision: Config) -> Naming:
    """The converter makes the patch embedding a convolution, which has the colours first."""
    patches = GgufMapping(
        "vision_tower.patch_embedder.input_proj",
        restore=lambda weight: weight.movedim(1, -1),
        shape=(vision["hidden_size"], -1),
    )
    model: dict[str, Place] = {
        "v.patch_embd": patches,
        "v.position_embd": bare("vision_tower.patch_embedder.position_embedding_table"),
        "v.std_bias": bare("vision_tower.std_bias"),
        "v.std_scale": bare("vision_tower.std_scale"),
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    layer: dict[str, Place] = {
        "ln1": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    linears = {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
    linears |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    for stored, module in linears.items():
        layer[stored] = f"{module}.linear"
        for limit in ("input_min", "input_max", "output_min", "output_max"):
            layer[f"{stored}.{limit}"] = bare(f"{module}.{limit}", shape=())
    return _tower("vision_tower.encoder.layers", model, layer)


def _gemma4_unified(vision: Config) -> Naming:
    """The file has a patch's colours first, and the two axes of the positions first."""
    edge = vision["patch_size"] * vision["pooling_kernel_size"]
    colours_last = torch.arange(3 * edge**2).view(3, -1).T.flatten()
    positions = bare("vision_embedder.pos_embedding", (-1, 2, vision["mm_embed_dim"]))
    model: dict[str, Place] = {
        "v.patch_norm.1": GgufMapping("vision_embedder.patch_ln1", rows=colours_last),
        "v.patch_embd": GgufMapping("vision_embedder.patch_dense", columns=colours_last),
        "v.patch_embd.bias": bare("vision_embedder.patch_dense.bias"),
        "v.patch_norm.2": "vision_embedder.patch_ln2",
        "v.position_embd": replace(positions, restore=lambda table: table.transpose(0, 1)),
        "v.patch_norm.3": "vision_embedder.pos_norm",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    return _tower("", model, {})


NAMINGS: dict[str, Callable[[Config], Naming]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "idefics3": _idefics3,
    "mistral3": _pixtral,
    "qwen2_5_vl": _qwen25,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4_exp"), _qwen3),
}
"""By the whole model's type."""


def tower_naming(config: Config) -> Naming:
    naming = NAMINGS[config["model_type"]](config["vision_config"])
    if config.get("gguf_tower_swaps_mlp"):
        return naming.changed(ffn_up=naming.layer["ffn_down"], ffn_down=naming.layer["ffn_up"])
    return naming
