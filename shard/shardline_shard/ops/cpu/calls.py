"""What the parts of `CpuOps` share."""

from abc import ABC, abstractmethod

from torch import Tensor

from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.native import Kernels
from shardline_shard.ops.interface import Norm


def expect(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"expected a tensor of shape {shape}, got {tuple(tensor.shape)}")


class KernelCalls(ABC):
    kernels: Kernels

    @abstractmethod
    def _result(self, count: int, width: int) -> Tensor: ...

    @abstractmethod
    def _norm(self, norm: Norm | None, width: int) -> Record | None: ...

    @abstractmethod
    def _call(self, kernel: str, /, keep: tuple[Tensor, ...] = (), **fields: object) -> None: ...
