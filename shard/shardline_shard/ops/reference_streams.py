"""The reference for a residual of several streams."""

import torch
from torch import Tensor

from shardline_shard.ops.interface import Norm
from shardline_shard.ops.streams import StreamGates


class ReferenceStreams:
    def norm_streams(self, streams: Tensor, norm: Norm, count: int) -> Tensor:
        each = streams.float().unflatten(1, (count, -1))
        each = each * torch.rsqrt(each.square().mean(dim=2, keepdim=True) + norm.eps)
        normed: Tensor = each.flatten(1) * norm.weight
        return normed.to(streams.dtype)

    def match_streams(self, queries: Tensor, keys: Tensor, count: int) -> Tensor:
        products = (queries.float() * keys.float()).unflatten(1, (count, -1))
        scores: Tensor = products.sum(dim=2) * products.shape[2] ** -0.5
        return torch.sigmoid(scores.sign() * scores.abs().clamp(min=1e-6).sqrt())

    def stream_logits(self, streams: Tensor, matrix: Tensor, eps: float) -> Tensor:
        wide = streams.float()
        return wide @ matrix.T * torch.rsqrt(wide.square().mean(dim=1, keepdim=True) + eps)

    def weigh_streams(self, logits: Tensor, gates: StreamGates) -> Tensor:
        z = logits.float() * gates.scales + gates.bias
        reads, writes, mixing = z.tensor_split([gates.reads, gates.reads + gates.writes], dim=1)
        if gates.sinkhorn_steps:
            matrix = mixing.unflatten(1, (gates.writes, gates.writes)).softmax(dim=2) + gates.eps
            for step in range(gates.sinkhorn_steps):
                if step > 0:
                    matrix = matrix / (matrix.sum(dim=2, keepdim=True) + gates.eps)
                matrix = matrix / (matrix.sum(dim=1, keepdim=True) + gates.eps)
            mixing = matrix.flatten(1)
        return torch.cat([reads.sigmoid() + gates.eps, 2 * writes.sigmoid(), mixing], dim=1)

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        each = streams.unflatten(1, (weights.shape[1], -1))
        total: Tensor = (each * weights[..., None]).sum(dim=1)
        return total.to(streams.dtype)

    def write_streams(
        self,
        streams: Tensor | None,
        update: Tensor,
        count: int,
        weights: Tensor | None = None,
        mixing: Tensor | None = None,
    ) -> Tensor:
        out = update.float()[:, None].repeat(1, count, 1)
        if weights is not None:
            out *= weights[..., None]
        if streams is not None:
            each = streams.float().unflatten(1, (count, -1))
            if mixing is not None:
                each = mixing.unflatten(1, (count, count)).mT @ each
            out += each
        return out.flatten(1).to(update.dtype)
