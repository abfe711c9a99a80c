"""Notes the experts that each mixture chooses for each row, for trainers that replay the routing."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

LAYER_NUMBER = re.compile(r"\.(\d+)(?:\.|$)")

Chosen = dict[int, Tensor]
"""`[rows, active]`, by the number of the layer."""


def layer_number(module: str) -> int:
    """Return the first number in a module's name, or -1 for a module outside the layers."""
    match = LAYER_NUMBER.search(module)
    return int(match[1]) if match else -1


class RouteLog:
    """One model's mixtures share it. It copies nothing, and only keeps the tensors that `Ops.route` has returned.

    A graph does not reuse the memory of a tensor that is kept, so what its capture recorded shows each replay's choice.
    """

    def __init__(self) -> None:
        self.layers = self.active = self.experts = 0
        self._chosen: Chosen | None = None

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype("<u1" if self.experts <= 256 else "<u2")

    def add_mixture(self, module: str, experts: int, active: int) -> Callable[[Tensor], None]:
        """Return what the mixture calls with its choice."""
        self.experts, self.active = max(self.experts, experts), active
        return partial(self._note, layer_number(module))

    def count_layers(self, modules: Iterable[str]) -> None:
        """Trainers index routes by the model's own layers, those without experts included."""
        self.layers = 1 + max(map(layer_number, modules))

    @contextmanager
    def recording(self) -> Iterator[Chosen]:
        """Yield a dictionary that a forward pass within the block fills."""
        self._chosen = {}
        try:
            yield self._chosen
        finally:
            self._chosen = None

    def stack(self, chosen: Chosen, rows: int) -> Tensor:
        """Return a copy of the first rows' routes: int32 `[rows, layers, active]`."""
        first = next(iter(chosen.values()))
        no_experts = torch.zeros(rows, self.active, dtype=first.dtype, device=first.device)
        return torch.stack([chosen.get(layer, no_experts)[:rows] for layer in range(self.layers)], dim=1).int()

    def _note(self, layer: int, chosen: Tensor) -> None:
        if self._chosen is not None:
            self._chosen[layer] = chosen
