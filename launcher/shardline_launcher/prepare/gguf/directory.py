"""A checkpoint's directory for a GGUF model: the small files that its metadata implies, and links to its weights."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardline_common.gguf_files import FLOAT_TYPES, KEPT_TYPES, WIDER_BITS, GgufTensor, read_gguf
from shardline_common.model_files import MODEL_CONFIG
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.config import model_config
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer

logger = logging.getLogger(__name__)


def write_directory(files: Sequence[Path], directory: Path, targets: Sequence[Path] | None = None) -> Path:
    """`files` are the parts of one model, in order. If they hold only headers, `targets` are the whole files."""
    metadata, tensors = read_gguf(files)
    config = model_config(metadata, tensors)
    try:
        tokenizer = GgufTokenizer(metadata)
        built, settings, generation = tokenizer.build(), tokenizer.config(), tokenizer.generation_config()
    except LaunchError:
        raise
    except Exception as error:  # tokenizers raises nothing more specific.
        raise LaunchError(f"The tokenizer in {files[0]} is damaged: {error}") from error
    directory.mkdir(parents=True, exist_ok=True)
    built.save(str(directory / "tokenizer.json"), pretty=False)
    config |= {name: generation[name] for name in ("bos_token_id", "eos_token_id")}
    config |= {"gguf_files": [file.name for file in files], "weight_bytes": _report_size(files[0], tensors)}
    contents = {MODEL_CONFIG: config, "tokenizer_config.json": settings, "generation_config.json": generation}
    for name, content in contents.items():
        (directory / name).write_text(json.dumps(content, indent=2))
    for file in targets or files:
        (directory / file.name).symlink_to(file.absolute())
    return directory


def _report_size(file: Path, tensors: Mapping[str, GgufTensor]) -> int:
    """Return about how many bytes the weights take in memory, and say so if that is more than in the file."""
    stored = held = 0.0
    widened = set()
    for tensor in tensors.values():
        size: float = tensor.nbytes
        stored += size
        if tensor.type not in (*FLOAT_TYPES, *KEPT_TYPES):
            size = math.prod(tensor.shape) * WIDER_BITS.get(tensor.type, 16) / 8
            widened.add(tensor.type)
        held += size
    if widened:
        logger.warning(
            "%s has weights in %s, which are widened on load: they all take about %.2f GB in memory, and %.2f GB in "
            "the file. %s keep their size.",
            *(file.name, ", ".join(sorted(widened)), held / 1e9, stored / 1e9, ", ".join(KEPT_TYPES)),
        )
    return int(held)
