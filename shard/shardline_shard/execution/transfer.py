"""Copies between the host and the device. A `Download` is the only place where a step waits for a GPU."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.ops.device import has_queue, mark


def staging_buffers(size: int, device: torch.device, pinned: bool = True) -> tuple[Tensor, Tensor]:
    """Return int32 buffers on the host and on the device, which on a CPU are one."""
    host = torch.zeros(size, dtype=torch.int32, pin_memory=pinned and has_queue(device))
    return host, host.to(device)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    if not has_queue(device):
        return tensor
    # torch does not reuse pinned memory until the copy from it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


def upload_into(target: Tensor, values: Tensor) -> None:
    """`values` may be overwritten at once."""
    target.copy_(values.pin_memory(), non_blocking=True)


class Download:
    """Tensors on their way to the host. Work that is queued after them does not delay them."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = mark(tensors[0].device)

    def ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def result(self) -> list[Any]:
        """Return the tensors as nested lists."""
        return [copy.tolist() for copy in self.tensors()]

    def tensors(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copies
