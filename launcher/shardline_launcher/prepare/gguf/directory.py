"""A checkpoint's directory for a GGUF model: the small files that its metadata implies, and links to its weights."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from gguf import PoolingType
from tokenizers import Tokenizer

from shardline_common.gguf_files import FLOAT_TYPES, KEPT_TYPES, GgufTensor, read_gguf
from shardline_common.model_files import MODEL_CONFIG
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.config import architecture_section, model_config
from shardline_launcher.prepare.gguf.generation import sampling_defaults
from shardline_launcher.prepare.gguf.pooling import pooling_files, pooling_type, rerank_template
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer

logger = logging.getLogger(__name__)


def write_directory(files: Sequence[Path], directory: Path, targets: Sequence[Path] | None = None) -> Path:
    """`files` are the parts of one model, in order. If they hold only headers, `targets` are the whole files."""
    metadata, tensors = read_gguf(files)
    keys = architecture_section(metadata)
    config = model_config(keys, tensors)
    tokenizer = GgufTokenizer(metadata)
    tokenizer.check(config["vocab_size"])

    generation_config = tokenizer.generation_config() | sampling_defaults(metadata)
    config["bos_token_id"] = generation_config["bos_token_id"]
    config["eos_token_id"] = generation_config["eos_token_id"]
    config["gguf_files"] = [file.name for file in files]
    config["weight_bytes"] = _report_size(files[0], tensors)
    tokenizer_config = tokenizer.config()
    if pooling_type(keys) == PoolingType.RANK:
        tokenizer_config["chat_template"] = rerank_template(files[0], tokenizer.chat_templates())
    contents = {
        MODEL_CONFIG: config,
        "tokenizer_config.json": tokenizer_config,
        "generation_config.json": generation_config,
        **pooling_files(keys, config),
    }

    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content, indent=2))
    _build(tokenizer, files[0]).save(str(directory / "tokenizer.json"), pretty=False)
    for file in targets or files:
        (directory / file.name).symlink_to(file.absolute())
    return directory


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
        if tensor.type not in (*FLOAT_TYPES, *KEPT_TYPES):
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
