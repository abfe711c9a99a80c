"""Seeded random problems for each kernel, and their comparison with the reference.

A check runs ops on the same inputs whatever the back end, and returns the results that should agree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from shardline_shard.ops.cuda.tiles import ceil_div
from shardline_shard.ops.interface import (
    FILTERS,
    Activation,
    Adjustments,
    Heads,
    Layout,
    LoraBank,
    Norm,
    Ops,
    Rotation,
    SamplingRows,
    Scores,
    Weight,
)
from shardline_shard.ops.reference import ReferenceOps
from tests.shard.ops.samples import random_blocks

# Results are of the order of 1. These allow for a few roundings; a wrong index or mask is far outside them.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


class Inputs:
    """Makes tensors for a back end, with contents that depend on the seed alone."""

    def __init__(self, ops: Ops, seed: int) -> None:
        self.ops = ops
        self.generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.ops.device)

    def activations(self, rows: int, width: int) -> Tensor:
        """A slice of the columns of a wider tensor."""
        return self.floats(rows, width + 16).to(self.ops.activation_dtype)[:, 16:]

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).int().to(self.ops.device)

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.ops.device)

    def norm(self, width: int, centered: bool = False) -> Norm:
        return Norm(1 + self.floats(width, scale=0.2), 1e-5, centered, self.floats(width) if centered else None)

    def weight(self, outputs: int, inputs: int, dtype: torch.dtype | None, groups: int, extras: bool) -> Weight:
        """A matrix that keeps the size of its input. `extras` adds a bias, zeros and an order."""
        values, scales, zeros = self.floats(outputs, inputs), None, None
        if dtype is None:
            values = values / math.sqrt(inputs)
        else:
            if dtype == torch.uint8:
                values, spread = self.integers(0, 256, outputs, inputs // 2), 8
            elif dtype == torch.int8:
                values, spread = self.integers(-128, 128, outputs, inputs), 74
            else:
                values, spread = values * 30, 30
            values = values.cpu().to(dtype)
            scales = (1 + self.floats(outputs, groups, scale=0.2)) / (spread * math.sqrt(inputs))
            zeros = self.integers(0, 16, outputs, groups).float() if extras else None
        if not extras:
            return Weight(values, scales=scales)
        return Weight(
            values, self.floats(outputs), scales, zeros, torch.randperm(inputs, generator=self.generator).int()
        )

    def layout(self, shapes: Sequence[tuple[int, int]], blocks: int) -> tuple[Layout, Tensor, Tensor]:
        """Scatter sequences of `(rows, length)` over the cache. Also return every key's position and slot."""
        size = self.ops.block_size
        table = torch.randperm(blocks, generator=self.generator).tolist()
        starts = [0, *accumulate(ceil_div(length, size) for _, length in shapes)]
        places = [(start, p) for start, (_, length) in zip(starts, shapes, strict=False) for p in range(length)]
        layout = Layout(
            row_starts=self.indices([0, *accumulate(rows for rows, _ in shapes)]),
            lengths=self.indices([length for _, length in shapes]),
            block_starts=self.indices(starts[:-1]),
            blocks=self.indices(table),
            max_rows=max(rows for rows, _ in shapes),
        )
        slots = [table[start + p // size] * size + p % size for start, p in places]
        return layout, self.indices([p for _, p in places]), self.indices(slots)


Check = Callable[[Inputs], Sequence[Tensor]]


def check_norm(inputs: Inputs, width: int, centered: bool) -> list[Tensor]:
    x, residual, norm = inputs.activations(3, width), inputs.activations(3, width), inputs.norm(width, centered)
    return [inputs.ops.norm(x, norm), *inputs.ops.add_norm(x, residual, norm)]


def check_activation(inputs: Inputs, width: int, activation: Activation) -> list[Tensor]:
    return [inputs.ops.activate(inputs.activations(3, width), activation)]


def check_gate(inputs: Inputs, width: int) -> list[Tensor]:
    x, gate = inputs.activations(3, width), inputs.activations(3, width)
    return [inputs.ops.gate(x, gate, "sigmoid"), inputs.ops.gate(x, gate[:1].expand(3, -1), None)]


def check_matrix(
    inputs: Inputs,
    rows: Sequence[int],
    shape: tuple[int, int],
    dtype: torch.dtype | None = None,
    groups: int = 1,
    extras: bool = False,
) -> list[Tensor]:
    """Multiply each number of rows by a matrix, and look up some of its rows and some that it lacks."""
    ops, (outputs, width) = inputs.ops, shape
    matrix = ops.pack(inputs.weight(outputs, width, dtype, groups, extras))
    ids = inputs.indices([outputs - 1, -1, 0, outputs])
    embedded = ops.embed(ids, matrix, math.sqrt(width), inputs.activations(4, width) if extras else None)
    return [embedded, *(ops.linear(inputs.activations(count, width), matrix) for count in rows)]


def check_rounded_rows(inputs: Inputs, rows: int, shape: tuple[int, int]) -> list[Tensor]:
    """Multiply fp8 weights by rows that lose nothing if they are rounded to fp8 too, each at a scale of its own."""
    ops, fp8 = inputs.ops, torch.float8_e4m3fn
    largest = torch.finfo(fp8).max
    x = inputs.floats(rows, shape[1], scale=100).clamp(-largest, largest).cpu().to(fp8).float().to(ops.device)
    x[:, 0] = largest
    x /= 2 ** inputs.integers(6, 10, rows, 1)
    return [ops.linear(x.to(ops.activation_dtype), ops.pack(inputs.weight(*shape, fp8, 1, extras=False)))]


def check_blocks(inputs: Inputs, rows: Sequence[int], shape: tuple[int, int], kinds: Sequence[str]) -> list[Tensor]:
    """The same for matrices in block formats, side by side."""
    ops, (outputs, width) = inputs.ops, shape
    matrices = [ops.pack(random_blocks(kind, outputs, width, inputs.generator)) for kind in kinds]
    embedded = [ops.embed(inputs.indices([outputs - 1, -1, 0]), matrix, math.sqrt(width)) for matrix in matrices]
    return [*embedded, *(ops.linear(inputs.activations(count, width), matrices) for count in rows)]


def check_lora(inputs: Inputs, slots: Sequence[int], ranks: Sequence[int], shape: tuple[int, int]) -> list[Tensor]:
    ops, (outputs, width), most = inputs.ops, shape, max(ranks)
    down = inputs.floats(len(ranks), most, width, scale=width**-0.5).to(ops.dtype)
    up = inputs.floats(len(ranks), most, outputs, scale=most**-0.5).to(ops.dtype)
    for slot, rank in enumerate(ranks):
        down[slot, rank:] = up[slot, rank:] = torch.nan
    affine = inputs.floats(len(ranks), 2, outputs, scale=0.3).to(ops.dtype)
    affine[:-1] = torch.nan
    has_affine = inputs.indices([0] * (len(ranks) - 1) + [1])
    bank = LoraBank(down, up, inputs.indices(ranks), 1 + inputs.floats(len(ranks), scale=0.3), affine, has_affine)
    out = inputs.activations(len(slots), outputs + 16)
    ops.add_lora(out[:, :outputs], inputs.activations(len(slots), width), bank, inputs.indices(slots))
    return [out]


def check_attention(
    inputs: Inputs,
    shapes: Sequence[tuple[int, int]],
    heads: Heads,
    cache_dtype: torch.dtype | None = None,
    turning: int = 0,
    centered: bool | None = None,
    causal: bool = True,
    window: int | None = None,
    soft_cap: float | None = None,
    alibi: bool = False,
    reach: int = 0,
    sinks: bool = False,
    extras: bool = False,
    cache_scales: tuple[float, float] | None = None,
) -> list[Tensor]:
    """Store sequences of `(rows, length)` in a cache full of NaN, and attend to them, with two rows of padding.

    `turning` columns are rotated, after a norm unless `centered` is None. `extras` norms the values, scales the
    queries by position, and also rotates queries without any keys.
    """
    ops = inputs.ops
    blocks = sum(ceil_div(length, ops.block_size) for _, length in shapes) + 1
    layout, positions, slots = inputs.layout(shapes, blocks)
    cache = ops.allocate_cache(blocks, heads, cache_dtype or ops.activation_dtype)
    for stored in (cache.keys, cache.values):
        stored.view(torch.uint8).fill_(0xFF)
    angles = inputs.floats(max(length for _, length in shapes), turning // 2, scale=3)
    table = query_norm = key_norm = None
    if centered is not None:
        query_norm = inputs.norm(heads.width, centered)
        key_norm = inputs.norm(heads.width, centered)
    if turning:
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
    scales = None if cache_scales is None else torch.tensor(cache_scales, device=ops.device)
    rotation = Rotation(table, query_norm, key_norm, cache_scales=scales)
    qkv = inputs.activations(len(slots), (heads.query + 2 * heads.kv) * heads.width)
    alone = []
    if extras:
        rotation = replace(rotation, value_norm=inputs.norm(heads.width), query_scales=1 + inputs.floats(len(angles)))
        queries = inputs.activations(len(slots), heads.query * heads.width)
        alone.append(ops.rotate_and_store(queries, positions, slots, replace(heads, kv=0), rotation, cache))
    rotated = ops.rotate_and_store(qkv, positions, slots, heads, rotation, cache)

    scores = Scores(heads.width**-0.5, causal, window, soft_cap, cache_scales=scales)
    if alibi:
        scores = replace(scores, alibi=inputs.floats(heads.query, scale=0.1).abs())
    if reach:
        scores = replace(scores, distance_bias=inputs.floats(heads.query, 2 * reach + 1))
    if sinks:
        scores = replace(scores, sinks=2 + inputs.floats(heads.query))
    rows = sum(rows for rows, _ in shapes)
    queries = inputs.activations(rows + 2, heads.query * heads.width)
    return [*alone, rotated, ops.attend(queries, heads, scores, layout, cache)[:rows]]


def check_adjusting(inputs: Inputs, vocabulary: int) -> list[Tensor]:
    """Rows with no adjustment, with each penalty or bias alone, and with all together."""
    device = inputs.ops.device
    vectors = [[-1, 0, -1, -1, 1], [-1, -1, 1, -1, 1], [-1, -1, -1, 2, 0], [1, 1, 1, 1, 7]]
    seen, counts, biases, divisors = torch.tensor(vectors, dtype=torch.int32, device=device)
    drafts = [[3, -1], [-1, -1], [5, 5], [4, -1], [vocabulary - 1, 0]]
    repetition, frequency, presence = inputs.floats(3, 5).float()
    adjustments = Adjustments(
        table=inputs.integers(-3, 3, 3, vocabulary).clamp(min=0).float(),
        drafts=torch.tensor(drafts, dtype=torch.int32, device=device),
        seen=seen,
        repetition=repetition.abs() + 0.5,
        counts=counts,
        frequency=frequency,
        divisors=divisors,
        presence=presence,
        biases=biases,
    )
    logits = inputs.floats(5, vocabulary).float()
    inputs.ops.adjust(logits, adjustments)
    return [logits]


def check_sampling(inputs: Inputs, vocabulary: int, masked: bool) -> list[Tensor]:
    """Sample with each filter alone and all together, then score what is left."""
    alone = {"top_k": 40, "top_p": 0.8, "min_p": 0.03, "typical_p": 0.4}
    together = {"top_k": 90, "top_p": 0.9, "min_p": 0.001, "typical_p": 0.7}
    settings = [alone, {"top_p": 1.0, "typical_p": 1.0}, *({name: value} for name, value in alone.items()), together]
    temperature = torch.tensor([0, 1, *[0.8] * len(alone), 1.3], device=inputs.ops.device)
    filters = {name: temperature.new_tensor([row.get(name, 0) for row in settings]) for name in FILTERS}
    rows = len(settings)
    keys = inputs.integers(-(2**31), 2**31, rows, 2)
    allowed = inputs.integers(-(2**31), 2**31, rows, ceil_div(vocabulary, 32)) if masked else None
    # Coarse logits make ties, and keep each filter's edge clear of rounding.
    logits = (inputs.floats(rows, vocabulary, scale=12).round() / 4).float()
    tokens = inputs.ops.sample(logits, SamplingRows(temperature, filters, keys, allowed))
    logprobs, top_ids, top_logprobs = inputs.ops.score(logits, tokens, 4)
    return [tokens, logits.log_softmax(dim=1), logprobs, top_ids * top_logprobs.isfinite(), top_logprobs]


def compare(ops: Ops, check: Check, seed: int = 0) -> None:
    """Raise AssertionError unless `ops` agrees with the reference, which runs on the CPU."""
    expected = check(Inputs(ReferenceOps(torch.device("cpu"), ops.dtype), seed))
    for result, wanted in zip(check(Inputs(ops, seed)), expected, strict=True):
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        torch.testing.assert_close(result.cpu(), wanted, rtol=tolerance, atol=tolerance)
