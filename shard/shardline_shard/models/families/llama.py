"""Llama, Mistral, Qwen2 and Qwen3. Families with the same layout override what they change."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from shardline_common.model_files import Config
from shardline_common.pooling import lacks_causal_mask
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.linear import FeedForward, Part
from shardline_shard.layers.mixer import Mixer
from shardline_shard.layers.positions import context_length, rope_parameters, rotary_table
from shardline_shard.layers.vocabulary import VocabParallelEmbedding
from shardline_shard.models.bidirectional import without_causal_mask
from shardline_shard.models.cache_scales import read_cache_scales
from shardline_shard.models.decoder import Block, Decoder, DerivedModel, InputEmbedding
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import Loader, activation
from shardline_shard.ops.interface import Norm, Rotation, Scores

ModelT = TypeVar("ModelT", bound=Model)


class Llama:
    """Builds a `Decoder`. A subclass overrides the methods that load what its family does differently.

    The `defaults` are those of transformers' config class, which a multimodal wrapper's text config often omits.
    """

    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_hidden_layers": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    normed_heads = False
    """QK-norm: each query and key head has an RMS norm, `q_norm` and `k_norm`, before RoPE."""
    final_norm = "norm"
    """The name of the norm after the last layer."""

    def __init__(
        self, loader: Loader, config: Mapping[str, Any] | None = None, prefix: str = "model", head: str = "lm_head"
    ) -> None:
        self.loader, self.prefix, self.head = loader, prefix, head
        self.config = Config({**self.defaults, **(config or loader.config)})
        self.width: int = self.config["hidden_size"]
        query = self.config["num_attention_heads"]
        kv = self.config.get("num_key_value_heads") or query
        self.heads = loader.split_heads(query, kv, self.config.get("head_dim") or self.width // query)
        rope = self.rope()
        self.max_positions = context_length(rope, loader.settings)
        self.table = loader.place(rotary_table(rope, self.heads.total.width, self.max_positions))

    def build(self) -> Decoder:
        config, prefix = self.config, self.prefix
        tokens, head = self.vocabularies()
        blocks = [self.block(f"{prefix}.layers.{index}", index) for index in range(config["num_hidden_layers"])]
        if lacks_causal_mask(config):
            blocks = [self.bidirectional(block) for block in blocks]
        embed, final_norm = InputEmbedding(tokens, self.embedding_scale()), self.norm(f"{prefix}.{self.final_norm}")
        return Decoder(self.loader, embed, blocks, final_norm, head, self.max_positions, self.logit_cap())

    def derive(self, target: Decoder, build: Callable[["Llama", Decoder], ModelT]) -> ModelT:
        """Make a second model from the checkpoint of `target`, and have it updated whenever `target` is reloaded.

        A reload calls `build` again, so it must not keep this object. It raises `LaunchError` if tensors are missing.
        """
        model = build(self, target)
        target.derived.append(DerivedModel(model, build))
        return model

    def vocabularies(self) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding]:
        size, tied = self.config["vocab_size"], self.config["tie_word_embeddings"]
        return self.loader.vocabularies(f"{self.prefix}.embed_tokens", self.head, size, self.width, tied=tied)

    def block(self, layer: str, index: int) -> Block:
        return Block(
            self.norm(f"{layer}.input_layernorm"),
            self.mixer(layer, index),
            self.norm(f"{layer}.post_attention_layernorm"),
            self.mlp(layer, index),
        )

    def bidirectional(self, block: Block) -> Block:
        assert isinstance(block.mixer, Attention)
        window = block.mixer.scores.window
        radius = None if window is None else self.window_radius(window)
        return replace(block, mixer=without_causal_mask(self.loader, block.mixer, radius))

    def window_radius(self, window: int) -> int:
        """Return how many tokens a sliding layer sees on each side, when it attends in both directions."""
        return window

    def mixer(self, layer: str, index: int) -> Mixer:
        """The part of a layer that mixes positions: attention, or a recurrent layer in a hybrid model."""
        return self.attention(f"{layer}.self_attn", index)

    def attention(self, module: str, index: int) -> Attention:
        out = self.heads.output(f"{module}.o_proj", self.width)
        scales = read_cache_scales(self.loader, module)
        scores = replace(self.scores(index), cache_scales=scales)
        rotation = replace(self.rotation(module, index), cache_scales=scales)
        return self.loader.attention(self.heads, self.qkv(module), out, scores, rotation)

    def qkv(self, module: str) -> list[Part]:
        """The checkpoint's tensors that make up this rank's fused QKV projection."""
        return self.heads.separate(f"{module}.q_proj", f"{module}.k_proj", f"{module}.v_proj", self.width)

    def rope(self) -> Config:
        """The RoPE settings from which `table`, the cosines and sines that all layers share, is built."""
        return rope_parameters(self.config, self.loader.settings)

    def rotation(self, module: str, index: int) -> Rotation:
        """What a layer applies to queries and keys before attention: QK-norm and RoPE."""
        if self.normed_heads:
            return Rotation(self.table, self.norm(f"{module}.q_norm"), self.norm(f"{module}.k_norm"))
        return Rotation(self.table)

    def scores(self, index: int) -> Scores:
        """How a layer computes attention scores: the scale, the sliding window, the soft cap and any biases."""
        window = self.config.get("sliding_window") if self.is_sliding(index) else None
        return Scores(self.heads.total.width**-0.5, window=window)

    def is_sliding(self, index: int) -> bool:
        layer_types = self.config.get("layer_types")
        if layer_types:
            return bool(layer_types[index] == "sliding_attention")
        return self.slides_by_default(index)

    def slides_by_default(self, index: int) -> bool:
        """Whether a layer has a sliding window, for a config without `layer_types`."""
        return False

    def mlp(self, layer: str, index: int) -> FeedForward:
        up, down = [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"], f"{layer}.mlp.down_proj"
        gated = activation(self.config["hidden_act"], gated=True)
        return self.loader.mlp(up, down, self.width, self.config["intermediate_size"], gated)

    def norm(self, module: str) -> Norm:
        return self.loader.norm(module, self.config["rms_norm_eps"])

    def embedding_scale(self) -> float:
        return 1.0

    def logit_cap(self) -> float | None:
        return None


class Mistral(Llama):
    defaults = Llama.defaults | {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}

    def slides_by_default(self, index: int) -> bool:
        return True


class Qwen2(Llama):
    defaults = Llama.defaults | {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}

    def is_sliding(self, index: int) -> bool:
        return bool(self.config.get("use_sliding_window")) and super().is_sliding(index)

    def slides_by_default(self, index: int) -> bool:
        return bool(index >= self.config["max_window_layers"])


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}
    normed_heads = True
