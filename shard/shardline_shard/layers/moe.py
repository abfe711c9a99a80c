"""A mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from shardline_shard.layers.linear import Linear, Mlp, OutputProjection
from shardline_shard.ops.interface import ExpertLora, ExpertSplit, Routing


@dataclass(frozen=True, slots=True)
class Experts:
    """Each rank holds a slice of every expert, so the load is even whatever the routing, or else whole experts."""

    up: Linear
    down: OutputProjection
    split: ExpertSplit | None = None
    """Set if each rank holds whole experts."""

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor, adapters: Tensor | None) -> Tensor:
        """Return this rank's part, for `down.combine`. `chosen` and `weights` are as from `Ops.route`."""
        up, down = self.up, self.down.linear
        assert up.activation is not None
        lora = None
        if adapters is not None and up.lora:
            lora = ExpertLora([bank for _, bank in up.lora], down.lora[0][1], adapters)
        gather = self.down.gather_inputs
        return up.ops.experts(x, chosen, weights, up.weight, down.weight, up.activation, lora, gather, self.split)


@dataclass(frozen=True, slots=True)
class Mixture:
    router: Linear
    routing: Routing
    experts: Experts
    note_routes: Callable[[Tensor], None] = field(compare=False)
    """From `RouteLog.add_mixture`."""
    shared: Mlp | None = None
    """An expert that every row goes through."""
    shared_gate: Linear | None = None
    """The shared expert's output is multiplied by the sigmoid of this."""
    latent: tuple[Linear, OutputProjection] | None = None
    """The projections into the experts' narrower width, and back."""

    def __call__(
        self, x: Tensor, adapters: Tensor | None, routed_by: Tensor | None = None, token_ids: Tensor | None = None
    ) -> Tensor:
        """`routed_by` is the router's input, for a model in which that is not `x`. Hash routing needs `token_ids`."""
        ops = self.router.ops
        if routed_by is None:
            routed_by = x
        chosen, weights = ops.route(self.router(routed_by, adapters), self.routing, token_ids)
        self.note_routes(chosen)
        if self.latent is None:
            last = self.experts.down
            out = self.experts(x, chosen, weights, adapters)
        else:
            narrow, last = self.latent
            out = last.partial(self.experts(narrow(x, adapters), chosen, weights, adapters), adapters)
        if self.shared is not None:
            gate = None if self.shared_gate is None else self.shared_gate(x, adapters)
            out = ops.add(out, self.shared.partial(x, adapters), gate)
        return last.combine(out)
