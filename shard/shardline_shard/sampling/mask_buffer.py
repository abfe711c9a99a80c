"""The token masks of a step, in one pinned buffer that all steps share."""

import torch
from torch import Tensor

from shardline_shard.execution.transfer import staging_buffers
from shardline_shard.ops.device import Event, mark
from shardline_shard.sampling.constraint import Mask, mask_words


class MaskBuffer:
    """Masks are written in place, since they are megabytes to pin and copy. It grows to the warm-up's largest step."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._words, self._device = mask_words(vocabulary), device
        self._host = self._buffer = torch.empty(0, dtype=torch.int32)
        self._copied: Event | None = None

    def allow_all(self, rows: int) -> Mask:
        """Return `[rows, words]` on the host, for the caller to narrow."""
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        size = rows * self._words
        if size > len(self._host):
            self._host, self._buffer = staging_buffers(size, self._device)
        masks: Mask = self._host.numpy()[:size].reshape(rows, self._words)
        masks.fill(-1)
        return masks

    def upload(self, rows: int) -> Tensor:
        """Return the masks on the device. They are valid until the next `allow_all`."""
        size = rows * self._words
        if self._buffer is not self._host:
            self._buffer[:size].copy_(self._host[:size], non_blocking=True)
            self._copied = mark(self._device)
        return self._buffer[:size].view(rows, self._words)
