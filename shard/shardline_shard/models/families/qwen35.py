"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from dataclasses import replace

from shardline_shard.layers.attention import Attention
from shardline_shard.layers.linear import FeedForward, Part
from shardline_shard.layers.mixer import Mixer
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.families.mixtures import has_experts, softmax_mixture
from shardline_shard.models.loader import shifted
from shardline_shard.models.recurrent import load_delta_net
from shardline_shard.ops.interface import Norm


class Qwen35(Llama):
    defaults = Llama.defaults | {
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
    }
    normed_heads = True

    def mixer(self, layer: str, index: int) -> Mixer:
        if self.attends(index):
            return super().mixer(layer, index)
        return load_delta_net(self.loader, f"{layer}.linear_attn", self.config)

    def attends(self, index: int) -> bool:
        layer_types = self.config.get("layer_types")
        if layer_types:
            return layer_types[index] in ("full_attention", "indexed_attention")
        return bool((index + 1) % self.config["full_attention_interval"] == 0)

    def attention(self, module: str, index: int) -> Attention:
        return replace(super().attention(module, index), gate=self.loader.linear([self._half_of_queries(module, 1)]))

    def qkv(self, module: str) -> list[Part]:
        _, *keys_and_values = super().qkv(module)
        return [self._half_of_queries(module, 0), *keys_and_values]

    def _half_of_queries(self, module: str, half: int) -> Part:
        """`q_proj` has each head's query (half 0) and then its output gate (half 1)."""
        total = self.heads.total
        spans = [shifted(range(total.width), (2 * head + half) * total.width) for head in range(total.query)]
        own_spans, shape = [spans[head] for head in self.heads.query], (2 * total.query * total.width, self.width)
        return Part(f"{module}.q_proj", shape, own_spans, range(self.width), unsharded_outputs=spans)

    def is_sliding(self, index: int) -> bool:
        return False

    def norm(self, module: str) -> Norm:
        return self.loader.norm(module, self.config["rms_norm_eps"], offset=1.0)


class Qwen35Moe(Qwen35):
    """Qwen3-Next differs only in how it stores the projections of a delta net."""

    defaults = Qwen35.defaults | {"decoder_sparse_step": 1, "norm_topk_prob": True}

    def mlp(self, layer: str, index: int) -> FeedForward:
        config = self.config
        if not has_experts(config, index):
            return super().mlp(layer, index)
        inner, shared = config["moe_intermediate_size"], config["shared_expert_intermediate_size"]
        return softmax_mixture(self, f"{layer}.mlp", inner, renormalize=config["norm_topk_prob"], shared_inner=shared)
