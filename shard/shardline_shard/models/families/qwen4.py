"""Qwen4 and Qwen3.8-Next: Qwen3.5 with sparse attention, a residual of several streams, and n-gram embeddings."""

from dataclasses import replace
from functools import cached_property

import torch

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.linear import FeedForward
from shardline_shard.layers.lookups import Lookup, RunStartAngles
from shardline_shard.layers.mixer import Mixer
from shardline_shard.layers.ngrams import NgramEmbedding, NgramHash, NgramLayer
from shardline_shard.layers.sparse import EntryCache, EntryShape, PooledKeys
from shardline_shard.layers.sparse_runs import RunIndexer, SparseRunAttention
from shardline_shard.layers.streams import GatedConnection
from shardline_shard.models.decoder import Decoder, InputEmbedding
from shardline_shard.models.experts import whole
from shardline_shard.models.families.mixtures import softmax_mixture
from shardline_shard.models.families.qwen35 import Qwen35
from shardline_shard.models.prediction import FamilyWithHead, PredictionHead, StreamHead
from shardline_shard.models.recurrent import load_delta_net, state_for
from shardline_shard.models.streams import StreamBlock, StreamDecoder, StreamOutput
from shardline_shard.ops.interface import GateFunction, Norm
from shardline_shard.ops.recurrence import Convolution
from shardline_shard.ops.sparse import KeyPooling, Rope
from shardline_shard.ops.streams import StreamGates
from shardline_shard.weights.mapped import MappedTable


