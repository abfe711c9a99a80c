"""What the launcher needs to know about the machine it runs on, found without torch."""

import errno
import os
import platform
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from shardline_common.process.errors import LaunchError
from shardline_common.process.gpus import count_gpus
from shardline_common.settings import Options

# A Unix socket's path holds 103 bytes on macOS and 107 on Linux, and the names of ours take up to 24.
_LONGEST_SOCKET_PREFIX = 78


def gpus_for(options: Options, environment: Mapping[str, str]) -> int:
    return 0 if options.device == "cpu" else count_gpus(environment)


def runs_on_cpu(options: Options, gpus: int) -> bool:
    return options.device == "cpu" or (gpus == 0 and options.device != "cuda")


def check_port(address: str, port: int, flag: str) -> int:
    """Return `port` if it is free, or a free one for 0. It is closed again, so that probes fail while a model loads."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.create_server((address, port), family=family) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"Port {port} is already in use. Choose another with {flag}.") from None
        if error.errno == errno.EACCES:
            raise LaunchError(f"This user may not listen on port {port}. Choose one above 1023 with {flag}.") from None
        raise LaunchError(f"Cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}.") from None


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


def scratch_places(directory: Path) -> dict[str, str]:
    """Keep libraries from failing on a read-only root, or as a user without a name or a home."""
    return {"TMPDIR": str(directory), "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor")}


def triton_cache(environment: Mapping[str, str], directory: Path) -> Path:
    """A place for Triton, which loads what it compiles as shared libraries. Docker mounts scratch space `noexec`."""
    if chosen := environment.get("TRITON_CACHE_DIR"):
        places = [Path(chosen)]
    else:
        home = environment.get("TRITON_HOME") or os.path.expanduser("~")
        volumes = [environment.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")]
        lasting = [Path(home, ".triton/cache"), *(Path(volume, ".triton") for volume in volumes if volume)]
        places = [*lasting, directory / "triton"]
    for place in places:
        if _can_run_from(place):
            return place
    raise LaunchError(
        f"The GPU kernels need a directory that is writable and not mounted noexec; tried "
        f"{', '.join(map(str, places))}. Set TRITON_CACHE_DIR to one, or give docker `--tmpfs /tmp:exec`."
    )


def _can_run_from(place: Path) -> bool:
    if not place.is_absolute() and place.parts[:1] == ("~",):  # A user without a home.
        return False
    existing = next(level for level in (place, *place.absolute().parents) if os.path.exists(level))
    return os.access(existing, os.W_OK) and not os.statvfs(existing).f_flag & os.ST_NOEXEC


def describe(gpus: int) -> dict[str, object]:
    """Versions and hardware, for `--env`."""
    packages = {name: version(name) for name in ("shardline", "torch", "transformers")}
    memory = f"{psutil.virtual_memory().total / 1e9:.1f}GB"
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "memory": memory, "gpus": gpus}
    return {**packages, "python": platform.python_version(), **machine}
