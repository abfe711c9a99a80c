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


@triton.jit(do_not_specialize=["token_ids"])
def route_kernel(
    chosen, weights, logits, bias, scales, by_token, token_ids, stride, eps, scale,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, FUNCTION: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, COLUMNS)
    inside = numbers < EXPERTS
    given = tl.load(logits + row * stride + numbers, inside, float("-inf")).to(tl.float32)
    if FUNCTION == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-given))
    elif FUNCTION == "sqrt_softplus":
        small = tl.exp(-tl.abs(given))
        log1p = tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
        scores = tl.sqrt(tl.maximum(given, 0.0) + log1p)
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

    picks, picked = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.float32)
    for place in range(ACTIVE):
        if by_token is None:
            best = first_best(keys, numbers)
        else:
            best = tl.load(by_token + tl.load(token_ids + row) * ACTIVE + place)
        picks = tl.where(numbers == place, best, picks)
        picked = tl.where(numbers == place, tl.sum(tl.where(numbers == best, scores, 0.0), 0), picked)
        keys = tl.where(numbers == best, float("-inf"), keys)
    taken = numbers < ACTIVE
    if RENORMALIZE:
        picked /= tl.sum(picked, 0) + eps
    if scales is not None:
        picked *= tl.load(scales + picks, taken, 0.0)
    tl.store(chosen + row * ACTIVE + numbers, picks, taken)
    tl.store(weights + row * ACTIVE + numbers, picked * scale, taken)


def route(logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    chosen = logits.new_empty(rows, routing.active, dtype=torch.int32)
    weights = logits.new_empty(rows, routing.active, dtype=torch.float32)
    eps = 0 if routing.function == "softmax" else routing.eps
    route_kernel[(rows,)](
        chosen, weights, logits, routing.bias, routing.scales, routing.by_token, token_ids, row_stride(logits),
        float(eps), float(routing.scale),
        EXPERTS=experts, ACTIVE=routing.active, FUNCTION=routing.function, RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups, KEPT=routing.kept_groups, COLUMNS=padded(experts), num_warps=1,
    )  # fmt: skip
    return chosen, weights
