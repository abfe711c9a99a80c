"""A checkpoint's directory for a GGUF model: the small files that its metadata implies, and links to its weights."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from gguf import PoolingType
from tokenizers import Tokenizer

from shardline_common.gguf_files import KEPT_TYPES, PLAIN_TYPES, GgufTensor, read_gguf
from shardline_common.model_files import MODEL_CONFIG
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.architecture_keys import refuse_unread
from shardline_launcher.prepare.gguf.config import architecture_section, check_head_file, model_config
from shardline_launcher.prepare.gguf.generation import sampling_defaults
from shardline_launcher.prepare.gguf.pooling import pooling_files, pooling_type, rerank_template
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer
from shardline_launcher.prepare.gguf.tower import with_tower

logger = logging.getLogger(__name__)

OF_THE_WHOLE_MODEL = ("bos_token_id", "eos_token_id", "dtype", "quantization_config", "tie_word_embeddings")


def write_directory(
    files: Sequence[Path],
    directory: Path,
    targets: Mapping[Path, Path] | None = None,
    tower: Path | None = None,
    head: Path | None = None,
) -> Path:
    """`files` are the parts of one model, in order. For a file that is only a header, `targets` has the whole one.

    `tower` and `head` may hold its vision tower and its prediction head. The config's `gguf_files` has those that
    are used.
    """
    metadata, tensors = read_gguf(files)
    keys = architecture_section(metadata)
    config = model_config(keys, tensors)
    contents = pooling_files(keys, tensors, config)
    refuse_unread(keys)
    tokenizer = GgufTokenizer(metadata)
    tokenizer.check(config["vocab_size"])
    tokenizer_config = tokenizer.config()
    if "num_labels" in config:
        tokenizer_config["chat_template"] = rerank_template(files[0], tokenizer.chat_templates())

    generation_config = tokenizer.generation_config() | sampling_defaults(metadata)
    config["bos_token_id"] = generation_config["bos_token_id"]
    config["eos_token_id"] = list(dict.fromkeys([*config.get("eos_token_id", ()), *generation_config["eos_token_id"]]))
    if config.get("ple_layer_ids"):  # The n-gram table stays in the file.
        tensors.pop("per_layer_token_embd.weight", None)
    config["weight_bytes"] = _report_size(files[0], tensors)
    beside: dict[str, Path] = {}
    generates = pooling_type(keys) == PoolingType.NONE
    if head is not None and generates and not any(".nextn." in name for name in tensors):
        with _optional("Serving without its prediction head."):
            check_head_file(head, keys, config)
            config["num_nextn_predict_layers"] = 1
            config["weight_bytes"] += head.stat().st_size
            beside["gguf_head"] = head
    if tower is not None and generates:
        with _optional("Serving text only."):
            whole, contents["preprocessor_config.json"] = with_tower(tower, keys, config, tokenizer)
            whole["text_config"]["weight_bytes"] += tower.stat().st_size
            config = whole | {name: config[name] for name in OF_THE_WHOLE_MODEL if name in config}
            beside["gguf_tower"] = tower
    for name, file in beside.items():
        logger.info("Using %s with %s.", file.name, files[0].name)
        config[name] = file.name
    used = [*files, *beside.values()]
    config["gguf_files"] = [file.name for file in used]

    contents |= {
        MODEL_CONFIG: config,
        "tokenizer_config.json": tokenizer_config,
        "generation_config.json": generation_config,
    }
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content, indent=2))
    _build(tokenizer, files[0]).save(str(directory / "tokenizer.json"), pretty=False)
    for file in used:
        (directory / file.name).symlink_to((targets or {}).get(file, file).absolute())
    return directory


@contextmanager
def _optional(consequence: str) -> Iterator[None]:
    """Nobody asked for a file that only lies beside the model, so its refusal does not stop the launch."""
    try:
        yield
    except LaunchError as error:
        logger.warning("%s %s", consequence, error)


def _build(tokenizer: GgufTokenizer, file: Path) -> Tokenizer:
    try:
        return tokenizer.build()
    except LaunchError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific.
        raise LaunchError(f"The tokenizer in {file} is damaged: {error}") from error


def _report_size(file: Path, tensors: Mapping[str, GgufTensor]) -> int:
    """Return about how many bytes the weights take in memory, and say so if that is more than in the file."""
    stored = held = 0.0
    widened = set()
    for tensor in tensors.values():
        size: float = tensor.nbytes
        stored += size
        if tensor.type not in (*PLAIN_TYPES, *KEPT_TYPES):
            size = 2 * math.prod(tensor.shape)
            widened.add(tensor.type)
        held += size
    if widened:
        logger.warning(
            "%s has weights in %s, which are widened on load: they all take about %.2f GB in memory, and %.2f GB in "
            "the file. %s keep their size.",
            *(file.name, ", ".join(sorted(widened)), held / 1e9, stored / 1e9, ", ".join(KEPT_TYPES)),
        )
    return int(held)
