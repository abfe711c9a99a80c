"""A mixture of experts."""

from dataclasses import dataclass

from torch import Tensor

from shardline_shard.layers.linear import FeedForward, Linear
from shardline_shard.ops.interface import ExpertLora, Routing
from shardline_shard.parallel import Group


@dataclass(frozen=True, slots=True)
class Experts:
    """Each rank holds a slice of every expert, so the load is even whatever the routing."""

    up: Linear
    down: Linear

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, adapters: Tensor | None) -> Tensor:
        """Return this rank's part of the sum. `chosen` and `weights` are as from `Ops.route`."""
        up, down = self.up, self.down
        assert up.activation is not None
        lora = None
        if adapters is not None and up.lora:
            lora = ExpertLora([bank for _, bank in up.lora], down.lora[0][1], adapters)
        return up.ops.experts(x, chosen, weights, up.weight, down.weight, up.activation, lora)


@dataclass(frozen=True, slots=True)
class Mixture:
    group: Group
    router: Linear
    routing: Routing
    experts: Experts
    shared: FeedForward | None = None
    """An expert that every row goes through. It returns this rank's part of the sum."""
    shared_gate: Linear | None = None
    """The logit of the shared expert's weight."""
    latent: tuple[Linear, Linear] | None = None
    """Into the experts' own width, and back."""

    def __call__(self, x: Tensor, adapters: Tensor | None, routed_by: Tensor | None = None) -> Tensor:
        """The router reads `routed_by`, if that is not `x`."""
        ops = self.router.ops
        chosen, weights = ops.route(self.router(x if routed_by is None else routed_by, adapters), self.routing)
        if self.latent is None:
            out = self.experts(x, chosen, weights, adapters)
        else:
            narrow, widen = self.latent
            out = widen(self.experts(narrow(x, adapters), chosen, weights, adapters), adapters)
        if self.shared is not None:
            gate = None if self.shared_gate is None else self.shared_gate(x, adapters)
            out = ops.add(out, self.shared(x, adapters), gate)
        return self.group.all_reduce(out)
