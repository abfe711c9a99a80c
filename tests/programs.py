"""Programs that tests need and pip cannot install. Each is taken from PATH, or fetched on first use."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardline" / "programs"

_OTHER_NAMES = {"chromium": ("chromium-browser", "google-chrome")}
_CONDA_PACKAGES = {
    "prometheus": "prometheus",
    "helm": "kubernetes-helm",
    "actionlint": "actionlint",
    "llama-quantize": "llama.cpp",
    "node": "nodejs",
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server",
    "kube-controller-manager": "kubernetes-server",
}
_DEBIAN_PACKAGES = {
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "chromium": "chromium",
    "aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu",
    "qemu-aarch64": "qemu-user",
}


def find(name: str) -> Path:
    """Return the path of a program that the tables above name."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{_DEBIAN_PACKAGES.get(name, name)}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = _look_for(name) or _from_debian(name) or _from_conda_forge(name)
    if path is None:
        raise RuntimeError(
            f"The tests need {name}. Put it on PATH, or let them fetch it: most with "
            "micromamba, mamba or conda, Prometheus and promtool with apt-get, and Chromium, QEMU and the Arm "
            "compiler with apt-get as root."
        )
    return path


def _look_for(name: str) -> Path | None:
    fetched = [*CACHE.glob("*/bin"), *CACHE.glob("*/usr/bin")]
    search = os.pathsep.join([os.environ.get("PATH", ""), *map(str, fetched)])
    found = (shutil.which(spelling, path=search) for spelling in (name, *_OTHER_NAMES.get(name, ())))
    return next((Path(path) for path in found if path), None)


def _from_conda_forge(name: str) -> Path | None:
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None or name not in _CONDA_PACKAGES:
        return None
    package = _CONDA_PACKAGES[name]
    _run(installer, "create", "--yes", "--prefix", CACHE / package, "--override-channels", "-c", "conda-forge", package)
    return _look_for(name)


def _from_debian(name: str) -> Path | None:
    if shutil.which("apt-get") is None or name not in _DEBIAN_PACKAGES:
        return None
    package, root = _DEBIAN_PACKAGES[name], os.geteuid() == 0
    if root:
        _run("apt-get", "update")
    if package == "prometheus":
        # Unpacked and not installed, which needs no root and starts no service.
        _run("apt-get", "download", package)
        for archive in CACHE.glob(f"{package}_*.deb"):
            _run("dpkg", "--extract", archive, CACHE / f"debian-{package}")
            archive.unlink()
    elif root:
        _run("apt-get", "-o", "DPkg::Lock::Timeout=300", "install", "--yes", "--no-install-recommends", package)
    return _look_for(name)


def _run(*command: str | Path) -> None:
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    result = subprocess.run(command, cwd=CACHE, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
