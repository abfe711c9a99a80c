"""Mixtures of experts: Mixtral and Qwen3-MoE."""

from dataclasses import replace

from shardline_shard.layers.linear import FeedForward, Part
from shardline_shard.layers.moe import Experts
from shardline_shard.models.families.llama import Llama, Mistral, Qwen3
from shardline_shard.models.loader import activation
from shardline_shard.parallel import Group


def load_experts(model: Llama, module: str, names: tuple[str, str, str], inner: int, renormalize: bool) -> Experts:
    """`names` are those of an expert's gate, up and down projections."""
    loader, config, width = model.loader, model.config, model.width
    count = config.get("num_experts") or config["num_local_experts"]
    router = loader.linear([Part(f"{module}.gate", (count, width), [range(count)], range(width), exact=True)])
    gated = activation(config["hidden_act"], gated=True)
    modules = ([f"{module}.experts.{index}.{name}" for name in names] for index in range(count))
    experts = [loader.mlp([gate, up], down, width, inner, gated) for gate, up, down in modules]
    # The ranks add up once, after mixing, so an expert works as if it were alone.
    unjoined = [replace(expert, group=Group()) for expert in experts]
    return Experts(loader.group, router, unjoined, config["num_experts_per_tok"], renormalize)


class Mixtral(Mistral):
    defaults = Mistral.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000.0, "sliding_window": None}

    def mlp(self, layer: str, index: int) -> FeedForward:
        inner = self.config["intermediate_size"]
        return load_experts(self, f"{layer}.block_sparse_moe", ("w1", "w3", "w2"), inner, renormalize=True)


class Qwen3Moe(Qwen3):
    defaults = Qwen3.defaults | {"head_dim": None, "decoder_sparse_step": 1, "norm_topk_prob": False}

    def slides_by_default(self, index: int) -> bool:
        return True

    def mlp(self, layer: str, index: int) -> FeedForward:
        config = self.config
        if index in (config.get("mlp_only_layers") or ()) or (index + 1) % config["decoder_sparse_step"]:
            return super().mlp(layer, index)
        names = ("gate_proj", "up_proj", "down_proj")
        return load_experts(self, f"{layer}.mlp", names, config["moe_intermediate_size"], config["norm_topk_prob"])
