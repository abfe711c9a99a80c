"""How the `Gather` kernel reaches the other ranks: through shared memory on one host, and otherwise through gloo."""

import ctypes
import logging
import mmap
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardline_shard.parallel import Group

logger = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
SLOT_FLOATS = 1 << 18
"""A larger gather takes several rounds."""
COUNTER_BYTES = 128
"""Each rank's count of rounds has cache lines of its own."""
EXCHANGE = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_int64)
"""`Exchange` in `kernels/gather.cpp`."""


class Transport:
    """The memory that `kernels/gather.cpp` describes. Every rank of a group must create one at the same point."""

    def __init__(self, group: Group) -> None:
        self._group = group
        counter_bytes = group.size * COUNTER_BYTES
        size = counter_bytes + 2 * group.size * SLOT_FLOATS * 4
        mapping = _map_on_every_rank(group, size)
        self.is_shared = mapping is not None
        memory = torch.frombuffer(mapping or mmap.mmap(-1, size), dtype=torch.uint8)
        self._rounds = memory[:counter_bytes].view(torch.int64).view(group.size, -1)
        self._slots = memory[counter_bytes:].view(torch.float32).view(2 * group.size, SLOT_FLOATS)
        self._callback = EXCHANGE(self._exchange)
        self._widths: dict[tuple[int, ...], Tensor] = {}

    def widths(self, widths: Sequence[int]) -> Tensor:
        """Return a number for each rank as a kernel's argument, whose memory lives as long as this object."""
        key = tuple(widths)
        if key not in self._widths:
            self._widths[key] = torch.tensor(key, dtype=torch.int32)
        return self._widths[key]

    def fields(self) -> dict[str, Any]:
        """Return the kernel's arguments, but for its input, its output and the widths."""
        return {
            "rank": self._group.rank,
            "ranks": self._group.size,
            "rounds": self._rounds,
            "slots": self._slots,
            "slot_size": self._slots.shape[1],
            "exchange": 0 if self.is_shared else ctypes.cast(self._callback, ctypes.c_void_p).value,
            "timeout": self._group.timeout.total_seconds(),
        }

    def _exchange(self, first_slot: int, count: int) -> bool:
        try:
            self._group.exchange(self._slots[first_slot : first_slot + self._group.size, :count].unbind())
        except Exception as error:  # It cannot pass through the kernel.
            logger.error("A gather between the shards failed: %s", error)
            return False
        return True


def _map_on_every_rank(group: Group, size: int) -> mmap.mmap | None:
    """Return zeroed memory that all ranks share, or None on all of them if any cannot map it.

    The file is removed as soon as they have tried, so ranks that are killed later leave nothing behind.
    """
    name = group.gather_text(f"shardline-{secrets.token_hex(16)}")[0]
    path = SHARED_MEMORY / name
    mapping = None
    try:
        if group.rank == 0:
            mapping = _map(path, size, create=True)
        group.gather_text("")  # A barrier: the file must exist.
        if group.rank > 0:
            mapping = _map(path, size, create=False)
        verdicts = group.gather_text("" if mapping is None else "mapped")
    finally:
        with suppress(OSError):
            path.unlink()
    if all(verdicts):
        return mapping
    if group.rank == 0:
        logger.info("The shards gather over the network, since they do not share %s or it is full", SHARED_MEMORY)
    return None


def _map(path: Path, size: int, *, create: bool) -> mmap.mmap | None:
    with suppress(OSError):
        if create:
            path.touch(mode=0o600, exist_ok=False)
            path.write_bytes(bytes(size))  # If the file were sparse, a full file system would show as SIGBUS.
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), size)
    return None
