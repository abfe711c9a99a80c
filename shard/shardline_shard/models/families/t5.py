"""T5 and Flan-T5: an encoder, and a decoder with cross-attention."""

from dataclasses import replace

import torch

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.attention import CrossAttention
from shardline_shard.layers.cache import KeysAndValues, LayerCaches
from shardline_shard.layers.linear import indices
from shardline_shard.layers.positions import distance_bias
from shardline_shard.models.decoder import Block, Decoder, InputEmbedding
from shardline_shard.models.interface import Encoding, Source
from shardline_shard.models.loader import Loader, activation
from shardline_shard.models.source import SourceEncoder
from shardline_shard.ops.interface import Norm, Scores


class T5(Decoder):
    def __init__(self, loader: Loader) -> None:
        loader.refuse_rope_scaling()
        if loader.ops.activation_dtype == torch.float16:
            raise LaunchError("T5's activations overflow float16. Use --dtype bfloat16 or --dtype float32.")
        config = loader.checkpoint.config
        loader.checkpoint.alias("shared.", stored_as="encoder.embed_tokens.")
        tied = config.get("tie_word_embeddings", True)
        tokens, head = loader.vocabularies("shared", "lm_head", config["vocab_size"], config["d_model"], tied=tied)
        for copy in ("encoder.embed_tokens", "decoder.embed_tokens"):
            if loader.has_matrix(copy) and not loader.are_equal("shared", copy):
                raise LaunchError(f"`{copy}.weight` differs from `shared.weight`, and T5 has only one token embedding.")
        self.encoder = load_encoder(loader)
        blocks = load_blocks(loader, "decoder", config.get("num_decoder_layers") or config["num_layers"])
        final_norm = load_norm(loader, "decoder.final_layer_norm")
        if config.get("scale_decoder_outputs", tied):
            final_norm = replace(final_norm, weight=final_norm.weight * config["d_model"] ** -0.5)
        super().__init__(loader, InputEmbedding(tokens), blocks, final_norm, head, max_positions=None)
        start = config.get("decoder_start_token_id")
        if start is None:
            start = config["pad_token_id"]
        self.spec = replace(self.spec, decoder_start_token_id=start)

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        embeddings = self.embed.tokens.embed(indices(self.ops, source.token_ids))
        yield from self.encoder.encode(source, embeddings, self.blocks, cache)
        return None


def load_norm(loader: Loader, module: str) -> Norm:
    return loader.norm(module, loader.checkpoint.config.get("layer_norm_epsilon", 1e-6))


def load_encoder(loader: Loader) -> SourceEncoder:
    blocks = load_blocks(loader, "encoder", loader.checkpoint.config["num_layers"])
    return SourceEncoder(loader.ops, blocks, load_norm(loader, "encoder.final_layer_norm"))


def load_blocks(loader: Loader, stack: str, count: int) -> list[Block]:
    config, causal = loader.checkpoint.config, stack == "decoder"
    width, heads = config["d_model"], loader.split_heads(config["num_heads"], config["num_heads"], config["d_kv"])
    buckets = loader.checkpoint.read(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
    bias = distance_bias(buckets, config.get("relative_attention_max_distance", 128), causal=causal)
    scores = Scores(1.0, causal, distance_bias=loader.place(bias[list(heads.query)]))
    kind = config.get("feed_forward_proj", "relu")
    default_name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    name = config.get("dense_act_fn") or default_name
    function = activation(name, gated=kind.startswith("gated-"))
    up_names = ("wi_0", "wi_1") if function.gated else ("wi",)
    mlp_index = 2 if causal else 1  # In the decoder, cross-attention comes first.

    def cross_attention(layer: str) -> CrossAttention:
        module = f"{layer}.EncDecAttention"
        query, *key_and_value = heads.separate(f"{module}.q", f"{module}.k", f"{module}.v", width)
        out = heads.output(f"{module}.o", width)
        attention = loader.attention(heads, key_and_value, out, Scores(1.0, causal=False))
        attention = replace(attention, cache_spec=KeysAndValues(heads.local, of_source=True))
        return CrossAttention(load_norm(loader, f"{layer}.layer_norm"), loader.linear([query]), attention)

    def block(layers: str) -> Block:
        own, last = f"{layers}.0.SelfAttention", f"{layers}.{mlp_index}"
        qkv = heads.separate(f"{own}.q", f"{own}.k", f"{own}.v", width)
        up = [f"{last}.DenseReluDense.{name}" for name in up_names]
        return Block(
            mixer_norm=load_norm(loader, f"{layers}.0.layer_norm"),
            mixer=loader.attention(heads, qkv, heads.output(f"{own}.o", width), scores),
            cross_attention=cross_attention(f"{layers}.1") if causal else None,
            mlp_norm=load_norm(loader, f"{last}.layer_norm"),
            mlp=loader.mlp(up, f"{last}.DenseReluDense.wo", width, config["d_ff"], function),
        )

    return [block(f"{stack}.block.{index}.layer") for index in range(count)]
