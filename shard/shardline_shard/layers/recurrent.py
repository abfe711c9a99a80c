"""Mixers that keep a state of fixed size, not keys and values: short convolution, gated delta net and Mamba-2."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_shard.layers.batch import Batch, Outputs
from shardline_shard.layers.cache import CacheKind, CacheSpec, LayerCache
from shardline_shard.layers.linear import Linear, OutputProjection
from shardline_shard.ops.interface import GateFunction, Norm, Ops
from shardline_shard.ops.recurrence import Convolution, Recurrence


class RecurrentState(CacheSpec):
    """One row of float32 for each sequence: `[recurrent state | scan ring | convolution ring]`.

    The rings buffer recent inputs, so that rejected drafts can be undone.
    """

    kind = CacheKind.STATE

    def __init__(self, convolution: Convolution | None, rule: Recurrence | None, max_drafts: int) -> None:
        self.max_drafts = max_drafts
        state, scan_ring, convolution_ring = 0, 0, 0
        if convolution is not None:
            taps, channels = convolution.taps.shape
            convolution_ring = (taps + max_drafts) * channels
        if rule is not None:
            state = rule.state_size
            scan_ring = max(max_drafts, 1) * (rule.inputs + rule.gates)
        self._sizes = [state, scan_ring, convolution_ring]
        self._width = sum(self._sizes) + -sum(self._sizes) % 16  # padded to whole cache lines

    @property
    def shape(self) -> Hashable:
        return tuple(self._sizes)

    def block_bytes(self, ops: Ops, dtype: torch.dtype) -> int:
        return 4 * self._width

    def allocate(self, ops: Ops, blocks: int, dtype: torch.dtype) -> Tensor:
        return ops.allocate_states(blocks, self._width)[:, : sum(self._sizes)]

    def split(self, cache: LayerCache) -> list[Tensor]:
        return list(cache.memory.split(self._sizes, dim=1))


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    """LFM2's mixer: a short convolution between an input gate and an output gate."""

    ops: Ops
    projection: Linear
    """To `[input gates | output gates | inputs]`."""
    convolution: Convolution
    out: OutputProjection
    cache_spec: RecurrentState

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        assert batch.states is not None
        ops = self.ops
        _, _, rings = self.cache_spec.split(cache)
        before, after, inputs = self.projection(x, batch.adapters).chunk(3, dim=1)
        mixed = ops.convolve(ops.gate(inputs, before, None), self.convolution, batch.states, rings)
        return _project(self.out, ops.gate(mixed, after, None), batch, outputs)


@dataclass(frozen=True, slots=True)
class Recurrent:
    """Project, convolve, scan, then norm and gate: a gated delta net, or Mamba-2, as `rule` says."""

    ops: Ops
    projection: Linear
    """To `[queries | keys | values | output gates]`."""
    gates: Linear
    """The recurrence's gates. A separate matrix, because checkpoints that quantize `projection` leave it in floats."""
    convolution: Convolution
    rule: Recurrence
    norm: Norm
    """A group norm: applied to each run of `len(norm.weight)` columns."""
    gain: Tensor | None
    """Mamba-2 gates before the norm, and then scales each column by this, `[1, columns]`. A delta net gates after."""
    columns: slice
    """The columns that this rank gives to `out`. Ranks that split one norm group each compute the whole group."""
    out: OutputProjection
    cache_spec: RecurrentState
    gate_function: GateFunction = "silu"
    """Of a delta net's output gate."""

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, outputs: Outputs | None) -> Tensor:
        assert batch.states is not None
        ops = self.ops
        states, scan_rings, rings = self.cache_spec.split(cache)
        projected = self.projection(x, batch.adapters)
        inputs, gate = projected[:, : self.rule.inputs], projected[:, self.rule.inputs :]
        inputs = ops.convolve(inputs, self.convolution, batch.states, rings)
        mixed = ops.scan(inputs, self.gates(x, batch.adapters), self.rule, batch.states, scan_rings, states)
        if self.gain is None:
            mixed = ops.gate(self._normed(mixed), gate, self.gate_function)
        else:
            mixed = ops.gate(self._normed(ops.gate(mixed, gate, "silu")), self.gain.expand(len(x), -1), None)
        return _project(self.out, mixed[:, self.columns], batch, outputs)

    def _normed(self, mixed: Tensor) -> Tensor:
        return self.ops.norm(mixed.view(-1, len(self.norm.weight)), self.norm).view(mixed.shape)


def _project(out: OutputProjection, mixed: Tensor, batch: Batch, outputs: Outputs | None) -> Tensor:
    if outputs is not None:
        mixed = outputs.select(mixed)
    if len(mixed) == 0:
        return mixed
    return out(mixed, batch.adapters_of(outputs))
