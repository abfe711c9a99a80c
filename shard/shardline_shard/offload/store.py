"""One rank's tiers, host memory and then the disk, and the threads that keep a step from waiting for either."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from shardline_common.process.memory import available_memory
from shardline_common.settings import ShardSettings
from shardline_common.state_dir import PREFIXES, private_folder
from shardline_shard.models.interface import ModelSpec
from shardline_shard.offload.disk import DiskTier
from shardline_shard.offload.host import Block, HostTier
from shardline_shard.ops.device import Event
from shardline_shard.ops.traits import Traits

logger = logging.getLogger(__name__)

HOST_SHARE = 0.25
"""Of a GPU host's available memory, the default for the host tier."""
READERS = 4
BACKLOG_BATCHES = 4
"""The most batches that wait for the disk. The router holds its saves back, so only a burst of evictions exceeds it."""
READ_SECONDS = 5.0
WRITE_SECONDS = 30.0
"""After these, the disk counts as stalled, and is left out until it has caught up."""


class BlockStore:
    """Blocks by name. `save` never waits; the other methods wait for the disk, but only for a limited time."""

    def __init__(self, host_bytes: int, disk: DiskTier | None, batch_bytes: int) -> None:
        self.batch_bytes = batch_bytes
        self._host, self._disk = HostTier(host_bytes), disk
        self._receiver = ThreadPoolExecutor(1, "offload-receive")
        self._writer = ThreadPoolExecutor(1, "offload-write")
        self._readers = ThreadPoolExecutor(READERS, "offload-read")
        self._unwritten: dict[str, Block] = {}
        self._unwritten_bytes = 0
        self._lock = threading.Lock()
        self._overdue: set[Future[Any]] = set()
        self._weights = ""

    def announce(self, weights: str) -> None:
        """Log what the disk has for the weights with this digest, unless they were the last to be announced."""
        if self._disk is not None and weights != self._weights:
            self._weights = weights
            self._writer.submit(self._disk.log_contents, weights)

    def save(self, names: Sequence[str], blocks: Block, arrived: Event | None) -> None:
        """Put each row of `blocks` in every tier, once the copy from the device has `arrived`."""
        self._receiver.submit(self._receive, names, blocks, arrived)

    def find(self, names: Sequence[str]) -> list[bool]:
        """Mark the blocks as used, and return which are in any tier."""
        self._wait_for_saves()
        in_memory = [self._in_memory(name) is not None for name in names]
        return [here or there for here, there in zip(in_memory, self._touch_files(names), strict=True)]

    def keep(self, names: Sequence[str]) -> list[bool]:
        """Wait for earlier saves, mark the blocks as used, and return which are in the last tier."""
        self.flush()
        in_host = [self._host.get(name) is not None for name in names]
        if self._disk is None:
            return in_host
        return self._touch_files(names)

    def fetch(self, names: Sequence[str], blocks: Sequence[Block]) -> list[bool]:
        """Fill the blocks, and return for which that worked. The others may hold anything."""
        found = [False] * len(names)
        reads = {}
        for index, (name, block) in enumerate(zip(names, blocks, strict=True)):
            kept = self._in_memory(name)
            if kept is not None:
                block[:] = kept
                found[index] = True
            elif self._disk is not None and not self._is_stalled():
                reads[index] = self._readers.submit(self._read, self._disk, name, block)
        self._wait(list(reads.values()), READ_SECONDS)
        for index, read in reads.items():
            found[index] = read.done() and read.result()
        return found

    def flush(self) -> None:
        """Wait until what has been saved is on disk."""
        self._wait_for_saves()
        if not self._is_stalled():
            self._wait([self._writer.submit(lambda: None)], WRITE_SECONDS)

    def _wait_for_saves(self) -> None:
        self._receiver.submit(lambda: None).result()

    def _in_memory(self, name: str) -> Block | None:
        block = self._host.get(name)
        if block is None:
            return self._unwritten.get(name)
        return block

    def _receive(self, names: Sequence[str], blocks: Block, arrived: Event | None) -> None:
        if arrived is not None:
            arrived.synchronize()
        for name, block in zip(names, blocks, strict=True):
            self._host.put(name, block)
            if self._disk is None or name in self._unwritten:
                continue
            if self._unwritten_bytes >= BACKLOG_BATCHES * self.batch_bytes:
                self._disk.warn("Some prefixes are not written to %s: %s", "the disk cannot keep up")
                continue
            with self._lock:
                self._unwritten[name] = block
                self._unwritten_bytes += block.nbytes
            self._writer.submit(self._write, self._disk, name)

    def _write(self, disk: DiskTier, name: str) -> None:
        try:
            disk.write(name, self._unwritten[name])
        finally:
            with self._lock:
                self._unwritten_bytes -= self._unwritten.pop(name).nbytes

    def _read(self, disk: DiskTier, name: str, block: Block) -> bool:
        found = disk.read(name, block)
        if found:
            self._host.put(name, block)
        return found

    def _touch_files(self, names: Sequence[str]) -> list[bool]:
        disk = self._disk
        if disk is not None and not self._is_stalled():
            touched = self._readers.submit(lambda: [disk.touch(name) for name in names])
            self._wait([touched], READ_SECONDS)
            if touched.done():
                return touched.result()
        return [False] * len(names)

    def _wait(self, jobs: list[Future[Any]], seconds: float) -> None:
        _, overdue = wait(jobs, seconds)
        if overdue and self._disk is not None:
            self._overdue = overdue
            self._disk.warn("Prefixes in %s are left out until the disk answers: %s", f"it took over {seconds:g} s")

    def _is_stalled(self) -> bool:
        return not all(job.done() for job in self._overdue)


def open_store(settings: ShardSettings, spec: ModelSpec, traits: Traits) -> BlockStore | None:
    """Return the tiers that the flags ask for, if any, and if this model's requests can start from a prefix."""
    host_bytes = settings.max_host_cache_bytes
    if host_bytes is None:
        host_bytes = int(HOST_SHARE * available_memory()) if settings.state_dir and traits.is_accelerator else 0
    state_dir = settings.state_dir if settings.max_disk_cache_bytes else None
    if not host_bytes and not state_dir:
        return None
    if not settings.prefix_caching or not _reuses_prefixes(spec):
        logger.info("No prefixes are offloaded, as this model runs without a prefix cache")
        return None
    disk = None
    if state_dir:
        # The stored responses are users' data on the same disk, and need room for their journal too.
        keep_free = 2 * settings.max_stored_response_bytes
        folder = private_folder(state_dir, PREFIXES)
        disk = DiskTier(folder, settings.max_disk_cache_bytes, settings.world_size, keep_free)
    return BlockStore(host_bytes // settings.local_world_size, disk, traits.offload_batch_bytes)


def _reuses_prefixes(spec: ModelSpec) -> bool:
    reads_whole_inputs = spec.pooling is not None and spec.pooling.whole_inputs
    return not (spec.is_encoder_decoder or reads_whole_inputs or any(cache.private for cache in spec.caches))
