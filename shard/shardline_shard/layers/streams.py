"""Hyper-connections: the residual is several streams, which each layer reads and writes with its own weights."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from shardline_shard.ops.interface import Norm, Ops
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
