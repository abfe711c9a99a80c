"""Problems whose rows are computed in steps of several sizes. Under `--reproducible`, all must give the same bits."""

from dataclasses import replace
from functools import partial

import torch

from shardline_shard.ops.interface import Activation, Heads, Rotation, Scores
from tests.shard.ops import expert_checks
from tests.shard.ops.checks import Inputs


def products(inputs, counts, shape, dtype=None, groups=1):
    matrix = inputs.ops.pack(inputs.weight(*shape, dtype, groups, extras=True))
    x = inputs.activations(max(counts), shape[1])
    return [inputs.ops.linear(x[-count:], matrix) for count in counts]


def experts(inputs, counts, width):
    up, down = (expert_checks.stack(inputs, 2, shape, None, False) for shape in ((128, width), (width, 64)))
    x, weights = inputs.activations(max(counts), width), inputs.floats(max(counts), 2).softmax(dim=1)
    chosen, silu = weights.argsort(dim=1).int(), Activation("silu", gated=True)
    return [inputs.ops.experts(x[-count:], chosen[-count:], weights[-count:], up, down, silu) for count in counts]


def adapters(inputs, counts, width):
    bank, x = expert_checks.bank(inputs, 1, 32, width), inputs.activations(max(counts), width)
    results = [x.new_zeros(count, 32) for count in counts]
    for out in results:
        inputs.ops.add_lora(out, x[-len(out) :], bank, inputs.indices([2] * len(out)))
    return results


def attention(inputs, counts, length, heads, window=None):
    """The last rows of one sequence, as a decode, as drafts, or as a chunk of its prompt."""
    ops = inputs.ops
    blocks = -(-length // ops.block_size)
    layout, positions, slots = inputs.layout([(length, length)], blocks)
    cache = ops.allocate_cache(blocks, heads, ops.dtype)
    qkv = inputs.activations(length, (heads.query + 2 * heads.kv) * heads.width)
    queries = ops.rotate_and_store(qkv, positions, slots, heads, Rotation(), cache)
    scores = Scores(heads.width**-0.5, window=window, sinks=inputs.floats(heads.query))
    layouts = [replace(layout, row_starts=inputs.indices([0, count]), max_rows=count) for count in counts]
    return [ops.attend(queries[-each.max_rows :], heads, scores, each, cache) for each in layouts]


SMALL = {
    "products": partial(products, counts=[1, 20, 70, 130], shape=(24, 400)),
    "quantized products": partial(products, counts=[1, 40, 130], shape=(24, 384), dtype=torch.uint8, groups=3),
    "experts": partial(experts, counts=[1, 20], width=256),
    "adapters": partial(adapters, counts=[1, 70], width=1024),
    "attention": partial(attention, counts=[1, 5, 20], length=520, heads=Heads(2, 1, 16)),
    # The window starts in the last lane but one, and goes on in the first.
    "attention in a window": partial(attention, counts=[1, 17], length=4110, heads=Heads(1, 1, 16), window=300),
}


def rows_that_differ(ops, problem):
    """Every result ends with the same rows."""
    *results, whole = problem(Inputs(ops, seed=0))
    assert whole.isfinite().all()
    return sum(int((result != whole[-len(result) :]).any(dim=1).sum()) for result in results)
