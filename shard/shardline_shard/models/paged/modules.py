"""Puts this rank's slices of a stock model's matrices behind our layers, following the model's `tp_plan`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline_shard.layers.linear import FeedForward, Linear, Part
from shardline_shard.layers.vocabulary import Vocabulary
from shardline_shard.models.loader import Loader, shifted
from shardline_shard.models.paged.attention import ForwardPass
from shardline_shard.models.paged.stock import is_quantized
from shardline_shard.ops.reference_experts import for_each_expert
from shardline_shard.parallel import Group, split_range

ROUTERS = ("gate", "router", "shared_expert_gate")


class StandIn(nn.Module):
    """A function in the place of a module."""

    def __init__(self, step: ForwardPass, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function
        # Stock code looks here for the model's type and device.
        self.weight = torch.empty(0, dtype=step.ops.activation_dtype, device=step.ops.device)


def project(step: ForwardPass, group: Group, linear: Linear, style: str, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2).to(step.ops.activation_dtype).contiguous()
    if style == "rowwise_split_input":
        rows = rows[:, linear.parts[0].columns]
    out = linear(rows, step.batch.adapters)
    if style.startswith("rowwise"):
        out = group.all_reduce(out)
    elif style == "colwise_gather_output":
        out = group.gather_columns(out)
    return out.view(*x.shape[:-1], out.shape[1])


def lent_tensors(loader: Loader, name: str, module: nn.Module) -> dict[str, Tensor]:
    """transformers may have renamed or rearranged what the files hold, so read its tensors, unless quantized."""
    return {} if is_quantized(loader, name) else module.state_dict(prefix=f"{name}.")


def replace_linear(loader: Loader, step: ForwardPass, name: str, module: Any, style: str) -> StandIn:
    transposed, group = isinstance(module, Conv1D), loader.group
    outputs, inputs = module.weight.shape[::-1] if transposed else module.weight.shape
    if style == "colwise_gather_output" and outputs % group.size:
        style = ""
    rows = split_range(outputs, group.size)[group.rank] if style.startswith("colwise") else range(outputs)
    columns = split_range(inputs, group.size)[group.rank] if style.startswith("rowwise") else range(inputs)
    parts = [Part(name, (outputs, inputs), [rows], columns, transposed, exact=name.rpartition(".")[2] in ROUTERS)]
    with loader.checkpoint.borrowing(lent_tensors(loader, name, module)):
        # An expert sees only some of the batch's rows, so the batch's adapter slots do not fit it.
        linear = Linear(loader.ops, loader.pack(parts), parts) if ".experts." in name else loader.linear(parts)
    return StandIn(step, partial(project, step, group, linear, style))


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, and is left as it is."""
    return type(module) in (nn.Linear, Conv1D)


def has_plain_experts(module: nn.Module) -> bool:
    layout = [getattr(module, flag, None) for flag in ("has_gate", "is_concatenated", "has_bias", "is_transposed")]
    return layout == [True, True, False, False] and len(list(module.parameters())) == 2


def replace_experts(loader: Loader, step: ForwardPass, name: str, module: Any) -> StandIn:
    """Give each rank a slice of every expert, as the native mixtures do."""
    _, width, inner = module.down_proj.shape
    share, group, gate = loader.split_inner(inner), loader.group, module._apply_gate

    def expert(up_matrix: Tensor, down_matrix: Tensor) -> FeedForward:
        parts = (
            Part(f"{name}.gate_up_proj", (2 * inner, width), [share, shifted(share, inner)], range(width)),
            Part(f"{name}.down_proj", (width, inner), [range(width)], share),
        )
        matrices = {f"{parts[0].module}.weight": up_matrix, f"{parts[1].module}.weight": down_matrix}
        with loader.checkpoint.borrowing(matrices):
            up, down = (Linear(loader.ops, loader.pack([part]), [part]) for part in parts)
        return lambda x, _: down(gate(up(x)))

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def run(number: int, rows: Tensor) -> Tensor:
            return experts[number](hidden_states[rows], None)

        return group.all_reduce(for_each_expert(run, len(experts), hidden_states, top_k_index, top_k_weights))

    experts = [expert(*pair) for pair in zip(module.gate_up_proj.detach(), module.down_proj.detach(), strict=True)]
    module.gate_up_proj = module.down_proj = None  # `gate` keeps the module alive
    return StandIn(step, forward)


def replace_vocabularies(model: Any, loader: Loader, step: ForwardPass) -> Vocabulary:
    """Replace the token embedding, and take out and return the output head."""
    names = {module: name for name, module in model.named_modules()}
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()

    def load(module: Any) -> Vocabulary:
        with loader.checkpoint.borrowing(lent_tensors(loader, names[module], module)):
            return loader.vocabulary(names[module], *module.weight.shape)

    head = load(output)
    tokens = head if embedding.weight is output.weight else load(embedding)
    scale = float(getattr(embedding, "embed_scale", 1.0))

    def embed(ids: Tensor) -> Tensor:
        return tokens.embed(ids.flatten().int(), scale).view(*ids.shape, -1)

    model.set_submodule(names[embedding], StandIn(step, embed))
    model.set_submodule(names[output], nn.Identity())
    return head


def replace_matrices(model: Any, loader: Loader, step: ForwardPass) -> Vocabulary:
    """Leave only the small parameters to torch, on the device. Return the output head."""
    plan = model.config.get_text_config().base_model_tp_plan or {}
    known = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")
    head = replace_vocabularies(model, loader, step)
    # By name, so that each stock matrix is freed as soon as it has been replaced.
    for name in [name for name, module in model.named_modules() if is_linear(module) or has_plain_experts(module)]:
        module = model.get_submodule(name)
        if is_linear(module):
            pattern = re.sub(r"\.\d+\.", ".*.", name)
            style = next((style for key, style in plan.items() if pattern.endswith(f".{key}") and style in known), "")
            model.set_submodule(name, replace_linear(loader, step, name, module, style))
        else:
            model.set_submodule(name, replace_experts(loader, step, name, module))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(loader.ops.device, loader.ops.activation_dtype, copy=True)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(loader.ops.device, copy=True)
    return head
