"""What a trainer needs of an `LLM`: new weights and adapters, pauses, and sleep."""

import os
import threading
from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

from shardline.runtime import Runtime
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.errors import InvalidRequest
from shardline_router.service.control import PauseMode, WakeTag
from shardline_router.service.service import Service

if TYPE_CHECKING:
    from torch import Tensor

CHUNK_BYTES = 16 << 20


class TrainingControls:
    """While the model is paused or asleep, calls that generate wait for another thread to resume or wake it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sending_tensors = threading.Lock()

    @property
    def weight_version(self) -> str:
        return self._runtime.service.weights.version

    @property
    def is_paused(self) -> bool:
        return self._runtime.service.control.paused

    @property
    def is_sleeping(self) -> bool:
        return bool(self._runtime.service.control.asleep)

    def update_weights(
        self, weights: "Mapping[str, Tensor] | str | os.PathLike[str]", *, version: str | None = None
    ) -> None:
        """Take new weights from a state dict, which may hold only some tensors, or from a checkpoint's directory.

        If they do not fit the model, this raises `InvalidRequest`, and the old weights stay.
        """
        if isinstance(weights, Mapping):
            with self._sending_tensors:
                self._send_tensors(weights)
                self._runtime.call(lambda service: service.weights.finish(version))
        else:
            self._runtime.call(lambda service: service.weights.load_checkpoint(os.path.abspath(weights), version))

    def load_adapter(self, name: str, path: str | os.PathLike[str], *, version: str | None = None) -> None:
        """Serve a PEFT adapter as `adapter_id=name`, in place of any that has this name."""
        self._runtime.service.control.check_has_weights()
        self._runtime.call(lambda service: service.adapters.register(name, os.fspath(path), version, replaces=True))

    def unload_adapter(self, name: str) -> None:
        async def unload(service: Service) -> None:
            if not service.adapters.unregister(name):
                raise InvalidRequest(f"no adapter was loaded under the name {name!r}", "name")

        self._runtime.call(unload)

    def pause(self, mode: PauseMode = "abort", *, clear_cache: bool = True) -> None:
        """The calls in flight end with the tokens that they have (`abort`), finish (`wait`) or stand still (`keep`)."""
        self._runtime.call(lambda service: service.control.pause(mode, clear_cache))

    def resume(self) -> None:
        self._runtime.call(lambda service: service.control.resume())

    def abort(self) -> None:
        """End the answers in flight with the tokens that they have, and the finish reason `abort`."""

        async def abort(service: Service) -> None:
            service.control.abort()

        self._runtime.call(abort)

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Pause, and above level 0 free the memory of the weights and the cache."""
        self._runtime.call(lambda service: service.control.sleep(level, mode))

    def wake_up(self, tags: Collection[WakeTag] = ()) -> None:
        """With `["weights"]`, the weights can be updated before a second call gives the cache its memory."""
        self._runtime.call(lambda service: service.control.wake(tags))

    def reset_prefix_cache(self) -> None:
        self._runtime.call(lambda service: service.control.reset_prefix_cache())

    def _send_tensors(self, tensors: "Mapping[str, Tensor]") -> None:
        """In chunks, so that a state dict on a GPU is never whole in the host's memory."""
        import torch  # Only a caller with tensors has imported it.

        announced = pb.TensorList()
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise InvalidRequest(f"`{name}` must be a tensor. Given: a {type(tensor).__name__}", "weights")
            announced.tensors.add(name=name, dtype=str(tensor.dtype), shape=tensor.shape)
        self._runtime.call(lambda service: service.weights.begin("the state dict"))
        self._runtime.call(lambda service: service.weights.add_tensors(announced))
        for index, tensor in enumerate(tensors.values()):
            for chunk in tensor.detach().reshape(-1).view(torch.uint8).split(CHUNK_BYTES):
                self._runtime.call(partial(_add_bytes, index, chunk.cpu().numpy().tobytes()))


async def _add_bytes(index: int, data: bytes, service: Service) -> None:
    await service.weights.add_bytes(index, data)
