"""The architectures with learned positions or position biases: GPT-2, BLOOM, BERT and T5."""

from shardline_common.gguf_files import CLASSIFIER
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.decoder import Settings, Tensors, attention_heads, expect_shape
from shardline_launcher.prepare.gguf.keys import Section


def _epsilon_of_plain_heads(keys: Section, config: Settings) -> float:
    """Refuse grouped or resized heads, and return the epsilon of the layer norms."""
    heads, width = config["num_attention_heads"], config["hidden_size"]
    if width % heads:
        raise keys.refusal("attention.head_count", f"it must divide the width, {width}")
    keys.expect("attention.head_count_kv", heads, "the number of query heads")
    for name in ("attention.key_length", "attention.value_length"):
        keys.expect(name, width // heads, "since the heads divide the width")
    return float(keys["attention.layer_norm_epsilon"])


def gpt2(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    return config | {
        "model_type": "gpt2",
        "layer_norm_epsilon": _epsilon_of_plain_heads(keys, config),
        "n_embd": config["hidden_size"],
        "n_inner": config["intermediate_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_positions": config["max_position_embeddings"],
    }


def bloom(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """ALiBi sets no limit on the positions. The converter writes the width as the context's length."""
    keys.expect("feed_forward_length", 4 * config["hidden_size"], "four times the width")
    config = config | {"model_type": "bloom", "layer_norm_epsilon": _epsilon_of_plain_heads(keys, config)}
    del config["max_position_embeddings"]
    return config


def bert(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """RoBERTa and DistilBERT are stored as BERT, the first without the positions that it skips."""
    keys.expect("attention.causal", False, "since this is an encoder")
    shape = (config["max_position_embeddings"], config["hidden_size"])
    expect_shape(keys, tensors, "position_embd.weight", shape, "context_length")
    config = config | {"model_type": "bert", "layer_norm_eps": _epsilon_of_plain_heads(keys, config)}
    labels = keys.get("classifier.output_labels")
    if CLASSIFIER not in tensors:
        return config
    if "cls.weight" not in tensors or "token_types.weight" not in tensors:
        raise LaunchError(
            f"{keys.path} is a classifier of BERT or DistilBERT, whose pooler or activation GGUF does not record. Use "
            "the checkpoint that it was made from."
        )
    if labels is None:
        count = tensors[CLASSIFIER].shape[:-1] or (1,)
        labels = [f"LABEL_{index}" for index in range(count[0])]
    return config | {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}


def t5(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    heads = config["num_attention_heads"]
    keys.expect("attention.head_count_kv", heads, "the number of query heads")
    shape = (keys["attention.relative_buckets_count"], heads)
    expect_shape(keys, tensors, ".attn_rel_b.weight", shape, "attention.relative_buckets_count")
    config = config | {
        "model_type": "t5",
        "is_encoder_decoder": True,
        "d_model": config["hidden_size"],
        "d_ff": config["intermediate_size"],
        "d_kv": attention_heads(keys, tensors, config)["head_dim"],
        "num_heads": heads,
        "num_layers": config["num_hidden_layers"],
        "num_decoder_layers": keys.get("decoder_block_count"),
        "feed_forward_proj": "gated-gelu" if "enc.blk.0.ffn_gate.weight" in tensors else "relu",
        "layer_norm_epsilon": keys["attention.layer_norm_rms_epsilon"],
        "decoder_start_token_id": keys.get("decoder_start_token_id", 0),
    }
    del config["max_position_embeddings"]  # Relative positions set no limit.
    return config
