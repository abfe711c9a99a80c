"""The ops of a residual that is several streams wide (hyper-connections). Streams are `[rows, count * width]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from shardline_shard.ops.interface import Norm


@dataclass(frozen=True, slots=True)
class StreamGates:
    """How logits become the weights `[reads | writes | mixing]`. Any of the three may have no columns."""

    scales: Tensor
    bias: Tensor
    """Both are float32 `[columns]`. Below, `z` is `logits * scales + bias`."""
    reads: int
    """So many weights are `sigmoid(z) + eps`."""
    writes: int
    """So many are `2 * sigmoid(z)`."""
    sinkhorn_steps: int = 0
    """If not 0, the rest is a matrix `[writes, writes]` that Sinkhorn's iteration makes doubly stochastic.

    It starts as the softmax of each row of `z`, plus `eps`. A step divides the rows, except in the first step, and
    then the columns by their sums plus `eps`.
    """
    eps: float = 0.0


class StreamOps(Protocol):
    """A part of `Ops`. Weights are float32, and may be one row that is broadcast with stride 0."""

    def norm_streams(self, streams: Tensor, norm: Norm, count: int) -> Tensor:
        """Apply an RMS norm without a bias to each stream by itself. The weight has a gain for every column of all."""

    def match_streams(self, queries: Tensor, keys: Tensor, count: int) -> Tensor:
        """Return weights `[rows, count]`, each from `s`, the dot product of two streams over `sqrt(width)`.

        The weight is `sigmoid(sign(s) * sqrt(max(abs(s), 1e-6)))`.
        """

    def stream_logits(self, streams: Tensor, matrix: Tensor, eps: float) -> Tensor:
        """Return float32 `rms_norm(streams) @ matrix.T`, for a float32 matrix of a few rows."""

    def weigh_streams(self, logits: Tensor, gates: StreamGates) -> Tensor:
        """Return the weights, in the shape of `logits`."""

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of the streams under `weights`, `[rows, count]`."""

    def write_streams(
        self,
        streams: Tensor | None,
        update: Tensor,
        count: int,
        weights: Tensor | None = None,
        mixing: Tensor | None = None,
    ) -> Tensor:
        """Return new streams. Stream `j` is `weights[j] * update` plus the sum of `mixing[i * count + j] * streams[i]`.

        By default the streams are zeros, the weights are ones, and the mixing is the identity.
        """
