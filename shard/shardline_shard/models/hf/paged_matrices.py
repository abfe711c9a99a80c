"""Gives each rank its shard of the model's matrices, following transformers' `tp_plan`.

A sharded layer also needs its collective and its adapters, and has no whole matrix to unpack. So here the module's
`forward` is replaced along with its weight, which also saves the tensor subclass's dispatch in every call.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline_shard.layers.linear import Linear, Part
from shardline_shard.layers.vocabulary import VocabParallelEmbedding, Vocabularies
from shardline_shard.models.hf.internals import has_dense_experts, has_plain_experts
from shardline_shard.models.hf.loading import HfModel, is_router, move_parameters
from shardline_shard.models.hf.matrices import (
    OpaqueWeight,
    is_packable,
    pack_dense_experts,
    pack_experts,
    pack_whole,
    set_weight,
)
from shardline_shard.models.hf.paged_context import ForwardContext
from shardline_shard.models.loader import Loader
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group, split_range

STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input")
"""Those of `tp_plan` that we follow. A layer with any other is replicated."""
REPLICATED = "replicated"


def shard_matrices(model: HfModel, loader: Loader, context: ForwardContext, text_name: str) -> Vocabularies:
    """Only the small parameters are left to torch, on the device. Every rank has all of a wrapper's tower."""
    network = model.network
    plan = network.config.get_text_config().base_model_tp_plan or {}
    vocabularies = (network.get_input_embeddings(), network.get_output_embeddings())
    tables = shard_vocabularies(model, loader, context)
    text_modules = set(network.get_submodule(text_name).modules())
    for name, module in network.named_modules():
        if module in vocabularies:
            continue
        if module not in text_modules:
            if isinstance(module, nn.Linear) and is_packable(model, loader, name):
                set_weight(module, pack_whole(model, loader, name))
        elif is_linear(module):
            shard_linear(model, loader, context, name, style_of(name, plan))
        elif has_plain_experts(module):
            pack_experts(model, loader, name)
        elif has_dense_experts(module):
            pack_dense_experts(model, loader, name)
    move_parameters(network, loader)
    return tables


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, and is left as it is."""
    return type(module) in (nn.Linear, Conv1D)


def style_of(name: str, plan: Mapping[str, str]) -> str:
    pattern = re.sub(r"\.\d+\.", ".*.", name)
    for suffix, style in plan.items():
        if pattern.endswith(f".{suffix}") and style in STYLES:
            return style
    return REPLICATED


def shard_linear(model: HfModel, loader: Loader, context: ForwardContext, name: str, style: str) -> None:
    module, group = model.network.get_submodule(name), loader.group
    transposed = isinstance(module, Conv1D)
    outputs, inputs = module.weight.shape
    if transposed:
        outputs, inputs = inputs, outputs
    if style == "colwise_gather_output" and outputs % group.size:
        style = REPLICATED

    rows, columns = range(outputs), range(inputs)
    if style.startswith("colwise"):
        rows = split_range(outputs, group.size)[group.rank]
    elif style.startswith("rowwise"):
        columns = split_range(inputs, group.size)[group.rank]
    part = Part(name, (outputs, inputs), [rows], columns, transposed, exact=is_router(name))
    linear = Linear(loader.ops, model.pack(loader, part), [part])
    if ".experts." not in name:  # An expert sees only some of the batch's rows, so the adapter slots do not fit it.
        loader.linears.append(linear)
    replace_forward(module, loader.ops, partial(run_linear, context, group, linear, style))


def run_linear(context: ForwardContext, group: Group, linear: Linear, style: str, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2).to(context.ops.activation_dtype).contiguous()
    if style == "rowwise_split_input":
        rows = rows[:, linear.parts[0].columns]
    out = linear(rows, context.batch.adapters)
    if style.startswith("rowwise"):
        out = group.all_reduce(out)
    elif style == "colwise_gather_output":
        out = group.gather_columns(out)
    return out.view(*x.shape[:-1], out.shape[1])


def shard_vocabularies(model: HfModel, loader: Loader, context: ForwardContext) -> Vocabularies:
    """Shard the token embedding and the output head."""
    network, ops = model.network, loader.ops
    names = {module: name for name, module in network.named_modules()}
    embedding, output = network.get_input_embeddings(), network.get_output_embeddings()

    def load(module: Any) -> VocabParallelEmbedding:
        with model.stored_name(loader, names[module]) as stored:
            return replace(loader.vocabulary(stored, *module.weight.shape), module=names[module])

    head = load(output)
    tokens = replace(head, module=names[embedding]) if embedding.weight is output.weight else load(embedding)
    scale = float(getattr(embedding, "embed_scale", 1.0))

    def embed(ids: Tensor) -> Tensor:
        vectors = tokens.embed(ids.flatten().int(), scale)
        if context.batch.token_updates is not None:
            vectors = ops.add(vectors, context.batch.token_updates)
        for norm in embedding.children():  # A few families norm their embeddings within this module.
            vectors = norm(vectors)
        return vectors.view(*ids.shape, -1)

    def score(hidden: Tensor) -> Tensor:
        rows = hidden.flatten(0, -2).to(ops.activation_dtype).contiguous()
        return head.logits(rows, context.adapted_head).view(*hidden.shape[:-1], head.size)

    replace_forward(embedding, ops, embed)
    replace_forward(output, ops, score)
    return Vocabularies(tokens, scale, head)


def replace_forward(module: Any, ops: Ops, forward: Callable[[Tensor], Tensor]) -> None:
    """The module's matrix is freed. Its stand-in still tells the model's code the type and the device."""
    set_weight(module, OpaqueWeight(module.weight.shape, ops.activation_dtype, ops.device))
    module.forward = forward
