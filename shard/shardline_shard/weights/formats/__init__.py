"""Weight formats. Each maps a slice of a checkpoint's matrix to a `Weight`, which stays quantized in memory."""

from collections.abc import Callable, Mapping
from typing import Any

from shardline_common.process.errors import LaunchError
from shardline_shard.weights.formats.awq import Awq
from shardline_shard.weights.formats.compressed import CompressedTensors, FineGrainedFp8
from shardline_shard.weights.formats.gptq import Gptq
from shardline_shard.weights.formats.groups import concatenate
from shardline_shard.weights.formats.plain import Int8OnLoad, WeightFormat

__all__ = ["WeightFormat", "concatenate", "weight_format"]

METHODS: dict[str, Callable[[Mapping[str, Any]], WeightFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": FineGrainedFp8,
    "gptq": Gptq,
}


def weight_format(config: Mapping[str, Any], quantize: str | None) -> WeightFormat:
    """Choose the format from a checkpoint's config.json and the `--quantize` flag."""
    if quantize not in (None, "int8"):
        raise LaunchError(f"weights cannot be quantized to {quantize} on load; use --quantize int8")
    section = config.get("quantization_config") or config.get("compression_config")
    if not section:
        return Int8OnLoad() if quantize else WeightFormat()
    method = str(section.get("quant_method")).lower()
    if method not in METHODS:
        raise LaunchError(
            f"the checkpoint is quantized with {method}, which is not supported; use one quantized with "
            f"{', '.join(METHODS)}, or the original checkpoint with --quantize int8"
        )
    if quantize:
        raise LaunchError(f"the checkpoint is already quantized with {method}; leave out --quantize")
    return METHODS[method](section)
