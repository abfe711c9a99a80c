"""A rank's side of what a trainer controls: weight updates, and sleep. `ControlRequest` describes each action."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import grpc
import torch

from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import calm_collector
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.models.reload import Reload
from shardline_shard.server.resident import ResidentModel
from shardline_shard.server.service import LONGEST_DETAILS, GenerateService
from shardline_shard.server.trainer_group import TrainerGroup
from shardline_shard.weights.staging import StagedCheckpoint, TensorFile, TensorSpec, parse_dtype


class Refused(Exception):
    """An action failed, and left the model as it was."""


class ControlledService(GenerateService):
    """The service with its `Control` call, through which the engine may be dropped and replaced."""

    def __init__(self, resident: ResidentModel, directory: Path, secret: str | None = None) -> None:
        super().__init__(resident.start_engine(), resident.info, secret=secret)
        self._resident = resident
        self._control = Control(resident, directory)
        self._follow_resident()

    def Control(self, request: pb.ControlRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        self._enter(context)
        if request.sleep:
            self.use(None, None)
        try:
            self._control.run(request)
        except Refused as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:LONGEST_DETAILS])
        except Exception as error:
            self.use(None, None)  # No step may run on weights that are half written.
            self.ended.set_exception(error)
            context.abort(grpc.StatusCode.UNAVAILABLE, "the shard has failed")
        self._follow_resident()
        return self.info

    def _follow_resident(self) -> None:
        adapters = self._resident.adapters
        self.use(self._resident.engine, None if adapters is None else adapters.load)


class Control:
    def __init__(self, resident: ResidentModel, directory: Path) -> None:
        """`directory` is shared by the ranks of a node, and outlasts them. The first of them writes the updates."""
        self._resident, self._directory = resident, directory
        self._writes_files = resident.settings.local_rank == 0
        self._groups: dict[str, TrainerGroup] = {}
        self._file: TensorFile | None = None
        self._specs: list[TensorSpec] = []
        """The tensors of `_file`, in the types in which they are sent."""
        self._prepared: dict[str, Reload] = {}

    def run(self, request: pb.ControlRequest) -> None:
        """Raises `Refused`. After any other error the model may be half written, and the rank must end."""
        match request.WhichOneof("action"):
            case "commit":
                self._commit(request.update)
            case "sleep":
                self._resident.unload()
            case "load_weights":
                self._resident.load_weights()
            case "start_engine":
                self._resident.start_engine()
                calm_collector()
            case _:
                with _refusing():
                    self._run_harmless(request)

    def _run_harmless(self, request: pb.ControlRequest) -> None:
        update = request.update
        match request.WhichOneof("action"):
            case "copy_checkpoint" if self._writes_files:
                self._staged(update).copy_checkpoint(Path(request.copy_checkpoint))
            case "add_tensors":
                self._add_tensors(update, request.add_tensors)
            case "tensor_bytes" if self._writes_files:
                self._write_bytes(request.tensor_bytes)
            case "complete" if self._writes_files:
                self._staged(update).complete()
            case "prepare":
                self._prepare(update, origin=request.prepare)
            case "discard":
                self._discard(update)
            case "join":
                self._join(request.join)
            case "leave":
                self._leave(request.leave)

    def _path(self, update: str) -> Path:
        return self._directory / f"weights-{update}"

    def _staged(self, update: str) -> StagedCheckpoint:
        return StagedCheckpoint(self._path(update), self._resident.identity)

    def _add_tensors(self, update: str, request: pb.TensorList) -> None:
        self._file = None
        self._specs = [TensorSpec(each.name, parse_dtype(each.dtype), tuple(each.shape)) for each in request.tensors]
        if request.HasField("group"):
            self._receive(update, request.group, request.flattened)
        elif self._writes_files:
            self._file = self._staged(update).add_file(self._specs)

    def _receive(self, update: str, group_name: str, flattened: bool) -> None:
        if group_name not in self._groups:
            raise LaunchError(f"The shards are in no group {group_name!r}. After a failure, set the group up again.")
        tensors = self._broadcasts(group_name, flattened)
        try:
            if self._writes_files:
                file = self._staged(update).add_file(self._specs)
                for spec, tensor in zip(self._specs, tensors, strict=True):
                    file.append(spec.name, tensor)
        finally:
            for _ in tensors:  # Every rank takes part in every broadcast, or the trainer would hang.
                pass

    def _broadcasts(self, group_name: str, flattened: bool) -> Iterator[torch.Tensor]:
        try:
            yield from self._groups[group_name].receive(self._specs, flattened)
        except RuntimeError as error:
            self._leave(group_name)  # Its members may be out of step.
            raise LaunchError(f"The broadcast failed, so set the group up again: {error}") from error

    def _write_bytes(self, request: pb.TensorBytes) -> None:
        if self._file is None:
            raise LaunchError("The shards were restarted during the update. Send it again.")
        spec = self._specs[request.index]
        self._file.append(spec.name, torch.frombuffer(bytearray(request.data), dtype=spec.dtype))

    def _prepare(self, update: str, origin: str) -> None:
        path = self._path(update)
        try:
            self._prepared[update] = self._resident.prepare(path)
        except LaunchError as error:
            raise LaunchError(str(error).replace(str(path), origin)) from error

    def _commit(self, update: str) -> None:
        reload = self._prepared.pop(update, None)
        if reload is None:  # This rank was restarted since.
            reload = self._resident.prepare(self._path(update))
        self._resident.commit(reload)

    def _discard(self, update: str) -> None:
        self._prepared.pop(update, None)
        if self._writes_files:
            shutil.rmtree(self._path(update), ignore_errors=True)

    def _join(self, request: pb.TrainerGroup) -> None:
        self._leave(request.name)  # A trainer that was restarted uses the same name again.
        settings = self._resident.settings
        timeout = timedelta(seconds=settings.step_timeout)
        self._groups[request.name] = TrainerGroup(request, settings.rank, self._resident.ops.device, timeout)

    def _leave(self, name: str) -> None:
        with suppress(KeyError):
            self._groups.pop(name).close()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except LaunchError as error:
        raise Refused(str(error)) from error
    except Exception as error:  # A full disk, an unreachable trainer, or a config with values of the wrong type.
        raise Refused(f"{type(error).__name__}: {error}") from error
