"""The arguments of `Ops.convolve` and `Ops.scan`, and both in plain torch.

A recurrent state cannot be rolled back after a rejected draft. So it takes in only rows that are certain, and the
inputs of the last few rows are kept in a ring buffer, by position. The next step first replays the accepted drafts.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

VALUE_GRANULE = 32
"""A head's state has room for its values rounded up to this many, so that a back end can lay it out in tiles."""
NORM_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class StateLayout:
    """Which rows belong to which sequence, as in a `Layout`, and how far its state goes. Tensors are int32."""

    row_starts: Tensor
    lengths: Tensor
    blocks: Tensor
    """`[sequences]`: each one's row in the rings and the states."""
    settled: Tensor
    """`[sequences]`: how many tokens the state includes. With 0 its memory may hold anything."""
    certain: Tensor
    """`[sequences]`: how many it will include after this step. Later rows are drafts."""
    max_rows: int | None = None
    """An upper bound on the rows of one sequence, if one is known."""


@dataclass(frozen=True, slots=True)
class Convolution:
    """Each channel is a weighted sum of its own last few inputs, with zeros before the sequence's start."""

    taps: Tensor
    """float32 `[taps, channels]`; the last is the weight of the row itself."""
    bias: Tensor | None
    silu: bool


@dataclass(frozen=True, slots=True)
class Recurrence:
    """A matrix `S` of `[key_width, value_width]` for each head. Head `h` has key head `h // (heads // key_heads)`.

    At each row, `step = clamp(softplus(gate + step_bias))` and `S *= exp(-rate * step)`. Then:

    - Mamba-2 adds `outer(key, step * value)`, and outputs `query @ S + skip * value`.
    - The gated delta rule scales keys to length 1 and queries to `key_width ** -0.5`, adds
      `outer(key, sigmoid(second gate) * (value - key @ S))`, and outputs `query @ S`.
    """

    key_heads: int
    heads: int
    key_width: int
    value_width: int
    rates: Tensor | None
    """float32 `[heads]`, as are the next two."""
    step_bias: Tensor | None
    skip: Tensor | None
    """None selects the delta rule."""
    step_limits: tuple[float, float] = (0.0, torch.inf)
    given_decays: int = 0
    """For a delta rule whose gates the caller has activated, with no `rates` and `step_bias`: 1, or `key_width` if each
    row of `S` decays by itself. A head then has this many first gates, which are the logarithms of its decays. Its
    second gate is used without the sigmoid."""

    @property
    def inputs(self) -> int:
        """The columns of `[queries | keys | values]`."""
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width

    @property
    def gates(self) -> int:
        """The columns of all first gates, then all second ones."""
        if self.skip is None:
            return (max(self.given_decays, 1) + 1) * self.heads
        return self.heads

    @property
    def state_size(self) -> int:
        return self.heads * self.key_width * (self.value_width + -self.value_width % VALUE_GRANULE)


def _sequences(layout: StateLayout) -> Iterator[tuple[int, slice, int, int]]:
    """Yield the index, rows, first position and block of each sequence that has rows."""
    starts = layout.row_starts.tolist()
    for index, (length, block) in enumerate(zip(layout.lengths.tolist(), layout.blocks.tolist(), strict=True)):
        count = starts[index + 1] - starts[index]
        if count:
            yield index, slice(starts[index], starts[index + 1]), length - count, block


def _with_earlier(rows: Tensor, start: int, first: int, ring: Tensor) -> Tensor:
    """Return the inputs from position `first` on, of which `rows` begin at `start`, and keep the last in the ring."""
    ring = ring.unflatten(0, (-1, rows.shape[1]))
    earlier = [ring[at % len(ring)] if at >= 0 else torch.zeros_like(ring[0]) for at in range(first, start)]
    inputs = torch.stack([*earlier, *rows.float()])
    for index in range(max(len(rows) - len(ring), 0), len(rows)):
        ring[(start + index) % len(ring)] = rows[index]
    return inputs


def convolve(x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
    out, taps = torch.zeros_like(x), convolution.taps
    for _, rows, start, block in _sequences(layout):
        inputs = _with_earlier(x[rows], start, start - len(taps) + 1, rings[block])
        sums = (inputs.unfold(0, len(taps), 1) * taps.T).sum(dim=2)
        if convolution.bias is not None:
            sums += convolution.bias
        if convolution.silu:
            sums = functional.silu(sums)
        out[rows] = sums.to(x.dtype)
    return out


def scan(x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor) -> Tensor:
    out = x.new_zeros(len(x), rule.heads * rule.value_width)
    for index, rows, start, block in _sequences(layout):
        settled, certain = int(layout.settled[index]), int(layout.certain[index])
        stored = states[block].view(rule.heads, rule.key_width, -1)[:, :, : rule.value_width]
        state = stored.clone() if settled else torch.zeros_like(stored)
        inputs = _with_earlier(torch.cat([x[rows], gates[rows]], dim=1), start, settled, rings[block])
        for position, row in enumerate(inputs, settled):
            output = _advance(state, row, rule)
            if position >= start:
                out[rows.start + position - start] = output.flatten()
            if position + 1 == certain:
                stored.copy_(state)
    return out


def _activate_gates(gates: Tensor, rule: Recurrence) -> tuple[Tensor, Tensor]:
    """Return the decays, `[heads, 1 or key_width]`, and the factors of what is added to the state, `[heads]`."""
    if rule.given_decays:
        return gates[: -rule.heads].view(rule.heads, -1).exp(), gates[-rule.heads :]
    assert rule.rates is not None and rule.step_bias is not None
    step = functional.softplus(gates[: rule.heads] + rule.step_bias).clamp(*rule.step_limits)
    decays = torch.exp(-rule.rates * step)[:, None]
    if rule.skip is not None:
        return decays, step
    return decays, gates[rule.heads :].sigmoid()


def _advance(state: Tensor, row: Tensor, rule: Recurrence) -> Tensor:
    """Take one row of inputs and gates into the state of all heads, and return their outputs."""
    keys_size = rule.key_heads * rule.key_width
    query, key, value, gates = row.split([keys_size, keys_size, rule.heads * rule.value_width, rule.gates])
    query, key = (
        each.view(rule.key_heads, -1).repeat_interleave(rule.heads // rule.key_heads, 0) for each in (query, key)
    )
    value = value.view(rule.heads, -1)
    decays, strengths = _activate_gates(gates, rule)
    state *= decays[:, :, None]
    if rule.skip is not None:
        state += key[:, :, None] * (strengths[:, None] * value)[:, None]
        return torch.einsum("hk,hkv->hv", query, state).add(rule.skip[:, None] * value)
    query, key = (each * torch.rsqrt(each.square().sum(1, keepdim=True) + NORM_EPSILON) for each in (query, key))
    error = value - torch.einsum("hk,hkv->hv", key, state)
    state += key[:, :, None] * (strengths[:, None] * error)[:, None]
    return torch.einsum("hk,hkv->hv", query * rule.key_width**-0.5, state)
