"""Matrices split over ranks, with their adapters, and the MLP made of two."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardline_shard.ops.interface import Activation, LoraBank, Ops
from shardline_shard.parallel import Group

FeedForward = Callable[[Tensor, Tensor | None], Tensor]
"""Maps rows and their adapter slots to rows."""


def indices(ops: Ops, values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=ops.device)


@dataclass(frozen=True, slots=True)
class Part:
    """This rank's slice of one module's matrix."""

    module: str
    """Named as in transformers, without `.weight`."""
    shape: tuple[int, int]
    """Of the whole matrix: `[outputs, inputs]`."""
    outputs: Sequence[range]
    """Laid end to end."""
    inputs: range
    transposed: bool = False
    """Stored as `[inputs, outputs]`."""
    exact: bool = False
    """Small and sensitive, so not quantized on load."""
    expert: int | None = None
    """Which matrix to read, if `module` is a stack of experts. `shape` is that of one."""
    backwards: bool = False
    """Applied as its transpose, from outputs to inputs."""

    @property
    def name(self) -> str:
        """What an adapter calls it: an expert of a stack is named as if it were a module."""
        owner, _, leaf = self.module.rpartition(".")
        return self.module if self.expert is None else f"{owner}.{self.expert}.{leaf}"

    @property
    def rows(self) -> slice | Tensor:
        if len(self.outputs) == 1:
            return slice(self.outputs[0].start, self.outputs[0].stop, self.outputs[0].step)
        return torch.cat([torch.arange(span.start, span.stop, span.step) for span in self.outputs])

    @property
    def columns(self) -> slice:
        return slice(self.inputs.start, self.inputs.stop)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the rows that it takes, and of those that it gives."""
        inputs, outputs = len(self.inputs), sum(map(len, self.outputs))
        return (outputs, inputs) if self.backwards else (inputs, outputs)


@dataclass(slots=True, eq=False)
class Linear:
    """This rank's share of one or more modules that read the same input, as one matrix."""

    ops: Ops
    weight: Any
    parts: Sequence[Part]
    activation: Activation | None = None
    lora: list[tuple[slice, LoraBank]] = field(default_factory=list)
    """Low-rank updates, each with the output columns that it adds to."""
    matrices: int = 1
    """More than 1 if `weight` is a stack, which its layer runs. `parts` then has those of each matrix in turn."""

    def parts_by_columns(self) -> list[Sequence[Part]]:
        """For each run of output columns, the part that makes it in each matrix."""
        each = len(self.parts) // self.matrices
        return [self.parts[index::each] for index in range(each)]

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        if adapters is None or not self.lora:
            return self.ops.linear(x, self.weight, self.activation)
        out = self.ops.linear(x, self.weight)
        for columns, bank in self.lora:
            self.ops.add_lora(out[:, columns], x, bank, adapters)
        return out if self.activation is None else self.ops.activate(out, self.activation)


@dataclass(frozen=True, slots=True)
class Mlp:
    group: Group
    up: Linear
    down: Linear

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.group.all_reduce(self.down(self.up(x, adapters), adapters))
