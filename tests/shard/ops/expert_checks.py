"""Checks, as in `checks.py`, of the ops of mixtures of experts and of latent attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardline_shard.ops.interface import Activation, ExpertLora, Heads, LoraBank, Rotation, Routing, Scores, Stack
from tests.shard.ops.samples import random_blocks

if TYPE_CHECKING:
    from tests.shard.ops.checks import Inputs

Format = torch.dtype | str | None
"""The type of quantized values, the name of a block format, or None for unquantized weights."""
ADAPTER_RANKS = (0, 5, 16)


def stack(inputs: "Inputs", count: int, shape: tuple[int, int], kind: Format, extras: bool) -> Stack:
    if isinstance(kind, str):
        return inputs.ops.pack_experts(random_blocks(kind, *shape, inputs.generator) for _ in range(count))
    return inputs.ops.pack_experts(inputs.weight(*shape, kind, 1, extras) for _ in range(count))


def bank(inputs: "Inputs", count: int, outputs: int, width: int) -> LoraBank:
    """Adapters change the even matrices of the stack, and the first of them changes the odd ones too."""
    ranks = []
    for matrix in range(count):
        for slot, rank in enumerate(ADAPTER_RANKS):
            is_adapted = slot < 2 or matrix % 2 == 0
            ranks.append(rank if is_adapted else 0)
    down = inputs.floats(len(ranks), max(ranks), width, scale=width**-0.5).to(inputs.ops.dtype)
    up = inputs.floats(len(ranks), max(ranks), outputs, scale=0.1).to(inputs.ops.dtype)
    for slot, rank in enumerate(ranks):
        down[slot, rank:] = up[slot, rank:] = torch.nan
    return LoraBank(down, up, inputs.indices(ranks), 1 + inputs.floats(len(ranks), scale=0.3))


def check_routing(inputs: "Inputs", experts: int, routing: Routing, biased: bool = False) -> list[Tensor]:
    """The logits are coarse, so that some tie. `biased` adds a bias and a scale for each expert."""
    if biased:
        routing = replace(routing, bias=inputs.floats(experts, scale=0.2), scales=1 + inputs.floats(experts, scale=0.2))
    return list(inputs.ops.route((inputs.activations(7, experts) * 8).round() / 8, routing))


def check_hash_routing(inputs: "Inputs", experts: int, active: int) -> list[Tensor]:
    device = inputs.ops.device
    by_token = torch.randint(experts, (9, active), generator=inputs.generator, dtype=torch.int32).to(device)
    token_ids = torch.tensor([8, 0, 3], dtype=torch.int32, device=device)
    routing = Routing(active, "sqrt_softplus", scale=1.5, by_token=by_token)
    return list(inputs.ops.route(inputs.activations(3, experts) * 8, routing, token_ids))


def check_experts(
    inputs: "Inputs",
    rows: Sequence[int],
    experts: tuple[int, int],
    shape: tuple[int, int],
    activation: Activation,
    kind: Format = None,
    extras: bool = False,
    adapters: bool = False,
    gate_kind: Format = None,
) -> list[Tensor]:
    """`experts` is how many there are and how many are active, and `shape` the outer and the inner width.

    With `gate_kind`, the gates are a stack of their own.
    """
    ops = inputs.ops
    count, active = experts
    width, inner = shape
    halves = 2 if activation.gated else 1
    if gate_kind is None:
        up = stack(inputs, count, (halves * inner, width), kind, extras)
    else:
        up = tuple(stack(inputs, count, (inner, width), each, extras) for each in (gate_kind, kind))
    down = stack(inputs, count, (width, inner), kind, extras)
    results = []
    for size in rows:
        chosen = inputs.floats(size, count).argsort(dim=1)[:, :active].int()
        x = inputs.activations(size, width)
        weights = inputs.floats(size, active).softmax(dim=1)
        lora = None
        if adapters:
            ups = [bank(inputs, count, inner, width) for _ in range(halves)]
            lora = ExpertLora(ups, bank(inputs, count, width, inner), inputs.integers(0, len(ADAPTER_RANKS), size))
        mixed = ops.experts(x, chosen, weights, up, down, activation, lora)
        results += [ops.add(x, mixed, inputs.activations(size, 1) if extras else None)]
    return results


def check_heads(
    inputs: "Inputs", rows: Sequence[int], heads: int, shape: tuple[int, int], kept: int, kind: Format = None
) -> list[Tensor]:
    """Multiply each head by its own matrix, without adapters and with."""
    matrices = stack(inputs, heads, shape, kind, extras=False)
    lora = bank(inputs, heads, *shape)
    results = []
    for size in rows:
        x, slots = inputs.activations(size, heads * (kept + shape[1])), inputs.integers(0, len(ADAPTER_RANKS), size)
        results += [inputs.ops.linear_by_head(x, matrices), inputs.ops.linear_by_head(x, matrices, lora, slots)]
    return results


def check_latent_attention(
    inputs: "Inputs", shapes: Sequence[tuple[int, int]], heads: Heads, cache_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Store sequences of `(rows, length)` in a cache full of NaN, and attend to them, with two rows of padding."""
    ops = inputs.ops
    blocks = sum(-(-length // ops.block_size) for _, length in shapes) + 1
    layout, positions, slots = inputs.layout(shapes, blocks)
    cache = ops.allocate_cache(blocks, heads, cache_dtype or ops.activation_dtype)
    (cache.memory if hasattr(cache, "memory") else cache.keys).view(torch.uint8).fill_(0xFF)
    angles = inputs.floats(max(length for _, length in shapes), (heads.width - heads.latent) // 2, scale=3)
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), key_norm=inputs.norm(heads.latent))
    ops.store_latents(inputs.activations(len(slots), heads.width), positions, slots, heads, rotation, cache)
    rows = sum(rows for rows, _ in shapes)
    queries = inputs.activations(rows + 2, heads.query * heads.width)
    return [ops.attend(queries, heads, Scores(heads.width**-0.5), layout, cache)[:rows]]
