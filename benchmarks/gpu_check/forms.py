"""The forms in which models are published, made from transformers' tensors. Quantized ones get new random values."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

AWQ_GROUP, MXFP4_BLOCK = 128, 32
AWQ_SCALE, MXFP4_EXPONENT = 2**-8, 127 - 7
"""With these the weights are about as large as transformers' initial ones."""
ZERO_POINTS = 0x78787878
"""7 and 8 in turn, so that the weights have a mean of 0."""


@dataclass(frozen=True)
class Form:
    name: str
    convert: Callable[[Tensors], Tensors]
    config: dict[str, Any] = field(default_factory=dict)


def random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def to_awq(tensors: Tensors) -> Tensors:
    stored = {}
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight"):
            stored[name] = tensor.half()
            continue
        module, (outputs, inputs) = name.removesuffix(".weight"), tensor.shape
        groups = -(-inputs // AWQ_GROUP)
        stored[f"{module}.qweight"] = random_bytes(inputs, outputs // 2).view(torch.int32)
        stored[f"{module}.qzeros"] = torch.full((groups, outputs // 8), ZERO_POINTS, dtype=torch.int32)
        stored[f"{module}.scales"] = torch.full((groups, outputs), AWQ_SCALE, dtype=torch.float16)
    return stored


def to_mxfp4(tensors: Tensors) -> Tensors:
    stored = {}
    for name, tensor in tensors.items():
        if not name.endswith("_proj"):
            stored[name] = tensor
            continue
        experts, inputs, outputs = tensor.shape
        blocks = (experts, outputs, inputs // MXFP4_BLOCK)
        stored[f"{name}_blocks"] = random_bytes(*blocks, MXFP4_BLOCK // 2)
        stored[f"{name}_scales"] = torch.full(blocks, MXFP4_EXPONENT, dtype=torch.uint8)
    return stored


def add_head(tensors: Tensors) -> Tensors:
    """Qwen3.5's prediction head. Its layer is the model's first with full attention."""
    layer, norm = "model.layers.3.", tensors["model.norm.weight"]
    head = {name.replace(layer, "mtp.layers.0."): tensor for name, tensor in tensors.items() if name.startswith(layer)}
    head |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["mtp.fc.weight"] = (0.02 * torch.randn(len(norm), 2 * len(norm))).to(norm.dtype)
    return tensors | head


PLAIN = Form("plain", dict)
AWQ = Form("awq", to_awq, {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": AWQ_GROUP}})
MXFP4 = Form("mxfp4", to_mxfp4, {"quantization_config": {"quant_method": "mxfp4"}})
WITH_HEAD = Form("head", add_head)
