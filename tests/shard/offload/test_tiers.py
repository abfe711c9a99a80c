"""The folder of blocks, the tier in host memory, and the threads in front of them."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from shardline_shard.offload import disk, store
from shardline_shard.offload.disk import CHECKSUM_BYTES, DiskTier
from shardline_shard.offload.store import BlockStore

WIDTH = 252
FILE_BYTES = CHECKSUM_BYTES + 4 * WIDTH


def name(number):
    return f"{0:016x}-{number:064x}"


def block(number):
    return np.arange(number, number + WIDTH, dtype=np.int32)


def has(tier, number):
    read = np.empty(WIDTH, np.int32)
    found = tier.read(name(number), read)
    assert not found or (read == block(number)).all()
    return found


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def save(blocks, *numbers):
    blocks.save([name(number) for number in numbers], np.stack([block(number) for number in numbers]), None)


def fetch(blocks, *numbers):
    rows = np.zeros((len(numbers), WIDTH), np.int32)
    found = blocks.fetch([name(number) for number in numbers], list(rows))
    assert all((row == block(number)).all() for row, number, ok in zip(rows, numbers, found, strict=True) if ok)
    return found


def test_writers_that_share_a_folder_keep_its_limit_and_what_is_in_use(tmp_path):
    limit = 100 * FILE_BYTES
    tiers = [DiskTier(tmp_path, limit) for _ in range(3)]
    (tmp_path / "notes.txt").touch()
    (tmp_path / f"{name(0)}.abc_123.tmp").write_bytes(b"half")
    for number in range(300):
        tiers[number % 3].write(name(number), block(number))
        assert tiers[0].touch(name(0)) and folder_bytes(tmp_path) <= limit

    kept = [number for number in range(300) if has(tiers[1], number)]
    assert len(kept) >= 87 and kept == [0, *range(301 - len(kept), 300)]
    assert [file.name for file in tmp_path.glob("*.*")] == ["notes.txt"]


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "zeroed", "misnamed"])
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, caplog, damage):
    tier, file = DiskTier(tmp_path, 10**6), tmp_path / name(1)
    for number in (1, 2):
        tier.write(name(number), block(number))
    good = file.read_bytes()
    damaged = {"flipped": good[:-1] + b"\x01", "cut": good[:-4], "empty": b"", "zeroed": bytes(len(good))}
    file.write_bytes(damaged.get(damage, (tmp_path / name(2)).read_bytes()))

    assert not has(tier, 1) and "is damaged" in caplog.text
    tier.write(name(1), block(1))
    assert has(tier, 1)


def test_a_full_disk_is_one_log_line_and_leaves_no_file(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tier = DiskTier(tmp_path, 10**6)
    with monkeypatch.context() as patches:
        patches.setattr(disk.os, "replace", fail)
        for number in range(3):
            tier.write(name(number), block(number))
    assert caplog.text.count("No space left on device") == 1 and not list(tmp_path.iterdir())
    tier.write(name(0), block(0))
    assert has(tier, 0)


def test_a_disk_that_is_smaller_than_the_limit_keeps_room_for_the_responses(tmp_path, monkeypatch):
    size = 50 * FILE_BYTES
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: SimpleNamespace(free=size - folder_bytes(tmp_path)))
    tier = DiskTier(tmp_path, 10**9, keep_free=20 * FILE_BYTES)
    for number in range(100):
        tier.write(name(number), block(number))
        assert has(tier, number) and folder_bytes(tmp_path) <= 30 * FILE_BYTES


def test_the_folder_may_be_removed_while_it_is_in_use(tmp_path):
    tier = DiskTier(tmp_path / "prefixes", 10**6)
    tier.write(name(0), block(0))
    shutil.rmtree(tier.folder)
    for number in (1, 2):
        tier.write(name(number), block(number))
    assert not has(tier, 0) and has(tier, 2)


def test_host_memory_comes_before_the_disk(tmp_path):
    blocks = BlockStore(2 * 4 * WIDTH, DiskTier(tmp_path, 10**6), batch_bytes=10**6)
    save(blocks, 1, 2, 3)
    blocks.flush()
    assert fetch(blocks, 1) == [True]  # from the disk, and it takes the place of 2
    for file in tmp_path.iterdir():
        file.unlink()
    assert blocks.find([name(1), name(2), name(3)]) == fetch(blocks, 1, 2, 3) == [True, False, True]
    assert blocks.keep([name(1)]) == [False]


def test_a_disk_that_hangs_is_left_out_until_it_answers(tmp_path, monkeypatch, caplog):
    answering, tier = threading.Event(), DiskTier(tmp_path, 10**6)
    tier.write(name(0), block(0))
    touch = tier.touch
    monkeypatch.setattr(tier, "touch", lambda name: answering.wait() and touch(name))
    blocks = BlockStore(0, tier, batch_bytes=4 * WIDTH)
    try:
        with monkeypatch.context() as patches:
            patches.setattr(store, "READ_SECONDS", 0.01)
            assert blocks.find([name(0)]) == [False]
        save(blocks, *range(1, 9))
        assert blocks.keep([name(0)]) == [False]
        assert fetch(blocks, 0, 1, 4, 5) == [False, True, True, False]
    finally:
        answering.set()
    assert "until the disk answers" in caplog.text and "cannot keep up" in caplog.text
    while not blocks.keep([name(4)])[0]:
        pass
    assert fetch(blocks, 0, 4, 5) == [True, True, False]
