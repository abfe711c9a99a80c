# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling and scoring. A program takes one row, and passes over it as often as that row's settings need.

Nothing is sorted. Each filter keeps the tokens whose logit is within some distance of a centre, and that distance
is found by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import row_stride
from shardline_shard.ops.interface import SamplingRows

TOKENS = tl.constexpr(8192)
WARPS = 16
INFINITY_BITS = tl.constexpr(0x7F800000)
SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def mix(bits):
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def gumbel(tokens, key):
    """The noise of `reference.gumbel`, for the two words at `key`."""
    first, second = tl.load(key).to(tl.uint32, bitcast=True), tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = mix(mix(tokens.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    # Kahan's log1p: the quotient undoes the rounding of `rest`.
    rest = 1.0 - uniform
    return -tl.log(tl.where(rest == 1.0, uniform, tl.log(rest) * (uniform / (rest - 1.0))))


@triton.jit
def load_logits(row, start, vocabulary):
    tokens = start + tl.arange(0, TOKENS)
    return tokens, tl.load(row + tokens, tokens < vocabulary, float("-inf"))


@triton.jit
def find_best(row, vocabulary, key=None, previous=None, previous_token=None):
    """Return the best logit and its token, the lowest among equals, or token 0 if none is above -inf.

    `key` adds noise. With `previous`, only tokens that rank after that one count.
    """
    best = tl.full((TOKENS,), float("-inf"), tl.float32)
    best_tokens = tl.full((TOKENS,), 0, tl.int32)
    for start in range(0, vocabulary, TOKENS):
        tokens, x = load_logits(row, start, vocabulary)
        if key is not None:
            x += gumbel(tokens, key)
        better = x > best
        if previous is not None:
            better &= (x < previous) | (x == previous) & (tokens > previous_token)
        best = tl.where(better, x, best)
        best_tokens = tl.where(better, tokens, best_tokens)
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, best_tokens, vocabulary), 0)


@triton.jit
def weigh(row, vocabulary, shift):
    """Return the sum of `exp(logit - shift)`, and the mean logit under the softmax."""
    masses = tl.full((TOKENS,), 0.0, tl.float32)
    moments = tl.full((TOKENS,), 0.0, tl.float32)
    for start in range(0, vocabulary, TOKENS):
        _, x = load_logits(row, start, vocabulary)
        weights = tl.exp(x - shift)
        masses += weights
        moments += tl.where(weights > 0.0, weights * x, 0.0)
    mass = tl.sum(masses, 0)
    return mass, tl.sum(moments, 0) / mass


@triton.jit
def keep_nearest(row, vocabulary, centre, target, COUNT: tl.constexpr):
    """Keep the logits nearest `centre` until their count, or else their sum of exponentials, reaches `target`.

    Distances are compared by their bits, which order as they do, so there are 31 passes at most. There are far
    fewer as a rule, because each bound moves on to the next distance that occurs.
    """
    low = tl.full((), 0, tl.int32)
    high = tl.full((), INFINITY_BITS, tl.int32)
    while low < high:
        pivot = low + (high - low) // 2
        amounts = tl.full((TOKENS,), 0.0, tl.float32)
        below = tl.full((TOKENS,), 0, tl.int32)
        above = tl.full((TOKENS,), INFINITY_BITS, tl.int32)
        for start in range(0, vocabulary, TOKENS):
            _, x = load_logits(row, start, vocabulary)
            distances = tl.abs(x - centre).to(tl.int32, bitcast=True)
            near = distances <= pivot
            amounts += tl.where(near, 1.0 if COUNT else tl.exp(x), 0.0)
            below = tl.where(near, tl.maximum(below, distances), below)
            above = tl.where(near, above, tl.minimum(above, distances))
        if tl.sum(amounts, 0) >= target:
            high = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    for start in range(0, vocabulary, TOKENS):
        tokens, x = load_logits(row, start, vocabulary)
        far = tl.abs(x - centre) > high.to(tl.float32, bitcast=True)  # a NaN stays, for `score` to report
        tl.store(row + tokens, float("-inf"), far & (tokens < vocabulary))
    tl.debug_barrier()


