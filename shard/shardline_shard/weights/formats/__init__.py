"""Weight formats. Each maps a slice of a checkpoint's matrix to a `Weight`, which stays quantized in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardline_common.model_files import text_config
from shardline_common.process.errors import LaunchError
from shardline_shard.weights.formats.awq import Awq
from shardline_shard.weights.formats.compressed import CompressedTensors
from shardline_shard.weights.formats.floats import Fp8, ModelOpt, Mxfp4
from shardline_shard.weights.formats.gptq import Gptq
from shardline_shard.weights.formats.groups import concatenate, runs
from shardline_shard.weights.formats.plain import WeightFormat
from shardline_shard.weights.formats.rounding import ON_LOAD
from shardline_shard.weights.formats.settings import warn_of_unknown_keys

__all__ = ["WeightFormat", "concatenate", "quantized_modules", "runs", "weight_format"]


def _ggml(config: Mapping[str, Any]) -> WeightFormat:
    from shardline_shard.weights.formats.ggml import Ggml  # the gguf package takes a while to import

    return Ggml(config)


METHODS: dict[str, Callable[[Mapping[str, Any]], WeightFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gguf": _ggml,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")
"""A module that has one of these tensors is quantized."""
STACK_MARKS = ("_blocks", "_scale_inv", "_weight_scale")
STACK_PARTS = ("", *STACK_MARKS, "_scales", "_weight_scale_2", "_input_scale", "_activation_scale")


def weight_format(config: Mapping[str, Any], quantize: str | None) -> WeightFormat:
    """Choose the format from a checkpoint's config.json and the `--quantize` flag."""
    if quantize is not None and quantize not in ON_LOAD:
        raise LaunchError(f"weights cannot be quantized to {quantize} on load; use --quantize {' or '.join(ON_LOAD)}")
    section = text_config(config).get("quantization_config") or config.get("compression_config")
    if not section:
        if quantize:
            return ON_LOAD[quantize]()
        return WeightFormat()
    method = str(section.get("quant_method") or (section.get("producer") or {}).get("name")).lower()
    if method not in METHODS:
        raise LaunchError(
            f"the checkpoint is quantized with {method}, which is not supported; use one quantized with "
            f"{', '.join(METHODS)}, or the original checkpoint with --quantize int8"
        )
    if quantize not in (None, "fp8"):  # TGI takes that for fp8 checkpoints too
        raise LaunchError(f"the checkpoint is already quantized with {method}; leave out --quantize")
    warn_of_unknown_keys(section)
    return METHODS[method](section)


def quantized_modules(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the quantized modules and stacks of experts, each with the names of its tensors other than the bias."""
    stored = set(names)
    children, found = defaultdict(list), {}
    for name in stored:
        if not name.endswith(".bias"):
            children[name.rpartition(".")[0]].append(name)
    for name in stored:
        if name.endswith(MARKS):
            module = name.rpartition(".")[0]
            found[module] = sorted(children[module])
        for mark in STACK_MARKS:
            if name.endswith(f"_proj{mark}"):
                module = name.removesuffix(mark)
                found[module] = [module + part for part in STACK_PARTS if module + part in stored]
    return found
