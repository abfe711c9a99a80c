"""Places on a host whose mounts are restricted."""

import os
from types import SimpleNamespace

import pytest

from shardline_common.process.errors import LaunchError
from shardline_launcher.config import host


def test_tritons_cache_goes_where_libraries_can_be_loaded(tmp_path, monkeypatch):
    home, shm, data = mounts = [tmp_path / name for name in ("home", "shm", "data")]
    for mount in mounts:
        mount.mkdir()
    read_only, noexec = set(), {shm}
    monkeypatch.setattr(os, "access", lambda path, _: path not in read_only)
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC * (path in noexec)))
    monkeypatch.setenv("HOME", str(home))
    image = {"HF_HOME": str(data)}

    assert host.triton_cache(image, shm) == home / ".triton/cache"
    with pytest.raises(LaunchError, match="noexec"):
        host.triton_cache(image | {"TRITON_CACHE_DIR": str(shm / "mine")}, shm)
    read_only.add(home)
    assert host.triton_cache(image, shm) == data / ".triton"
    read_only.add(data)
    with pytest.raises(LaunchError, match="TRITON_CACHE_DIR"):
        host.triton_cache(image, shm)
    noexec.clear()
    assert host.triton_cache(image, shm) == shm / "triton"
    read_only.remove(data)
    assert host.triton_cache(image, shm) == data / ".triton", "the next pod would compile again"
