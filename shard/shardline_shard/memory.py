"""How much memory this process may really use."""

from pathlib import Path

import psutil
import torch

# A limit's file, the usage's file, and the statistic of page cache that the kernel would reclaim before it killed us.
CGROUP_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")
CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")


def cgroup_headroom(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """Return the least room under the memory limits of this process's cgroup and its parents; None without any."""
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, usage, reclaimable = CGROUP_V1 if controllers else CGROUP_V2
        own = Path(path.lstrip("/"))
        # In a container the tree may be mounted from the cgroup itself down, so that only its root exists.
        for directory in (root / controllers / part for part in (own, *own.parents)):
            try:
                stats = dict(entry.split() for entry in (directory / "memory.stat").read_text().splitlines())
                used = int((directory / usage).read_text()) - sum(int(stats.get(name, 0)) for name in reclaimable)
                rooms.append(int((directory / limit).read_text()) - used)
            except (OSError, ValueError):  # no such cgroup, or a limit of "max"
                continue
    return min(rooms, default=None)


def free_host_bytes() -> int:
    available = psutil.virtual_memory().available
    headroom = cgroup_headroom()
    return available if headroom is None else min(available, headroom)


def free_gpu_bytes(device: torch.device, fraction: float) -> int:
    """Return what is left of `fraction` of the card. Memory that torch holds for reuse counts as taken."""
    free, total = torch.cuda.mem_get_info(device)
    return int(free - (1 - fraction) * total)
