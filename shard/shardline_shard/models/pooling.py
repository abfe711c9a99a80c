"""Loads the pooling head of an embedding model, a reranker or a classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_common.pooling import Pooling, dense_activation, lacks_causal_mask, layer_widths
from shardline_common.pooling_modules import Module
from shardline_common.process.errors import LaunchError
from shardline_shard.layers.projection import Dense, Projection
from shardline_shard.layers.vocabulary import soft_cap
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.interface import Model, PoolingSpec
from shardline_shard.models.loader import Loader
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.unread import refuse_unread

logger = logging.getLogger(__name__)

CLASSIFIERS: list[list[tuple[str, Projection | None]]] = [
    [("classifier.dense", torch.tanh), ("classifier.out_proj", None)],
    [("bert.pooler.dense", torch.tanh), ("classifier", None)],
    [("pre_classifier", torch.relu), ("classifier", None)],
    [("score", None)],
]
"""The modules and activations of each classifier head: RoBERTa's and MPNet's, BERT's, DistilBERT's, a decoder's."""


def check_lane(config: Mapping[str, Any], pooling: Pooling | None, lane: str) -> None:
    """Refuse a model that its lane would not run as the checkpoint says."""
    model_type = config["model_type"]
    if pooling is None:
        if lane == "native" and lacks_causal_mask(config):
            raise LaunchError(f"This {model_type} model attends in both directions, so it cannot generate text.")
    elif pooling.score_tokens and (lane != "native" or not can_pool(config, lane)):
        raise LaunchError(f"Reranking by a LogitScore module needs a native decoder, not {model_type}.")
    elif not can_pool(config, lane) and not pooling.generates:
        raise LaunchError(f"Embeddings and scores need an encoder or a native or paged decoder, not {model_type}.")


def can_pool(config: Mapping[str, Any], lane: str) -> bool:
    return lane != "stock" and config["model_type"] != "t5"


def add_pooling(model: Model, loader: Loader, pooling: Pooling) -> None:
    if not can_pool(loader.config, model.spec.implementation):
        logger.warning("Serving text only: embeddings need an encoder or a native or paged decoder")
        return
    width = model.spec.width * len(pooling.modes)
    projections: list[Projection] = []
    if pooling.classifier:
        width = len(pooling.labels)
        projections = load_classifier(loader.checkpoint, width)
    elif pooling.score_tokens:
        projections = load_logit_score(model, loader, pooling.score_tokens)
    for layer in pooling.layers:
        projection, width = load_layer(layer, width, loader.checkpoint)
        projections.append(projection)
    spec = PoolingSpec(
        modes=pooling.modes,
        projections=tuple(projections),
        width=1 if pooling.reranks else width,
        whole_inputs=pooling.bidirectional or pooling.modes != ("lasttoken",),
        only=not pooling.generates,
    )
    model.spec = replace(model.spec, pooling=spec)


def load_classifier(checkpoint: Checkpoint, labels: int) -> list[Projection]:
    for layers in CLASSIFIERS:
        if not all(f"{module}.weight" in checkpoint for module, _ in layers):
            continue
        head = [load_classifier_layer(checkpoint, module, activation) for module, activation in layers]
        logits = len(head[-1].weight)
        if logits != labels:
            raise LaunchError(f"The config has {labels} labels, but the checkpoint's classifier gives {logits} logits.")
        return list(head)
    raise LaunchError("The config says that this model scores texts, but the checkpoint has no classifier.")


def load_classifier_layer(checkpoint: Checkpoint, module: str, activation: Projection | None) -> Dense:
    bias = None
    if f"{module}.bias" in checkpoint:
        bias = checkpoint.read(f"{module}.bias").float()
    return Dense(checkpoint.read(f"{module}.weight").float(), bias, activation, module=module)


def load_logit_score(model: Model, loader: Loader, tokens: Sequence[int]) -> list[Projection]:
    """Score by the first token's logit, minus the second's if there is one. Only those rows of the head are used."""
    assert isinstance(model, Decoder)
    stored = model.head if loader.has_matrix(model.head.module) else model.embed.tokens  # It may be tied.
    rows = loader.token_rows(stored.module, tokens)
    bias = None
    if "lm_head.bias" in loader.checkpoint:
        bias = loader.checkpoint.view("lm_head.bias")[list(tokens)].float()
    signs = torch.tensor([[1.0, -1.0]])[:, : len(tokens)]
    return [Dense(rows, bias, partial(soft_cap, cap=model.logit_cap)), Dense(signs)]


def load_layer(layer: Module, width: int, model: Checkpoint) -> tuple[Projection, int]:
    """Load a sentence-transformers module whose input has this width. Return it and its output width."""
    if layer.kind == "Normalize":
        return partial(functional.normalize, dim=0), width
    inputs, outputs = layer_widths(layer)
    if inputs != width:
        raise LaunchError(f"The layer in {layer.file} takes {inputs} values, and gets {width}.")
    if layer.kind == "Dense" and model.has_module(layer.folder.name):  # A GGUF file holds all its modules.
        return load_dense(layer, model, inputs, outputs, f"{layer.folder.name}."), outputs
    checkpoint = Checkpoint(layer.folder)
    projection: Projection
    if layer.kind == "Dense":
        projection = load_dense(layer, checkpoint, inputs, outputs)
    else:
        weight, bias = read(checkpoint, "norm.weight", width), read(checkpoint, "norm.bias", width)
        projection = partial(functional.layer_norm, normalized_shape=(width,), weight=weight, bias=bias)
    refuse_unread(checkpoint)
    return projection, outputs


def load_dense(layer: Module, checkpoint: Checkpoint, inputs: int, outputs: int, prefix: str = "") -> Dense:
    weight = read(checkpoint, f"{prefix}linear.weight", outputs, inputs)
    bias = None
    if layer.get("bias", bool, True):
        bias = read(checkpoint, f"{prefix}linear.bias", outputs)
    activation = getattr(torch.nn, dense_activation(layer))()
    residual: Projection | None = None
    if layer.get("use_residual", bool) and inputs == outputs:
        residual = torch.nn.Identity()
    elif layer.get("use_residual", bool):
        residual = Dense(read(checkpoint, f"{prefix}residual.weight", outputs, inputs))
    return Dense(weight, bias, activation, residual)


def read(checkpoint: Checkpoint, name: str, *shape: int) -> Tensor:
    tensor = checkpoint.read(name).float()
    if tensor.shape != shape:
        raise LaunchError(
            f"`{name}` in {checkpoint.path} has shape {list(tensor.shape)}, but its config implies {list(shape)}."
        )
    return tensor
