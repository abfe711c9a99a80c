"""`Ops` on the C++ kernels. Each method checks shapes, finds room for the result and encodes one call."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, int32

from shardline_common.process.cores import usable_cores
from shardline_shard.ops.cpu.matrix import Matrix, Packer
from shardline_shard.ops.cpu.memory import Buffers, reserve
from shardline_shard.ops.cpu.native import TYPES, Kernel, Kernels, Words, address, encode, real, rows
from shardline_shard.ops.interface import (
    Activation,
    Heads,
    Layout,
    LoraBank,
    Norm,
    Rotation,
    SamplingRows,
    Scores,
    Weight,
)

FUNCTIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4}
LARGEST_REUSED = 4 << 20
"""Elements. A bigger result is rare, and its memory is better returned."""


@dataclass(frozen=True, slots=True)
class Pages:
    """One layer's keys and values, laid out as `kernels/cache.h` describes."""

    memory: Tensor
    words: Words


@dataclass(slots=True)
class _Recording:
    source: Callable[[], Tensor]
    """Kept for the inputs that it holds, of which the calls have only addresses."""
    calls: list[bytes] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    """Results outside the shared buffers, which must live as long as the calls that write them."""


class _Caller(threading.local):
    def __init__(self) -> None:
        self.buffers = Buffers()
        self.recording: _Recording | None = None


def _activation(activation: Activation | None) -> Words:
    return (0, 0) if activation is None else (FUNCTIONS[activation.function], activation.gated)


def _norm(norm: Norm | None, width: int) -> Words:
    if norm is None:
        return 0, 0, 0, 0
    _expect(norm.weight, width)
    return address(norm.weight), address(norm.bias), real(norm.eps), norm.centered


def _expect(tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"expected a tensor of shape {shape}, got {tuple(tensor.shape)}")


