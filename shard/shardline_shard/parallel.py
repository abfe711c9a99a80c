"""Tensor parallelism: how a model is split among ranks, and the collectives between them."""

import logging
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings

logger = logging.getLogger(__name__)

# Ranks wait for work on a socket, so a collective waits only for a slower rank: at worst, one that is still loading.
COLLECTIVE_TIMEOUT = timedelta(minutes=20)
ENOUGH_SHARED_MEMORY = 2**30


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


class Group:
    """The tensor-parallel group: the ranks that serve one model. Without a process group, a single rank."""

    def __init__(
        self, processes: Any = None, in_rank_order: bool = True, timeout: timedelta = COLLECTIVE_TIMEOUT
    ) -> None:
        self._processes, self._in_rank_order = processes, in_rank_order
        self.timeout = timeout
        """That of `processes`, for a back end that has collectives of its own."""
        self.rank: int = 0
        self.size: int = 1
        if processes is not None:
            self.rank, self.size = processes.rank(), processes.size()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x`, which may be overwritten."""
        if self.size == 1 or x.numel() == 0:
            return x
        if not self._in_rank_order:
            self._processes.allreduce([x]).wait()
            return x
        # A ring would add each element in an order that depends on its place in the tensor, and so on the batch.
        total, *others = self._gather(x)
        for other in others:
            total += other
        return total

    def merge(self, x: Tensor) -> None:
        """Overwrite `x` with the sum over all ranks, where each element is zero on all but one. No order matters."""
        self._processes.allreduce([x]).wait()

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
        self._processes.allgather([list(parts)], [parts[self.rank]]).wait()

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""
        if self.size > 1:
            self._processes.broadcast([x]).wait()

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [x.new_empty(x.shape) for _ in range(self.size)]
        if x.numel():
            self._processes.allgather([parts], [x.contiguous()]).wait()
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
        group = Group(distributed.group.WORLD, in_rank_order=settings.reproducible or not nccl)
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
