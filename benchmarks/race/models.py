"""The checkpoints that are raced, and the least work that a token of each takes."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

CACHE = Path.home() / ".cache/shardline"
HUB_IDS = {size.lower(): f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
HUB_IDS["smolvlm"] = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHAPES: dict[str, dict[str, Any]] = {
    "3b": {
        "model_type": "llama",
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "hidden_size": 1024,
        "moe_intermediate_size": 512,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "norm_topk_prob": True,
    },
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "granite": {
        "model_type": "granitemoehybrid",
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
}
"""Models with random weights, and the vocabulary of SmolLM2."""
TITLES = {name: hub_id.split("/")[1] for name, hub_id in HUB_IDS.items()} | {
    "3b": "the layers of Llama 3.2 3B",
    "experts": "64 experts of width 512, 8 of them active",
    "hybrid": "the layers of Qwen3.5-0.8B",
    "granite": "a Granite 4 of 28 Mamba 2 and 4 attention layers, 768 wide",
}


@dataclass(frozen=True)
class Size:
    layer_weights: int
    head_weights: int
    products_per_key: int
    """Multiply-adds for one token to attend to one other, in all layers."""
    cache_bytes: int
    """For one token, in 16 bits."""

    @property
    def weights(self) -> int:
        return self.layer_weights + self.head_weights

    @classmethod
    def of(cls, model: Path) -> "Size | None":
        """Known only for a llama."""
        config = json.loads((model / "config.json").read_text())
        if config["model_type"] != "llama":
            return None
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
        per_layer = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        return cls(layers * per_layer, config["vocab_size"] * width, 2 * layers * width, 4 * layers * kv_width)


@cache
def model_path(name: str) -> Path:
    if name in HUB_IDS:
        return Path(snapshot_download(HUB_IDS[name], allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    directory = CACHE / f"random-{name}"
    if not (directory / "tokenizer.json").exists():
        _write_random(directory, SHAPES[name], model_path("360m"))
    return directory


def _write_random(directory: Path, shape: dict[str, Any], template: Path) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    given = json.loads((template / "config.json").read_text())
    kept = ("vocab_size", "bos_token_id", "eos_token_id", "max_position_embeddings", "tie_word_embeddings")
    config = AutoConfig.for_model(**shape, **{name: given[name] for name in kept})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    for name in ("generation_config.json", "tokenizer_config.json", "tokenizer.json"):  # the last marks it complete
        shutil.copy(template / name, directory)
