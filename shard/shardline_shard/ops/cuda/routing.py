# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Choosing each row's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import padded, row_stride
from shardline_shard.ops.interface import Routing

LOWEST = tl.constexpr(-1e37)
"""The least key of an expert that can still be chosen. Twice this is finite."""


@triton.jit
def first_best(keys, numbers):
    return tl.min(tl.where(keys == tl.max(keys, 0), numbers, 1 << 30), 0)


@triton.jit
def keep_best_groups(keys, numbers, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    """Strike out all but the groups whose two best keys have the highest sums."""
    groups = numbers // SIZE
    sums = tl.full(keys.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, keys, float("-inf"))
        second = tl.max(tl.where(numbers == first_best(own, numbers), LOWEST, own), 0) if SIZE > 1 else 0.0
        sums = tl.where(groups == group, tl.max(own, 0) + second, sums)
    for _ in range(KEPT):
        sums = tl.where(groups == first_best(sums, groups), float("-inf"), sums)
    return tl.where(sums == float("-inf"), keys, float("-inf"))


@triton.jit
def route_kernel(
    chosen, weights, logits, bias, scales, stride, eps, scale,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, COLUMNS)
    inside = numbers < EXPERTS
    given = tl.load(logits + row * stride + numbers, inside, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-given))
    else:
        scores = tl.exp(given - tl.max(given, 0))
        scores /= tl.sum(scores, 0)
    keys = given
    if bias is not None:
        keys = scores + tl.load(bias + numbers, inside, 0.0)
    elif GROUPS > 1:
        keys = scores
    keys = tl.where(inside, tl.where(keys > LOWEST, keys, LOWEST), float("-inf"))  # a row of NaN has experts too
    if GROUPS > 1:
        keys = keep_best_groups(keys, numbers, EXPERTS // GROUPS, GROUPS, KEPT)

    places = tl.full((COLUMNS,), ACTIVE, tl.int32)
    for place in range(ACTIVE):
        best = numbers == first_best(keys, numbers)
        places = tl.where(best, place, places)
        keys = tl.where(best, float("-inf"), keys)
    taken = places < ACTIVE
    if RENORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0), 0) + eps
    if scales is not None:
        scores *= tl.load(scales + numbers, inside, 0.0)
    tl.store(chosen + row * ACTIVE + places, numbers, taken)
    tl.store(weights + row * ACTIVE + places, scores * scale, taken)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, routing.active, dtype=torch.int32)
    weights = logits.new_empty(rows, routing.active, dtype=torch.float32)
    sigmoid = routing.function == "sigmoid"
    route_kernel[(rows,)](
        chosen, weights, logits, routing.bias, routing.scales, row_stride(logits),
        float(routing.eps if sigmoid else 0), float(routing.scale),
        EXPERTS=experts, ACTIVE=routing.active, SIGMOID=sigmoid, RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups, KEPT=routing.kept_groups, COLUMNS=padded(experts), num_warps=1,
    )  # fmt: skip
    return chosen, weights
