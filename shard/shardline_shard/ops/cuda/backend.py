"""`Ops` on the Triton kernels."""

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline_shard.ops.cuda import attention, lora, pointwise, sampling
from shardline_shard.ops.cuda.cache import BLOCK_SIZE, PagedCache, rotate_and_store
from shardline_shard.ops.cuda.graphs import GraphRecorder
from shardline_shard.ops.cuda.matrix import Matrix, embed
from shardline_shard.ops.cuda.products import multiply
from shardline_shard.ops.cuda.tiles import Hardware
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


class TritonOps:
    """Triton launches on the calling thread's current device, so that must be `device`."""

    name = "triton"
    block_size = BLOCK_SIZE

    def __init__(self, device: torch.device, dtype: torch.dtype, hardware: Hardware | None = None) -> None:
        # Triton 3.9 warns unless told, and later releases stop fusing multiplies with adds.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.hardware = hardware or Hardware.of(device)
        on_gpu = device.type == "cuda"
        self.instruction_set = f"sm_{self.hardware.capability}" if on_gpu else "interpreter"
        self._recorder = GraphRecorder(device) if on_gpu else None

    def pack(self, weight: Weight) -> Matrix:
        matrix = Matrix.pack(weight, self.device, self.dtype, self.hardware)
        if self.hardware.launches_early and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a kernel that starts early reads weights without waiting
        return matrix

    def linear(self, x: Tensor, weight: Matrix | list[Matrix], activation: Activation | None = None) -> Tensor:
        if isinstance(weight, list):
            out = torch.cat([multiply(x, matrix, self.hardware) for matrix in weight], dim=1)
        else:
            out = multiply(x, weight, self.hardware)
        return out if activation is None else self.activate(out, activation)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return pointwise.activate(x, activation, self.hardware)

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        return [torch.empty(slots, rank, width, dtype=self.dtype, device=self.device) for width in widths]

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        lora.add_lora(out, x, bank, slots, self.hardware)

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0, add: Tensor | None = None) -> Tensor:
        return embed(ids, weight, scale, add, self.activation_dtype)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.add_norm(x, None, norm, self.hardware)[0]

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm(x, residual, norm, self.hardware)

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> PagedCache:
        both = torch.empty(2, blocks, heads.kv, BLOCK_SIZE, heads.width, dtype=dtype, device=self.device)
        return PagedCache(both[0], both[1])

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache
    ) -> Tensor:
        return rotate_and_store(qkv, positions, slots, heads, rotation, cache, self.hardware)

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: PagedCache) -> Tensor:
        return attention.attend(queries, heads, scores, layout, cache, self.hardware)

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        return sampling.sample(logits, choice)

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.score(logits, ids, top_n)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """In the interpreter there is nothing to record, and a replay calls `run` again."""
        return run if self._recorder is None else self._recorder.record(run)
