"""An adapter's changes to the torch modules of a vision tower."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardline_shard.models.hf.matrices import PackedWeight
from shardline_shard.ops.interface import Weight
from shardline_shard.weights.peft import Change, LoraUpdate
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
        module.register_forward_hook(partial(_add_update, _placed(update, module.weight)))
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


def _placed(update: LoraUpdate, like: Tensor) -> LoraUpdate:
    """Give the update's tensors the device and the type of `like`."""
    tensors = {"down": update.down, "up": update.up, "gain": update.gain, "shift": update.shift}
    placed: dict[str, Any] = {
        name: each.to(like.device, like.dtype) for name, each in tensors.items() if each is not None
    }
    return replace(update, **placed)


def _add_update(update: LoraUpdate, _: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    reduced = functional.linear(inputs[0], update.down) * update.scale
    out = out + functional.linear(reduced, update.up)
    if update.gain is not None:
        out = out * update.gain
    if update.shift is not None:
        out = out + update.shift
    return out
