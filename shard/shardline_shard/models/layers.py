"""The parts that models are assembled from. Devices, ranks and adapters live here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.batch import Batch
from shardline_shard.ops.interface import Activation, Heads, Layout, LoraBank, Norm, Ops, Rotation, Scores
from shardline_shard.parallel import Group

NO_ROTATION = Rotation()

FeedForward = Callable[[Tensor, Tensor | None], Tensor]
"""Maps rows and their adapter slots to rows."""


def indices(ops: Ops[Any, Any], values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=ops.device)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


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

    @property
    def rows(self) -> slice | Tensor:
        if len(self.outputs) == 1:
            return slice(self.outputs[0].start, self.outputs[0].stop)
        return torch.cat([torch.arange(span.start, span.stop) for span in self.outputs])

    @property
    def columns(self) -> slice:
        return slice(self.inputs.start, self.inputs.stop)


@dataclass(slots=True, eq=False)
class Linear:
    """This rank's share of one or more modules that read the same input, as one matrix."""

    ops: Ops[Any, Any]
    weight: Any
    parts: Sequence[Part]
    activation: Activation | None = None
    lora: list[tuple[slice, LoraBank]] = field(default_factory=list)
    """Low-rank updates, each with the output columns that it adds to."""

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


@dataclass(frozen=True, slots=True)
class Attention:
    """In two halves, since every row stores its key and value but not every row needs an answer."""

    ops: Ops[Any, Any]
    group: Group
    qkv: Linear
    out: Linear
    heads: Heads
    scores: Scores
    rotation: Rotation

    def store(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        """Write the rows' keys and values to the cache, and return their queries."""
        qkv = self.qkv(x, batch.adapters)
        return self.ops.rotate_and_store(qkv, batch.positions, batch.slots, self.heads, self.rotation, cache)

    def attend(self, queries: Tensor, layout: Layout, adapters: Tensor | None, cache: Any) -> Tensor:
        mixed = self.ops.attend(queries, self.heads, self.scores, layout, cache)
        return self.group.all_reduce(self.out(mixed, adapters))


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """Attention over a sequence's source, whose keys and values are in other blocks of the same cache."""

    norm: Norm
    query: Linear
    source: Attention
    """Its `qkv` makes keys and values only."""

    def store(self, encoded: Tensor, batch: Batch, cache: Any) -> None:
        replace(self.source, heads=replace(self.source.heads, query=0)).store(encoded, batch, cache)

    def __call__(self, x: Tensor, layout: Layout, adapters: Tensor | None, cache: Any) -> Tensor:
        return self.source.attend(self.query(x, adapters), layout, adapters, cache)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A matrix with a row for each token, dealt out over the ranks. It embeds tokens, scores them, or both."""

    ops: Ops[Any, Any]
    group: Group
    weight: Any
    size: int
    tokens: range
    """This rank's."""

    def embed(self, ids: Tensor, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        if self.group.rank > 0:
            ids, add = ids - self.tokens.start, None
        return self.group.all_reduce(self.ops.embed(ids, self.weight, scale, add))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.weight)
        if self.group.size > 1:
            padding = -(-self.size // self.group.size) - len(self.tokens)
            logits = self.group.gather_columns(functional.pad(logits, (0, padding)))[:, : self.size]
        return logits.to(torch.float32).contiguous()
