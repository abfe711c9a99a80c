"""The small layers that follow pooling."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True, slots=True)
class Projection:
    """In float32 on the host, where its one row is wanted anyway."""

    weight: Tensor
    bias: Tensor | None
    activation: Callable[[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = functional.linear(x, self.weight, self.bias)
        return x if self.activation is None else self.activation(x)
