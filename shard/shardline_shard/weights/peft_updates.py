"""Reduces an adapter's change of a matrix to a `LoraUpdate`, which needs the base model's matrix.

The arithmetic is in float64 and on whole matrices, so that every rank of any layout gets the same result.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from shardline_shard.ops.interface import Weight
from shardline_shard.ops.reference import dequantize
from shardline_shard.weights.peft import Change, LoraUpdate

ELEMENTS_AT_ONCE = 1 << 21


def needs_base(change: Change) -> bool:
    return bool(change.saved) or change.magnitude is not None


def replaces_weight(change: Change, base: Weight) -> bool:
    """PEFT saves the base model's embedding or head beside any update of it, and then that is usually unchanged."""
    saved = change.saved.get("weight")
    return saved is not None and not all(torch.equal(saved[rows].double(), own) for rows, own in _chunks(base))


def low_rank_update(change: Change, base: Weight) -> LoraUpdate:
    """The update for a layer that keeps `base` as its weight. DoRA becomes a gain, and a saved bias a shift."""
    outputs, inputs = base.shape[::-1] if change.is_embedding else base.shape
    update = change.update or LoraUpdate(torch.zeros(1, inputs), torch.zeros(outputs, 1), 0.0)
    gain = _gain(change, base)
    shift = _shift(change, base, gain)
    return replace(update, gain=gain, shift=shift)


def full_rank_update(change: Change, base: Weight) -> LoraUpdate:
    """The update that turns `base` into any other matrix. Its rank is the smaller of the matrix's dimensions."""
    difference = changed_matrix(change, base) - torch.cat([own.float() for _, own in _chunks(base)])
    outputs, inputs = difference.shape
    shift = _shift(change, base, gain=None)
    if outputs <= inputs:
        return LoraUpdate(difference, torch.eye(outputs), 1.0, shift=shift)
    return LoraUpdate(torch.eye(inputs), difference, 1.0, shift=shift)


def changed_weight(change: Change, base: Weight) -> Weight:
    """The float32 matrix and bias with the change merged in, for a small layer that the adapter gets a copy of."""
    bias = _shift(change, replace(base, bias=None), gain=None)
    if base.bias is not None and "bias" not in change.saved:
        bias = base.bias.float() if bias is None else base.bias.float() + bias
    return Weight(changed_matrix(change, base), bias)


def changed_matrix(change: Change, base: Weight) -> Tensor:
    if "weight" in change.saved:
        base = Weight(change.saved["weight"].flatten(1))
    matrix = torch.cat([own.float() for own in _updated_chunks(change, base)])
    gain = _gain(change, base)
    if gain is None:
        return matrix
    return matrix * (gain if change.is_embedding else gain[:, None])


def _gain(change: Change, base: Weight) -> Tensor | None:
    if change.magnitude is None:
        return None
    if change.is_embedding:  # Its outputs are the columns.
        squares = torch.stack([own.square().sum(dim=0) for own in _updated_chunks(change, base)]).sum(dim=0)
    else:
        squares = torch.cat([own.square().sum(dim=1) for own in _updated_chunks(change, base)])
    return (change.magnitude.double() / squares.sqrt()).float()


def _shift(change: Change, base: Weight, gain: Tensor | None) -> Tensor | None:
    """What to add to outputs that hold the base's bias, times `gain`, so that they hold the adapter's bias."""
    terms = []
    if change.update is not None and change.update.shift is not None:
        terms.append(change.update.shift)
    bias = change.saved.get("bias", base.bias)
    if bias is not None:
        terms.append(bias.float())
    if base.bias is not None:
        terms.append(-base.bias.float() * (1.0 if gain is None else gain))
    return torch.stack(terms).sum(dim=0) if terms else None


def _updated_chunks(change: Change, base: Weight) -> Iterator[Tensor]:
    update = change.update
    if update is None:
        yield from (own for _, own in _chunks(base))
        return
    if change.is_embedding:
        update = update.transposed()
    down = update.down.double()
    for rows, own in _chunks(base):
        yield torch.addmm(own, update.up[rows].double(), down, alpha=update.scale)


def _chunks(weight: Weight) -> Iterator[tuple[slice, Tensor]]:
    """Yield the matrix in float64, a few rows at a time."""
    outputs, inputs = weight.shape
    step = max(ELEMENTS_AT_ONCE // inputs, 1)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        values = dequantize(weight.map(itemgetter(rows))).double()
        if weight.order is not None:
            values = values.new_zeros(len(values), int(weight.order.max()) + 1).index_add_(1, weight.order, values)
        yield rows, values