@triton.jit
def apply_filters(row, vocabulary, top, temperature, top_k, top_p, typical_p):
    """`reference.apply_filters`, in place. Barriers follow the stores, since other threads may load them."""
    for start in range(0, vocabulary, TOKENS):
        tokens, x = load_logits(row, start, vocabulary)
        tl.store(row + tokens, tl.div_rn(x - top, tl.maximum(temperature, SMALLEST_NORMAL)), tokens < vocabulary)
    tl.debug_barrier()
    if (top_k > 0) & (top_k < vocabulary):
        keep_nearest(row, vocabulary, 0.0, top_k.to(tl.float32), COUNT=True)
    if (top_p > 0.0) & (top_p < 1.0):
        mass, mean = weigh(row, vocabulary, 0.0)
        keep_nearest(row, vocabulary, 0.0, top_p * mass, COUNT=False)
    if (typical_p > 0.0) & (typical_p < 1.0):
        # A token's surprise differs from the entropy by as much as its logit does from the mean logit.
        mass, mean = weigh(row, vocabulary, 0.0)
        keep_nearest(row, vocabulary, mean, typical_p * mass, COUNT=False)


@triton.jit(do_not_specialize=range(12))
def sample_kernel(
    out, logits, temperatures, top_ks, top_ps, typical_ps, keys, allowed, stride, key_stride, allowed_stride, vocabulary
):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    if allowed is not None:
        for start in range(0, vocabulary, TOKENS):
            tokens = start + tl.arange(0, TOKENS)
            words = tl.load(allowed + index * allowed_stride + tokens // 32, tokens < vocabulary, -1)
            tl.store(row + tokens, float("-inf"), (words >> tokens % 32 & 1) == 0)
        tl.debug_barrier()
    top, token = find_best(row, vocabulary)
    temperature = tl.load(temperatures + index)
    if temperature > 0.0:
        top_k, top_p, typical_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(typical_ps + index)
        apply_filters(row, vocabulary, top, temperature, top_k, top_p, typical_p)
        top, token = find_best(row, vocabulary, key=keys + index * key_stride)
    tl.store(out + index, token)


@triton.jit(do_not_specialize=range(8))
def score_kernel(logprobs, top_ids, top_logprobs, logits, ids, stride, vocabulary, top_n):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    top, token = find_best(row, vocabulary)
    mass, _ = weigh(row, vocabulary, top)
    log_mass = tl.log(mass)
    tl.store(logprobs + index, tl.load(row + tl.load(ids + index)) - top - log_mass)
    logit = top
    for place in range(top_n):
        if place > 0:
            logit, token = find_best(row, vocabulary, previous=logit, previous_token=token)
        tl.store(top_ids + index * top_n + place, token)
        tl.store(top_logprobs + index * top_n + place, logit - top - log_mass)


def sample(logits: Tensor, choice: SamplingRows) -> Tensor:
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    settings = (tensor.contiguous() for tensor in (choice.temperature, choice.top_k, choice.top_p, choice.typical_p))
    sample_kernel[(rows,)](
        out, logits, *settings, choice.keys, choice.allowed, row_stride(logits), row_stride(choice.keys),
        0 if choice.allowed is None else row_stride(choice.allowed), vocabulary, num_warps=WARPS,
    )  # fmt: skip
    return out


def score(logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocabulary = logits.shape
    top_n = min(top_n, vocabulary)
    results = logits.new_empty(rows), logits.new_empty(rows, top_n, dtype=torch.int32), logits.new_empty(rows, top_n)
    score_kernel[(rows,)](*results, logits, ids.contiguous(), row_stride(logits), vocabulary, top_n, num_warps=WARPS)
    return results
