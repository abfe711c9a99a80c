"""Loads what follows an embedding model's or a reranker's last layer."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from shardline_common.pooling import ENCODERS, Pooling
from shardline_common.process.errors import LaunchError
from shardline_shard.layers.projection import Projection
from shardline_shard.models.interface import Model, PoolingSpec
from shardline_shard.models.loader import Loader
from shardline_shard.weights.checkpoint import Checkpoint

Activation = Callable[[Tensor], Tensor] | None

ACTIVATIONS: dict[str, Activation] = {
    "GELU": functional.gelu,
    "Identity": None,
    "ReLU": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}
CLASSIFIERS: list[list[tuple[str, Activation]]] = [
    [("classifier.dense", torch.tanh), ("classifier.out_proj", None)],
    [("bert.pooler.dense", torch.tanh), ("classifier", None)],
    [("pre_classifier", torch.relu), ("classifier", None)],
    [("score", None)],
]
"""RoBERTa's and MPNet's, BERT's, DistilBERT's and a decoder's."""


def add_pooling(model: Model, loader: Loader, pooling: Pooling) -> None:
    spec = model.spec
    if spec.implementation != "stock" and spec.decoder_start_token_id is None:
        model.spec = replace(spec, pooling=load_pooling(loader, pooling, spec.width))
    elif not pooling.generates:
        raise LaunchError(
            f"Embeddings and reranking need an encoder or a native or paged decoder, not {spec.model_type}."
        )


def load_pooling(loader: Loader, pooling: Pooling, width: int) -> PoolingSpec:
    projections = load_classifier(loader.checkpoint) if pooling.reranks else list(map(load_dense, pooling.dense))
    width *= len(pooling.modes)
    for projection in projections:
        if projection.weight.shape[1] != width:
            raise LaunchError(f"A layer after the pooling takes {projection.weight.shape[1]} values, and gets {width}.")
        width = len(projection.weight)
    causal = loader.config["model_type"] not in ENCODERS
    return PoolingSpec(
        modes=pooling.modes,
        projections=projections,
        width=width,
        whole_inputs=not (causal and pooling.modes == ("lasttoken",)),
        only=not pooling.generates,
    )


def load_classifier(checkpoint: Checkpoint) -> list[Projection]:
    for layers in CLASSIFIERS:
        if all(f"{module}.weight" in checkpoint for module, _ in layers):
            return [load_projection(checkpoint, module, activation) for module, activation in layers]
    raise LaunchError("The config says that this model scores texts, but the checkpoint has no classifier.")


def load_dense(folder: Path) -> Projection:
    checkpoint = Checkpoint(folder)
    name = (checkpoint.config.get("activation_function") or "Tanh").rpartition(".")[2]
    if name not in ACTIVATIONS:
        raise LaunchError(
            f"The activation `{name}` of {folder.name} is not supported; these are: {', '.join(ACTIVATIONS)}."
        )
    if checkpoint.config.get("use_residual"):
        raise LaunchError(f"{folder.name} sets use_residual, which is not supported.")
    return load_projection(checkpoint, "linear", ACTIVATIONS[name])


def load_projection(checkpoint: Checkpoint, module: str, activation: Activation) -> Projection:
    bias = checkpoint.read(f"{module}.bias").float() if f"{module}.bias" in checkpoint else None
    return Projection(checkpoint.read(f"{module}.weight").float(), bias, activation)
