"""An adapter's changes to the torch modules of a vision tower."""

import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardline_shard.models.hf.matrices import PackedWeight
from shardline_shard.ops.interface import Weight
from shardline_shard.weights.peft import Change
from shardline_shard.weights.peft_updates import changed_weight, low_rank_update, needs_base


def shallow_copy(root: nn.Module) -> nn.Module:
    """Copy a tree of modules, but not their tensors."""
    return copy.deepcopy(root, {id(tensor): tensor for tensor in chain(root.parameters(), root.buffers())})


def apply_change(module: nn.Module, change: Change) -> None:
    """A linear layer keeps its weight, unless that is replaced. Other modules are small, and get merged tensors."""
    if isinstance(module, nn.Linear) and "weight" not in change.saved:
        update = change.update
        if update is None or needs_base(change):
            update = low_rank_update(change, _weight_of(module))
        tensors = [update.down, update.up.float() * update.scale, update.gain, update.shift]
        placed = [None if each is None else each.to(module.weight.device, module.weight.dtype) for each in tensors]
        module.register_forward_hook(partial(_add_update, *placed))
        return
    tensors_by_name = dict(change.saved)
    if change.update is not None:
        merged = changed_weight(change, _weight_of(module))
        tensors_by_name["weight"] = merged.values
        if merged.bias is not None:
            tensors_by_name["bias"] = merged.bias
    for name, tensor in tensors_by_name.items():
        old = getattr(module, name)
        setattr(module, name, nn.Parameter(tensor.to(old.device, old.dtype).view(old.shape), requires_grad=False))


def _weight_of(module: Any) -> Weight:
    weight, bias = module.weight, getattr(module, "bias", None)
    if isinstance(weight, PackedWeight):  # Its `dense` would keep the unpacked matrix for good.
        weight = weight.ops.embed(torch.arange(len(weight), dtype=torch.int32, device=weight.device), weight.packed)
    return Weight(weight.flatten(1).cpu(), None if bias is None else bias.cpu())


def _add_update(
    down: Tensor, up: Tensor, gain: Tensor | None, shift: Tensor | None, _: nn.Module, inputs: list[Tensor], out: Tensor
) -> Tensor:
    out = out + functional.linear(functional.linear(inputs[0], down), up)
    if gain is not None:
        out = out * gain
    if shift is not None:
        out = out + shift
    return out
