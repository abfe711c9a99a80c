"""Seeded problems for `Ops.convolve` and `Ops.scan`, which show their state only in the steps that follow."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardline_shard.ops.recurrence import Convolution, Recurrence, StateLayout

if TYPE_CHECKING:
    from shardline_shard.ops.cuda.checks import Inputs

DRAFTS, TAPS = 3, 4
Turn = tuple[int, int, int]
"""A sequence's certain rows, its drafts, and how many of those are accepted."""
STEPS: Sequence[Sequence[Turn]] = (
    ((9, 2, 1), (0, 0, 0), (1, 0, 0)),
    ((1, 3, 3), (2, 0, 0), (1, 3, 0)),
    ((1, 0, 0), (0, 0, 0), (5, 1, 1)),
)


def check_recurrence(inputs: "Inputs", shape: tuple[int, int, int, int], delta: bool) -> list[Tensor]:
    """`shape` is key heads, heads, key width and value width. The memory starts as NaN, and a padding row follows."""
    ops, heads = inputs.ops, shape[1]
    skip = None if delta else inputs.floats(heads)
    rule = Recurrence(*shape, inputs.floats(heads).exp() / 4, inputs.floats(heads) - 2, skip, (0.02, 1.5))
    convolution = Convolution(
        inputs.floats(TAPS, rule.inputs, scale=0.3),
        None if delta else inputs.floats(rule.inputs, scale=0.1),
        silu=delta,
    )
    sizes = [rule.state_size, DRAFTS * (rule.inputs + rule.gates), (TAPS + DRAFTS) * rule.inputs]
    states, scan_rings, rings = ops.allocate_states(4, sum(sizes)).fill_(torch.nan).split(sizes, dim=1)
    computed, settled, results = [0, 0, 0], [0, 0, 0], []
    for turns in STEPS:
        counts = [certain + drafts for certain, drafts, _ in turns]
        certain = [start + turn[0] for start, turn in zip(computed, turns, strict=True)]
        layout = StateLayout(
            row_starts=inputs.indices(list(accumulate(counts, initial=0))),
            lengths=inputs.indices([start + count for start, count in zip(computed, counts, strict=True)]),
            blocks=inputs.indices([3, 0, 2]),
            settled=inputs.indices(settled),
            certain=inputs.indices(certain),
        )
        rows = sum(counts)
        results.append(ops.convolve(inputs.activations(rows + 1, rule.inputs), convolution, layout, rings)[:rows])
        x, gates = inputs.activations(rows + 1, rule.inputs), inputs.activations(rows + 1, rule.gates)
        results.append(ops.scan(x, gates, rule, layout, scan_rings, states)[:rows])
        settled, computed = certain, [stop + turn[2] for stop, turn in zip(certain, turns, strict=True)]
    return results
