"""Copies between the host and the device. `download` is the only place where a step waits for a GPU."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values)
    # torch keeps a pinned block out of circulation until the copy from it has run.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(*tensors: Tensor) -> list[Any]:
    """Return the tensors as nested lists, with one synchronisation for all."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream().synchronize()
    return [copy.tolist() for copy in copies]
