"""The config.json for a GGUF file's metadata.

What the metadata leaves out has the value that llama.cpp gives it, since files are made to be right there.
transformers' own GGUF configs are not used: they skip the keys that they do not know, such as rotary scaling.
"""

from pathlib import Path

from shardline_common.gguf_files import BLOCK, Metadata, read_gguf
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.architecture_keys import USED
from shardline_launcher.prepare.gguf.architectures import ARCHITECTURES
from shardline_launcher.prepare.gguf.decoder import Settings, Tensors
from shardline_launcher.prepare.gguf.keys import TEXT, Section
from shardline_launcher.prepare.gguf.pooling import pooling_settings

EMBEDDING = "token_embd.weight"
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def architecture_section(metadata: Metadata) -> Section:
    """Refuse a file that holds no model of a supported architecture."""
    general = Section(metadata, "general.", {"architecture": TEXT, "type": TEXT})
    architecture = general["architecture"]
    file_type = general.get("type", "model")
    if file_type != "model" or architecture == "clip":
        raise LaunchError(f"{metadata.path} holds no language model, but a part for one: its type is {file_type}.")
    if architecture not in ARCHITECTURES:
        raise LaunchError(
            f"{metadata.path} has the architecture {architecture}, and GGUF files are served for "
            f"{', '.join(ARCHITECTURES)}. Use the checkpoint that it was made from."
        )
    return Section(metadata, f"{architecture}.", USED)


def model_config(keys: Section, tensors: Tensors) -> Settings:
    """Refuse any key that it reads and cannot obey."""
    if EMBEDDING not in tensors or len(tensors[EMBEDDING].shape) != 2:
        raise LaunchError(f"{keys.path} has no matrix `{EMBEDDING}`, so it holds no whole model.")
    architecture = ARCHITECTURES[keys.prefix.removesuffix(".")]
    config = architecture(keys, tensors, _sizes(keys, tensors))
    _check_widths(keys, tensors, config)
    config |= pooling_settings(keys, tensors, config)

    if any(tensor.type not in DTYPES for tensor in tensors.values()):
        return config | {"quantization_config": {"quant_method": "gguf"}, "dtype": "bfloat16"}
    return config | {"dtype": DTYPES[tensors[EMBEDDING].type]}


def _sizes(keys: Section, tensors: Tensors) -> Settings:
    """The settings that all architectures share."""
    vocab_size, hidden_size = tensors[EMBEDDING].shape
    keys.expect("embedding_length", hidden_size, f"the width of `{EMBEDDING}`")
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": keys.get("feed_forward_length"),
        "num_hidden_layers": _count_layers(keys, tensors),
        "num_nextn_predict_layers": keys.get("nextn_predict_layers", 0),
        "num_attention_heads": keys["attention.head_count"],
        "max_position_embeddings": keys["context_length"],
        "tie_word_embeddings": "output.weight" not in tensors,
    }


def _count_layers(keys: Section, tensors: Tensors) -> int:
    """The last blocks may be for multi-token prediction. They only draft, so they may be absent."""
    block_count = keys["block_count"]
    layers: int = block_count - keys.get("nextn_predict_layers", 0)
    if layers < 1:
        raise keys.refusal("nextn_predict_layers", f"the file has only {block_count} blocks")
    names = (name.removeprefix("enc.") for name in tensors)  # T5 counts the layers of its encoder.
    stored = {int(match[1]) for match in map(BLOCK.match, names) if match}
    if max(stored, default=0) >= block_count:
        raise keys.refusal("block_count", f"it also has tensors of `blk.{max(stored)}`")
    for layer in range(layers):
        if layer not in stored:
            raise keys.refusal("block_count", f"it has no tensors of `blk.{layer}`")
    return layers


def _check_widths(keys: Section, tensors: Tensors, config: Settings) -> None:
    """Check what is left once the architecture has replaced the sizes that it lets differ."""
    if isinstance(config["intermediate_size"], list):
        raise keys.refusal("feed_forward_length", "this architecture needs one value for all layers")
    has_dense_mlp = any(name.endswith(".ffn_up.weight") for name in tensors)
    if has_dense_mlp and not keys["feed_forward_length"]:
        raise keys.refusal("feed_forward_length", "it must be the size of `ffn_up`")
    if "embedding_length_out" in keys.unread() and keys["embedding_length_out"]:
        keys.expect("embedding_length_out", config["hidden_size"], "since no projection follows the last layer")


def check_head_file(file: Path, keys: Section, config: Settings) -> None:
    """Refuse a file that holds no prediction head for this model."""
    metadata, tensors = read_gguf([file])
    own = architecture_section(metadata)
    is_same_model = own.prefix == keys.prefix and own["embedding_length"] == config["hidden_size"]
    if not is_same_model or f"blk.{config['num_hidden_layers']}.nextn.hnorm.weight" not in tensors:
        raise LaunchError(f"{file} has no prediction head for this model.")
