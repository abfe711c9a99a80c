"""How a model is split among ranks: the collectives of tensor parallelism, and the links between pipeline stages."""

import logging
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, BroadcastOptions
from torch.nn import functional

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings

logger = logging.getLogger(__name__)

# Ranks wait for work on a socket, so a collective waits only for a slower rank: at worst, one that is still loading.
COLLECTIVE_TIMEOUT = timedelta(minutes=20)
ENOUGH_SHARED_MEMORY = 2**30
SENT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64)
MAX_SENT_DIMENSIONS = 3


@dataclass(frozen=True, slots=True)
class HeadShare:
    query: range
    kv: range


def split_range(total: int, ranks: int, multiple: int = 1) -> list[range]:
    """Split `range(total)` as evenly as cuts at multiples of `multiple` allow. Earlier ranks get the extra."""
    each, extra = divmod(-(-total // multiple), ranks)
    cuts = [min(total, (rank * each + min(rank, extra)) * multiple) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(cuts)]


def split_width(total: int, ranks: int, multiple: int) -> list[range]:
    """Split at multiples of `multiple`, unless that would leave a rank with nothing."""
    shares = split_range(total, ranks, multiple)
    if all(shares):
        return shares
    return split_range(total, ranks)


def split_heads(query: int, kv: int, ranks: int) -> list[HeadShare]:
    """Split attention heads so that every key-value head of a rank serves the same number of its queries."""
    if ranks > query:
        raise LaunchError(f"cannot split {query} attention heads among {ranks} shards; use --num-shard {query} or less")
    queries_per_kv = query // kv
    shares = []
    if ranks <= kv:
        for part in split_range(kv, ranks):
            shares.append(HeadShare(range(part.start * queries_per_kv, part.stop * queries_per_kv), part))
        return shares
    # Each key-value head is replicated on several ranks, which split its queries.
    for head, replicas in enumerate(split_range(ranks, kv)):
        first = head * queries_per_kv
        for part in split_range(queries_per_kv, len(replicas)):
            shares.append(HeadShare(range(first + part.start, first + part.stop), range(head, head + 1)))
    return shares


class Pipeline:
    """A rank's place in the ring of stages, in which the last sends to the first. By default, the only stage.

    A rank talks to the ranks that have its place in the stages before and after its own.
    """

    def __init__(self, stages: int = 1, onward: Any = None, back: Any = None) -> None:
        """`onward` and `back` are two process groups of all ranks.

        NCCL runs the transfers between two ranks in order, so with one group, two stages would wait for each other.
        """
        self.stages, self.stage = stages, 0
        self._sending: deque[list[tuple[Any, Tensor]]] = deque()
        if stages > 1:
            rank, ranks = onward.rank(), onward.size()
            stage_size = ranks // stages
            self.stage = rank // stage_size
            self._next, self._previous = (rank + stage_size) % ranks, (rank - stage_size) % ranks
            self._outgoing = back if self.is_last else onward
            self._incoming = back if self.is_first else onward

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def send(self, tensors: Sequence[Tensor | None]) -> None:
        """Start sending a message to the next stage. The tensors must be contiguous, and must not change any more."""
        header = torch.tensor([_describe(tensor) for tensor in tensors])
        parts = [tensor for tensor in (header, *tensors) if tensor is not None and tensor.numel()]
        self._sending.append([(self._outgoing.send([part], self._next, 0), part) for part in parts])
        if len(self._sending) > self.stages:  # The ring holds no more messages than that, so the oldest has arrived.
            for work, _ in self._sending.popleft():
                work.wait()

    def receive(self, count: int, device: torch.device) -> list[Tensor | None]:
        """Wait for the previous stage's next message, of `count` tensors. Those from its device go to `device`."""
        header = self._receive_into(torch.empty(count, 3 + MAX_SENT_DIMENSIONS, dtype=torch.int64))
        tensors: list[Tensor | None] = []
        for dimensions, dtype, on_host, *sizes in header.tolist():
            if dimensions == 0:
                tensors.append(None)
            else:
                empty = torch.empty(sizes[:dimensions], dtype=SENT_DTYPES[dtype], device="cpu" if on_host else device)
                tensors.append(self._receive_into(empty))
        return tensors

    def _receive_into(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self._incoming.recv([tensor], self._previous, 0).wait()
        return tensor


def _describe(tensor: Tensor | None) -> list[int]:
    """Return a tensor's row of a message's header."""
    if tensor is None:
        return [0] * (3 + MAX_SENT_DIMENSIONS)
    padding = [0] * (MAX_SENT_DIMENSIONS - tensor.ndim)
    return [tensor.ndim, SENT_DTYPES.index(tensor.dtype), int(tensor.is_cpu), *tensor.shape, *padding]


def _run(collective: Callable[..., Any], options: Any, *tensors: Any) -> None:
    """Run a collective of a process group in order with the caller's other work.

    Without `asyncOp`, NCCL queues it on the current stream. By default it would go to NCCL's own stream, with an event
    on the way there and another on the way back, twice in every layer.
    """
    options.asyncOp = False
    work = collective(*tensors, options)
    if work is not None:  # gloo's
        work.wait()


class Group:
    """The tensor-parallel group: the ranks that serve one pipeline stage. Without a process group, a single rank."""

    def __init__(
        self, processes: Any = None, in_rank_order: bool = True, timeout: timedelta = COLLECTIVE_TIMEOUT
    ) -> None:
        self._processes, self._in_rank_order = processes, in_rank_order
        self.pipeline = Pipeline()
        self._world: Group | None = None
        self.timeout = timeout
        """That of `processes`, for a back end that has collectives of its own."""
        self.rank: int = 0
        self.size: int = 1
        if processes is not None:
            self.rank, self.size = processes.rank(), processes.size()

    @property
    def world(self) -> "Group":
        """The ranks of all stages."""
        return self._world or self

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0 of the first stage, which samples, drafts and answers the router."""
        return self.world.rank == 0

    def split(self, stages: int, new_group: Callable[[list[int]], Any]) -> "Group":
        """Divide the ranks into stages, and return this rank's. Every rank calls this.

        `new_group` makes a process group of some ranks, and is called on the others too.
        """
        if stages == 1:
            return self
        pipeline = Pipeline(stages, self._processes, new_group(list(range(self.size))))
        processes = [new_group(list(ranks)) for ranks in split_range(self.size, stages)]
        group = Group(processes[pipeline.stage], self._in_rank_order, self.timeout)
        group.pipeline, group._world = pipeline, self
        return group

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, which may be overwritten."""
        if self.size == 1 or x.numel() == 0:
            return x
        if not self._in_rank_order:
            _run(self._processes.allreduce, AllreduceOptions(), [x])
            return x
        # A ring would add each element in an order that depends on its place in the tensor, and so on the batch.
        total, *others = self._gather(x)
        for other in others:
            total += other
        return total

    def merge(self, x: Tensor) -> None:
        """Overwrite `x` with the sum over all ranks, where each element is zero on all but one. No order matters."""
        _run(self._processes.allreduce, AllreduceOptions(), [x])

    def gather_columns(self, x: Tensor, widths: Sequence[int] | None = None) -> Tensor:
        """Return every rank's `x` side by side. Without `widths`, they are all equally wide."""
        if self.size == 1:
            return x
        if widths is None:
            return torch.cat(self._gather(x), dim=-1)
        padding = max(widths) - x.shape[1]
        if padding:
            x = functional.pad(x, (0, padding))
        return torch.cat([part[:, :width] for part, width in zip(self._gather(x), widths, strict=True)], dim=1)

    def exchange(self, parts: Sequence[Tensor]) -> None:
        """Send `parts[rank]` to the other ranks, and overwrite the other parts with theirs."""
        _run(self._processes.allgather, AllgatherOptions(), [list(parts)], [parts[self.rank]])

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        if self.size > 1:
            _run(self._processes.broadcast, BroadcastOptions(), [x])

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        if x.numel():
            _run(self._processes.allgather, AllgatherOptions(), [parts], [x.contiguous()])
        return parts

    def gather_text(self, text: str) -> list[str]:
        """Return every rank's short `text`. No rank returns before all have called."""
        row = torch.tensor([list(text.encode().ljust(512))], dtype=torch.uint8)
        return [bytes(part.tolist()).decode().rstrip() for part in self.gather_columns(row).view(self.size, -1)]


def join_group(settings: ShardSettings, device: torch.device, nccl: bool) -> Group:
    """Join the other ranks: by gloo for tensors on the host and, with `nccl`, by NCCL for those on the device."""
    if settings.world_size == 1:
        return Group()
    if settings.local_world_size == settings.world_size:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        if not settings.enable_training_api:  # NCCL reads this once, and a trainer may be on another node.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    advice = shared_memory_advice() if nccl else ""
    if advice:
        logger.warning(advice)
    try:
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl else "gloo",
            init_method=settings.rendezvous,
            rank=settings.rank,
            world_size=settings.world_size,
            timeout=COLLECTIVE_TIMEOUT,
        )
        world = Group(distributed.group.WORLD, in_rank_order=settings.reproducible or not nccl)
        group = world.split(settings.pipeline_parallel_size, partial(distributed.new_group, timeout=COLLECTIVE_TIMEOUT))
        group.all_reduce(torch.ones(1, device=device)).item()  # NCCL connects at its first call
    except RuntimeError as error:
        raise LaunchError(f"shard {settings.rank} could not join the others: {error}\n{advice}".strip()) from error
    return group


def shared_memory_advice(path: str = "/dev/shm") -> str:
    """Say what to do if NCCL may run out of shared memory, as it does with a container's default of 64 MiB."""
    free = shutil.disk_usage(path).free if os.path.isdir(path) else 0
    if free >= ENOUGH_SHARED_MEMORY // 2:
        return ""
    return (
        f"{path} has {free >> 20} MiB free, which may be too little for NCCL. Give it 1 GiB: `--shm-size 1g` in "
        "Docker, or an emptyDir volume with `medium: Memory` in Kubernetes. NCCL_SHM_DISABLE=1 works too, slowly."
    )
