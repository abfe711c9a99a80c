"""gpt-oss: attention with sinks, in a window on every other layer, and experts with biases and clamps."""

from dataclasses import replace

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.attention import Attention
from shardline_shard.layers.linear import FeedForward
from shardline_shard.models.experts import ExpertShape, load_mixture
from shardline_shard.models.families.llama import Llama
from shardline_shard.ops.interface import Activation, Routing

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults = Llama.defaults | {
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "num_experts_per_tok": 4,
        "rms_norm_eps": 1e-5,
        "rope_parameters": YARN,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def attention(self, module: str, index: int) -> Attention:
        attention, heads = super().attention(module, index), self.heads
        sinks = self.loader.checkpoint.read(f"{module}.sinks")
        if sinks.shape != (heads.total.query,):
            raise LaunchError(f"`{module}.sinks` has shape {list(sinks.shape)}, for {heads.total.query} heads.")
        own = self.loader.place(sinks[heads.query.start : heads.query.stop].clone())
        return replace(attention, scores=replace(attention.scores, sinks=own))

    def mlp(self, layer: str, index: int) -> FeedForward:
        config = self.config
        gate = Activation("silu", gated=True, sharpness=config["swiglu_alpha"], limit=config["swiglu_limit"])
        shape = ExpertShape(
            config["num_local_experts"], self.width, config["intermediate_size"], gate, interleaved=True
        )
        return load_mixture(self.loader, f"{layer}.mlp", shape, Routing(config["num_experts_per_tok"]), router="router")
