"""`Ops` on the Triton kernels."""

import os
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from shardline_shard.ops.buffers import reuse_buffers
from shardline_shard.ops.cuda import attention, lora, pointwise, recurrent, sampling
from shardline_shard.ops.cuda.cache import BLOCK_SIZE, PagedCache, rotate_and_store, store_latents
from shardline_shard.ops.cuda.chunked_scan import scan_prompts
from shardline_shard.ops.cuda.experts import Matrices, linear_by_head, mix_experts
from shardline_shard.ops.cuda.graphs import GraphRecorder
from shardline_shard.ops.cuda.matrix import Matrix, embed
from shardline_shard.ops.cuda.products import multiply
from shardline_shard.ops.cuda.routing import route
from shardline_shard.ops.cuda.sparse import TritonSparse
from shardline_shard.ops.cuda.streams import TritonStreams
from shardline_shard.ops.cuda.tiles import Hardware
from shardline_shard.ops.interface import (
    Activation,
    Adjustments,
    ExpertLora,
    ExpertSplit,
    GateFunction,
    Gather,
    Heads,
    Layout,
    LoraBank,
    Norm,
    Rotation,
    Routing,
    SamplingRows,
    Scores,
    Weight,
)
from shardline_shard.ops.recurrence import Convolution, Recurrence, StateLayout
from shardline_shard.ops.reference import within_share
from shardline_shard.parallel import Group


class TritonOps(TritonSparse, TritonStreams):
    """Triton launches on the calling thread's current device, so that must be `device`."""

    name = "triton"
    block_size = BLOCK_SIZE

    def __init__(self, device: torch.device, dtype: torch.dtype, hardware: Hardware | None = None) -> None:
        # Triton 3.9 warns unless told, and later releases stop fusing multiplies with adds.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        self.device = device
        self.dtype = self.activation_dtype = dtype
        self.hardware = hardware or Hardware.of(device)
        self.reproducible = self.hardware.reproducible
        self.hardware.refuse_unfit_kernels(dtype)
        on_gpu = device.type == "cuda"
        self.instruction_set = f"sm_{self.hardware.capability}" if on_gpu else "interpreter"
        self._recorder = GraphRecorder(device) if on_gpu else None

    def pack(self, weight: Weight, into: Matrix | None = None) -> Matrix:
        matrix = reuse_buffers(into, Matrix.pack(weight, self.device, self.dtype, self.hardware))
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

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        return pointwise.add(x, y, gate)

    def pack_experts(self, weights: Iterable[Weight], into: Matrices | None = None) -> Matrices:
        return reuse_buffers(into, Matrices.pack(list(weights), self.device, self.dtype, self.hardware))

    def route(self, logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, token_ids)

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        up: Matrices | tuple[Matrices, Matrices],
        down: Matrices,
        activation: Activation,
        lora: ExpertLora | None = None,
        gather: Gather | None = None,
        split: ExpertSplit | None = None,
    ) -> Tensor:
        ups = up if isinstance(up, tuple) else (up,)
        return mix_experts(x, chosen, weights, ups, down, activation, lora, self.hardware, gather, split)

    def linear_by_head(
        self, x: Tensor, stack: Matrices, lora: LoraBank | None = None, slots: Tensor | None = None
    ) -> Tensor:
        return linear_by_head(x, stack, lora, slots, self.hardware)

    def gate(self, x: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
        return pointwise.gate(x, gate, function, self.hardware)

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        return [torch.empty(slots, rank, width, dtype=self.dtype, device=self.device) for width in widths]

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        lora.add_lora(out, x, bank, slots, self.hardware)

    def embed(
        self, ids: Tensor, weight: Matrix, scale: float = 1.0, add: Tensor | None = None, share: range | None = None
    ) -> Tensor:
        if share is not None:
            ids, add = within_share(ids, add, share)
        return embed(ids, weight, scale, add, self.activation_dtype)

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        return group.gather_columns(x, widths)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.add_norm(x, None, norm, self.hardware)[0]

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return pointwise.add_norm(x, residual, norm, self.hardware)

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> PagedCache:
        keys = torch.empty(blocks, heads.kv, BLOCK_SIZE, heads.width, dtype=dtype, device=self.device)
        return PagedCache(keys, keys[..., -heads.latent :] if heads.latent else torch.empty_like(keys))

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache
    ) -> Tensor:
        return rotate_and_store(qkv, positions, slots, heads, rotation, cache, self.hardware)

    def store_latents(
        self, keys: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: PagedCache
    ) -> None:
        store_latents(keys, positions, slots, heads, rotation, cache)

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: PagedCache) -> Tensor:
        return attention.attend(queries, heads, scores, layout, cache, self.hardware)

    def allocate_states(self, blocks: int, width: int) -> Tensor:
        return torch.empty(blocks, width, device=self.device)

    def block_views(self, cache: PagedCache | Tensor) -> list[Tensor]:
        if isinstance(cache, Tensor):
            return [cache]
        if cache.values.untyped_storage() is cache.keys.untyped_storage():  # latent attention
            return [cache.keys.flatten(1)]
        return [cache.keys.flatten(1), cache.values.flatten(1)]

    def discard(self, cache: object, blocks: range) -> None:
        """GPU memory for the cache is allocated once, and never returned."""

    def convolve(self, x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
        return recurrent.convolve(x, convolution, layout, rings)

    def scan(
        self, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor
    ) -> Tensor:
        out = x.new_empty(len(x), rule.heads * rule.value_width)
        rest = scan_prompts(out, x, gates, rule, layout, states, self.hardware)
        recurrent.scan(out, x, gates, rule, rest, rings, states)
        return out

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        sampling.adjust(logits, adjustments)

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        return sampling.sample(logits, choice)

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        return sampling.score(logits, ids, top_n)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """In the interpreter there is nothing to capture, and a replay calls `run` again."""
        return run if self._recorder is None else self._recorder.record(run)
