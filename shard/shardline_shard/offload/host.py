"""Cache blocks in host memory: the tier between a GPU and the disk."""

import threading
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.int32]
"""One block's part of every layer of its cache group, whatever their types, as one run of memory."""


class HostTier:
    """Drops the least recently used blocks past its capacity, which may be 0. Any thread may call it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._blocks: OrderedDict[str, Block] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, name: str) -> Block | None:
        with self._lock:
            block = self._blocks.get(name)
            if block is not None:
                self._blocks.move_to_end(name)
            return block

    def put(self, name: str, block: Block) -> None:
        if block.nbytes > self._capacity:
            return
        own = block.copy()  # A view would keep its whole batch alive, in pinned memory.
        with self._lock:
            if name not in self._blocks:
                self._blocks[name] = own
                self._size += own.nbytes
            while self._size > self._capacity:
                _, oldest = self._blocks.popitem(last=False)
                self._size -= oldest.nbytes
