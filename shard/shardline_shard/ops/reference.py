"""Every op in plain torch, on any device: the definition of correct, and the slow path."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops import recurrence, reference_attention, reference_experts, reference_sampling
from shardline_shard.ops.buffers import reuse_buffers
from shardline_shard.ops.interface import (
    FP4,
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
from shardline_shard.ops.reference_attention import ReferenceCache
from shardline_shard.ops.reference_sparse import ReferenceSparse
from shardline_shard.ops.reference_streams import ReferenceStreams
from shardline_shard.parallel import Group

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def dequantize(weight: Weight) -> Tensor:
    """Return the float32 matrix that quantized values stand for, in their own order of inputs."""
    values = weight.values
    if weight.codebook is not None:
        assert weight.scales is not None
        return weight.codebook.decode(values, weight.scales, weight.mins)
    if values.dtype in (torch.uint8, FP4):
        pairs = values.view(torch.uint8)
        values = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    if weight.values.dtype == FP4:
        values = torch.tensor(E2M1, device=values.device)[values.int()]
    if weight.scales is None:
        return values.float()
    groups: Tensor = values.float().unflatten(1, (weight.scales.shape[1], -1))
    if weight.zeros is not None:
        groups = groups - weight.zeros[..., None]
    groups = groups * scaled(weight.scales, weight.super_scales)[..., None]
    if weight.mins is not None:
        groups = groups - scaled(weight.mins, weight.super_mins)[..., None]
    return groups.flatten(1)


def scaled(table: Tensor, supers: Tensor | None) -> Tensor:
    if supers is None:
        return table.float()
    groups: Tensor = table.float().unflatten(1, (supers.shape[1], -1)) * supers[..., None]
    return groups.flatten(1)


def dense(weight: Weight) -> Tensor:
    """`dequantize`, with any activation order undone."""
    matrix = dequantize(weight)
    if weight.order is None:
        return matrix
    return matrix.new_zeros(len(matrix), int(weight.order.max()) + 1).index_add_(1, weight.order, matrix)


def within_share(ids: Tensor, add: Tensor | None, share: range) -> tuple[Tensor, Tensor | None]:
    """Return the arguments with which `Ops.embed` needs no `share`."""
    if add is not None:
        add = add * ((ids >= share.start) & (ids < share.stop))[:, None]
    return ids - share.start, add


class ReferenceOps(ReferenceSparse, ReferenceStreams):
    name = "reference"
    instruction_set = "torch"
    block_size = 16
    reproducible = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype

    def pack(self, weight: Weight, into: Weight | None = None) -> Weight:
        if weight.scales is None:
            weight = replace(weight, values=weight.values.to(self.device, self.dtype))
        if weight.bias is not None:
            weight = replace(weight, bias=weight.bias.to(self.dtype))
        if weight.order is not None:
            weight = replace(weight, order=weight.order.to(self.device))
        weight = weight.map(lambda tensor: tensor.to(self.device))
        return reuse_buffers(into, replace(weight, values=weight.values.contiguous()))

    def linear(self, x: Tensor, weight: Weight | list[Weight], activation: Activation | None = None) -> Tensor:
        if isinstance(weight, list):
            out = torch.cat([self.linear(x, each) for each in weight], dim=1)
        else:
            matrix = weight.values if weight.scales is None else dequantize(weight).to(self.dtype)
            if weight.order is not None:
                x = x[:, weight.order]
            out = functional.linear(x, matrix, weight.bias)
        return out if activation is None else self.activate(out, activation)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        def function(x: Tensor) -> Tensor:
            if activation.sharpness == 1:
                return FUNCTIONS[activation.function](x)
            return x * torch.sigmoid(activation.sharpness * x)

        if not activation.gated:
            return function(x)
        gate, up = x.chunk(2, dim=1)
        limit = activation.limit
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + activation.up_shift
        return function(gate) * up

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is not None:
            y = y * gate.sigmoid()
        return x + y

    def pack_experts(self, weights: Iterable[Weight], into: list[Weight] | None = None) -> list[Weight]:
        return reuse_buffers(into, [self.pack(weight) for weight in weights])

    def route(self, logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return reference_experts.route(logits, routing, token_ids)

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        up: list[Weight] | tuple[list[Weight], list[Weight]],
        down: list[Weight],
        activation: Activation,
        lora: ExpertLora | None = None,
        gather: Gather | None = None,
        split: ExpertSplit | None = None,
    ) -> Tensor:
        each_up: Sequence[Weight | list[Weight]]
        each_up = [list(halves) for halves in zip(*up, strict=True)] if isinstance(up, tuple) else up
        if split is not None:
            chosen = split.own_numbers(chosen)
        return reference_experts.mix_experts(self, x, chosen, weights, each_up, down, activation, lora, gather)

    def linear_by_head(
        self, x: Tensor, stack: list[Weight], lora: LoraBank | None = None, slots: Tensor | None = None
    ) -> Tensor:
        first, results = stack[0], []
        inputs = first.shape[1] if first.order is None else int(first.order.max()) + 1
        for index, (head, matrix) in enumerate(zip(x.chunk(len(stack), dim=1), stack, strict=True)):
            product = self.linear(head[:, -inputs:], matrix)
            if lora is not None and slots is not None:
                self.add_lora(product, head[:, -inputs:], lora, index * (len(lora.ranks) // len(stack)) + slots)
            results += [head[:, :-inputs], product]
        return torch.cat(results, dim=1)

    def gate(self, x: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
        if function is not None:
            gate = FUNCTIONS[function](gate)
        return x * gate

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        return [torch.empty(slots, rank, width, dtype=self.dtype, device=self.device) for width in widths]

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        for slot in slots.unique().tolist():
            rank = int(bank.ranks[slot])
            if rank:
                rows = slots == slot
                update = x[rows].float() @ bank.down[slot, :rank].float().T @ bank.up[slot, :rank].float()
                out[rows] += (update * bank.scales[slot]).to(out.dtype)
                if bank.affine is not None and bank.has_affine is not None and bank.has_affine[slot]:
                    gain, shift = bank.affine[slot].float()
                    out[rows] += (out[rows] * gain + shift).to(out.dtype)

    def embed(
        self, ids: Tensor, weight: Weight, scale: float = 1.0, add: Tensor | None = None, share: range | None = None
    ) -> Tensor:
        if share is not None:
            ids, add = within_share(ids, add, share)
        inside = ids.clamp(0, len(weight.values) - 1)
        rows = weight.map(lambda tensor: tensor[inside])
        out = (dequantize(rows) * scale * (inside == ids)[:, None]).to(self.activation_dtype)
        return out if add is None else out + add

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        return group.gather_columns(x, widths)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        if norm.centered:
            wide = wide - wide.mean(dim=-1, keepdim=True)
        wide = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight
        if norm.bias is not None:
            wide = wide + norm.bias
        return wide.to(x.dtype)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self.norm(total, norm), total

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> ReferenceCache:
        keys = torch.empty(blocks * self.block_size, heads.kv, heads.width, dtype=dtype, device=self.device)
        return ReferenceCache(keys, keys[..., -heads.latent :] if heads.latent else torch.empty_like(keys))

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: ReferenceCache
    ) -> Tensor:
        def rotate(x: Tensor, norm: Norm | None) -> Tensor:
            if norm is not None:
                x = self.norm(x, norm)
            if rotation.table is None:
                return x
            cos, sin = rotation.table[positions][:, None].chunk(2, dim=-1)
            n = cos.shape[-1]
            first, second, rest = x[..., :n], x[..., n : 2 * n], x[..., 2 * n :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)

        queries, keys, values = qkv.unflatten(1, (-1, heads.width)).split([heads.query, heads.kv, heads.kv], dim=1)
        if heads.kv:
            if rotation.value_norm is not None:
                values = self.norm(values, rotation.value_norm)
            keys, values = rotate(keys, rotation.key_norm).float(), values.float()
            if rotation.cache_scales is not None:
                keys, values = keys / rotation.cache_scales[0], values / rotation.cache_scales[1]
            limit = torch.finfo(cache.keys.dtype).max  # fp8 has no infinity to overflow to
            cache.keys[slots] = keys.clamp(-limit, limit).to(cache.keys.dtype)
            cache.values[slots] = values.clamp(-limit, limit).to(cache.values.dtype)
        queries = rotate(queries, rotation.query_norm).flatten(1)
        if rotation.query_scales is not None:
            queries = (queries * rotation.query_scales[positions][:, None]).to(queries.dtype)
        return queries

    def store_latents(
        self, keys: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: ReferenceCache
    ) -> None:
        assert rotation.table is not None and rotation.key_norm is not None
        cos, sin = rotation.table[positions].chunk(2, dim=1)
        first, second = keys[:, : -heads.latent].chunk(2, dim=1)
        latents = self.norm(keys[:, -heads.latent :], rotation.key_norm)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, latents], dim=1).to(keys.dtype)
        limit = torch.finfo(cache.keys.dtype).max
        cache.keys[slots] = rotated[:, None].float().clamp(-limit, limit).to(cache.keys.dtype)

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: ReferenceCache) -> Tensor:
        return reference_attention.attend(queries, heads, scores, layout, cache, self.block_size)

    def allocate_states(self, blocks: int, width: int) -> Tensor:
        return torch.empty(blocks, width, device=self.device)

    def block_views(self, cache: ReferenceCache | Tensor) -> list[Tensor]:
        if isinstance(cache, Tensor):
            return [cache]
        blocks = len(cache.keys) // self.block_size
        if cache.values.untyped_storage() is cache.keys.untyped_storage():  # latent attention
            return [cache.keys.view(blocks, -1)]
        return [cache.keys.view(blocks, -1), cache.values.view(blocks, -1)]

    def discard(self, cache: object, blocks: range) -> None:
        """torch has no way to give back part of a tensor."""

    def convolve(self, x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
        return recurrence.convolve(x, convolution, layout, rings)

    def scan(
        self, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor
    ) -> Tensor:
        return recurrence.scan(x, gates, rule, layout, rings, states)

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        reference_sampling.adjust(logits, adjustments)

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        return reference_sampling.sample(logits, choice)

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        logprobs = logits.log_softmax(dim=1)
        candidates = logits if top_n else logits[:, :0]
        best = candidates.sort(dim=1, descending=True, stable=True).indices[:, :top_n]
        return logprobs.gather(1, ids.long()[:, None])[:, 0], best.int(), logprobs.gather(1, best)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return run
