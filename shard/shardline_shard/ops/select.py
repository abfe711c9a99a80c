"""The choice of device, precision and back end."""

import logging
import platform
from pathlib import Path

import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.parallel import Group

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def select_device(settings: ShardSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (visible := torch.cuda.device_count()) < settings.local_world_size:
        raise LaunchError(
            f"{settings.local_world_size} shards on this node need a GPU each, but torch {torch.__version__} sees "
            f"{visible}; lower --num-shard, or use --device cpu"
        )
    torch.cuda.set_device(settings.local_rank)
    return torch.device("cuda", settings.local_rank)


def select_dtype(settings: ShardSettings, device: torch.device, checkpoint: torch.dtype) -> torch.dtype:
    if settings.dtype != "auto":
        return DTYPES[settings.dtype]
    if device.type == "cpu" or checkpoint == torch.float16:
        return checkpoint
    # bfloat16 has float32's range, which models such as T5 need. Cards before Ampere lack it.
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def select_ops(settings: ShardSettings, device: torch.device, dtype: torch.dtype, group: Group | None = None) -> Ops:
    """Return the tuned back end for the device, or say why not and return the reference."""
    if settings.disable_custom_kernels:
        return ReferenceOps(device, dtype)
    return _gpu_ops(device, dtype, group or Group()) if device.type == "cuda" else _cpu_ops(settings, device, dtype)


def _cpu_ops(settings: ShardSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    from shardline_common.process.cores import usable_cores
    from shardline_shard.ops.cpu import CpuOps, KernelsMissing

    threads = settings.threads or max(1, usable_cores() // settings.local_world_size)
    try:
        ops = CpuOps(dtype, threads)
    except KernelsMissing as error:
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


def _gpu_ops(device: torch.device, dtype: torch.dtype, group: Group) -> Ops:
    try:
        from shardline_shard.ops.cuda import TritonOps, verify

        ops = TritonOps(device, dtype)
        problems = verify(ops)
    except Exception as error:  # Triton fails in many ways: missing, without a C compiler, on an unknown card
        problems = [f"{type(error).__name__}: {error}"]
    # All ranks or none: recording a graph runs collectives, which a rank on the reference ops would never join.
    failed = [rank for rank, verdict in enumerate(group.gather_text("failed" if problems else "")) if verdict]
    if not failed:
        return ops
    logger.error(
        "THE TRITON KERNELS FAILED THEIR START-UP CHECK. Serving with the reference ops on the GPU, which are "
        "correct and much slower. Please report this: %s",
        "; ".join(problems) or f"see the log of shard {failed[0]}",
    )
    return ReferenceOps(device, dtype)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
