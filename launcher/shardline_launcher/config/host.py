"""What the launcher needs to know about the machine it runs on, found without torch."""

import ctypes
import errno
import os
import platform
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path

import psutil

from shardline_common.flags import comma_list
from shardline_common.process.errors import LaunchError

# A Unix socket's path holds 103 bytes on macOS and 107 on Linux, and the names of ours take up to 24.
_LONGEST_SOCKET_PREFIX = 78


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


def listen(address: str, port: int, flag: str) -> socket.socket:
    """Listen on a port, or say which flag to change."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"Port {port} is already in use. Choose another with {flag}.") from None
        if error.errno == errno.EACCES:
            raise LaunchError(f"This user may not listen on port {port}. Choose one above 1023 with {flag}.") from None
        raise LaunchError(f"Cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}.") from None


def check_port(address: str, port: int, flag: str) -> int:
    """Return `port` if it is free, or a free one for 0. It is not held: probes rely on refusal while a model loads."""
    with listen(address, port, flag) as listener:
        return int(listener.getsockname()[1])


def authority(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@contextmanager
def runtime_directory(prefix: str | None) -> Iterator[Path]:
    """A new directory that only this user can enter, for sockets and other files that last as long as the server."""
    if prefix:
        prefixes = [Path(prefix).absolute()]
    else:
        # On a read-only root, shared memory may be the only place to write.
        places = (os.environ.get("TMPDIR"), "/tmp", "/dev/shm")
        prefixes = [Path(place, "shardline").absolute() for place in places if place]
    for candidate in prefixes:
        if len(bytes(candidate)) > _LONGEST_SOCKET_PREFIX:
            continue
        with suppress(OSError):
            directory = tempfile.TemporaryDirectory(prefix=f"{candidate.name}-", dir=candidate.parent)
            break
    else:
        raise LaunchError(
            f"Cannot make a directory for sockets in {', '.join(str(path.parent) for path in prefixes)}. "
            f"Give --shard-uds-path a writable path of at most {_LONGEST_SOCKET_PREFIX} bytes."
        )
    with directory as name:
        yield Path(name)


def describe(gpus: int) -> dict[str, object]:
    """Versions and hardware, for `--env`."""
    packages = {name: version(name) for name in ("shardline", "torch", "transformers")}
    memory = f"{psutil.virtual_memory().total / 1e9:.1f}GB"
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "memory": memory, "gpus": gpus}
    return {**packages, "python": platform.python_version(), **machine}
