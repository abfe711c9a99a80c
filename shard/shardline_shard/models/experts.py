"""Loads a mixture of experts from any of the layouts in which they are published."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.linear import Mlp, Part
from shardline_shard.layers.moe import Experts, Mixture
from shardline_shard.models.loader import Loader, shifted
from shardline_shard.ops.interface import Activation, ExpertSplit, Routing
from shardline_shard.parallel import split_range


@dataclass(frozen=True, slots=True)
class ExpertShape:
    count: int
    width: int
    inner: int
    activation: Activation
    interleaved: bool = False
    """A fused `gate_up_proj` has alternating gate and up rows, as in gpt-oss, and not two halves."""


class ExpertParts(NamedTuple):
    up: list[Part]
    """The gate, if there is one, and the up projection."""
    down: Part


def load_mixture(
    loader: Loader,
    module: str,
    shape: ExpertShape,
    routing: Routing,
    *,
    router: str = "gate",
    shared_inner: int | None = None,
    latent: int | None = None,
) -> Mixture:
    """Load `module.experts` and their router. With `latent`, the experts work in that narrower width."""
    check_routing(routing, shape.count)
    width, checkpoint = shape.width, loader.checkpoint
    scores = loader.linear([whole(f"{module}.{router}", shape.count, width, exact=True)])
    experts = load_experts(loader, f"{module}.experts", replace(shape, width=latent or width))
    mixture = Mixture(scores, routing, experts, loader.routes.add_mixture(module, shape.count, routing.active))
    if latent:
        narrow = whole(f"{module}.fc1_latent_proj", latent, width)
        # Where every rank widens a partial sum of its own, only one may add the bias.
        widen = replace(whole(f"{module}.fc2_latent_proj", width, latent), with_bias=loader.group.rank == 0)
        projections = loader.linear([narrow]), loader.output_projection(widen, loader.shares(latent))
        mixture = replace(mixture, latent=projections)
    if shared_inner:
        mixture = replace(mixture, shared=load_shared_expert(loader, module, replace(shape, inner=shared_inner)))
        if f"{module}.shared_expert_gate.weight" in checkpoint:
            gate = loader.linear([whole(f"{module}.shared_expert_gate", 1, width, exact=True)])
            mixture = replace(mixture, shared_gate=gate)
    return mixture


def grouped_routing(loader: Loader, module: str, config: Mapping[str, Any]) -> Routing:
    """DeepSeek V3's routing, for the mixture in `module`. GLM, Kimi and Nemotron have it too, under the same names."""
    # transformers has no such fields, but the makers' own code reads them.
    for key, supported in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
        if config.get(key, supported) != supported:
            raise LaunchError(f"The model's `{key}` is {config[key]}, and only {supported} is supported.")
    return Routing(
        active=config["num_experts_per_tok"],
        function="sigmoid",
        renormalize=config.get("norm_topk_prob", True),
        scale=config.get("routed_scaling_factor") or 1.0,
        bias=loader.place(loader.checkpoint.read(f"{module}.gate.e_score_correction_bias")),
        groups=config.get("n_group") or 1,
        kept_groups=config.get("topk_group") or 1,
    )


def check_routing(routing: Routing, count: int) -> None:
    group_size, left_over = divmod(count, routing.groups)
    groups_are_valid = left_over == 0 and 1 <= routing.kept_groups <= routing.groups
    if not (groups_are_valid and 1 <= routing.active <= group_size * routing.kept_groups):
        groups = f", from {routing.kept_groups} of {routing.groups} equal groups" if routing.groups > 1 else ""
        raise LaunchError(f"The model's config asks for {routing.active} of {count} experts{groups}, which cannot be.")
    for table in (routing.bias, routing.scales):
        if table is not None and table.shape != (count,):
            raise LaunchError(f"A router's biases or scales have shape {list(table.shape)}, for {count} experts.")


def load_experts(loader: Loader, module: str, shape: ExpertShape) -> Experts:
    """`module` holds either a module for each expert, or tensors with a leading dimension of experts."""
    if loader.settings.enable_expert_parallel and loader.group.size > 1:
        return load_whole_experts(loader, module, shape)
    shares = loader.shares(shape.inner)
    experts = expert_parts(loader, module, shape, shares[loader.group.rank])
    up = loader.stacked_linear([expert.up for expert in experts], shape.activation)
    down = loader.stacked_output_projection([expert.down for expert in experts], shares)
    return Experts(up, down)


