"""The config of a model with its vision tower, and of its image processor, for the metadata of an `mmproj` file.

The tower runs on transformers' code, as it does from a checkpoint. What the file leaves out has the value of the
family's published checkpoints.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shardline_common.gguf_files import read_gguf
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.decoder import Settings, Tensors
from shardline_launcher.prepare.gguf.keys import COUNT, FLAG, FRACTION, NUMBER, POSITIVE, SIZE, TEXT, Section, list_of
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer

USED = {
    "projector_type": TEXT,
    "use_gelu": FLAG,
    "use_silu": FLAG,
    "vision.projector_type": TEXT,
    "vision.projection_dim": SIZE,
    "vision.embedding_length": SIZE,
    "vision.block_count": COUNT,
    "vision.attention.head_count": COUNT,
    "vision.attention.layer_norm_epsilon": FRACTION,
    "vision.image_size": SIZE,
    "vision.patch_size": SIZE,
    "vision.image_mean": list_of(NUMBER),
    "vision.image_std": list_of(POSITIVE),
    "vision.image_min_pixels": SIZE,
    "vision.image_max_pixels": SIZE,
    "vision.preproc_image_size": SIZE,
    "vision.projector.scale_factor": SIZE,
    "vision.spatial_merge_size": SIZE,
    "vision.n_wa_pattern": SIZE,
    "vision.window_size": SIZE,
    "vision.is_deepstack_layers": list_of(FLAG),
}
"""Keys under `clip.`. In a file whose projector does not read one, it is refused like an unknown key."""
HARMLESS = {
    r"has_\w+": "the projector's type says what the file holds",
    r"audio\..*": "audio is not read",
    r"vision\.feed_forward_length": "the tensors give the size, and early converters wrote another",
}
QWEN_TOKENS = (8, 4096)
"""llama.cpp's bounds on the tokens of an image."""


class VisionModel(NamedTuple):
    config: Settings
    preprocessor: Settings


@dataclass(frozen=True, slots=True)
class Sources:
    """What a tower's config is made from."""

    keys: Section
    tensors: Tensors
    text_keys: Section
    text: Settings
    tokenizer: GgufTokenizer

    def token(self, *spellings: str) -> int:
        """Return the id of the first of these that the model has."""
        for index in map(self.tokenizer.find, spellings):
            if index is not None:
                return index
        raise LaunchError(f"{self.keys.path} needs the token {spellings[0]}, which the model does not have.")

    def shape(self, name: str, dimensions: int) -> tuple[int, ...]:
        if name not in self.tensors or len(self.tensors[name].shape) != dimensions:
            raise LaunchError(f"{self.keys.path} has no tensor `{name}` of {dimensions} dimensions.")
        return self.tensors[name].shape

    def text_as(self, *model_types: str) -> Settings:
        """Return the text model's config, which must be of one of these types."""
        if self.text["model_type"] not in model_types:
            raise LaunchError(f"{self.keys.path} is not the tower of a {self.text['model_type']} model.")
        return self.text

    def encoder(self, gelu: str = "gelu_pytorch_tanh") -> Settings:
        """The settings that the towers with layers share."""
        keys, width = self.keys, self.keys["vision.embedding_length"]
        heads = keys["vision.attention.head_count"]
        if heads == 0 or width % (2 * heads):
            raise keys.refusal("vision.attention.head_count", f"it must divide {width} into heads of an even width")
        layers = {name.split(".")[2] for name in self.tensors if name.startswith("v.blk.")}
        keys.expect("vision.block_count", len(layers), "the number of layers that have tensors")
        outputs, inputs = self.shape("v.blk.0.ffn_up.weight", 2)
        uses_gelu, uses_silu = keys.get("use_gelu"), keys.get("use_silu")
        if uses_gelu and uses_silu:
            raise keys.refusal("use_silu", "`clip.use_gelu` is set too")
        return {
            "hidden_size": width,
            "intermediate_size": inputs if outputs == width else outputs,
            "num_hidden_layers": len(layers),
            "num_attention_heads": heads,
            "hidden_act": "silu" if uses_silu else gelu,
            "layer_norm_eps": keys["vision.attention.layer_norm_epsilon"],
            "image_size": keys["vision.image_size"],
            "patch_size": keys["vision.patch_size"],
        }


