"""Checkpoints with the widths of published models and a few layers. Their weights are holes in a sparse file."""

import hashlib
import json
import math
from copy import deepcopy
from dataclasses import dataclass

import torch
import transformers
from tokenizers import Tokenizer

from shardline_shard.server.resident import ResidentModel
from tests.card.hollow import HollowHost
from tests.checkpoints import BOS, EOS, PAD, write_tokenizer

ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8, "U8": 1, "F8_E4M3": 1}
GROUP = 128
FILE_BYTES = 2**31
"""Linux refuses to map a file privately that is larger than its memory."""
IMAGE_MARKS = {"vision_start_token_id": "<start>", "vision_end_token_id": "<end>", "image_token_id": "<image>"}
PREPROCESSOR = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}


class Bfloat16:
    """A format turns one tensor of transformers' into the types and shapes that are stored, by name."""

    config = None

    def stored(self, name, shape):
        return {name: ("BF16", shape)}


class Awq:
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}  # noqa: RUF012

    def stored(self, name, shape):
        if not name.endswith("_proj.weight"):
            return {name: ("F16", shape)}
        module, (outputs, inputs) = name.removesuffix(".weight"), shape
        return {
            f"{module}.qweight": ("I32", (inputs, outputs // 8)),
            f"{module}.qzeros": ("I32", (inputs // GROUP, outputs // 8)),
            f"{module}.scales": ("F16", (inputs // GROUP, outputs)),
        }


class BlockFp8:
    config = {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}  # noqa: RUF012

    def stored(self, name, shape):
        if not name.endswith(("_proj.weight", "_mqa.weight")) or "weights_proj" in name:
            return {name: ("BF16", shape)}
        blocks = tuple(math.ceil(size / GROUP) for size in shape)
        return {name: ("F8_E4M3", shape), f"{name}_scale_inv": ("F32", blocks)}


class Mxfp4:
    config = {"quant_method": "mxfp4"}  # noqa: RUF012

    def stored(self, name, shape):
        if not name.endswith("_proj"):
            return {name: ("BF16", shape)}
        experts, inputs, outputs = shape
        blocks = (experts, outputs, inputs // 32)
        return {f"{name}_blocks": ("U8", (*blocks, 16)), f"{name}_scales": ("U8", blocks)}


@dataclass(frozen=True)
class Wide:
    model_type: str
    config: dict
    """Where it differs from the defaults of transformers, which for the later families are a published model's."""
    format: type = Bfloat16
    vision: dict | None = None
    has_head: bool = False


LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 1,
}
QWEN3_30B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 40_960,
    "num_hidden_layers": 1,
}
QWEN35_9B = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262_144,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
QWEN35_TOWER = {"depth": 1, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
DEEPSEEK_V4 = {
    "num_hidden_layers": 2,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
}
QWEN4 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "indexed_attention"],
    "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
MODELS = {
    "llama-8b": Wide("llama", LLAMA_8B),
    "llama-8b-awq": Wide("llama", LLAMA_8B, Awq),
    "qwen3-30b-a3b": Wide("qwen3_moe", QWEN3_30B),
    "qwen3-30b-a3b-fp8": Wide("qwen3_moe", QWEN3_30B, BlockFp8),
    "gpt-oss-20b": Wide("gpt_oss", {"num_local_experts": 32, "num_hidden_layers": 2}, Mxfp4),
    "qwen3.5-9b": Wide("qwen3_5", QWEN35_9B, vision=QWEN35_TOWER, has_head=True),
    "deepseek-v3.2": Wide("deepseek_v32", {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
    "glm-5": Wide("glm_moe_dsa", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, BlockFp8),
    "deepseek-v4": Wide("deepseek_v4", DEEPSEEK_V4),
    "qwen4": Wide("qwen4_exp_text", QWEN4),
}


def skip_work_on_weights(monkeypatch):
    """The host would otherwise fill the holes, as it slices and repacks them."""
    load_weights = ResidentModel.load_weights

    def load_hollow_weights(resident):
        with HollowHost():
            load_weights(resident)

    monkeypatch.setattr(ResidentModel, "load_weights", load_hollow_weights)


def wide_checkpoint(name, directory):
    model = MODELS[name]
    directory.mkdir()
    write_tokenizer(directory)
    settings = deepcopy(model.config) | {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    auto_class = transformers.AutoModelForCausalLM
    if model.vision:
        settings = {"text_config": settings, "vision_config": model.vision} | _write_image_settings(directory)
        auto_class = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model.model_type, **settings)
    with torch.device("meta"):
        tensors = auto_class.from_config(config).state_dict()
    if model.has_head:
        tensors |= _prediction_head(tensors, model.config["hidden_size"])

    stored = {}
    for key, tensor in tensors.items():
        if not tensor.is_floating_point():
            stored[key] = "I64", tuple(tensor.shape)
        elif model.format is Mxfp4 or ".experts." not in key:
            stored |= model.format().stored(key, tuple(tensor.shape))
        else:
            for expert_key, shape in _separate_experts(key, tensor.shape):
                stored |= model.format().stored(expert_key, shape)
    _write_sparse_files(directory, stored)
    written = json.loads(config.to_json_string(use_diff=False))
    if model.format.config:
        written["quantization_config"] = model.format.config
    (directory / "config.json").write_text(json.dumps(written))
    return directory


def _write_image_settings(directory):
    """Return the ids of the tokens that mark an image."""
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_special_tokens(list(IMAGE_MARKS.values()))
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return {setting: tokenizer.token_to_id(token) for setting, token in IMAGE_MARKS.items()}


def _prediction_head(tensors, width):
    """Qwen3.5's, which transformers does not build."""
    layer = "model.language_model.layers.1."
    head = {name.replace(layer, "mtp.layers.0."): tensor for name, tensor in tensors.items() if name.startswith(layer)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.empty(width, device="meta")
    return head | {"mtp.fc.weight": torch.empty(width, 2 * width, device="meta")}


def _separate_experts(name, shape):
    """Yield the names and shapes under which a stack is published."""
    prefix, _, stack = name.rpartition(".")
    experts, outputs, inputs = shape
    matrices = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
    for expert in range(experts):
        for matrix in matrices:
            yield f"{prefix}.{expert}.{matrix}.weight", (outputs // len(matrices), inputs)


def _write_sparse_files(directory, stored):
    headers, size = [], FILE_BYTES
    for name, (dtype, shape) in sorted(stored.items(), key=lambda item: -ITEM_BYTES[item[1][0]]):
        if size >= FILE_BYTES:
            headers.append({})
            size = 0
        end = size + math.prod(shape) * ITEM_BYTES[dtype]
        headers[-1][name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}
        size = end
    places = {}
    for index, header in enumerate(headers):
        file = directory / f"model-{index}.safetensors"
        file.symlink_to(_write_blob(directory / "blobs", header))
        places |= dict.fromkeys(header, file.name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _write_blob(directory, header):
    """As in the Hub's cache, the file is named by a digest, so shardline does not read it to compute one."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    blob = directory / hashlib.sha256(text).hexdigest()
    directory.mkdir(exist_ok=True)
    with blob.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + max(entry["data_offsets"][1] for entry in header.values()))
    return blob
