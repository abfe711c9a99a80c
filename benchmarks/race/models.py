"""The checkpoints that are raced, and the least work that a token of each takes."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

CACHE = Path.home() / ".cache/shardline"
HUB_IDS = {"135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
TITLES = {name: hub_id.split("/")[1] for name, hub_id in HUB_IDS.items()} | {"3b": "a 3B llama with random weights"}
SHAPE_3B = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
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
    def of(cls, model: Path) -> "Size":
        config = json.loads((model / "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
        per_layer = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        return cls(layers * per_layer, config["vocab_size"] * width, 2 * layers * width, 4 * layers * kv_width)


@cache
def model_path(name: str) -> Path:
    if name in HUB_IDS:
        return Path(snapshot_download(HUB_IDS[name], allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    directory = CACHE / "random-3b"
    if not (directory / "config.json").exists():
        _write_random_llama(directory, model_path("360m"))
    return directory


def _write_random_llama(directory: Path, template: Path) -> None:
    """Llama 3.2 3B's layers, with the template's vocabulary."""
    config = json.loads((template / "config.json").read_text()) | SHAPE_3B
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    shapes = {f"self_attn.{name}_proj": (width if name in "qo" else kv_width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * 0.02).bfloat16()

    tensors = {"embed_tokens": random(config["vocab_size"], width), "norm": torch.ones(width).bfloat16()}
    for layer in range(config["num_hidden_layers"]):
        tensors |= {f"layers.{layer}.{name}": random(*shape) for name, shape in shapes.items()}
        tensors |= {f"layers.{layer}.{name}_layernorm": tensors["norm"].clone() for name in ("input", "post_attention")}
    directory.mkdir(parents=True, exist_ok=True)
    named = {f"model.{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, directory / "model.safetensors", {"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(template / name, directory)
    (directory / "config.json").write_text(json.dumps(config))  # last, since it marks the directory as complete
