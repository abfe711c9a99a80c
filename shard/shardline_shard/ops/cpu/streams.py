"""`StreamOps` on the C++ kernels."""

from torch import Tensor

from shardline_shard.ops.cpu.calls import KernelCalls, expect
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.streams import StreamGates


class CpuStreams(KernelCalls):
    def norm_streams(self, streams: Tensor, norm: Norm, count: int) -> Tensor:
        rows, columns = streams.shape
        out, record = self._result(rows, columns), self._norm(norm, columns)
        self._call("NormStreams", rows=rows, count=count, width=columns // count, out=out, streams=streams, norm=record)
        return out

    def match_streams(self, queries: Tensor, keys: Tensor, count: int) -> Tensor:
        rows, columns = queries.shape
        expect(keys, rows, columns)
        out = self._result(rows, count)
        self._call("MatchStreams", rows=rows, count=count, width=columns // count, out=out, queries=queries, keys=keys)
        return out

    def stream_logits(self, streams: Tensor, matrix: Tensor, eps: float) -> Tensor:
        rows, outputs, width = len(streams), *matrix.shape
        expect(streams, rows, width)
        out = self._result(rows, outputs)
        self._call(
            "StreamLogits", rows=rows, width=width, outputs=outputs, out=out, streams=streams, matrix=matrix, eps=eps
        )
        return out

    def weigh_streams(self, logits: Tensor, gates: StreamGates) -> Tensor:
        rows, columns = len(logits), gates.reads + gates.writes
        if gates.sinkhorn_steps:
            columns += gates.writes**2
        expect(logits, rows, columns)
        expect(gates.scales, columns)
        expect(gates.bias, columns)
        out = self._result(rows, columns)
        self._call(
            "WeighStreams", rows=rows, columns=columns, reads=gates.reads, writes=gates.writes,
            sinkhorn_steps=gates.sinkhorn_steps, out=out, logits=logits, scales=gates.scales, bias=gates.bias,
            eps=gates.eps,
        )  # fmt: skip
        return out

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        rows, count = weights.shape
        width = streams.shape[1] // count
        expect(streams, rows, count * width)
        out = self._result(rows, width)
        self._call("ReadStreams", rows=rows, count=count, width=width, out=out, streams=streams, weights=weights)
        return out

    def write_streams(
        self,
        streams: Tensor | None,
        update: Tensor,
        count: int,
        weights: Tensor | None = None,
        mixing: Tensor | None = None,
    ) -> Tensor:
        rows, width = update.shape
        for tensor, columns in ((streams, count * width), (weights, count), (mixing, count * count)):
            if tensor is not None:
                expect(tensor, rows, columns)
        out = self._result(rows, count * width)
        self._call(
            "WriteStreams", rows=rows, count=count, width=width, out=out, update=update, streams=streams,
            weights=weights, mixing=mixing,
        )  # fmt: skip
        return out
