"""What the layers above need of a device beside its kernels."""

from typing import Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def has_queue(device: torch.device | str) -> bool:
    """Whether it runs behind the host's back, on memory of its own."""
    return torch.device(device).type == "cuda"


def mark(device: torch.device) -> Event | None:
    """Return an event that follows all the work queued so far, if the device has a queue."""
    return torch.cuda.current_stream().record_event() if has_queue(device) else None


def free_and_total_memory(device: torch.device) -> tuple[int, int]:
    """Of an accelerator, in bytes. What torch holds for reuse counts as taken."""
    return torch.cuda.mem_get_info(device)


def release_unused_memory() -> None:
    torch.cuda.empty_cache()


def uses_nccl(device: torch.device) -> bool:
    return device.type == "cuda"
