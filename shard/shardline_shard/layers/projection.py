"""The small layers that follow pooling. They run in float32 on the host, where the pooled vector is needed anyway."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Tensor
    bias: Tensor | None = None
    activation: Projection | None = None
    residual: Projection | None = None
    """A skip connection: its result for the input is added to the output."""
    module: str = field(default="", compare=False)
    """Its name, if it is a module of the model, which an adapter may change."""

    def __call__(self, x: Tensor) -> Tensor:
        result = functional.linear(x, self.weight, self.bias)
        if self.activation is not None:
            result = self.activation(result)
        if self.residual is not None:
            result = result + self.residual(x)
        return result
