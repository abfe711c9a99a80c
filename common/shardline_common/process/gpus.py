"""The GPUs that this process has been given, found without torch, which may be unable to use them."""

import ctypes
from collections.abc import Mapping
from itertools import takewhile

from shardline_common.flags import comma_list


def count_gpus(environment: Mapping[str, str]) -> int:
    """Count the entries of the variables that make GPUs visible, or else ask the driver."""
    cuda, container = environment.get("CUDA_VISIBLE_DEVICES"), environment.get("NVIDIA_VISIBLE_DEVICES", "all")
    if cuda is not None and cuda != "all":
        return len(list(takewhile(lambda entry: entry not in ("-1", "NoDevFiles"), comma_list(cuda))))
    # Device plugins that inject GPUs by other means leave `void` or a directory here.
    if container not in ("all", "none", "void", "") and not container.startswith("/"):
        return len(comma_list(container))
    return _ask_driver()


def _ask_driver() -> int:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value
