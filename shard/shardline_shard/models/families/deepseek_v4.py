"""DeepSeek V4: pooled keys beside a sliding window, a residual of several streams, and hash routing."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from shardline_common.model_files import Config
from shardline_common.process.errors import LaunchError
from shardline_shard.layers.compressed import CompressedAttention, Compressor, PooledIndexer
from shardline_shard.layers.linear import Linear, OutputProjection, Part
from shardline_shard.layers.moe import Mixture
from shardline_shard.layers.positions import rope_parameters, rotary_table
from shardline_shard.layers.sparse import EntryCache, EntryShape, Indexer, PooledKeys
from shardline_shard.layers.streams import HyperConnection
from shardline_shard.models.decoder import Decoder, InputEmbedding
from shardline_shard.models.experts import ExpertShape, load_mixture, whole
from shardline_shard.models.loader import Loader, activation
from shardline_shard.models.prediction import FamilyWithHead, PredictionHead, StreamHead
from shardline_shard.models.streams import StreamBlock, StreamDecoder, StreamOutput
from shardline_shard.ops.interface import Heads, Norm, Routing
from shardline_shard.ops.sparse import KeyPooling, Rope
from shardline_shard.ops.streams import StreamGates
from shardline_shard.parallel import split_heads
from shardline_shard.weights.deepseek_v4 import add_transformers_names

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
KINDS_BY_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
RATE_KEYS = {SPARSE: "compress_rate_csa", HEAVY: "compress_rate_hca"}
SCORING: dict[str, Literal["sigmoid", "sqrt_softplus"]] = {"sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
HEAD = "mtp.0"


class DeepseekV4(FamilyWithHead):
    """The config may be spelled as its makers publish it, or as transformers saves it."""

    defaults = FamilyWithHead.defaults | {
        "compress_rates": {SPARSE: 4, HEAVY: 128},
        "compress_rope_theta": 160_000.0,
        "hc_eps": 1e-6,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "head_dim": 512,
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 512,
        "max_position_embeddings": 1_048_576,
        "num_experts_per_tok": 6,
        "num_hash_layers": 3,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "q_lora_rank": 1024,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "sliding_window": 128,
        "swiglu_limit": 10.0,
    }

    def __init__(self, loader: Loader) -> None:
        add_transformers_names(loader.checkpoint)
        super().__init__(loader, loader.config | {"num_key_value_heads": 1})
        self.streams: int = self.config["hc_mult"]

    def build(self) -> Decoder:
        tokens, head = self.vocabularies()
        blocks = [
            self.stream_block(f"model.layers.{index}", self.attention_kind(index), self.is_hashed(index))
            for index in range(self.config["num_hidden_layers"])
        ]
        embed, output = InputEmbedding(tokens), self.output("model")
        return StreamDecoder(self.loader, embed, blocks, output, head, self.max_positions, self.streams)

    def has_head(self) -> bool:
        return f"{HEAD}.hnorm.weight" in self.loader.checkpoint

    def prediction_head(self, target: Decoder) -> PredictionHead:
        if self.loader.checkpoint.has_module(f"{HEAD}.self_attn.compressor"):
            raise LaunchError("its layer pools keys, and only a sliding window is supported there.")
        state_norm = self.norm(f"{HEAD}.hnorm")  # All streams share its gains.
        return StreamHead(
            self,
            target,
            self.stream_block(HEAD, SLIDING, is_hashed=False),
            self.output(HEAD),
            norms=(self.norm(f"{HEAD}.enorm"), replace(state_norm, weight=state_norm.weight.repeat(self.streams))),
            projections=(f"{HEAD}.e_proj", f"{HEAD}.h_proj"),
        )

    def attention_kind(self, index: int) -> str:
        config = self.config
        if config.get("layer_types"):
            kind = config["layer_types"][index]
        elif config.get("compress_ratios"):
            ratio = config["compress_ratios"][index]
            kind = KINDS_BY_RATIO.get(ratio, f"compressed {ratio} times")
        else:
            kind = SPARSE if index > 2 and index % 2 else HEAVY
        if kind not in KINDS_BY_RATIO.values():
            raise LaunchError(f"Layer {index} of the model is `{kind}`, which is not supported.")
        return str(kind)

    def is_hashed(self, index: int) -> bool:
        if self.config.get("mlp_layer_types"):
            return bool(self.config["mlp_layer_types"][index] == "hash_moe")
        return bool(index < self.config["num_hash_layers"])

    def rope(self) -> Config:
        """Of the layers without pooled keys, which are not scaled."""
        return self._rope("main", {"rope_type": "default"})

    @cached_property
    def compress_table(self) -> Tensor:
        """The rotary table of the layers with pooled keys."""
        config = self.config
        scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope = self._rope("compress", {"attention_factor": 1.0, **scaling, "rope_theta": config["compress_rope_theta"]})
        return self.loader.place(rotary_table(rope, config["head_dim"], self.max_positions))

    def _rope(self, name: str, published: dict[str, object]) -> Config:
        config = self.config
        share = config.get("partial_rotary_factor")
        if not share:
            share = config.get("qk_rope_head_dim", config["head_dim"] / 8) / config["head_dim"]
        own = (config.get("rope_parameters") or {}).get(name, published)
        return rope_parameters(config | {"rope_scaling": own, "partial_rotary_factor": share}, self.loader.settings)

    def stream_block(self, layer: str, kind: str, is_hashed: bool) -> StreamBlock:
        return StreamBlock(
            self.norm(f"{layer}.input_layernorm"),
            self.compressed_attention(f"{layer}.self_attn", kind),
            self.norm(f"{layer}.post_attention_layernorm"),
            self.mixture(f"{layer}.mlp", is_hashed),
            mixer_connection=self.connection(f"{layer}.attn_hc.", writes=self.streams),
            mlp_connection=self.connection(f"{layer}.ffn_hc.", writes=self.streams),
        )

    def output(self, owner: str) -> StreamOutput:
        return StreamOutput(self.connection(f"{owner}.hc_head.hc_", writes=0), self.norm(f"{owner}.norm"))

    def connection(self, prefix: str, writes: int) -> HyperConnection:
        config, count = self.config, self.streams
        sizes = [count, writes, writes**2] if writes else [count]  # Each part of the weights has one scale.
        scales = self.loader.tensor(f"{prefix}scale", len(sizes)).repeat_interleave(torch.tensor(sizes))
        bias, matrix = (
            self.loader.tensor(f"{prefix}base", sum(sizes)),
            self.loader.tensor(f"{prefix}fn", sum(sizes), count * self.width),
        )
        steps = max(config["hc_sinkhorn_iters"], 1) if writes else 0
        place = self.loader.place
        gates = StreamGates(place(scales), place(bias), count, writes, steps, config["hc_eps"])
        return HyperConnection(place(matrix), config["rms_norm_eps"], gates)

    def compressed_attention(self, module: str, kind: str) -> CompressedAttention:
        config, loader = self.config, self.loader
        count, head_width, latent = config["num_attention_heads"], config["head_dim"], config["q_lora_rank"]
        heads, group_outputs, out = self.output_projections(module)
        query_rows = range(heads.start * head_width, heads.stop * head_width)
        compress = [whole(f"{module}.q_a_proj", latent, self.width), whole(f"{module}.kv_proj", head_width, self.width)]
        compressor = indexer = None
        window = EntryCache(EntryShape(head_width), window=config["sliding_window"])
        if kind != SLIDING:
            compressor = self.compressor(f"{module}.compressor", kind, head_width)
            window.companions = compressor.keys.cache_specs
        if kind == SPARSE:
            indexer = self.indexer(f"{module}.compressor.indexer")
            window.companions = [*window.companions, *indexer.compressor.keys.cache_specs]
        return CompressedAttention(
            ops=loader.ops,
            compress=loader.linear(compress),
            latent_norm=self.norm(f"{module}.q_a_norm"),
            query=loader.linear(
                [Part(f"{module}.q_b_proj", (count * head_width, latent), [query_rows], range(latent))]
            ),
            query_norm=Norm(loader.place(torch.ones(head_width)), config["rms_norm_eps"]),
            key_norm=self.norm(f"{module}.kv_norm"),
            rope=self.head_rope(kind, head_width),
            heads=Heads(len(heads), 1, head_width, latent=head_width),
            sinks=loader.place(self.loader.tensor(f"{module}.sinks", count)[heads.start : heads.stop]),
            compressor=compressor,
            indexer=indexer,
            group_outputs=group_outputs,
            out=out,
            cache_spec=window,
        )

    def output_projections(self, module: str) -> tuple[range, Linear, OutputProjection]:
        """Return this rank's heads, and the two halves of the output projection.

        The first half reads a whole group of heads, so ranks get whole groups. Where there are more ranks than groups,
        several compute the same group's attention, and split its outputs.
        """
        config, loader = self.config, self.loader
        groups, rank = config["o_groups"], config["o_lora_rank"]
        group_heads, left_over = divmod(config["num_attention_heads"], groups)
        if left_over:
            raise LaunchError(f"The model's attention heads cannot be divided into `o_groups`, which is {groups}.")
        shares = split_heads(groups * rank, groups, loader.group.size)
        own_groups, own_outputs = shares[loader.group.rank].kv, shares[loader.group.rank].query
        inputs, matrices = group_heads * config["head_dim"], []
        for group in own_groups:
            outputs = range(group * rank, (group + 1) * rank)
            own = range(max(outputs.start, own_outputs.start), min(outputs.stop, own_outputs.stop))
            part = Part(
                f"{module}.o_a_proj", (groups * rank, inputs), [own], range(inputs), unsharded_outputs=[outputs]
            )
            matrices.append([part])
        last = Part(f"{module}.o_b_proj", (self.width, groups * rank), [range(self.width)], own_outputs)
        heads = range(own_groups.start * group_heads, own_groups.stop * group_heads)
        return heads, loader.stacked_linear(matrices), loader.output_projection(last, [each.query for each in shares])

    def head_rope(self, kind: str, head_width: int) -> Rope:
        table = self.table if kind == SLIDING else self.compress_table
        if table.shape[1] > head_width:
            raise LaunchError(f"The model's config rotates {table.shape[1]} columns of a head that has {head_width}.")
        return Rope(table, start=head_width - table.shape[1], interleaved=True)

    def compressor(self, module: str, kind: str, head_width: int) -> Compressor:
        loader = self.loader
        stride = self.config.get(RATE_KEYS[kind]) or self.config["compress_rates"][kind]
        pooling = KeyPooling(stride, head_width, overlaps=kind == SPARSE)
        pooling = replace(
            pooling, bias=loader.place(self.loader.tensor(f"{module}.position_bias", stride, pooling.values))
        )
        parts = [whole(f"{module}.{name}", pooling.values, self.width, exact=True) for name in ("kv_proj", "gate_proj")]
        keys = PooledKeys(loader.ops, pooling, self.norm(f"{module}.kv_norm"), self.head_rope(kind, head_width))
        return Compressor(loader.linear(parts), keys)

    def indexer(self, module: str) -> PooledIndexer:
        config, loader = self.config, self.loader
        heads, head_width = config["index_n_heads"], config["index_head_dim"]
        choose = Indexer(
            query=loader.linear([whole(f"{module}.q_b_proj", heads * head_width, config["q_lora_rank"])]),
            weights=loader.linear([whole(f"{module}.scorer.weights_proj", heads, self.width, exact=True)]),
            rope=self.head_rope(SPARSE, head_width),
            count=config["index_topk"],
            max_positions=self.max_positions,
        )
        return PooledIndexer(self.compressor(module, SPARSE, head_width), choose)

    def mixture(self, module: str, is_hashed: bool) -> Mixture:
        config = self.config
        count, active, inner = (
            config["n_routed_experts"],
            config["num_experts_per_tok"],
            config["moe_intermediate_size"],
        )
        if config["scoring_func"] not in SCORING:
            raise LaunchError(f"The model's `scoring_func` is {config['scoring_func']}; {list(SCORING)} are supported.")
        routing = Routing(active, SCORING[config["scoring_func"]], scale=config["routed_scaling_factor"])
        if is_hashed:
            by_token = self.loader.tensor(f"{module}.gate.tid2eid", config["vocab_size"], active)
            if by_token.min() < 0 or by_token.max() >= count:
                raise LaunchError(f"`{module}.gate.tid2eid` names an expert outside the model's {count}.")
            routing = replace(routing, by_token=by_token.to(self.loader.ops.device, torch.int32))
        else:
            bias = self.loader.tensor(f"{module}.gate.e_score_correction_bias", count)
            routing = replace(routing, bias=self.loader.place(bias))
        clamped = replace(
            activation(config["hidden_act"], gated=True), limit=config["swiglu_limit"] or None, up_shift=0
        )
        return load_mixture(
            self.loader, module, ExpertShape(count, self.width, inner, clamped), routing, shared_inner=inner
        )
