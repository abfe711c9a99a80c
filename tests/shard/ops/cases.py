"""Random inputs for the ops, on the host and in float32, for comparing any back end with the reference."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from shardline_shard.ops.interface import (
    FILTERS,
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
from tests.shard.ops.samples import CODEBOOKS, random_blocks

BLOCKS = ["q4_0", "q5_0", "q4_k", "q5_k", "q6_k", "q8_0", "mxfp4", "nvfp4", *CODEBOOKS]
QUANTIZED = [
    "int8",
    "int8-grouped",
    "int8-zeros",
    "int4",
    "int4-zeros-order",
    "int4-small-groups",
    "fp8",
    "fp8-grouped",
    *BLOCKS,
]


def ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def weight(kind: str, outputs: int, inputs: int) -> Weight:
    """`kind` is "plain" or one of QUANTIZED. Products with unit normal inputs are of the order of 1."""
    bias = torch.randn(outputs).bfloat16().float()
    if kind == "plain":
        return Weight(torch.randn(outputs, inputs) / inputs**0.5, bias)
    if kind in BLOCKS:
        return replace(random_blocks(kind, outputs, inputs), bias=bias)
    groups = 1 if kind in ("int8", "int8-zeros", "fp8") else inputs // (4 if "small" in kind else 32)
    if kind.startswith("int8"):
        values, size, middle = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8), 74, 0
    elif kind.startswith("int4"):
        values, size, middle = torch.randint(0, 256, (outputs, inputs // 2), dtype=torch.uint8), 8, 8
    else:
        values, size, middle = (torch.randn(outputs, inputs) ** 3).to(torch.float8_e4m3fn), 4, 0
    return Weight(
        values,
        bias,
        scales=(torch.rand(outputs, groups) + 0.5) / size / inputs**0.5,
        zeros=torch.randint(-3, 4, (outputs, groups)).float() + middle if "zeros" in kind else None,
        order=torch.randperm(inputs).int() if "order" in kind else None,
    )


def norm(width: int, centered: bool = False) -> Norm:
    return Norm(torch.rand(width) + 0.5, 1e-5, centered, torch.randn(width) if centered else None)


def rotary_table(positions: int, pairs: int) -> Tensor:
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def lora_bank(ranks: Sequence[int], outputs: int, inputs: int, dtype: torch.dtype) -> LoraBank:
    """Rows past an adapter's rank hold NaN. Only the last slot has an affine map."""
    down, up = (torch.randn(len(ranks), max(ranks), width) / width**0.5 for width in (inputs, outputs))
    for slot, rank in enumerate(ranks):
        down[slot, rank:] = up[slot, rank:] = torch.nan
    affine, has_affine = 0.3 * torch.randn(len(ranks), 2, outputs), ints([0] * (len(ranks) - 1) + [1])
    affine[:-1] = torch.nan
    scales = torch.rand(len(ranks)) + 0.5
    return LoraBank(down.to(dtype), up.to(dtype), ints(ranks), scales, affine.to(dtype), has_affine)


def choice(rows: int, temperature: float = 1.0, **filters: float) -> SamplingRows:
    return SamplingRows(
        temperature=torch.full((rows,), float(temperature)),
        filters={
            name: torch.full((rows,), float(value)) for name, value in (dict.fromkeys(FILTERS, 0) | filters).items()
        },
        keys=torch.randint(-(2**31), 2**31, (rows, 2), dtype=torch.int32),
    )


@dataclass(frozen=True)
class Attention:
    """One layer's attention, and every position's `[queries | keys | values]` for some sequences."""

    heads: Heads
    rotation: Rotation
    scores: Scores
    sequences: Sequence[Tensor]

    def run(self, ops: Ops, dtype: torch.dtype, steps: Sequence[Sequence[int]], seed: int = 0) -> list[Tensor]:
        """Advance sequence `s` by `step[s]` rows in each step, and return each sequence's results.

        The blocks are shuffled by `seed`, and start out full of NaN.
        """
        size = ops.block_size
        starts = [0, *accumulate(-(-len(sequence) // size) for sequence in self.sequences)]
        blocks = ints(random.Random(seed).sample(range(starts[-1]), starts[-1]))
        cache = ops.allocate_cache(len(blocks), self.heads, dtype)
        self._poison(ops, cache, len(blocks) * size)
        done, results = [0] * len(self.sequences), [[] for _ in self.sequences]
        for step in steps:
            owners = torch.arange(len(step)).repeat_interleave(ints(step))
            positions = ints([p for start, count in zip(done, step, strict=True) for p in range(start, start + count)])
            slots = blocks[ints(starts)[owners] + positions // size] * size + positions % size
            qkv = torch.cat([rows[start:][:n] for rows, start, n in zip(self.sequences, done, step, strict=True)])
            done = [start + count for start, count in zip(done, step, strict=True)]
            layout = Layout(ints([0, *accumulate(step)]), ints(done), ints(starts[:-1]), blocks, max(step))
            queries = ops.rotate_and_store(qkv, positions, slots, self.heads, self.rotation, cache)
            out = ops.attend(queries, self.heads, self.scores, layout, cache)
            for result, part in zip(results, out.split(list(step)), strict=True):
                result.append(part)
        return [torch.cat(result) for result in results]

    def _poison(self, ops: Ops, cache: object, slots: int) -> None:
        if isinstance(memory := getattr(cache, "memory", None), Tensor):
            memory.fill_(0xFF)  # NaN in every type; the CPU kernels would not store one
            return
        heads, everywhere = Heads(0, self.heads.kv, self.heads.width), ints(range(slots))
        nans = torch.full((slots, 2 * heads.kv * heads.width), torch.nan)
        ops.rotate_and_store(nans, everywhere, everywhere, heads, Rotation(), cache)


BF16_AS_INTEGERS = ("avx2", "avx512_vnni")
ATTENTION = ["llama", "many-queries", "window", "sinks", "all-normed", "capped-normed", "alibi", "distance", "encoder"]


def attention(kind: str, lengths: Sequence[int]) -> Attention:
    longest, norms = max(lengths), [Norm(torch.linspace(0.5, top, 24), 1e-5) for top in (1, 1.5, 2)]
    heads, rotation, scores = {
        "llama": (Heads(6, 2, 64), Rotation(rotary_table(longest, 32)), Scores(0.125)),
        "many-queries": (Heads(7, 1, 80), Rotation(rotary_table(longest, 10)), Scores(0.11)),
        "window": (Heads(2, 1, 32), Rotation(rotary_table(longest, 16)), Scores(0.2, window=37)),
        "sinks": (Heads(4, 2, 16), Rotation(), Scores(0.25, sinks=torch.randn(4) * 3 + 3)),
        "all-normed": (
            Heads(4, 2, 24),
            Rotation(rotary_table(longest, 4), *norms, 1 + torch.rand(longest)),
            Scores(0.2),
        ),
        "capped-normed": (Heads(2, 2, 24), Rotation(None, norm(24), norm(24)), Scores(0.3, soft_cap=2.0)),
        "alibi": (Heads(3, 3, 8), Rotation(), Scores(0.3, alibi=torch.rand(3))),
        "distance": (Heads(2, 2, 16), Rotation(), Scores(0.25, distance_bias=torch.randn(2, 41))),
        "encoder": (Heads(2, 2, 16), Rotation(), Scores(0.25, causal=False, distance_bias=torch.randn(2, 41))),
    }[kind]
    width = (heads.query + 2 * heads.kv) * heads.width
    return Attention(heads, rotation, scores, [torch.randn(length, width) for length in lengths])