def _idefics3(given: Sources) -> VisionModel:
    vision, keys = given.encoder(), given.keys
    config = {
        "model_type": "idefics3",
        "text_config": given.text_as("llama"),
        "vision_config": vision,
        "scale_factor": keys["vision.projector.scale_factor"],
        "image_token_id": given.token("<image>"),
        "pad_token_id": None,
    }
    tile = vision["image_size"]
    longest = keys.get("vision.preproc_image_size", tile)
    return VisionModel(config, {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}})


def _gemma3(given: Sources) -> VisionModel:
    vision = given.encoder()
    edge = vision["image_size"]
    cell = vision["patch_size"] * given.keys.get("vision.projector.scale_factor", 4)
    config = {
        "model_type": "gemma3",
        "text_config": given.text_as("gemma3_text"),
        "vision_config": vision,
        "mm_tokens_per_image": (edge // cell) ** 2,
        "boi_token_index": given.token("<start_of_image>"),
        "eoi_token_index": given.token("<end_of_image>"),
        # Early files lack the placeholder. Its embedding is replaced anyway.
        "image_token_index": given.token("<image_soft_token>", "<pad>"),
    }
    return VisionModel(config, {"size": {"width": edge, "height": edge}})


def _gemma4_model(given: Sources, model_type: str, vision: Settings) -> VisionModel:
    """An image's tokens see each other in all but the small models, which have embeddings for each layer."""
    text = given.text_as("gemma4_text") | {"model_type": f"{model_type}_text"}
    text["use_bidirectional_attention"] = None if text["hidden_size_per_layer_input"] else "vision"
    pooling = {"pooling_kernel_size": given.keys.get("vision.projector.scale_factor", 3)}
    config = {
        "model_type": model_type,
        "text_config": text,
        "vision_config": vision | pooling,
        "image_token_id": given.token("<|image|>"),
        "boi_token_id": given.token("<|image>"),
        "eoi_token_id": given.token("<image|>"),
    }
    return VisionModel(config, pooling | {"patch_size": vision["patch_size"], "do_normalize": True})


def _gemma4(given: Sources) -> VisionModel:
    vision = given.encoder()
    vision |= {
        "num_key_value_heads": vision["num_attention_heads"],
        "head_dim": vision["hidden_size"] // vision["num_attention_heads"],
        "hidden_activation": vision["hidden_act"],
        "rms_norm_eps": vision["layer_norm_eps"],
        "position_embedding_size": given.shape("v.position_embd.weight", 3)[1],
        "standardize": "v.std_scale" in given.tensors,
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in given.tensors,
    }
    return _gemma4_model(given, "gemma4", vision)


def _gemma4_unified(given: Sources) -> VisionModel:
    keys = given.keys
    for name in ("vision.block_count", "vision.attention.head_count"):
        keys.expect(name, 0, "since this tower has no layers")
    keys.get("vision.image_size")  # Images keep their shape.
    vision = {
        "mm_embed_dim": keys["vision.embedding_length"],
        "output_proj_dims": keys["vision.embedding_length"],
        "mm_posemb_size": given.shape("v.position_embd.weight", 3)[1],
        "patch_size": keys["vision.patch_size"],
        "rms_norm_eps": keys["vision.attention.layer_norm_epsilon"],
    }
    return _gemma4_model(given, "gemma4_unified", vision)


def _pixtral(given: Sources) -> VisionModel:
    """Only with Mistral 3's patch merger. Pixtral 12B has none, and is not a native family."""
    vision, keys = given.encoder(gelu="gelu"), given.keys
    given.shape("mm.patch_merger.weight", 2)
    vision |= {"model_type": "pixtral", "head_dim": vision["hidden_size"] // vision["num_attention_heads"]}
    config = {
        "model_type": "mistral3",
        "text_config": given.text_as("llama", "ministral3", "mistral4"),
        "vision_config": vision,
        "spatial_merge_size": keys["vision.spatial_merge_size"],
        "multimodal_projector_bias": "mm.1.bias" in given.tensors,
        "image_token_index": given.token("[IMG]"),
    }
    return VisionModel(config, {"size": {"longest_edge": keys.get("vision.preproc_image_size", vision["image_size"])}})


def _qwen_model(given: Sources, model_types: Mapping[str, str], vision: Settings) -> VisionModel:
    """`model_types` has the whole model's type for each type of text model."""
    keys, text = given.keys, given.text_as(*model_types)
    model_type = model_types[text["model_type"]]
    sections = given.text_keys["rope.dimension_sections"][:3]
    share = text.get("partial_rotary_factor", 1.0)
    if len(sections) < 3 or 2 * sum(sections) != int(text["head_dim"] * share):
        raise given.text_keys.refusal("rope.dimension_sections", "three sections must add up to the rotary pairs")
    rope = text["rope_parameters"] | {"mrope_section": sections, "partial_rotary_factor": share}
    merge = keys.get("vision.spatial_merge_size", 2)
    vision |= {
        "depth": vision.pop("num_hidden_layers"),
        "num_heads": vision.pop("num_attention_heads"),
        "out_hidden_size": text["hidden_size"],
        "spatial_merge_size": merge,
    }
    config = {
        "model_type": model_type,
        "text_config": text | {"model_type": f"{model_type}_text", "rope_parameters": rope},
        "vision_config": vision,
        "image_token_id": given.token("<|image_pad|>"),
        "vision_start_token_id": given.token("<|vision_start|>"),
        "vision_end_token_id": given.token("<|vision_end|>"),
    }
    fewest, most = (tokens * (vision["patch_size"] * merge) ** 2 for tokens in QWEN_TOKENS)
    preprocessor = {
        "patch_size": vision["patch_size"],
        "merge_size": merge,
        "min_pixels": keys.get("vision.image_min_pixels", fewest),
        "max_pixels": keys.get("vision.image_max_pixels", most),
    }
    return VisionModel(config, preprocessor)


def _qwen25(given: Sources) -> VisionModel:
    vision, period = given.encoder(), given.keys["vision.n_wa_pattern"]
    vision["fullatt_block_indexes"] = list(range(period - 1, vision["num_hidden_layers"], period))
    vision["window_size"] = given.keys.get("vision.window_size", 112)
    return _qwen_model(given, {"qwen2": "qwen2_5_vl"}, vision)


def _qwen3(given: Sources) -> VisionModel:
    vision = given.encoder()
    vision["num_position_embeddings"] = given.shape("v.position_embd.weight", 2)[0]
    is_deep = given.keys.get("vision.is_deepstack_layers", ())
    vision["deepstack_visual_indexes"] = [layer for layer, each in enumerate(is_deep) if each]
    model_types = {
        "qwen3": "qwen3_vl",
        "qwen3_moe": "qwen3_vl_moe",
        "qwen3_5_text": "qwen3_5",
        "qwen3_5_moe_text": "qwen3_5_moe",
        "qwen4_exp_text": "qwen4_exp",
    }
    return _qwen_model(given, model_types, vision)


PROJECTORS: dict[str, Callable[[Sources], VisionModel]] = {
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
    "idefics3": _idefics3,
    "pixtral": _pixtral,
    "qwen2.5vl_merger": _qwen25,
    "qwen3vl_merger": _qwen3,
}
"""By `clip.projector_type`. The shard's `weights/gguf/towers.py` has the names of the tensors."""


def with_tower(file: Path, text_keys: Section, text: Settings, tokenizer: GgufTokenizer) -> VisionModel:
    """Raise `LaunchError` if `file` holds no tower that can be served with this text model."""
    metadata, tensors = read_gguf([file])
    keys = Section(metadata, "clip.", USED)
    projector = keys.get("vision.projector_type") or keys["projector_type"]
    if projector not in PROJECTORS:
        raise LaunchError(f"{file} has the projector {projector}, and these are served: {', '.join(PROJECTORS)}.")
    keys.expect("vision.projection_dim", text["hidden_size"], "the width of the text model")
    given = Sources(keys, tensors, text_keys, text, tokenizer)
    model = PROJECTORS[projector](given)
    for name in ("image_mean", "image_std"):
        model.preprocessor[name] = keys[f"vision.{name}"]
        if len(model.preprocessor[name]) != 3:
            raise keys.refusal(f"vision.{name}", "it must have an entry for each of three colours")
    for name in keys.unread():
        if not any(re.fullmatch(pattern, name) for pattern in HARMLESS):
            raise keys.refusal(name, "that setting is not supported for this tower")

    up = tensors.get("v.blk.0.ffn_up.weight")
    if up is not None and up.shape[1] != keys["vision.embedding_length"]:  # as early converters wrote it
        model.config["gguf_tower_swaps_mlp"] = True
    return model
