"""Cache blocks on disk, one file each, in a folder that ranks, replicas and models share without a lock.

A file is a checksum and then the block. It appears by a rename, and is never changed. Its modification time is its last
use. Nothing is synced: what a power cut damages fails its checksum.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from shardline_shard.offload.host import Block

logger = logging.getLogger(__name__)

CHECKSUM_BYTES = 16
FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}(\.\w+\.tmp)?")
"""A digest of the weights, and one of the block. No other file is counted or removed."""
FILL_AFTER_SWEEP = 7 / 8
"""The share of the limit that a sweep leaves in use. The rest is what may be written until the next one."""
REPLICAS = 4
"""This many replicas can write at once without passing the limit. More pass it a little, until one of them sweeps."""
WARNING_SECONDS = 60


class _File(NamedTuple):
    used_ns: int
    name: str
    size: int


class DiskTier:
    """A failure is logged and counts as a miss. Any thread may touch and read, and one thread writes."""

    def __init__(self, folder: Path, limit: int, ranks: int = 1, keep_free: int = 0) -> None:
        """The folder stays below `limit` bytes, and shrinks to leave `keep_free` bytes of its file system unused."""
        self.folder = folder
        self._limit, self._keep_free = limit, keep_free
        self._writers = REPLICAS * ranks
        self._allowance = 0
        """The bytes that this process may write before it measures the folder again."""
        self._warned_at: dict[str, float] = {}

    def touch(self, name: str) -> bool:
        """Mark a block as used, and return whether it has a file."""
        now = time.time_ns()  # The kernel's own timestamps are too coarse to order one prefix's blocks.
        try:
            os.utime(f"{self.folder}/{name}", ns=(now, now))
        except FileNotFoundError:
            return False
        except OSError as error:
            self.warn("Cannot use a cached prefix in %s: %s", error)
            return False
        return True

    def read(self, name: str, block: Block) -> bool:
        """Fill `block`, and return whether its contents are what was written under this name."""
        path = self.folder / name
        try:
            with path.open("rb") as file:
                checksum = file.read(CHECKSUM_BYTES)
                length = file.readinto(block.data)
            if length == block.nbytes and checksum == _checksum(name, block):
                return True
            self.warn("A cached prefix in %s is damaged, and will be computed again: %s", name)
            path.unlink()
        except FileNotFoundError:
            pass  # A sweep has just removed it.
        except OSError as error:
            self.warn("Cannot read a cached prefix in %s: %s", error)
        return False

    def write(self, name: str, block: Block) -> None:
        if self.touch(name):
            return
        size = CHECKSUM_BYTES + block.nbytes
        try:
            if size > self._allowance:
                self._sweep(size)
            if size > self._allowance:
                self.warn("There is no room for prefixes in %s: %s", "the disk or --max-disk-cache-bytes is too small")
                return
            self._allowance -= size
            self._write_file(name, block)
        except OSError as error:
            self._allowance = 0
            self.warn("Cannot write a cached prefix to %s: %s", error)

    def log_contents(self, weights: str) -> None:
        """Say how much of the folder is for the weights with this digest."""
        with suppress(OSError):  # The first read or write reports it.
            files = self._list()
            own = sum(file.size for file in files if file.name.startswith(weights))
            others = sum(file.size for file in files) - own
            message = "%s has %.1f MiB of prefixes for this model, and %.1f MiB for other weights, which it cannot use"
            logger.info(message, self.folder, own / 2**20, others / 2**20)

    def warn(self, message: str, cause: object) -> None:
        """Log a message about the folder and a cause, unless that message was logged a moment ago."""
        now = time.monotonic()
        if message not in self._warned_at or now - self._warned_at[message] > WARNING_SECONDS:
            self._warned_at[message] = now
            logger.warning(message, self.folder, cause)

    def _write_file(self, name: str, block: Block) -> None:
        descriptor, temporary = tempfile.mkstemp(".tmp", f"{name}.", self.folder)  # with mode 0600
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, block))
                file.write(block.data)
            os.replace(temporary, self.folder / name)
        except OSError:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        self.touch(name)

    def _sweep(self, needed: int) -> None:
        """Remove the least recently used files, to make room for `needed` bytes and for a new allowance."""
        self.folder.mkdir(mode=0o700, exist_ok=True)  # An operator may have removed it to empty the cache.
        files = self._list()
        total = sum(file.size for file in files)
        limit = min(self._limit, total + shutil.disk_usage(self.folder).free - self._keep_free)
        target = int(FILL_AFTER_SWEEP * limit)
        self._allowance = 0
        if needed <= limit:
            self._allowance = max((limit - target) // self._writers, needed)
            target = min(target, limit - needed)
        for file in sorted(files):
            if total <= target:
                break
            (self.folder / file.name).unlink(missing_ok=True)
            total -= file.size

    def _list(self) -> list[_File]:
        """The folder's blocks. What a killed process left half written counts too, and so ages out."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if FILE_NAME.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append(_File(status.st_mtime_ns, entry.name, status.st_size))
        return files


def _checksum(name: str, block: Block) -> bytes:
    """It covers the name, so that a block under another's name is damage too."""
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(block.data)
    return checksum.digest()
