# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""Sampling and scoring. A program takes one row, and passes over it as often as that row's settings need.

Nothing is sorted. Each filter keeps the tokens whose logit is within some distance of a centre, and that distance
is found by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shard.ops.cuda.tiles import ceil_div, row_stride
from shardline_shard.ops.interface import FILTERS, LARGEST_LOGIT, Adjustments, SamplingRows

TOKENS = tl.constexpr(8192)
WARPS = 16
ADJUSTED_TOKENS = tl.constexpr(1024)
LARGEST = tl.constexpr(LARGEST_LOGIT)
INFINITY_BITS = tl.constexpr(0x7F800000)
SMALLEST_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def mix(bits):
    bits = (bits ^ bits >> 16) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x846CA68B
    return bits ^ bits >> 16


@triton.jit
def gumbel(tokens, key):
    """The noise of `reference_sampling.gumbel`, for the two words at `key`."""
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
def remove_beyond(row, vocabulary, centre, distance):
    for start in range(0, vocabulary, TOKENS):
        tokens, x = load_logits(row, start, vocabulary)
        far = tl.abs(x - centre) > distance  # a NaN stays, for `score` to report
        tl.store(row + tokens, float("-inf"), far & (tokens < vocabulary))
    tl.debug_barrier()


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
    remove_beyond(row, vocabulary, centre, high.to(tl.float32, bitcast=True))


@triton.jit
def apply_filters(row, vocabulary, top, temperature, top_k, top_p, min_p, typical_p):
    """`reference_sampling.apply_filters`, in place. Barriers follow the stores, since other threads may load them."""
    for start in range(0, vocabulary, TOKENS):
        tokens, x = load_logits(row, start, vocabulary)
        tl.store(row + tokens, tl.div_rn(x - top, tl.maximum(temperature, SMALLEST_NORMAL)), tokens < vocabulary)
    tl.debug_barrier()
    if (top_k > 0.0) & (top_k < vocabulary):
        keep_nearest(row, vocabulary, 0.0, top_k, COUNT=True)
    if (top_p > 0.0) & (top_p < 1.0):
        mass, mean = weigh(row, vocabulary, 0.0)
        keep_nearest(row, vocabulary, 0.0, top_p * mass, COUNT=False)
    if min_p > 0.0:
        remove_beyond(row, vocabulary, 0.0, -tl.log(min_p))
    if (typical_p > 0.0) & (typical_p < 1.0):
        # A token's surprise differs from the entropy by as much as its logit does from the mean logit.
        mass, mean = weigh(row, vocabulary, 0.0)
        keep_nearest(row, vocabulary, mean, typical_p * mass, COUNT=False)


@triton.jit
def change(x, amounts, changed):
    """Take `changed`, within bounds, where `amounts` is not 0. Comparisons leave a NaN as it is."""
    changed = tl.where(changed > LARGEST, LARGEST, tl.where(changed < -LARGEST, -LARGEST, changed))
    return tl.where(amounts != 0.0, changed, x)


@triton.jit(do_not_specialize=range(13))
def adjust_kernel(
    logits, table, drafts, seen, repetition, counts, frequency, divisors, presence, biases, stride, most_drafts,
    vocabulary,
):  # fmt: skip
    """Unlike the others, a program takes a part of a row."""
    index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * ADJUSTED_TOKENS + tl.arange(0, ADJUSTED_TOKENS)
    inside = tokens < vocabulary
    x = tl.load(logits + index * stride + tokens, inside, 0.0)
    drafted = tl.full((ADJUSTED_TOKENS,), 0.0, tl.float32)
    for draft in range(most_drafts):
        drafted += tl.where(tokens == tl.load(drafts + index * most_drafts + draft), 1.0, 0.0)
    vector = tl.load(seen + index).to(tl.int64)
    if vector >= 0:
        times = tl.load(table + vector * vocabulary + tokens, inside, 0.0) + drafted
        penalty = tl.load(repetition + index)
        x = change(x, times, tl.where(x < 0.0, x * penalty, tl.div_rn(x, penalty)))
    vector = tl.load(counts + index).to(tl.int64)
    if vector >= 0:
        times = tl.load(table + vector * vocabulary + tokens, inside, 0.0) + drafted
        share = times.to(tl.float64) / tl.load(divisors + index).to(tl.float64)
        loss = tl.load(frequency + index).to(tl.float64) * share + tl.load(presence + index).to(tl.float64)
        x = change(x, times, x - loss.to(tl.float32))
    vector = tl.load(biases + index).to(tl.int64)
    if vector >= 0:
        bias = tl.load(table + vector * vocabulary + tokens, inside, 0.0)
        x = change(x, bias, x + bias)
    tl.store(logits + index * stride + tokens, x, inside)


@triton.jit(do_not_specialize=range(13))
def sample_kernel(
    out, logits, temperatures, top_ks, top_ps, min_ps, typical_ps, keys, allowed, stride, key_stride, allowed_stride,
    vocabulary,
):  # fmt: skip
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
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        min_p, typical_p = tl.load(min_ps + index), tl.load(typical_ps + index)
        apply_filters(row, vocabulary, top, temperature, top_k, top_p, min_p, typical_p)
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


def adjust(logits: Tensor, edits: Adjustments) -> None:
    rows, vocabulary = logits.shape
    adjust_kernel[(rows, ceil_div(vocabulary, ADJUSTED_TOKENS.value))](
        logits, edits.table, edits.drafts, edits.seen, edits.repetition, edits.counts, edits.frequency, edits.divisors,
        edits.presence, edits.biases, row_stride(logits), edits.drafts.shape[1], vocabulary,
    )  # fmt: skip


def sample(logits: Tensor, choice: SamplingRows) -> Tensor:
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    settings = (tensor.contiguous() for tensor in (choice.temperature, *(choice.filters[name] for name in FILTERS)))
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
