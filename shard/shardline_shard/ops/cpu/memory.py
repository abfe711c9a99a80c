"""Memory for weights, the cache and activations: page-aligned, on huge pages, and untouched until it is used."""

import ctypes
import mmap
import sys
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE = 2 << 20
# macOS takes MADV_DONTNEED for a hint, and keeps what the pages hold.
DISCARD = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
Bytes = NDArray[np.uint8]


def reserve(size: int) -> Bytes:
    """Map zeroed memory, which goes back to the system with its last view."""
    mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    if size >= HUGE_PAGE:
        with suppress(AttributeError, OSError):  # a system without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


def give_back(address: int, size: int) -> None:
    """Return the whole pages within part of a `reserve` to the system.

    If they are used again they are zeros, though on macOS they may still hold what they did.
    """
    start = address + -address % mmap.PAGESIZE
    stop = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), DISCARD)


class Arena:
    """A bump allocator, so that small ones share huge pages."""

    REGION = 64 << 20

    def __init__(self) -> None:
        self._left: Bytes = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        if size > self.REGION // 2:
            return reserve(size)
        if size > len(self._left):
            self._left = reserve(self.REGION)
        taken, self._left = self._left[:size], self._left[size + -size % 64 :]
        return taken


@dataclass(slots=True)
class _Buffer:
    memory: Bytes
    user: weakref.ref[NDArray[np.float32]] | None = None


class Buffers:
    """Float32 matrices whose memory is used again once no tensor views it.

    The allocator would hand large ones back to the system, and fault their pages in again for the next layer.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._by_size: defaultdict[int, list[_Buffer]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        size = 1 << max(4 * rows * width - 1, 4095).bit_length()
        buffers = self._by_size[size]
        for buffer in buffers:
            if buffer.user is None or buffer.user() is None:
                break
        else:
            buffer = _Buffer(self._arena.take(size))
            buffers.append(buffer)
        array: NDArray[np.float32] = np.ndarray((rows, width), np.float32, buffer.memory)
        buffer.user = weakref.ref(array)  # the tensor's storage keeps the array alive
        return torch.from_numpy(array)

    def release_all(self) -> None:
        for buffers in self._by_size.values():
            for buffer in buffers:
                buffer.user = None
