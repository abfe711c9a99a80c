"""Gives each row the norms that its adapter has saved, with ops that a graph can capture."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_shard.ops.interface import LoraBank, Norm, Ops


@dataclass(frozen=True, slots=True)
class NormBank:
    """How far each slot's weight and bias are from one norm's. Each difference is an update of rank 1 to a constant."""

    unit: Norm
    """The norm with a weight of ones, and no bias."""
    weights: LoraBank
    biases: LoraBank | None


class NormBanks:
    """The saved norms of all adapters. Its tensors never move, since captured graphs read them."""

    def __init__(self, norms: Iterable[Norm], slots: int, ops: Ops) -> None:
        """`slots` counts the base model's."""
        self._slots, self._ops = slots, ops
        self._norms = {id(norm): norm for norm in norms}
        self._banks = {key: self._allocate(norm) for key, norm in self._norms.items()}
        self._one = torch.ones(1, 1, dtype=ops.activation_dtype, device=ops.device)
        self._zero = torch.zeros(max((len(norm.weight) for norm in self._norms.values()), default=0)).to(self._one)

    def write(self, slot: int, saved: Mapping[int, Norm]) -> None:
        """Fill a slot that no sequence uses. `saved` goes by the `id` of the norm that each replaces."""
        for key, bank in self._banks.items():
            base = self._norms[key]
            own = saved.get(key, base)
            _write_difference(bank.weights, slot, own.weight, base.weight)
            if bank.biases is not None and own.bias is not None and base.bias is not None:
                _write_difference(bank.biases, slot, own.bias, base.bias)

    def correct(self, normed: Tensor, x: Tensor, norm: Norm, slots: Tensor) -> Tensor:
        """Turn `normed`, which is `norm(x)`, into each row's own norm of `x`. Other rows only have zeros added."""
        ops, bank = self._ops, self._banks.get(id(norm))
        if bank is None:
            return normed
        rows, width = x.shape
        ones = self._one.expand(rows, 1)
        unscaled = ops.norm(x, bank.unit)
        differences = ops.gate(unscaled, self._zero[:width].expand(rows, width), None)  # zeros that a graph renews
        ops.add_lora(differences, ones, bank.weights, slots)
        corrected = ops.add(normed, ops.gate(unscaled, differences, None))
        if bank.biases is not None:
            ops.add_lora(corrected, ones, bank.biases, slots)
        return corrected

    def _allocate(self, norm: Norm) -> NormBank:
        unit = replace(norm, weight=torch.ones_like(norm.weight), bias=None)
        width = len(norm.weight)
        return NormBank(unit, self._empty_bank(width), None if norm.bias is None else self._empty_bank(width))

    def _empty_bank(self, width: int) -> LoraBank:
        slots, dtype, device = self._slots, self._ops.dtype, self._ops.device
        return LoraBank(
            down=torch.ones(slots, 1, 1, dtype=dtype, device=device),
            up=torch.empty(slots, 1, width, dtype=dtype, device=device),
            ranks=torch.zeros(slots, dtype=torch.int32, device=device),
            scales=torch.ones(slots, device=device),
        )


def _write_difference(bank: LoraBank, slot: int, own: Tensor, base: Tensor) -> None:
    if own is base:
        bank.ranks[slot] = 0
    else:
        bank.up[slot, 0] = own - base
        bank.ranks[slot] = 1


class SavedNormOps:
    """Stands in for a back end in one forward pass, whose rows have the adapters in `slots`."""

    def __init__(self, ops: Ops, banks: NormBanks, slots: Tensor) -> None:
        self._ops, self._banks, self._slots = ops, banks, slots

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._banks.correct(self._ops.norm(x, norm), x, norm, self._slots)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        normed, total = self._ops.add_norm(x, residual, norm)
        return self._banks.correct(normed, total, norm, self._slots), total
