"""Puts the matrices of transformers' modules on our kernels, in their stored precision.

The modules stay where they are. Each `weight` is replaced by a tensor subclass that has its shape but no storage.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from shardline_common.model_files import text_config
from shardline_shard.layers.linear import Part
from shardline_shard.models.hf.config import NotPagedError
from shardline_shard.models.hf.internals import apply_gate, has_dense_experts, has_plain_experts
from shardline_shard.models.hf.loading import BORROWED, HfModel, is_router, move_parameters
from shardline_shard.models.loader import Loader, shifted
from shardline_shard.ops.interface import Activation, Ops, Packed, Weight
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.parallel import split_width

EXPERT_STACKS = ("gate_up_proj", "down_proj")
GATES = [Activation(function, gated=True) for function in ("silu", "gelu_tanh", "gelu", "relu")]


class OpaqueTensor(Tensor):
    """A tensor that has a shape, a type and a device, but no storage."""

    reason: str
    """The `NotPagedError` for a model that computes with it."""

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        return self

    @cached_property
    def dense(self) -> Tensor:
        raise NotPagedError(self.reason)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by operations that need the values."""
        args, kwargs = tree_map_only(OpaqueTensor, lambda tensor: tensor.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


class OpaqueWeight(OpaqueTensor):
    """The weight of a module whose `forward` has been replaced. Its values may be spread over the ranks."""

    reason = "its code reads the weight of a layer instead of calling the layer"


class PackedWeight(OpaqueTensor):
    """Runs `linear` and `embedding` on our kernels. For any other use it is unpacked, and stays so."""

    ops: Ops
    packed: Packed
    bias: Tensor | None
    """The bias of its module, which is packed with it."""

    @staticmethod
    def __new__(cls, ops: Ops, packed: Packed, shape: tuple[int, ...], bias: Tensor | None) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=ops.activation_dtype, device=ops.device)
        self.ops, self.packed, self.bias = ops, packed, bias
        return self

    @cached_property
    def dense(self) -> Tensor:
        all_rows = torch.arange(len(self), dtype=torch.int32, device=self.device)
        return self.ops.embed(all_rows, self.packed).clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and isinstance(args[1], PackedWeight):
            ids, weight = args[:2]
            return weight.ops.embed(ids.flatten().int(), weight.packed).view(*ids.shape, weight.shape[1])
        if func is functional.linear and isinstance(args[1], PackedWeight):
            x, weight = args[:2]
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            if bias is weight.bias:
                rows = x.reshape(-1, x.shape[-1]).to(weight.ops.activation_dtype).contiguous()
                out = weight.ops.linear(rows, weight.packed)
                return out.view(*x.shape[:-1], out.shape[1]).to(x.dtype)
        return super().__torch_function__(func, types, args, kwargs)


def set_weight(module: Any, weight: OpaqueTensor) -> None:
    module._parameters["weight"] = weight  # A plain assignment accepts only an `nn.Parameter`.


def pack_matrices(model: HfModel, loader: Loader) -> None:
    """Pack every matrix whole, for the stock lane. Only the small parameters are left to torch, on the device."""
    network = model.network
    modules = dict(network.named_modules())
    for name, module in modules.items():
        if has_plain_experts(module):
            pack_experts(model, loader, name)

    # Linear layers come first, so that a head that is tied to an embedding is packed with its bias.
    linears = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding)]
    names_by_weight: dict[int, list[str]] = {}
    for name in linears + embeddings:
        if is_packable(model, loader, name):
            names_by_weight.setdefault(id(modules[name].weight), []).append(name)
    for tied_names in names_by_weight.values():
        weight = pack_whole(model, loader, tied_names[0])
        for name in tied_names:
            set_weight(modules[name], weight)
    move_parameters(network, loader)


def is_packable(model: HfModel, loader: Loader, name: str) -> bool:
    """transformers keeps a few matrices in a wider type than the rest. Those stay with torch."""
    return name in model.quantized.linears or model.network.get_submodule(name).weight.dtype == loader.ops.dtype


def pack_whole(model: HfModel, loader: Loader, name: str) -> PackedWeight:
    network = model.network
    module = network.get_submodule(name)
    embeds_tokens = module is network.get_input_embeddings()
    if embeds_tokens or module is network.get_output_embeddings():
        loader = replace(loader, format=loader.format.for_vocabulary())
    is_other_table = isinstance(module, nn.Embedding) and not embeds_tokens  # of positions, for example
    outputs, inputs = module.weight.shape
    part = Part(name, (outputs, inputs), [range(outputs)], range(inputs), exact=is_router(name) or is_other_table)
    return PackedWeight(loader.ops, model.pack(loader, part), (outputs, inputs), getattr(module, "bias", None))


