"""The shards' part of the fingerprint: a hash of everything that sets the bits of logits and of the KV cache."""

from functools import cache
from pathlib import Path

import torch

import shardline_shard
from shardline_common.identity import combined_digest, file_digest, matching_files, package_versions
from shardline_common.settings import ShardSettings
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.select import device_name

PACKAGE = Path(shardline_shard.__file__).parent
SOURCE_FILES = ("**/*.py", "**/*.cpp", "**/*.h")
FLAGS = (
    "kv_cache_dtype",
    "rope_scaling",
    "rope_factor",
    "max_total_tokens",  # It sets the frequencies of dynamic and longrope scaling.
)
GPU_FLAGS = (
    "reproducible",
    "cuda_kernels",
    "max_lora_rank",  # It sets the tiles of an adapter's products.
)


@cache
def source_digest(package: Path) -> str:
    """Hash the shard's own code, so that a changed kernel never loads the blocks that the old one computed."""
    return combined_digest([file_digest(file) for file in matching_files(package, SOURCE_FILES)])


def rank_fingerprint(model: Model, ops: Ops, settings: ShardSettings) -> str:
    """Return this rank's `InfoResponse.fingerprint`, for the weights that `model` holds now.

    The ranks of a node share their files and hardware, so the first speaks for all, and the others return "".
    """
    if settings.local_rank > 0:
        return ""
    spec = model.spec
    facts: dict[str, object] = {
        "source": source_digest(PACKAGE),
        "checkpoint": model.identity.digest,
        "lane": spec.implementation,
        "dtype": str(ops.dtype),
        "quantization": spec.quantization,
        "backend": ops.name,
        "instruction_set": ops.instruction_set,
        # torch computes rotary tables, quantizes on load, and runs part of a vision tower.
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
    }
    flags, packages = list(FLAGS), ["torch"]
    if ops.device.type == "cuda":
        facts["card"] = device_name(ops.device)  # Its number of processors decides how sums are split.
        flags += GPU_FLAGS
        packages.append("triton")
    if spec.implementation != "native" or spec.modalities:
        packages += ["transformers", "pillow"]
    if spec.implementation != "native" and settings.trust_remote_code:
        facts["model_source"] = [file_digest(file) for file in matching_files(model.identity.directory, ["*.py"])]
    if spec.pooling is not None and spec.pooling.whole_inputs:
        flags.append("max_batch_prefill_tokens")  # An input may be truncated to the rows of one step.
    if spec.implementation != "native" or not ops.reproducible:
        facts["shards"] = settings.tensor_parallel_size
        flags.append("enable_expert_parallel")
    facts["flags"] = {name: getattr(settings, name) for name in flags}
    facts["packages"] = package_versions(*packages)
    return combined_digest(facts)
