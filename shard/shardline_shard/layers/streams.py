"""Hyper-connections: the residual is several streams, which each layer reads and writes with its own weights."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from shardline_shard.layers.linear import Linear
from shardline_shard.ops.interface import Activation, Norm, Ops
from shardline_shard.ops.streams import StreamGates


class Connection(Protocol):
    """Takes the place of the residual sum around a mixer or an MLP. Every rank computes all of it."""

    def read(self, ops: Ops, streams: Tensor, norm: Norm, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the layer's input, to which `norm` has been applied, and the rows' weights for `write`."""

    def write(self, ops: Ops, streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
        """Return the streams after the layer, whose output is `update`."""


@dataclass(frozen=True, slots=True)
class HyperConnection:
    """DeepSeek's manifold-constrained hyper-connection (mHC). The one after the last layer only reads."""

    matrix: Tensor
    """float32: maps the normed streams to the logits of `gates`."""
    norm_eps: float
    gates: StreamGates

    def read(self, ops: Ops, streams: Tensor, norm: Norm, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        weights = ops.weigh_streams(ops.stream_logits(streams, self.matrix, self.norm_eps), self.gates)
        return ops.norm(ops.read_streams(streams, weights[:, : self.gates.reads]), norm), weights

    def write(self, ops: Ops, streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
        count = self.gates.reads
        return ops.write_streams(streams, update, count, weights[:, count : 2 * count], weights[:, 2 * count :])


@dataclass(frozen=True, slots=True)
class GatedConnection:
    """Qwen4's gated residual. It reads the mean of the normed streams under a low-rank gate, and does not mix them."""

    down: Linear
    """Makes `[the gate's low rank | logits of the weights for writing]`."""
    scales: Tensor
    """One row that multiplies those."""
    up: Linear
    mean: Tensor
    """One row of equal weights."""
    gates: StreamGates | None
    """None after the last layer, where nothing is written."""

    def read(self, ops: Ops, streams: Tensor, norm: Norm, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        rows, rank = len(streams), self.up.shape[1]
        normed = ops.norm_streams(streams, norm, self.mean.shape[1])
        narrow = ops.gate(self.down(normed, adapters), self.scales.expand(rows, -1), None)
        gate = self.up(ops.activate(narrow[:, :rank], Activation("silu")), adapters)
        x = ops.read_streams(ops.gate(normed, gate, "sigmoid"), self.mean.expand(rows, -1))
        weights = narrow[:, rank:]
        if self.gates is not None:
            weights = ops.weigh_streams(weights, self.gates)
        return x, weights

    def write(self, ops: Ops, streams: Tensor, update: Tensor, weights: Tensor) -> Tensor:
        return ops.write_streams(streams, update, weights.shape[1], weights)
