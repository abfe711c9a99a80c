"""Integers that are on the device, and that the host has not read yet: sampled tokens, drafts and their counts."""

import torch
from torch import Tensor


class Futures:
    """A negative number, a placeholder, stands for each. So the host can build a step without waiting for them.

    A placeholder is an index from the end of `values`. It means something only within one step.
    """

    def __init__(self, values: Tensor | None = None) -> None:
        self._parts = [] if values is None else [values]

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    @property
    def values(self) -> Tensor:
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts)]
        return self._parts[0]

    def add(self, values: Tensor) -> range:
        """Return the placeholders of these int32 values."""
        self._parts.insert(0, values)
        return range(-len(self), len(values) - len(self))

    def resolve(self, numbers: Tensor) -> Tensor:
        """Replace the placeholders among some numbers, on the device."""
        if not self._parts:
            return numbers
        return torch.where(numbers < 0, self.values[numbers.clamp(max=0)], numbers)
