"""Tensor-parallel linear layers with their LoRA banks, and the MLP."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardline_shard.ops.interface import Activation, LoraBank, Ops, Packed
from shardline_shard.parallel import Group

FeedForward = Callable[[Tensor, Tensor | None], Tensor]
"""An MLP or a mixture of experts. It takes hidden states and each row's adapter slot."""


def indices(ops: Ops, values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=ops.device)


@dataclass(frozen=True, slots=True)
class Part:
    """This rank's slice of one module's weight matrix."""

    module: str
    """Named as in transformers, without `.weight`."""
    shape: tuple[int, int]
    """Of the unsharded matrix: `[outputs, inputs]`."""
    outputs: Sequence[range]
    """The rows to take, in the order in which they are concatenated."""
    inputs: range
    transposed: bool = False
    """The checkpoint stores the matrix as `[inputs, outputs]`."""
    exact: bool = False
    """Not quantized by `--quantize`, because it is small and sensitive, as a router is."""
    expert: int | None = None
    """Which matrix to read, if `module` is a stack of experts. `shape` is then that of one expert."""
    backwards: bool = False
    """The layer multiplies by the transpose, mapping outputs to inputs."""
    with_bias: bool = True
    """False if another rank adds the module's bias."""
    unsharded_outputs: Sequence[range] | None = None
    """The rows that a single shard would take, if those are not all the module's."""

    @property
    def name(self) -> str:
        """The name that adapters use. An expert in a stack is named as if it were a module of its own."""
        if self.expert is None:
            return self.module
        owner, _, leaf = self.module.rpartition(".")
        return f"{owner}.{self.expert}.{leaf}"

    @property
    def rows(self) -> slice | Tensor:
        if len(self.outputs) == 1:
            return slice(self.outputs[0].start, self.outputs[0].stop, self.outputs[0].step)
        return torch.cat([torch.arange(span.start, span.stop, span.step) for span in self.outputs])

    @property
    def unsharded(self) -> Sequence[range]:
        return self.unsharded_outputs or [range(self.shape[0])]

    @property
    def columns(self) -> slice:
        return slice(self.inputs.start, self.inputs.stop)

    @property
    def widths(self) -> tuple[int, int]:
        """The width of the activations that go in, and of those that come out."""
        inputs, outputs = len(self.inputs), sum(map(len, self.outputs))
        if self.backwards:
            return outputs, inputs
        return inputs, outputs


@dataclass(slots=True, eq=False)
class Linear:
    """This rank's shard of one or more modules that read the same input, fused into one matrix."""

    ops: Ops
    weight: Packed
    parts: Sequence[Part] = field(compare=False)
    """Not compared in a reload, where the checkpoint may store the same matrix under other names."""
    activation: Activation | None = None
    lora: list[tuple[slice, LoraBank]] = field(default_factory=list)
    """Low-rank updates, each with the output columns that it adds to."""
    matrices: int = 1
    """More than 1 if `weight` is a stack, which the owning layer runs. `parts` then lists each matrix's in turn."""
    shape: tuple[int, int] = field(init=False)
    """`[outputs, inputs]` on this rank. A stack counts the outputs of all its matrices."""

    def __post_init__(self) -> None:
        self.shape = sum(part.widths[1] for part in self.parts), self.parts[0].widths[0]

    def parts_by_columns(self) -> list[Sequence[Part]]:
        """Group the parts by their output columns. A group has one part for each matrix of the stack."""
        parts_per_matrix = len(self.parts) // self.matrices
        return [self.parts[index::parts_per_matrix] for index in range(parts_per_matrix)]

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        if adapters is None or not self.lora:
            return self.ops.linear(x, self.weight, self.activation)
        out = self.ops.linear(x, self.weight)
        for columns, bank in self.lora:
            self.ops.add_lora(out[:, columns], x, bank, adapters)
        return out if self.activation is None else self.ops.activate(out, self.activation)


@dataclass(frozen=True, slots=True)
class AllGather:
    """Takes this rank's columns of some activations, and returns all ranks' side by side."""

    ops: Ops
    group: Group
    widths: tuple[int, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.gather(x, self.widths, self.group)


@dataclass(frozen=True, slots=True)
class OutputProjection:
    """The last layer of a mixer or an MLP. It takes this rank's columns of the input, and returns the whole output.

    With the two gathers it is column-parallel: a rank computes some outputs from all inputs. No sum is split, so any
    number of ranks gives the bits of one. Without them it is row-parallel, and an all-reduce adds the partial sums.
    """

    linear: Linear
    group: Group
    gather_inputs: AllGather | None = None
    gather_outputs: AllGather | None = None

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.combine(self.partial(x, adapters))

    def partial(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """Return this rank's part of the output. Parts of outputs of one width can be added before `combine`."""
        if self.gather_inputs is not None:
            x = self.gather_inputs(x)
        return self.linear(x, adapters)

    def combine(self, partial: Tensor) -> Tensor:
        if self.gather_outputs is not None:
            return self.gather_outputs(partial)
        return self.group.all_reduce(partial)


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Linear
    down: OutputProjection

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.down(self.up(x, adapters), adapters)

    def partial(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        """As `OutputProjection.partial`."""
        return self.down.partial(self.up(x, adapters), adapters)
