"""The parts that models are assembled from. Devices, ranks and adapters live here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.batch import Batch
from shardline_shard.ops.interface import Activation, Heads, Layout, LoraBank, Ops, Rotation, Scores
from shardline_shard.parallel import Group

FeedForward = Callable[[Tensor, Tensor | None], Tensor]
"""Maps rows and their adapter slots to rows."""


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
    lora: LoraBank | None = None

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        if adapters is None or self.lora is None:
            return self.ops.linear(x, self.weight, self.activation)
        out = self.ops.linear(x, self.weight)
        self.ops.add_lora(out, x, self.lora, adapters)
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