class Qwen4(Qwen35, FamilyWithHead):
    defaults = Qwen35.defaults | {
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 256,
        "indexer_n_heads": 16,
        "partial_rotary_factor": 1.0,
    }

    @property
    def streams(self) -> int:
        return int(self.config["hc_count"])

    @cached_property
    def run_starts(self) -> RunStartAngles | None:
        """Only images need it."""
        if "vision_config" not in self.loader.checkpoint.config:
            return None
        return RunStartAngles(self.loader.ops, self.table, self.config["indexer_compress_ratio"])

    def build(self) -> Decoder:
        tokens, head = self.vocabularies()
        blocks = [self.block(f"model.layers.{index}", index) for index in range(self.config["num_hidden_layers"])]
        embed, output = InputEmbedding(tokens), self.output("model")
        return StreamDecoder(self.loader, embed, blocks, output, head, self.max_positions, self.streams)

    def has_head(self) -> bool:
        return "mtp.pre_fc_norm_hidden.weight" in self.loader.checkpoint

    def prediction_head(self, target: Decoder) -> PredictionHead:
        attention = self.sparse_attention("mtp.layers.0.self_attn", run_starts=None)  # A head sees no images.
        return StreamHead(
            self,
            target,
            self.stream_block("mtp.layers.0", attention),
            self.output("mtp"),
            norms=(self.norm("mtp.pre_fc_norm_embedding"), self.stream_norm("mtp.pre_fc_norm_hidden")),
            projections=("mtp.fc_embedding", "mtp.fc_hidden"),
        )

    def block(self, layer: str, index: int) -> StreamBlock:
        lookups: list[Lookup] = []
        if self.attends(index):
            mixer: Mixer = self.sparse_attention(f"{layer}.self_attn", self.run_starts)
            if self.run_starts is not None:
                lookups.append(self.run_starts)
        else:
            mixer = self.delta_net(f"{layer}.linear_attn")
        ngrams = None
        if index + 1 in (self.config.get("ple_layer_ids") or ()):
            ngrams = self.ngram_layer(f"{layer}.ple")
            lookups.append(ngrams.embedding)
        return replace(self.stream_block(layer, mixer), ngrams=ngrams, lookups=lookups)

    def stream_block(self, layer: str, mixer: Mixer) -> StreamBlock:
        around_mixer, around_mlp = f"{layer}.attn_hyper_connection", f"{layer}.mlp_hyper_connection"
        return StreamBlock(
            self.stream_norm(f"{around_mixer}.hc_norm"),
            mixer,
            self.stream_norm(f"{around_mlp}.hc_norm"),
            self.mlp(layer, 0),
            mixer_connection=self.connection(around_mixer, writes=self.streams),
            mlp_connection=self.connection(around_mlp, writes=self.streams),
        )

    def output(self, owner: str) -> StreamOutput:
        module = f"{owner}.hyper_connection_mixer"
        return StreamOutput(self.connection(module, writes=0), self.stream_norm(f"{module}.hc_norm"))

    def stream_norm(self, module: str) -> Norm:
        """Not through `Loader.norm`, since an adapter cannot replace it."""
        weight = self.loader.tensor(f"{module}.weight", self.streams * self.width)
        return Norm(self.loader.place(weight) + 1, self.config["rms_norm_eps"])

    def connection(self, module: str, writes: int) -> GatedConnection:
        loader, count, rank = self.loader, self.streams, self.config["hc_lowrank"]
        down, gates = [whole(f"{module}.input_mix_weight_down", rank, count * self.width, exact=True)], None
        if writes:
            down.append(whole(f"{module}.block_inject_weight", writes, count * self.width, exact=True))
            gates = StreamGates(loader.place(torch.ones(writes)), loader.place(torch.zeros(writes)), 0, writes)
        return GatedConnection(
            down=loader.linear(down),
            scales=loader.place(torch.full((1, rank + writes), 1 / count)).to(loader.ops.activation_dtype),
            up=loader.linear([whole(f"{module}.input_mix_weight_up", count * self.width, rank, exact=True)]),
            mean=loader.place(torch.full((1, count), 1 / count)),
            gates=gates,
        )

    def delta_net(self, module: str) -> Mixer:
        function: GateFunction = self.config.get("output_gate_type") or "silu"
        if function not in ("silu", "sigmoid"):
            raise LaunchError(f"The model's `output_gate_type` is {function}; silu and sigmoid are supported.")
        return replace(load_delta_net(self.loader, module, self.config), gate_function=function)

    def sparse_attention(self, module: str, run_starts: RunStartAngles | None) -> SparseRunAttention:
        config, loader, dense = self.config, self.loader, self.attention(module, 0)
        heads, head_width = config["indexer_n_heads"], config["indexer_head_dim"]
        stride = config["indexer_compress_ratio"]
        if self.table.shape[1] > head_width:
            raise LaunchError(f"The model's config rotates {self.table.shape[1]} columns of a head of {head_width}.")
        # A prefix resumes at a snapshot of the delta nets, by when a window's blocks might be gone. So all are kept.
        key_norm, pooling = self.norm(f"{module}.indexer.k_layernorm"), KeyPooling(stride, head_width)
        keys = PooledKeys(loader.ops, pooling, key_norm, Rope(self.table), run_starts, keeps_inputs=True)
        indexer = RunIndexer(
            project=loader.linear([whole(f"{module}.indexer.index_qk_proj", (heads + 1) * head_width, self.width)]),
            query_norm=self.norm(f"{module}.indexer.q_layernorm"),
            keys=keys,
            count=config["indexer_budget"] // stride,
            max_tokens=self.max_positions,
        )
        cache_spec = EntryCache(EntryShape(2 * dense.heads.kv * dense.heads.width))
        cache_spec.companions = keys.cache_specs
        return SparseRunAttention(dense, indexer, cache_spec)

    def ngram_layer(self, module: str) -> NgramLayer:
        config, loader, columns = self.config, self.loader, self.streams * self.width
        inputs, size, dilation = (
            config.get("ple_embed_dim") or self.width,
            config["ple_conv_kernel_size"],
            config["ngram_size"],
        )
        taps = torch.zeros((size - 1) * dilation + 1, columns)
        taps[::dilation] = loader.tensor(f"{module}.conv1d.weight", columns, 1, size)[:, 0].T
        convolution = Convolution(loader.place(taps), None, silu=True)
        parts = [whole(f"{module}.key_proj", columns, inputs), whole(f"{module}.value_proj", self.width, inputs)]
        return NgramLayer(
            embedding=self.ngram_embedding(f"{module}.ple_embedding", inputs),
            project=loader.linear(parts),
            key_norm=self.stream_norm(f"{module}.norm_key"),
            query_norm=self.stream_norm(f"{module}.norm_query"),
            convolution_norm=self.stream_norm(f"{module}.norm_conv"),
            convolution=convolution,
            state=state_for(loader, convolution, None),
            count=self.streams,
        )

    def ngram_embedding(self, module: str, width: int) -> NgramEmbedding:
        config, loader = self.config, self.loader
        # The table was trained with the text model's own token. A fine-tune often gives the wrapper a chat's.
        own_config = {**config, **(loader.checkpoint.config.get("text_config") or {})}
        longest, eos = config["ngram_size"], own_config.get("eos_token_id")
        if isinstance(eos, list):
            eos = eos[0]
        if eos is None:
            raise LaunchError("The model's config has no `eos_token_id`, which its n-gram embeddings need.")
        heads = (longest - 1) * config["heads_per_ngram"]
        hashing = NgramHash(
            multipliers=loader.tensor(f"{module}.layer_multipliers", longest),
            sizes=loader.tensor(f"{module}.ngram_heads_vocab_sizes", heads),
            offsets=loader.tensor(f"{module}.ngram_heads_offsets", heads),
            eos=eos,
        )
        table = MappedTable(loader.checkpoint, f"{module}.ngram_embedding", width // heads)
        needed = int((hashing.offsets + hashing.sizes).max())
        if needed > len(table):
            raise LaunchError(f"`{module}.ngram_embedding` has {len(table)} rows, and its hashes need {needed}.")
        return NgramEmbedding(loader.ops, hashing, table)


class Qwen4Moe(Qwen4):
    """Qwen3.8-Next is the same, and was published first."""

    defaults = Qwen4.defaults | {
        "heads_per_ngram": 8,
        "indexer_n_heads": 4,
        "ngram_size": 3,
        "norm_topk_prob": True,
        "ple_conv_kernel_size": 4,
    }

    def mlp(self, layer: str, index: int) -> FeedForward:
        config = self.config
        inner, shared = config["moe_intermediate_size"], config["shared_expert_intermediate_size"]
        return softmax_mixture(self, f"{layer}.mlp", inner, renormalize=config["norm_topk_prob"], shared_inner=shared)
