"""What a checkpoint's files say about it, for a model that may not be loaded. The functions block."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from safetensors import safe_open

from shardline_common.model_files import MODEL_CONFIG, IncompleteWeights, read_optional_json, text_config, weight_files
from shardline_router.chat.model import ChatModel
from shardline_router.chat.template import ChatTemplate
from shardline_router.core.errors import TemplateError
from shardline_router.service.served import ServedModel
from shardline_router.text.infill import infill_format
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """A number that the files do not give is 0."""

    family: str
    format: str
    size: int
    modified: float
    parameters: int
    precision: str
    """The type that most weights are stored in."""
    width: int
    has_vision: bool


@dataclass(frozen=True, slots=True)
class Abilities:
    template: str = ""
    reasons: bool = False
    infills: bool = False


@cache
def read_facts(model_path: str) -> Facts:
    directory = Path(model_path)
    config = read_optional_json(directory / MODEL_CONFIG)
    files = [directory / name for name in config.get("gguf_files", ())] or _weight_files(directory)
    counts = _count_weights(files)
    precision = max(counts, key=counts.__getitem__, default="")
    parameters = counts.total()
    if "quantization_config" in config:  # Its tensors pack several weights into each element.
        precision, parameters = config["quantization_config"].get("quant_method", ""), 0
    return Facts(
        family=config.get("model_type", ""),
        format=files[0].suffix.removeprefix(".") if files else "",
        size=sum(file.stat().st_size for file in files),
        modified=max(path.stat().st_mtime for path in files or [directory]),
        parameters=parameters,
        precision=precision,
        width=text_config(config).get("hidden_size") or 0,
        has_vision="vision_config" in config,
    )


def _weight_files(directory: Path) -> list[Path]:
    try:
        return weight_files(directory)
    except IncompleteWeights:  # The router itself reads no weights, and may run without them.
        return []


def _count_weights(files: list[Path]) -> Counter[str]:
    """By their type, from the files' headers."""
    counts: Counter[str] = Counter()
    for file in files:
        if file.suffix == ".gguf":
            from shardline_common.gguf_files import read_header  # Other servers need not import `gguf`.

            for tensor in read_header(file)[1].values():
                counts[tensor.type] += math.prod(tensor.shape)
        elif file.suffix == ".safetensors":
            with safe_open(file, framework="numpy") as tensors:
                for part in map(tensors.get_slice, tensors.keys()):
                    counts[part.get_dtype()] += math.prod(part.get_shape())
    return counts


@cache
def read_abilities(model: ServedModel) -> Abilities:
    if "generate" not in model.tasks:
        return Abilities()
    settings = model.settings
    tokenizer = Tokenizer(settings) if model.service is None else model.service.tokenizer
    infills = infill_format(tokenizer) is not None
    try:
        template = ChatTemplate.load(settings.model_path, settings.tokenizer_config_path)
        return Abilities(template.source, ChatModel(template, tokenizer).reasons, infills)
    except TemplateError:
        return Abilities(infills=infills)