class CpuOps:
    """A row's bits depend on the instruction set, and not on the other rows, the threads or the cache blocks."""

    name = "cpu"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_size = 16

    def __init__(self, dtype: torch.dtype, threads: int | None = None, instruction_set: str | None = None) -> None:
        self.dtype = dtype
        self.threads = usable_cores() if threads is None else threads
        self.kernels = Kernels(instruction_set or os.environ.get("SHARDLINE_INSTRUCTION_SET"), self.threads)
        self.instruction_set = self.kernels.instruction_set
        self._packer = Packer(self.kernels, dtype)
        self._caller = _Caller()
        self._recorded_buffers = Buffers()

    def pack(self, weight: Weight) -> Matrix:
        return self._packer.pack(weight)

    def linear(self, x: Tensor, weight: Matrix, activation: Activation | None = None) -> Tensor:
        count, width = x.shape[0], weight.outputs
        _expect(x, count, weight.inputs)
        if activation is not None and activation.gated:
            width //= 2
            if width % self.kernels.panel_width:
                return self.activate(self.linear(x, weight), activation)
        out = self._result(count, width)
        self._call(Kernel.LINEAR, count, *rows(out), *rows(x), *weight.words, *_activation(activation))
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._result(x.shape[0], x.shape[1] // (2 if activation.gated else 1))
        self._call(Kernel.ACTIVATE, *out.shape, *rows(out), *rows(x), *_activation(activation))
        return out

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        """Each rank of a slot is one row through all banks. An adapter then fills whole huge pages, and a step reads
        it as a few streams that run on from layer to layer."""
        total, line = sum(widths), 64 // self.dtype.itemsize
        stride = (-(-total // line) | 1) * line  # an odd number of cache lines spreads the rows over the cache's sets
        memory = torch.from_numpy(reserve(slots * rank * stride * self.dtype.itemsize)).view(self.dtype)
        return list(memory.view(slots, rank, stride)[:, :, :total].split(list(widths), dim=2))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        count, outputs, inputs = slots.shape[0], bank.up.shape[2], bank.down.shape[2]
        _expect(out, count, outputs)
        _expect(x, count, inputs)
        if any(half.dtype is not self.dtype or half.stride(2) != 1 for half in (bank.down, bank.up)):
            raise TypeError(f"adapters must have dense {self.dtype} rows")
        self._call(
            Kernel.ADD_LORA,
            *(count, outputs, inputs, *rows(out), *rows(x), TYPES[self.dtype]),
            *(bank.down.data_ptr(), *bank.down.stride()[:2], bank.up.data_ptr(), *bank.up.stride()[:2]),
            *(address(bank.ranks, int32), address(bank.scales), address(slots, int32)),
        )

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        if weight.reordered:
            raise ValueError("an embedding cannot have its columns in another order")
        out = self._result(ids.shape[0], weight.inputs)
        if add is not None:
            _expect(add, *out.shape)
        self._call(Kernel.EMBED, ids.shape[0], *rows(out), address(ids, int32), *weight.words, real(scale), *rows(add))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, norm, None, None)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        _expect(residual, *x.shape)
        total = self._result(*x.shape)
        return self._normalize(x, norm, residual, total), total

    def _normalize(self, x: Tensor, norm: Norm, residual: Tensor | None, total: Tensor | None) -> Tensor:
        count, width = x.shape
        out = self._result(count, width)
        self._call(
            Kernel.NORMALIZE, count, width, *rows(out), *rows(x), *_norm(norm, width), *rows(residual), *rows(total)
        )
        return out

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Pages:
        padded_width = heads.width + -heads.width % 16
        memory = torch.from_numpy(reserve(blocks * heads.kv * 2 * self.block_size * padded_width * dtype.itemsize))
        return Pages(memory, (TYPES[dtype], memory.data_ptr(), heads.kv, heads.width))

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: Pages
    ) -> Tensor:
        count = slots.shape[0]
        _expect(qkv, count, (heads.query + 2 * heads.kv) * heads.width)
        self._call(
            Kernel.ROTATE_AND_STORE,
            *(count, heads.query, *rows(qkv), address(positions, int32), address(slots, int32)),
            *(*rows(rotation.table), 0 if rotation.table is None else rotation.table.shape[1] // 2),
            *(*_norm(rotation.query_norm, heads.width), *_norm(rotation.key_norm, heads.width), *cache.words),
        )
        return qkv[:, : heads.query * heads.width]

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: Pages) -> Tensor:
        out = self._result(queries.shape[0], heads.query * heads.width)
        _expect(queries, *out.shape)
        self._call(
            Kernel.ATTEND,
            *(out.shape[0], heads.query, *rows(out), *rows(queries), *cache.words),
            *(real(scores.scale), real(scores.soft_cap or 0), scores.causal, scores.window or 0, address(scores.alibi)),
            *(*rows(scores.distance_bias), 0 if scores.distance_bias is None else scores.distance_bias.shape[1] // 2),
            *(layout.lengths.shape[0], address(layout.row_starts, int32), address(layout.lengths, int32)),
            *(address(layout.block_starts, int32), address(layout.blocks, int32)),
        )
        return out

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=int32)
        if choice.allowed is not None and 32 * choice.allowed.shape[1] < logits.shape[1]:
            raise ValueError(f"a mask of {choice.allowed.shape[1]} words does not cover {logits.shape[1]} tokens")
        self._call(
            Kernel.SAMPLE,
            *(*logits.shape, out.data_ptr(), *rows(logits), address(choice.temperature), address(choice.top_k, int32)),
            *(
                address(choice.top_p),
                address(choice.typical_p),
                *rows(choice.keys, int32),
                *rows(choice.allowed, int32),
            ),
            keep=(out,),
        )
        return out

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        count, vocabulary = logits.shape
        _expect(ids, count)
        results = torch.empty(count), torch.empty(count, top_n, dtype=int32), torch.empty(count, top_n)
        self._call(
            Kernel.SCORE,
            *(count, vocabulary, top_n, *rows(logits), address(ids, int32)),
            *(results[0].data_ptr(), results[1].data_ptr(), top_n, results[2].data_ptr(), top_n),
            keep=results,
        )
        return results

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Nothing is computed while recording. A buffer is free again as soon as `run` drops it, as it would be if
        the calls ran at once, and all recordings draw on the same buffers."""
        recording = self._caller.recording = _Recording(run)
        try:
            result = run()
        finally:
            self._caller.recording = None
            self._recorded_buffers.release_all()
        recording.calls = [b"".join(recording.calls)]

        def replay() -> Tensor:
            self.kernels.run(recording.calls[0])
            return result

        return replay

    def _result(self, count: int, width: int) -> Tensor:
        caller = self._caller
        if caller.recording is not None:
            return self._recorded_buffers.take(count, width)
        return caller.buffers.take(count, width) if count * width <= LARGEST_REUSED else torch.empty(count, width)

    def _call(self, kernel: Kernel, *words: int, keep: tuple[Tensor, ...] = ()) -> None:
        if (recording := self._caller.recording) is None:
            self.kernels.run(encode(kernel, *words))
        else:
            recording.calls.append(encode(kernel, *words))
            recording.written.extend(keep)
