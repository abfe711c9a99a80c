"""A checkpoint's config and tensors."""

import pickle
import zipfile
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_common.model_files import Config, read_config, weight_files
from shardline_common.process.errors import LaunchError


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise LaunchError(
            f"{file} is damaged, or holds more than tensors and could run code when read. Use safetensors weights."
        ) from error
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise LaunchError(f"Cannot read {file}: {error}. If it is incomplete, download it again.") from error


class Checkpoint:
    """Tensors by name. No file stays mapped once the checkpoint and its views are dropped."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config: Config = read_config(self.path)
        # A file and the name in it, or a view of a mapped pickle.
        self._sources: MutableMapping[str, tuple[Path, str] | Tensor] = {}
        self._shapes: MutableMapping[str, tuple[int, ...]] = {}
        for file in weight_files(self.path):
            with reading(file):
                if file.suffix == ".safetensors":
                    self._index_safetensors(file)
                else:
                    self._index_pickle(file)

    def _index_safetensors(self, file: Path) -> None:
        with safe_open(file, "pt") as tensors:
            for name in tensors.offset_keys():
                self._sources[name] = (file, name)
                self._shapes[name] = tuple(tensors.get_slice(name).get_shape())

    def _index_pickle(self, file: Path) -> None:
        # Files from before torch 1.6 are not archives, and cannot be mapped.
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor):
                self._sources[name] = tensor.detach()
                self._shapes[name] = tuple(tensor.shape)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def alias(self, prefix: str, stored_as: str) -> None:
        """Let each tensor whose name starts with `stored_as` also answer to `prefix` in its place."""
        for name in [name for name in self if name.startswith(stored_as) and not name.startswith(prefix)]:
            self._sources.setdefault(prefix + name.removeprefix(stored_as), self._sources[name])
            self._shapes.setdefault(prefix + name.removeprefix(stored_as), self._shapes[name])

    @contextmanager
    def borrowing(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Hold `tensors` for a while, in front of those in the files."""
        own = self._sources, self._shapes
        self._sources = ChainMap(dict(tensors), self._sources)
        self._shapes = ChainMap({name: tuple(tensor.shape) for name, tensor in tensors.items()}, self._shapes)
        try:
            yield
        finally:
            self._sources, self._shapes = own

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise LaunchError(f"The checkpoint in {self.path} has no tensor `{name}`, which its config calls for.")
        return self._shapes[name]

    def view(self, name: str) -> Tensor:
        """Return a tensor that is mapped from its file, so that only the bytes that are used get read."""
        self.shape(name)
        source = self._sources[name]
        if isinstance(source, Tensor):
            return source
        # Each view has a mapping of its own, whose pages stop being resident when the view is dropped.
        file, stored_name = source
        with reading(file), safe_open(file, "pt") as tensors:
            view: Tensor = tensors.get_tensor(stored_name)
            return view

    def read(self, name: str) -> Tensor:
        """Return a copy, which a model may keep."""
        return self.view(name).clone()
