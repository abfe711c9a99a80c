"""One simulated card: its memory, the graph that it is capturing, and a log of what the host asks of it."""

import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakSet, WeakValueDictionary, ref

import torch

MIB = 2**20
CONTEXT_BYTES = 600 * MIB
"""A round figure for what the driver and the libraries take."""
GRANULE = 512
"""torch's allocator rounds sizes up to this."""


@dataclass(frozen=True)
class Product:
    name: str
    capability: int
    processors: int
    memory: int
    shared_memory: int
    """The most that one program may have."""


H100 = Product("H100", capability=90, processors=132, memory=81_079 * MIB, shared_memory=227 * 1024)
A100 = Product("A100", capability=80, processors=108, memory=40_326 * MIB, shared_memory=163 * 1024)
L4 = Product("L4", capability=89, processors=58, memory=22_563 * MIB, shared_memory=99 * 1024)


class CardError(RuntimeError):
    """On a real card, this would be an error, a hang or a wrong answer."""


def caller():
    """Name the innermost function of shardline on the stack."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("shardline_"):
        frame = frame.f_back
    return frame.f_code.co_qualname if frame else "a test"


@dataclass
class Log:
    launches: list[str] = field(default_factory=list)
    """Each kernel, copy and collective that the host queued. A whole replay is one "graph"."""
    replayed: list[str] = field(default_factory=list)
    """The launches inside those graphs."""
    syncs: list[str] = field(default_factory=list)
    """Each time that the host waited for the card, and where."""
    collectives: list[str] = field(default_factory=list)
    """Those on the card, in the order in which they ran, replayed or not."""
    compiled: list[str] = field(default_factory=list)
    """The kernel of each variant that was launched for the first time, for which a real server stalls."""
    captures: int = 0
    pinned_bytes: int = 0
    peak_bytes: int = 0


class Pool:
    """A pool of torch's caching allocator, which keeps freed memory until it is trimmed."""

    def __init__(self):
        self.live = self.reserved = 0
        self.graphs = WeakSet()

    def trim(self):
        if not self.graphs:
            self.reserved = self.live


class Allocation:
    """The card's memory behind one storage. It is freed with the last tensor that refers to it."""

    def __init__(self, card, pool, storage, size):
        self.card, self.pool, self.storage, self.size = card, pool, storage, size
        pool.live += size
        pool.reserved = max(pool.reserved, pool.live)

    def __del__(self):
        self.pool.live -= self.size


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self):
        self.card = self.memory = None
        self.names, self.work = [], []
        self.borrowed = {}
        """For a weak reference to each allocation outside the graph's pool, the first launch that uses it."""

    def pool(self):
        return self.memory

    def record(self, name, work, allocations):
        self.names.append(name)
        if work is not None:
            self.work.append(work)
        for allocation in allocations:
            if allocation.pool is not self.memory:
                self.borrowed.setdefault(ref(allocation), name)

    def replay(self):
        for allocation, name in self.borrowed.items():
            if allocation() is None:
                raise CardError(f"a graph replays {name} on memory that was freed after the capture")
        self.card.launch("graph", None, [])
        self.card.log.replayed += self.names
        for work in self.work:
            work()


class Card:
    def __init__(self, product, index):
        self.product, self.device = product, torch.device("cuda", index)
        self.log = Log()
        self.variants = set()
        """Triton's keys for the kernels that are loaded."""
        self._pool, self._graph_pools = Pool(), []
        self._allocations = WeakValueDictionary()
        self.queued = self._finished = 0
        """Counts of launches: all so far, and those that the host knows to be done."""
        self._downloads, self._downloads_lock = deque(), threading.Lock()
        self._thread = threading.local()

    def new_log(self):
        """Return an empty log, which fills until the next call."""
        self.log = Log(peak_bytes=self.needed_bytes)
        return self.log

    @property
    def live_bytes(self):
        """In tensors that exist now."""
        return self._pool.live + sum(pool.live for pool in self._graph_pools)

    @property
    def needed_bytes(self):
        """In use, and not to be had by emptying torch's cache."""
        return CONTEXT_BYTES + self._pool.live + sum(pool.reserved for pool in self._graph_pools)

    @property
    def free_bytes(self):
        """As the driver reports it."""
        cached = self._pool.reserved - self._pool.live
        return max(self.product.memory - self.needed_bytes - cached, 0)

    def allocation_of(self, storage):
        if (known := self._allocations.get(id(storage))) is not None:
            return known
        size = -(-storage.nbytes() // GRANULE) * GRANULE
        pool = self._pool if self.capturing is None else self.capturing.memory
        reusable = 0 if pool is self._pool else pool.reserved - pool.live
        if self.needed_bytes + size - reusable > self.product.memory:
            self.empty_cache()
            if self.needed_bytes + size - reusable > self.product.memory:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size // MIB} MiB in {caller()}")
        allocation = self._allocations[id(storage)] = Allocation(self, pool, storage, size)
        self.log.peak_bytes = max(self.log.peak_bytes, self.needed_bytes)
        return allocation

    def empty_cache(self):
        for pool in (self._pool, *self._graph_pools):
            pool.trim()
        self._graph_pools = [pool for pool in self._graph_pools if pool.reserved or pool.graphs]

    @property
    def capturing(self):
        """The graph that the calling thread is capturing, if any."""
        return getattr(self._thread, "graph", None)

    def begin_capture(self, graph, pool):
        if pool is None:
            pool = Pool()
            self._graph_pools.append(pool)
        elif not pool.graphs:
            raise CardError("this memory pool has ended with its last graph")
        graph.card, graph.memory = self, pool
        pool.graphs.add(graph)
        self._thread.graph = graph
        self.log.captures += 1

    def end_capture(self):
        self._thread.graph = None

    def launch(self, name, work, allocations):
        """Do `work` now or, during a capture, at each replay. It is None if no values are wanted."""
        if self.capturing is not None:
            self.capturing.record(name, work, allocations)
            return
        self.queued += 1
        self.log.launches.append(name)
        if work is not None:
            work()

    def download(self, target, values):
        """Copy to the host without waiting. `target` keeps its old contents until the host does wait."""
        with self._downloads_lock:
            self._downloads.append((self.queued, target, values.clone()))

    def finish(self, launches):
        """Let the host see the results of the first `launches`."""
        with self._downloads_lock, torch.inference_mode():
            self._finished = max(self._finished, launches)
            while self._downloads and self._downloads[0][0] <= launches:
                _, target, values = self._downloads.popleft()
                target.copy_(values)

    def refuse_in_capture(self, what):
        if self.capturing is not None:
            raise CardError(f"operation not permitted when stream is capturing: {what} in {caller()}")

    def synchronize(self, cause, launches=None):
        """Wait for the first `launches`, by default for all. If an earlier wait has covered those, this is none."""
        self.refuse_in_capture(cause)
        if launches is None or launches > self._finished:
            self.log.syncs.append(f"{cause} in {caller()}")
        self.finish(self.queued if launches is None else launches)
