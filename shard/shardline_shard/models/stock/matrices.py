"""Puts a stock model's matrices on our kernels, and leaves its modules as they are."""

from dataclasses import replace
from typing import Any

from torch import nn

from shardline_shard.layers.linear import Part
from shardline_shard.models.loader import Loader
from shardline_shard.models.pretrained.experts import adopt_experts
from shardline_shard.models.pretrained.loading import Pretrained, has_plain_experts, is_router, move_parameters
from shardline_shard.models.pretrained.matrix import Matrix


def pack_matrices(model: Pretrained, loader: Loader) -> None:
    """Leave only the small parameters to torch, on the device."""
    network = model.network
    modules = list(network.named_modules())
    for name, module in modules:
        if has_plain_experts(module):
            adopt_experts(model, loader, name)

    tokens = network.get_input_embeddings()
    # Linear layers come first, so that a head that is tied to an embedding brings its bias.
    owners = [
        (name, module) for kind in (nn.Linear, nn.Embedding) for name, module in modules if isinstance(module, kind)
    ]
    users: dict[int, list[tuple[str, Any]]] = {}
    for name, module in owners:
        # transformers keeps a few matrices wider than the rest.
        if name in model.linears or module.weight.dtype == loader.ops.dtype:
            users.setdefault(id(module.weight), []).append((name, module))
    for sharing in users.values():
        name, module = sharing[0]
        outputs, inputs = module.weight.shape
        exact = is_router(name) or (isinstance(module, nn.Embedding) and module is not tokens)
        is_vocabulary = module is tokens or module is network.get_output_embeddings()
        own = replace(loader, format=loader.format.for_vocabulary()) if is_vocabulary else loader
        packed = model.pack(own, Part(name, (outputs, inputs), [range(outputs)], range(inputs), exact=exact))
        matrix: Matrix = Matrix(loader.ops, packed, (outputs, inputs), getattr(module, "bias", None))
        for _, user in sharing:
            user._parameters["weight"] = matrix
    move_parameters(network, loader)
