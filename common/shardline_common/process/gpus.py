"""The GPUs that this process has been given, found without torch, which may be unable to use them."""

import ctypes
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile

from shardline_common.flags import comma_list
from shardline_common.process.errors import LaunchError


def count_gpus(environment: Mapping[str, str]) -> int:
    """Count the entries of the variables that make GPUs visible, or else ask the driver."""
    cuda, container = environment.get("CUDA_VISIBLE_DEVICES"), environment.get("NVIDIA_VISIBLE_DEVICES", "all")
    if cuda is not None and cuda != "all":
        return len(list(takewhile(lambda entry: entry not in ("-1", "NoDevFiles"), comma_list(cuda))))
    # Device plugins that inject GPUs by other means leave `void` or a directory here.
    if container not in ("all", "none", "void", "") and not container.startswith("/"):
        return len(comma_list(container))
    return _ask_driver()


def gpu_memory() -> int:
    """The bytes of the smallest card."""
    with _driver() as nvml:
        sizes = list(_sizes(nvml)) if nvml else []
    if not sizes:
        raise LaunchError("NVML cannot tell the GPUs' memory, so models cannot share them. Use --device cpu for them.")
    return min(sizes)


def _ask_driver() -> int:
    with _driver() as nvml:
        return _count(nvml) if nvml else 0


@contextmanager
def _driver() -> Iterator[ctypes.CDLL | None]:
    """NVML, or None without a working driver."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        nvml = None
    if nvml is None or nvml.nvmlInit_v2() != 0:
        yield None
        return
    try:
        yield nvml
    finally:
        nvml.nvmlShutdown()


def _count(nvml: ctypes.CDLL) -> int:
    count = ctypes.c_uint(0)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return count.value


def _sizes(nvml: ctypes.CDLL) -> Iterator[int]:
    for index in range(_count(nvml)):
        handle = ctypes.c_void_p()
        total_free_used = (ctypes.c_ulonglong * 3)()
        has_handle = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0
        if has_handle and nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used) == 0:
            yield int(total_free_used[0])
