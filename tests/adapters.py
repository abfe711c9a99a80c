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


def stock_adapted(model_path: Path, adapter_path: Path) -> Any:
    """Load a checkpoint and an adapter as peft runs them, in float32."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(stock_model(model_path), adapter_path).eval()
