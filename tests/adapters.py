"""Random LoRA adapters, written by peft."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch

from tests.checkpoints import stock_model


def tiny_adapter(
    model_path: Path, directory: Path, *, seed: int = 0, rank: int = 4, strength: float = 0.5, **config: Any
) -> Path:
    """Write an adapter for the checkpoint at `model_path`, on all linear layers unless `config` says otherwise.

    `config` goes to `peft.LoraConfig`. At the default `strength` the adapter changes a tiny model's greedy text.
    """
    model = stock_model(model_path)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    usual: dict[str, Any] = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear", "task_type": task}
    settings = peft.LoraConfig(**(usual | config))
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, settings)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in adapted.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.data.copy_(noise * strength * parameter.shape[1] ** -0.5)
        adapted.save_pretrained(str(directory), save_embedding_layers=False)
    return Path(directory)


@torch.no_grad()
def trained_adapter(model: Any, directory: Path, *, seed: int = 0, **config: Any) -> Any:
    """Add noise to all that `peft.LoraConfig(**config)` trains, and save it as a trainer would. Return peft's model."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, peft.LoraConfig(**({"r": 4, "lora_alpha": 8} | config)))
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad:
                is_vector = parameter.dim() == 1 or "magnitude" in name
                parameter += torch.randn_like(parameter) * (0.2 if is_vector else 0.3 * parameter[0].numel() ** -0.5)
        adapted.save_pretrained(str(directory))
    return adapted.eval()


def stock_adapted(model_path: Path, adapter_path: Path) -> Any:
    """Load a checkpoint and an adapter as peft runs them, in float32."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(stock_model(model_path), adapter_path).eval()