def load_whole_experts(loader: Loader, module: str, shape: ExpertShape) -> Experts:
    group = loader.group
    if group.size > shape.count:
        raise LaunchError(
            f"--enable-expert-parallel cannot divide {shape.count} experts among {group.size} shards. "
            "Leave it out, or use fewer shards."
        )
    shares = tuple(split_range(shape.count, group.size))
    split = ExpertSplit(group, shares, loader.shares(shape.width)[group.rank])
    experts = expert_parts(loader, module, shape, range(shape.inner))
    own = experts[split.own.start : split.own.stop]
    others = experts[: split.own.start] + experts[split.own.stop :]
    loader.leave_to_others([expert.up for expert in others])
    loader.leave_to_others([[expert.down] for expert in others])
    up = loader.stacked_linear([expert.up for expert in own], shape.activation)
    down = loader.stacked_linear([[expert.down] for expert in own])
    return Experts(up, loader.with_collectives(down, input_shares=None), split)


def expert_parts(loader: Loader, module: str, shape: ExpertShape, share: range) -> list[ExpertParts]:
    """Return every expert's matrices, for this share of its intermediate size."""
    if loader.checkpoint.is_stacked(f"{module}.down_proj"):
        return stacked_parts(loader, module, shape, share)
    return separate_parts(loader, module, shape, share)


def separate_parts(loader: Loader, module: str, shape: ExpertShape, share: range) -> list[ExpertParts]:
    if loader.checkpoint.has_module(f"{module}.0.w1"):  # Mixtral's names
        gate_name, up_name, down_name = "w1", "w3", "w2"
    else:
        gate_name, up_name, down_name = "gate_proj", "up_proj", "down_proj"
    up_names = [gate_name, up_name] if shape.activation.gated else [up_name]
    width, inner = shape.width, shape.inner
    experts = []
    for expert in range(shape.count):
        up = [Part(f"{module}.{expert}.{name}", (inner, width), [share], range(width)) for name in up_names]
        down = Part(f"{module}.{expert}.{down_name}", (width, inner), [range(width)], share)
        experts.append(ExpertParts(up, down))
    return experts


def stacked_parts(loader: Loader, module: str, shape: ExpertShape, share: range) -> list[ExpertParts]:
    width, inner = shape.width, shape.inner
    if shape.activation.gated:
        halves = [share, shifted(share, inner)]
        if shape.interleaved:
            halves = [range(2 * share.start + half, 2 * share.stop, 2) for half in (0, 1)]
        up = Part(f"{module}.gate_up_proj", (2 * inner, width), halves, range(width))
    else:
        up = Part(f"{module}.up_proj", (inner, width), [share], range(width))
    down = Part(f"{module}.down_proj", (width, inner), [range(width)], share)
    # Releases of one family differ in whether stacks are transposed. A square matrix does not tell, but at most one
    # of a gated expert's two matrices is square.
    if is_stored_transposed(loader, up) or is_stored_transposed(loader, down):
        up, down = replace(up, transposed=True), replace(down, transposed=True)
    return [ExpertParts([replace(up, expert=index)], replace(down, expert=index)) for index in range(shape.count)]


def is_stored_transposed(loader: Loader, part: Part) -> bool:
    if part.module not in loader.checkpoint:
        return False
    outputs, inputs = part.shape
    return outputs != inputs and loader.checkpoint.shape(part.module)[1:] == (inputs, outputs)


def load_shared_expert(loader: Loader, module: str, shape: ExpertShape) -> Mlp:
    shared = f"{module}.shared_experts"
    if not loader.checkpoint.has_module(shared):
        shared = f"{module}.shared_expert"
    up = [f"{shared}.up_proj"]
    if shape.activation.gated:
        up.insert(0, f"{shared}.gate_proj")
    return loader.mlp(up, f"{shared}.down_proj", shape.width, shape.inner, shape.activation)


def whole(module: str, outputs: int, inputs: int, *, exact: bool = False) -> Part:
    """A matrix that is replicated on every rank."""
    return Part(module, (outputs, inputs), [range(outputs)], range(inputs), exact=exact)