def pack_experts(model: HfModel, loader: Loader, name: str) -> None:
    """Pack a stack of experts, for either lane. Each rank gets a slice of every expert."""
    module, ops, group = model.network.get_submodule(name), loader.ops, loader.group
    count, width, inner = module.down_proj.shape
    share = split_width(inner, group.size, loader.format.granule)[group.rank]

    def read_stack(stack: str) -> Iterator[Weight]:
        return (read_expert(model, loader, name, stack, share, expert) for expert in range(count))

    activation = recognize_gate(partial(apply_gate, module))
    if activation is None:
        # The fused kernel lacks this gate, so the module's own loop runs, one expert after the other.
        ups = [PackedWeight(ops, ops.pack(up), (2 * len(share), width), None) for up in read_stack("gate_up_proj")]
        downs = [PackedWeight(ops, ops.pack(down), (width, len(share)), None) for down in read_stack("down_proj")]
        mix = module.forward
    else:
        ups, downs = [], []
        fused_up = ops.pack_experts(read_stack("gate_up_proj"))
        fused_down = ops.pack_experts(read_stack("down_proj"))

        def mix(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            rows = x.to(ops.activation_dtype).contiguous()
            chosen, weights = chosen.int().contiguous(), weights.float().contiguous()
            return ops.experts(rows, chosen, weights, fused_up, fused_down, activation)

    note_routes = loader.routes.add_mixture(name, count, active_experts(loader))

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        note_routes(top_k_index)
        return group.all_reduce(mix(hidden_states, top_k_index, top_k_weights))

    del module.gate_up_proj, module.down_proj
    vars(module).update(gate_up_proj=ups, down_proj=downs, forward=forward)


def pack_dense_experts(model: HfModel, loader: Loader, name: str) -> None:
    """Pack a stack that multiplies every row by every expert, and run only the rows that are not zeros."""
    module, ops, group = model.network.get_submodule(name), loader.ops, loader.group
    count, inner, _ = module.down_proj.shape
    share = split_width(inner, group.size, loader.format.granule)[group.rank]
    activation = recognize_gate(lambda both: module.act_fn(both.chunk(2, dim=1)[0]) * both.chunk(2, dim=1)[1])
    if activation is None:
        return
    up, down = (
        ops.pack_experts(read_expert(model, loader, name, stack, share, expert) for expert in range(count))
        for stack in EXPERT_STACKS
    )

    active = active_experts(loader)
    note_routes = loader.routes.add_mixture(name, count, active)

    def forward(rows: Tensor) -> Tensor:
        is_routed = rows.any(dim=1)
        note_routes(is_routed.view(count, -1).T.int().topk(active).indices)
        out, routed = torch.zeros_like(rows), is_routed.nonzero()
        if len(routed):
            chosen = (routed // (len(rows) // count)).int().contiguous()
            weights = torch.ones_like(chosen, dtype=torch.float32)
            out[routed[:, 0]] = group.all_reduce(ops.experts(rows[routed[:, 0]], chosen, weights, up, down, activation))
        return out

    del module.gate_up_proj, module.down_proj
    module.forward = forward


def active_experts(loader: Loader) -> int:
    return int(text_config(loader.config).get("num_experts_per_tok") or 0)


def read_expert(model: HfModel, loader: Loader, module: str, stack: str, share: range, expert: int) -> Weight:
    """Return one expert's matrix from one of `EXPERT_STACKS`, for `share` of its inner width."""
    name = f"{module}.{stack}"
    experts = model.network.get_submodule(module)
    values = experts.state_dict()[stack]
    if has_dense_experts(experts):
        values = values.transpose(1, 2)
    _, outputs, inputs = values.shape
    if name in model.quantized.experts:
        parts = model.quantized.experts[name][expert]
    else:
        parts = [Part(BORROWED, (outputs, inputs), [range(outputs)], range(inputs))]

    if stack == "down_proj":
        parts = [replace(part, inputs=share) for part in parts]
    elif len(parts) == 2:  # The gate and the up projection are stored apart.
        parts = [replace(part, outputs=[share]) for part in parts]
    else:
        parts = [replace(part, outputs=[share, shifted(share, outputs // 2)]) for part in parts]
    with loader.checkpoint.borrowing({f"{BORROWED}.weight": values[expert].contiguous()}):
        return loader.weight(parts)


def recognize_gate(activate: Callable[[Tensor], Tensor]) -> Activation | None:
    """Find which of our gated activations the experts use, by trying theirs.

    The small inputs tell the functions apart, and the large ones reveal a clamp.
    """
    values = torch.tensor([-1e3, -2.7, -0.4, 0.3, 1.0, 2.7, 1e3])
    gate_and_up = torch.cartesian_prod(values, values).T.reshape(1, -1)
    expected = activate(gate_and_up.clone())
    reference = ReferenceOps(gate_and_up.device, torch.float32)
    for gate in GATES:
        if torch.allclose(reference.activate(gate_and_up, gate), expected, rtol=1e-5, atol=1e-3):
            return gate
    return None
