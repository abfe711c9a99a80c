"""What transformers itself computes, which the paged lane is checked against."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardline_shard.layers.linear import Part
from shardline_shard.models.loader import Loader
from shardline_shard.models.pretrained.loading import Pretrained
from shardline_shard.ops.reference import dequantize


@dataclass(frozen=True, slots=True)
class WidenedStack:
    loader: Loader
    experts: list[list[Part]]

    def __getitem__(self, expert: int) -> Tensor:
        return widen(self.loader, self.experts[expert])


def widen(loader: Loader, parts: list[Part]) -> Tensor:
    """Return one expert's matrix."""
    matrices = [
        loader.format.floats(loader.checkpoint, part.module) if part.expert is None else dequantize(loader.read(part))
        for part in parts
    ]
    return torch.cat(matrices).to(loader.ops.dtype)


def quantized_linear(loader: Loader, stored: str, bias: Tensor | None, x: Tensor) -> Tensor:
    return functional.linear(x, loader.format.floats(loader.checkpoint, stored).to(x.dtype), bias)


def stock_logits(model: Pretrained, loader: Loader, ids: Tensor) -> Tensor:
    """Quantized matrices are widened one at a time, as they are used."""
    network = model.network
    shadows: list[tuple[nn.Module, str, object]] = []
    for name, stored in model.linears.items():
        module = network.get_submodule(name)
        shadows.append((module, "forward", partial(quantized_linear, loader, stored, module.bias)))
    for name, experts in model.experts.items():
        owner, _, stack = name.rpartition(".")
        shadows.append((network.get_submodule(owner), stack, WidenedStack(loader, experts)))
    for module, attribute, value in shadows:
        vars(module)[attribute] = value
    logits: Tensor = network(input_ids=ids[None], use_cache=False).logits[0].float()
    for module, attribute, _ in shadows:
        del vars(module)[attribute]
    return logits
