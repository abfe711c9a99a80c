"""BERT, RoBERTa, MPNet and DistilBERT: post-norm encoders with learned positions."""

from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from shardline_common.model_files import Config
from shardline_common.pooling import read_pooling
from shardline_common.process.errors import LaunchError
from shardline_shard.layers.batch import Batch
from shardline_shard.layers.cache import KeysAndValues, LayerCaches
from shardline_shard.layers.linear import indices
from shardline_shard.layers.positions import distance_bias
from shardline_shard.layers.vocabulary import Vocabularies
from shardline_shard.models.decoder import Block
from shardline_shard.models.interface import Model, ModelSpec
from shardline_shard.models.loader import Loader, activation
from shardline_shard.ops.interface import Norm, Packed, Scores, Weight


@dataclass(frozen=True, slots=True)
class Names:
    """The names of a layer's modules."""

    layers: str = "encoder.layer"
    qkv: tuple[str, str, str] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    shifted: bool = True
    """Position ids start at `pad_token_id + 1`, as in RoBERTa."""


NAMES = {
    "bert": Names(shifted=False),
    "mpnet": Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "distilbert": Names(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
        shifted=False,
    ),
}
DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}
TOKENS = "embeddings.word_embeddings"


class Bert(Model):
    """An input is computed in one step, so all layers can reuse one layer's worth of KV cache."""

    def __init__(self, loader: Loader) -> None:
        loader.refuse_rope_scaling()
        config = Config(loader.config)
        config |= {usual: config[own] for own, usual in DISTILBERT_KEYS.items() if own in config}
        kind = config.get("position_embedding_type", "absolute")
        if kind != "absolute":
            raise LaunchError(f"This encoder's position_embedding_type is `{kind}`, and only `absolute` is supported.")
        names, width = NAMES.get(config["model_type"], Names()), config["hidden_size"]
        stored = (name for name in loader.checkpoint if name.endswith(f"{TOKENS}.weight"))
        prefix = next(stored, "").removesuffix(f"{TOKENS}.weight")
        self.ops, self.linears = loader.ops, loader.linears
        self.tokens = loader.vocabulary(prefix + TOKENS, config["vocab_size"], width)
        self.vocabularies = Vocabularies(self.tokens)
        first = config.get("pad_token_id", 1) + 1 if names.shifted else 0
        self.positions, self.types = load_positions(loader, f"{prefix}embeddings", first)
        self.norm = load_norm(loader, f"{prefix}embeddings.LayerNorm")
        self.blocks, self.keys = load_blocks(loader, config, names, prefix)
        pooling = read_pooling(loader.settings.model_path)
        takes_pairs = pooling is not None and (pooling.reranks or pooling.classifier)
        self.reads_types = self.types is not None and takes_pairs
        self.spec = ModelSpec(
            model_type=config["model_type"],
            vocab_size=config["vocab_size"],
            width=width,
            max_positions=config["max_position_embeddings"] - first,
            caches=[self.keys],
            capturable=loader.can_capture and not self.reads_types,
            quantization=loader.format.name,
        )

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        ops = self.ops
        places = ops.embed(batch.positions, self.positions)
        if self.reads_types and all(memo.token_types for memo in batch.memos):
            types = indices(ops, chain.from_iterable(memo.token_types for memo in batch.memos))
            places = ops.embed(types, self.types, add=places)
        x = self.tokens.embed(batch.token_ids, add=places)
        if batch.token_updates is not None:
            x = ops.add(x, batch.token_updates)
        x = ops.norm(x, self.norm)
        for block in self.blocks:
            assert block.mlp is not None and block.mlp_norm is not None
            x, _ = ops.add_norm(block.mixer(x, batch, cache[self.keys], None), x, block.mixer_norm)
            x, _ = ops.add_norm(block.mlp(x, batch.adapters), x, block.mlp_norm)
        return x if batch.outputs is None else batch.outputs.select(x)

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError("an encoder has no output head")


def load_positions(loader: Loader, module: str, first: int) -> tuple[Packed, Packed | None]:
    """Return the position embeddings with token type 0 folded in, and each type's difference from type 0."""
    checkpoint, types_name = loader.checkpoint, f"{module}.token_type_embeddings.weight"
    positions = checkpoint.view(f"{module}.position_embeddings.weight")[first:].float()
    types = torch.zeros_like(positions[:1])
    if types_name in checkpoint:
        types = checkpoint.view(types_name).float()
    packed_positions = loader.ops.pack(Weight(positions + types[0]))
    if len(types) == 1:
        return packed_positions, None
    return packed_positions, loader.ops.pack(Weight(types - types[0]))


def load_norm(loader: Loader, module: str) -> Norm:
    # Checkpoints that were converted from TensorFlow use these names.
    loader.checkpoint.alias(f"{module}.weight", stored_as=f"{module}.gamma")
    loader.checkpoint.alias(f"{module}.bias", stored_as=f"{module}.beta")
    return loader.norm(module, loader.config.get("layer_norm_eps", 1e-12), centered=True)


def load_blocks(loader: Loader, config: Config, names: Names, prefix: str) -> tuple[list[Block], KeysAndValues]:
    width, count = config["hidden_size"], config["num_attention_heads"]
    heads, function = loader.split_heads(count, count, width // count), activation(config.get("hidden_act", "gelu"))
    scores = Scores(heads.total.width**-0.5, causal=False)
    buckets = f"{prefix}encoder.relative_attention_bias.weight"
    if buckets in loader.checkpoint:  # MPNet
        bias = distance_bias(loader.checkpoint.read(buckets), 128, causal=False)
        scores = replace(scores, distance_bias=loader.place(bias[list(heads.query)]))
    keys = KeysAndValues(heads.local)
    keys.private = True

    def block(layer: str) -> Block:
        query, key, value = (f"{layer}.{name}" for name in names.qkv)
        qkv, out = heads.separate(query, key, value, width), heads.output(f"{layer}.{names.out}", width)
        up, down = f"{layer}.{names.up}", f"{layer}.{names.down}"
        return Block(
            mixer=replace(loader.attention(heads, qkv, out, scores), cache_spec=keys),
            mixer_norm=load_norm(loader, f"{layer}.{names.attention_norm}"),
            mlp=loader.mlp([up], down, width, config["intermediate_size"], function),
            mlp_norm=load_norm(loader, f"{layer}.{names.mlp_norm}"),
        )

    return [block(f"{prefix}{names.layers}.{index}") for index in range(config["num_hidden_layers"])], keys
