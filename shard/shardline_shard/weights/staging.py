"""Turns a weight update into a checkpoint that the server owns.

The trainer may then replace or delete its own files. The server's checkpoint is what a shard loads after a restart or
a sleep.
"""

import json
import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardline_common.identity import CheckpointIdentity, settings_files
from shardline_common.model_files import text_config, weight_files
from shardline_common.process.errors import LaunchError
from shardline_shard.weights.checkpoint import FLOAT_TYPES, Checkpoint
from shardline_shard.weights.files import SAFETENSORS_TYPES

TYPE_CODES = {dtype: code for code, dtype in SAFETENSORS_TYPES.items()}
UNFINISHED = ".unfinished"
HEAD = "lm_head.weight"


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_dtype(name: str) -> torch.dtype:
    """Read `bfloat16` or `torch.bfloat16`."""
    dtype = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype) or dtype not in TYPE_CODES:
        raise LaunchError(f"{name!r} is not a type that weights can have, such as bfloat16 or float32.")
    return dtype


class TensorFile:
    """A safetensors file that is written as its tensors arrive. The library's writer needs all of them in memory."""

    def __init__(self, path: Path, specs: Sequence[TensorSpec]) -> None:
        self._path, self._unfinished = path, path.with_suffix(UNFINISHED)
        self._dtypes = {spec.name: spec.dtype for spec in specs}
        self._positions: dict[str, int] = {}
        header, size = {}, 0
        for spec in sorted(specs, key=lambda spec: -spec.dtype.itemsize):  # This order keeps every tensor aligned.
            shape = list(spec.shape)
            if spec.dtype == torch.float4_e2m1fn_x2:
                shape[-1] *= 2  # the file counts values, and torch pairs of them
            offsets = [size, size + spec.nbytes]
            header[spec.name] = {"dtype": TYPE_CODES[spec.dtype], "shape": shape, "data_offsets": offsets}
            self._positions[spec.name] = size
            size += spec.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._data_start = self._unfinished.write_bytes(len(text).to_bytes(8, "little") + text)
        self._missing_bytes = size

    def append(self, name: str, values: Tensor) -> None:
        """Write the next values of a tensor, or all of them. The file gets its name once it is whole."""
        if values.numel() == 0:
            return
        data = values.reshape(-1).to("cpu", self._dtypes[name]).view(torch.uint8).numpy()
        with self._unfinished.open("r+b") as file:
            file.seek(self._data_start + self._positions[name])
            file.write(data.data)
        self._positions[name] += len(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes == 0:
            self._unfinished.rename(self._path)


class StagedCheckpoint:
    """The directory of one update. `current` identifies the checkpoint whose weights it is to replace."""

    def __init__(self, directory: Path, current: CheckpointIdentity) -> None:
        self._directory, self._current = directory, current
        directory.mkdir(exist_ok=True)

    def copy_checkpoint(self, source: Path) -> None:
        """Copy a whole checkpoint. Trainers often leave out the tokenizer and the image processor's settings."""
        if not source.is_dir():
            raise LaunchError(f"{source} is not a directory on the server.")
        identity = CheckpointIdentity(source)
        self._copy_settings(self._current.directory)
        self._copy_settings(source)
        for file in weight_files(source):
            _link_or_copy(file, self._directory / file.name)
        identity.check_unchanged()

    def add_file(self, specs: Sequence[TensorSpec]) -> TensorFile:
        """Begin a file for some of the new tensors. They are stored in the types that the current ones have."""
        current = Checkpoint(self._current.directory)
        if "gguf_files" in current.config:
            raise LaunchError("A model from a GGUF file cannot take tensors. Serve its safetensors checkpoint.")
        matrix_type = current.float_type()
        stored = []
        for name, dtype, shape in specs:
            if dtype in FLOAT_TYPES and name in current and current.dtype(name) in FLOAT_TYPES:
                dtype = current.dtype(name)
            elif dtype in FLOAT_TYPES and len(shape) > 1:
                dtype = matrix_type
            stored.append(TensorSpec(name, dtype, shape))
        return TensorFile(self._next_part(), stored)

    def complete(self) -> None:
        """Make a whole checkpoint of the files from `add_file`, with the current config and the unchanged tensors."""
        if any(self._directory.glob(f"*{UNFINISHED}")):
            raise LaunchError("Some of the tensors that were announced have not arrived.")
        self._copy_settings(self._current.directory)
        current = Checkpoint(self._current.directory)
        unchanged = _unchanged_tensors(current, Checkpoint(self._directory))
        if not unchanged:
            return
        specs = [TensorSpec(name, current.dtype(name), current.shape(name)) for name in unchanged]
        file = TensorFile(self._next_part(), specs)
        for name in unchanged:
            file.append(name, current.view(name))
        self._current.check_unchanged()

    def _next_part(self) -> Path:
        """Parts are read in the order of their names, so a tensor that is sent twice keeps its later values."""
        return self._directory / f"part-{len(list(self._directory.glob('part-*'))):06}.safetensors"

    def _copy_settings(self, source: Path) -> None:
        for file in settings_files(source):
            target = self._directory / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _link_or_copy(source: Path, target: Path) -> None:
    """A copy takes longer than the rest of an update.

    safetensors saves by rename, which leaves a link as it was. `torch.save` writes into the existing file.
    """
    target.unlink(missing_ok=True)
    if source.suffix == ".safetensors":
        with suppress(OSError):  # another file system, or another user's file
            target.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, target)


def _unchanged_tensors(current: Checkpoint, sent: Checkpoint) -> list[str]:
    """Return the tensors that an update keeps from the current checkpoint, such as buffers and frozen layers."""
    if any(name not in current and not name.endswith(HEAD) for name in sent):
        # The trainer has another layout, such as stacked experts. Two layouts cannot be mixed, so it must send all.
        return []
    return [name for name in current if name not in sent and not _is_stale_head(name, current, sent)]


def _is_stale_head(name: str, current: Checkpoint, sent: Checkpoint) -> bool:
    """Whether this is a stored copy of a tied embedding that the update replaces. Keeping it would untie the head."""
    if not name.endswith(HEAD) or text_config(current.config).get("tie_word_embeddings") is False:
        return False
    replaced = (other for other in sent if other in current and current.shape(other) == current.shape(name))
    return any(torch.equal(current.view(other), current.view(name)) for other in replaced)
