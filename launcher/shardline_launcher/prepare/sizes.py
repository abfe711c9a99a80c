"""What a text model's config says of its size, read without torch and without its weights."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardline_common.settings import Options

_BYTES_PER_NUMBER = {"float32": 4, "float16": 2, "bfloat16": 2}
_QUANTIZED_BYTES = {"int8": 1, "fp8": 1, "int4": 0.6}


def head_count(text: Mapping[str, Any]) -> int | None:
    return _first(text, "num_attention_heads", "n_head", "num_heads", "n_heads")


def most_positions(text: Mapping[str, Any], options: Options) -> int | None:
    """No family serves more positions than this. None if the config sets no limit."""
    trained = _first(text, "max_position_embeddings", "n_positions")
    if not trained or trained < 0 or text.get("is_encoder_decoder") or text.get("alibi"):
        return None
    factors = [1.0, options.rope_factor or 1.0]
    for section in ("rope_scaling", "rope_parameters"):
        factors += _factors(text.get(section))
    return int(trained * max(factors))


def weight_bytes(stored: int, text: Mapping[str, Any], options: Options) -> int:
    """The memory that files of `stored` bytes take once they are loaded."""
    if "quantization_config" in text:
        stored -= _mapped_numbers(text)  # They take at least a byte each.
        return int(text.get("weight_bytes", stored))  # Some types of GGUF are widened.
    in_files = _BYTES_PER_NUMBER[stored_type(text)]
    stored -= _mapped_numbers(text) * in_files
    in_memory: float = _BYTES_PER_NUMBER.get(options.dtype, in_files)
    if options.quantize in _QUANTIZED_BYTES:
        in_memory = _QUANTIZED_BYTES[options.quantize]
    return int(stored * in_memory // in_files)


def stored_type(text: Mapping[str, Any]) -> str:
    name = text.get("dtype") or text.get("torch_dtype")
    return str(name) if name in _BYTES_PER_NUMBER else "float32"


def _mapped_numbers(text: Mapping[str, Any]) -> int:
    """Qwen4's n-gram tables stay in their files."""
    tables = len(text.get("ple_layer_ids") or ())
    rows = _first(text, "ngram_vocab_size_base") or 0
    width = _first(text, "ple_embed_dim", "hidden_size") or 0
    return tables * rows * width


def _factors(section: object) -> Iterator[float]:
    """A section may hold one for each type of layer."""
    if isinstance(section, dict):
        for name, value in section.items():
            if name == "factor" and isinstance(value, int | float):
                yield value
            yield from _factors(value)


def _first(text: Mapping[str, Any], *keys: str) -> int | None:
    return next((text[key] for key in keys if isinstance(text.get(key), int)), None)
