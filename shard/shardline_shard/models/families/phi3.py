"""Phi-3 and Phi-4: Llama with fused projections."""

from shardline_common.model_files import Config
from shardline_shard.layers.linear import FeedForward, Part
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.loader import activation


class Phi3(Llama):
    defaults = Llama.defaults | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def rope(self) -> Config:
        # Early checkpoints gave LongRoPE other names.
        scaling = self.config.get("rope_scaling") or {}
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
            self.config["rope_scaling"] = scaling | {"rope_type": "longrope"}
        return super().rope()

    def qkv(self, module: str) -> list[Part]:
        return self.heads.fused(f"{module}.qkv_proj", self.width)

    def slides_by_default(self, index: int) -> bool:
        return True

    def mlp(self, layer: str, index: int) -> FeedForward:
        gated, inner = activation(self.config["hidden_act"], gated=True), self.config["intermediate_size"]
        return self.loader.mlp([f"{layer}.mlp.gate_up_proj"], f"{layer}.mlp.down_proj", self.width, inner, gated)
