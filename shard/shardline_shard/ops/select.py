"""The choice of device, precision and back end."""

import logging
import os
import platform
from pathlib import Path

import torch

from shardline_common.model_files import MODEL_CONFIG, read_optional_json, text_config
from shardline_common.process.cores import node_of_rank, numa_nodes, usable_cores
from shardline_common.process.errors import LaunchError
from shardline_common.process.gpus import count_gpus
from shardline_common.settings import ShardSettings
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.reference import ReferenceOps

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# Text model types whose activations exceed float16's largest value, 65,504.
UNSTABLE_IN_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "gemma3n_text", "glm4", "plamo2"}
WAY_ON = "--disable-custom-kernels serves with plain torch instead, which is much slower."


def select_device(settings: ShardSettings) -> torch.device:
    if not uses_gpu(settings):
        return torch.device("cpu")
    torch.cuda.set_device(settings.local_rank)
    return torch.device("cuda", settings.local_rank)


def uses_gpu(settings: ShardSettings) -> bool:
    """Raises LaunchError where a GPU is required and missing, and warns where one is visible and goes unused."""
    if settings.device == "cpu":
        return False
    obstacle = _gpu_obstacle()
    if obstacle:
        if settings.device == "cuda":
            raise LaunchError(f"--device cuda needs a GPU that torch can use, but {obstacle}")
        if count_gpus(os.environ):
            logger.warning("A GPU IS VISIBLE, BUT SERVING ON THE CPU, which is far slower: %s", obstacle)
        return False
    visible = torch.cuda.device_count()
    if visible < settings.local_world_size:
        raise LaunchError(
            f"{settings.local_world_size} shards on this node need a GPU each, but torch {torch.__version__} sees "
            f"{visible}; lower --num-shard, or use --device cpu"
        )
    return True


def _gpu_obstacle() -> str | None:
    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    cause = "no device was found"
    try:
        torch.cuda.init()
    except RuntimeError as error:  # Unlike `is_available`, it says what the driver answered.
        cause = str(error).strip().rstrip(".")
    return (
        f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}: {cause}. CUDA 13 needs driver 580 or "
        "later; with an older one, use torch or the image built for CUDA 12."
    )


def select_dtype(settings: ShardSettings, device: torch.device, checkpoint: torch.dtype) -> torch.dtype:
    config = read_optional_json(Path(settings.model_path, MODEL_CONFIG))
    family = text_config(config).get("model_type", config.get("model_type"))
    overflows = family in UNSTABLE_IN_FLOAT16
    if settings.dtype != "auto":
        if overflows and settings.dtype == "float16":
            logger.warning("%s models overflow float16, and answers may be empty or wrong. Drop --dtype.", family)
        return DTYPES[settings.dtype]
    if checkpoint == torch.float16 and not overflows:
        return checkpoint
    if device.type == "cpu":
        if checkpoint == torch.float16:
            return torch.bfloat16
        return checkpoint
    # bfloat16 has float32's range. Cards before Ampere lack it.
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    if overflows or family == "t5":
        return torch.float32
    return torch.float16


def select_ops(settings: ShardSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    """Return the tuned back end for the device. A CPU without its kernels gets a warning and the reference."""
    if settings.disable_custom_kernels:
        if settings.reproducible:
            raise LaunchError("--reproducible needs shardline's own kernels; leave out --disable-custom-kernels")
        return ReferenceOps(device, dtype)
    if device.type == "cuda":
        return _gpu_ops(settings, device, dtype)
    return _cpu_ops(settings, device, dtype)


def share_of_cores(settings: ShardSettings) -> int:
    return settings.threads or max(1, usable_cores() // settings.local_world_size)


def _keep_to_numa_node(settings: ShardSettings) -> None:
    """Pin this rank to a NUMA node. Later threads inherit that, and memory is placed on first touch."""
    if not hasattr(os, "sched_getaffinity"):
        return
    nodes = numa_nodes(os.sched_getaffinity(0))
    if len(nodes) < 2:
        return
    cpus = node_of_rank(nodes, settings.local_rank, settings.local_world_size)
    if cpus:
        os.sched_setaffinity(0, cpus)
    elif settings.local_world_size == 1:
        logger.info("This host has %d NUMA nodes. With as many shards, each reads only its own memory", len(nodes))


def _cpu_ops(settings: ShardSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    from shardline_shard.ops.cpu import CpuOps, KernelsMissing

    threads = share_of_cores(settings)
    _keep_to_numa_node(settings)
    try:
        ops = CpuOps(dtype, threads)
    except KernelsMissing as error:
        if settings.reproducible:
            raise LaunchError(f"--reproducible needs the CPU kernels: {error}") from error
        logger.warning(
            "Running on the slow path, where answers may also depend on the batch: %s. "
            "Install a C++ compiler, then install shardline again.",
            error,
        )
        torch.set_num_threads(threads)
        return ReferenceOps(device, dtype)
    except ValueError as error:
        raise LaunchError(str(error)) from error
    torch.set_num_threads(1)  # torch's idle threads spin, on the cores that the kernels need
    return ops


def _gpu_ops(settings: ShardSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    try:
        from shardline_shard.ops.cuda import Hardware, TritonOps
    except ImportError as error:
        raise LaunchError(f"The GPU kernels need Triton: {error}\n{WAY_ON}") from error
    return TritonOps(device, dtype, Hardware.of(device).using(settings))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.split(":")[1].strip()
    return platform.machine()
