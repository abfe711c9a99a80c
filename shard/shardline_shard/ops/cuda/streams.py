# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""`StreamOps` on Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import ceil_div, optional_row_stride, padded, row_stride
from shardline_shard.ops.interface import Norm
from shardline_shard.ops.streams import StreamGates

COLUMNS = 1024


@triton.jit
def norm_streams_kernel(out, streams, weight, stride, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)
    x = tl.load(streams + row * stride + columns, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    tl.store(out + row * tl.num_programs(1) * WIDTH + columns, x, inside)


@triton.jit
def match_streams_kernel(
    out, queries, keys, query_stride, key_stride, scale, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS) < WIDTH
    columns = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)
    query = tl.load(queries + row * query_stride + columns, inside, 0.0).to(tl.float32)
    score = scale * tl.sum(query * tl.load(keys + row * key_stride + columns, inside, 0.0).to(tl.float32), 0)
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    logit = tl.where(score > 0, root, tl.where(score < 0, -root, 0.0))
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), 1.0 / (1.0 + tl.exp(-logit)))


@triton.jit
def stream_logits_kernel(out, streams, matrix, stride, eps, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, output = tl.program_id(0).to(tl.int64), tl.program_id(1)
    squares, sums = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        x = tl.load(streams + row * stride + columns, columns < WIDTH, 0.0).to(tl.float32)
        squares += x * x
        sums += x * tl.load(matrix + output * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + row * tl.num_programs(1) + output, tl.sum(sums, 0) * tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps))


@triton.jit
def load_scaled(logits, scales, bias, columns, inside):
    x = tl.load(logits + columns, inside, 0.0).to(tl.float32)
    return x * tl.load(scales + columns, inside, 0.0) + tl.load(bias + columns, inside, 0.0)


@triton.jit
def weigh_streams_kernel(
    out, logits, scales, bias, out_stride, stride, eps,
    READS: tl.constexpr, WRITES: tl.constexpr, STEPS: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    out += row * out_stride
    logits += row * stride
    columns = tl.arange(0, SIDE)
    gates = 1.0 / (1.0 + tl.exp(-load_scaled(logits, scales, bias, columns, columns < READS + WRITES)))
    tl.store(out + columns, tl.where(columns < READS, gates + eps, 2.0 * gates), columns < READS + WRITES)
    if STEPS > 0:
        places = READS + WRITES + columns[:, None] * WRITES + columns[None, :]
        inside = (columns[:, None] < WRITES) & (columns[None, :] < WRITES)
        z = tl.where(inside, load_scaled(logits, scales, bias, places, inside), -1e30)
        matrix = tl.exp(z - tl.max(z, 1)[:, None])
        matrix = tl.where(inside, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + eps), 0.0)
        for _ in range(STEPS - 1):
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None] + eps), 0.0)
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + eps), 0.0)
        tl.store(out + places, matrix, inside)


@triton.jit
def read_streams_kernel(
    out, streams, weights, stride, weight_stride, COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for source in range(COUNT):
        stream = tl.load(streams + row * stride + source * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        total += stream * tl.load(weights + row * weight_stride + source)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def write_streams_kernel(
    out, update, streams, weights, mixing, update_stride, stride, weight_stride, mixing_stride,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, target = tl.program_id(0).to(tl.int64), tl.program_id(2)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    total = tl.load(update + row * update_stride + columns, inside, 0.0).to(tl.float32)
    if weights is not None:
        total *= tl.load(weights + row * weight_stride + target)
    if streams is not None:
        if mixing is None:
            total += tl.load(streams + row * stride + target * WIDTH + columns, inside, 0.0).to(tl.float32)
        else:
            for source in range(COUNT):
                stream = tl.load(streams + row * stride + source * WIDTH + columns, inside, 0.0).to(tl.float32)
                total += stream * tl.load(mixing + row * mixing_stride + source * COUNT + target)
    tl.store(out + (row * COUNT + target) * WIDTH + columns, total, inside)


class TritonStreams:
    def norm_streams(self, streams: Tensor, norm: Norm, count: int) -> Tensor:
        out, width = streams.new_empty(streams.shape), streams.shape[1] // count
        norm_streams_kernel[len(streams), count](
            out, streams, norm.weight, row_stride(streams), float(norm.eps), WIDTH=width, COLUMNS=padded(width)
        )
        return out

    def match_streams(self, queries: Tensor, keys: Tensor, count: int) -> Tensor:
        out, width = queries.new_empty(len(queries), count, dtype=torch.float32), queries.shape[1] // count
        match_streams_kernel[len(queries), count](
            out, queries, keys, row_stride(queries), row_stride(keys), width**-0.5, WIDTH=width, COLUMNS=padded(width)
        )
        return out

    def stream_logits(self, streams: Tensor, matrix: Tensor, eps: float) -> Tensor:
        outputs, width = matrix.shape
        out = streams.new_empty(len(streams), outputs, dtype=torch.float32)
        stream_logits_kernel[len(streams), outputs](
            out, streams, matrix, row_stride(streams), float(eps), WIDTH=width, COLUMNS=COLUMNS
        )
        return out

    def weigh_streams(self, logits: Tensor, gates: StreamGates) -> Tensor:
        out = logits.new_empty(logits.shape, dtype=torch.float32)
        weigh_streams_kernel[(len(logits),)](
            out, logits, gates.scales, gates.bias, row_stride(out), row_stride(logits), float(gates.eps),
            READS=gates.reads, WRITES=gates.writes, STEPS=gates.sinkhorn_steps,
            SIDE=padded(gates.reads + gates.writes), num_warps=1,
        )  # fmt: skip
        return out

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        rows, count = weights.shape
        width = streams.shape[1] // count
        out = streams.new_empty(rows, width)
        read_streams_kernel[rows, ceil_div(width, COLUMNS)](
            out, streams, weights, row_stride(streams), row_stride(weights), COUNT=count, WIDTH=width, COLUMNS=COLUMNS
        )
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
        out = update.new_empty(rows, count * width)
        write_streams_kernel[rows, ceil_div(width, COLUMNS), count](
            out, update, streams, weights, mixing, row_stride(update),
            *map(optional_row_stride, (streams, weights, mixing)), COUNT=count, WIDTH=width, COLUMNS=COLUMNS,
        )  # fmt: skip
        return out
