"""Seeded problems for `Ops.convolve` and `Ops.scan`, which show their state only in the steps that follow."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardline_shard.ops.recurrence import Convolution, Recurrence, StateLayout

if TYPE_CHECKING:
    from tests.shard.ops.checks import Inputs

DRAFTS, TAPS = 3, 4


class StepRows(NamedTuple):
    """What one sequence runs in one step."""

    certain: int
    drafts: int
    accepted: int


STEPS = (
    (StepRows(9, 2, 1), StepRows(0, 0, 0), StepRows(1, 0, 0)),
    (StepRows(1, 3, 3), StepRows(2, 0, 0), StepRows(1, 3, 0)),
    (StepRows(1, 0, 0), StepRows(0, 0, 0), StepRows(5, 1, 1)),
)


def check_recurrence(
    inputs: "Inputs",
    shape: tuple[int, int, int, int],
    delta: bool,
    given_decays: int = 0,
    steps: Sequence[Sequence[StepRows]] = STEPS,
) -> list[Tensor]:
    """`shape` is key heads, heads, key width and value width. The memory starts as NaN, and a padding row follows."""
    ops, heads = inputs.ops, shape[1]
    skip = None if delta else inputs.floats(heads)
    rule = Recurrence(*shape, inputs.floats(heads).exp() / 4, inputs.floats(heads) - 2, skip, (0.02, 1.5))
    if given_decays:
        rule = Recurrence(*shape, rates=None, step_bias=None, skip=None, given_decays=given_decays)
    convolution = Convolution(
        inputs.floats(TAPS, rule.inputs, scale=0.3),
        None if delta else inputs.floats(rule.inputs, scale=0.1),
        silu=delta,
    )
    sizes = [rule.state_size, DRAFTS * (rule.inputs + rule.gates), (TAPS + DRAFTS) * rule.inputs]
    states, scan_rings, rings = ops.allocate_states(4, sum(sizes)).fill_(torch.nan).split(sizes, dim=1)
    sequences = len(steps[0])
    computed, settled, results = [0] * sequences, [0] * sequences, []
    for step in steps:
        counts = [each.certain + each.drafts for each in step]
        certain = [start + each.certain for start, each in zip(computed, step, strict=True)]
        layout = StateLayout(
            row_starts=inputs.indices(list(accumulate(counts, initial=0))),
            lengths=inputs.indices([start + count for start, count in zip(computed, counts, strict=True)]),
            blocks=inputs.indices([3, 0, 2][:sequences]),
            settled=inputs.indices(settled),
            certain=inputs.indices(certain),
        )
        rows = sum(counts)
        results.append(ops.convolve(inputs.activations(rows + 1, rule.inputs), convolution, layout, rings)[:rows])
        x, gates = inputs.activations(rows + 1, rule.inputs), inputs.activations(rows + 1, rule.gates)
        if given_decays:  # Decays are below 1, and strengths below 2.
            gates = torch.cat([-gates[:, :-heads].abs() / 4, 2 * gates[:, -heads:].sigmoid()], dim=1)
        results.append(ops.scan(x, gates, rule, layout, scan_rings, states)[:rows])
        settled = certain
        computed = [stop + each.accepted for stop, each in zip(certain, step, strict=True)]
    return results
