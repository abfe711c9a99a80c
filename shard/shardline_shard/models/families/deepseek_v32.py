"""DeepSeek V3.2 and GLM-5: DeepSeek V3, where each token attends only to those that an indexer chooses."""

from shardline_common.process.errors import LaunchError
from shardline_shard.layers.mixer import Mixer
from shardline_shard.layers.sparse import EntryCache, EntryShape, Indexer
from shardline_shard.layers.sparse_latent import SparseLatentAttention, TokenIndexer
from shardline_shard.models.experts import whole
from shardline_shard.models.families.deepseek import DeepseekV3
from shardline_shard.models.latent import load_latent_attention
from shardline_shard.ops.sparse import Rope

INDEX_KEY_EPS = 1e-6


class DeepseekV32(DeepseekV3):
    defaults = DeepseekV3.defaults | {
        "index_head_dim": 128,
        "index_n_heads": 64,
        "index_topk": 2048,
        "indexer_rope_interleave": False,
        "max_position_embeddings": 163_840,
    }

    def mixer(self, layer: str, index: int) -> Mixer:
        config, module = self.config, f"{layer}.self_attn"
        if not config["q_lora_rank"]:
            raise LaunchError("The model's `q_lora_rank` is not set, and its indexer reads the compressed queries.")
        dense = load_latent_attention(self.loader, module, config, self.scores(index), self.rotation(module, index))
        parts, indexer = [EntryShape(dense.heads.width)], None
        is_prediction_head = layer != f"{self.prefix}.layers.{index}"
        if is_prediction_head or self.has_indexer(index):
            indexer = self.indexer(f"{module}.indexer")
            parts.append(EntryShape(config["index_head_dim"]))
        elif index == 0:
            raise LaunchError("The model's first layer shares an indexer, but no layer before it has one.")
        return SparseLatentAttention(dense, Rope(self.table), indexer, EntryCache(*parts))

    def has_indexer(self, index: int) -> bool:
        return True

    def indexer(self, module: str) -> TokenIndexer:
        config, loader = self.config, self.loader
        heads, head_width = config["index_n_heads"], config["index_head_dim"]
        choose = Indexer(
            query=loader.linear([whole(f"{module}.wq_b", heads * head_width, config["q_lora_rank"])]),
            weights=loader.linear([whole(f"{module}.weights_proj", heads, self.width, exact=True)]),
            rope=Rope(self.table, interleaved=config["indexer_rope_interleave"]),
            count=config["index_topk"],
            max_positions=self.max_positions,
        )
        key = loader.linear([whole(f"{module}.wk", head_width, self.width)])
        return TokenIndexer(key, loader.norm(f"{module}.k_norm", INDEX_KEY_EPS, centered=True), choose)


class GlmMoeDsa(DeepseekV32):
    defaults = DeepseekV32.defaults | {
        "index_n_heads": 32,
        "index_skip_topk_offset": 2,
        "index_topk_freq": 1,
        "indexer_rope_interleave": True,
        "max_position_embeddings": 202_752,
        "n_group": 1,
        "q_lora_rank": 2048,
        "rms_norm_eps": 1e-5,
        "topk_group": 1,
    }

    def has_indexer(self, index: int) -> bool:
        config = self.config
        kinds = config.get("indexer_types") or config.get("index_topk_pattern")
        if kinds:
            return kinds[index] not in ("shared", "S")
        past_offset = max(index + 1 - config["index_skip_topk_offset"], 0)
        return bool(past_offset % max(config["index_topk_freq"], 1) == 0)
