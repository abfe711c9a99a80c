"""What a compared call takes in place of the model's own weights and adapters."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline_shard.ops.comparison.arguments import signature
from shardline_shard.ops.interface import Activation, ExpertLora, LoraBank, Packed, Weight
from shardline_shard.ops.reference import ReferenceOps

VALUES_AT_ONCE = 2**24


class HostWeightOps(ReferenceOps):
    """The reference on `Weight`s that stay on the host. It takes little memory of a card that the model has filled."""

    def linear(self, x: Tensor, weight: Weight | list[Weight], activation: Activation | None = None) -> Tensor:
        products = []
        for matrix in weight if isinstance(weight, list) else [weight]:
            outputs, inputs = matrix.shape
            step = max(VALUES_AT_ONCE // inputs, 1)
            for start in range(0, outputs, step):
                products.append(super().linear(x, self.pack(_rows_of(matrix, slice(start, start + step)))))
        out = torch.cat(products, dim=1)
        return out if activation is None else self.activate(out, activation)

    def embed(
        self, ids: Tensor, weight: Weight, scale: float = 1.0, add: Tensor | None = None, share: range | None = None
    ) -> Tensor:
        on_host = super().embed(ids.cpu(), weight, scale, None if add is None else add.cpu(), share)
        return on_host.to(self.device)


def _rows_of(weight: Weight, rows: slice) -> Weight:
    return weight.map(lambda tensor: tensor[rows])


class Pair(NamedTuple):
    """One argument, for the back end and for the reference."""

    own: Any
    reference: Any


class StandIns:
    """The first matrix or stack of each shape and format stands in for all of them. Only its `Weight` is kept."""

    def __init__(self, adapter_slots: int) -> None:
        self._slots = adapter_slots + 1
        self._weights: dict[Hashable, Pair] = {}

    def note(self, packed: Packed, weight: Weight | list[Weight]) -> None:
        self._weights.setdefault(signature(packed), Pair(packed, weight))

    def clear(self) -> None:
        self._weights.clear()

    def pair(self, value: Any) -> Pair:
        known = self._weights.get(signature(value))
        if known is not None:
            return known
        if isinstance(value, LoraBank):
            value = self._filled(value)
        elif isinstance(value, ExpertLora):
            value = replace(value, up=[self._filled(bank) for bank in value.up], down=self._filled(value.down))
        elif type(value) in (list, tuple):
            pairs = [self.pair(each) for each in value]
            return Pair(type(value)(each.own for each in pairs), type(value)(each.reference for each in pairs))
        return Pair(value, value)

    def _filled(self, bank: LoraBank) -> LoraBank:
        """Slots are empty at the launch, and would leave every kernel nothing to do."""
        _, rank, inputs = bank.down.shape
        is_adapter = (torch.arange(len(bank.ranks), device=bank.ranks.device) % self._slots > 0).int()
        bank = replace(
            bank,
            down=torch.empty_like(bank.down).normal_(std=inputs**-0.5),
            up=torch.empty_like(bank.up).normal_(std=rank**-0.5),
            ranks=rank * is_adapter,
            scales=torch.ones_like(bank.scales),
        )
        if bank.affine is None:
            return bank
        return replace(bank, affine=torch.empty_like(bank.affine).normal_(std=0.1), has_affine=is_adapter)
