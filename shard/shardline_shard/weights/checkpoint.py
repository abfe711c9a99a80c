"""A checkpoint's config and tensors."""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from shardline_common.model_files import read_config, weight_files
from shardline_common.process.errors import LaunchError
from shardline_shard.weights.files import LazyTensor, index_file
from shardline_shard.weights.stacks import is_stacked

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
GGUF_FORMS = re.compile(r"\.(blocks_\w+|input_places)$")
"""A quantized GGUF matrix is offered both as `weight` and in these forms, and a loader reads one or the other."""


class MissingTensor(LaunchError):
    pass


class Checkpoint:
    """Tensors by name. No file stays mapped once the checkpoint and its views are dropped."""

    unread: set[str]
    """The stored names of the tensors that have been neither viewed nor left out. See `refuse_unread`."""

    def __init__(self, path: str | Path, *, with_tensors: bool = True) -> None:
        self.path = Path(path)
        self.config = read_config(self.path)
        self._sources: MutableMapping[str, LazyTensor] = {}
        self._modules: set[str] | None = None
        self._stored_names: dict[str, str] = {}
        self.unread = set()
        if not with_tensors:
            return
        gguf_files = self.config.get("gguf_files")
        if gguf_files:
            from shardline_shard.weights.gguf import index_gguf  # the gguf package takes a while to import

            self._sources.update(index_gguf([self.path / name for name in gguf_files], self.config))
            self._stored_names = {name: GGUF_FORMS.sub(".weight", name) for name in self}
        else:
            for file in weight_files(self.path):
                self._sources.update(index_file(file))
        self.unread = set(map(self.stored_name, self))

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def alias(self, prefix: str, stored_as: str) -> None:
        """Give each tensor whose name starts with `stored_as` a second name that starts with `prefix` instead."""
        names = [name for name in self if name.startswith(stored_as) and not name.startswith(prefix)]
        self.add_names({prefix + name.removeprefix(stored_as): name for name in names})

    def add_names(self, aliases: Mapping[str, str]) -> None:
        """Make each key a second name of the tensor that its value names, unless the key is taken."""
        for alias, name in aliases.items():
            if alias not in self:
                self._sources[alias] = self._sources[name]
                self._stored_names[alias] = self.stored_name(name)
        self._modules = None

    def stored_name(self, name: str) -> str:
        """Return the name that an alias stands for. Other names stay."""
        return self._stored_names.get(name, name)

    def leave_out(self, module: str) -> None:
        """Mark a module's tensors, if it has any, as deliberately unused."""
        self.unread -= {self.stored_name(name) for name in self if name.startswith(f"{module}.")}

    @contextmanager
    def borrowing(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Temporarily add in-memory `tensors`, which shadow those of the same names in the files."""
        own = self._sources
        self._sources = ChainMap({name: LazyTensor.holding(tensor) for name, tensor in tensors.items()}, own)
        try:
            yield
        finally:
            self._sources = own

    def has_module(self, module: str) -> bool:
        """Whether any tensor's name starts with `module` and a dot."""
        if self._modules is None:
            self._modules = set()
            for name in self:
                parent = name.rpartition(".")[0]
                while parent and parent not in self._modules:
                    self._modules.add(parent)
                    parent = parent.rpartition(".")[0]
        return module in self._modules

    def is_stacked(self, module: str) -> bool:
        """Whether `module`, such as `mlp.experts.down_proj`, holds the matrices of all experts, in any format."""
        return is_stacked(self, module)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._source(name).shape

    def dtype(self, name: str) -> torch.dtype:
        return self._source(name).dtype

    def float_type(self) -> torch.dtype:
        """Return the type of the largest unquantized tensor. Configs often leave it out, or name another."""
        if "gguf_files" in self.config:  # GGUF keeps its norms in float32, whatever the model's type
            return {str(dtype): dtype for dtype in FLOAT_TYPES}[f"torch.{self.config['dtype']}"]
        weights = (source for name, source in self._sources.items() if name.endswith(".weight"))
        floats = (source for source in weights if source.dtype in FLOAT_TYPES)
        largest = max(floats, key=lambda source: math.prod(source.shape), default=None)
        return torch.float32 if largest is None else largest.dtype

    def view(self, name: str, index: int | None = None) -> Tensor:
        """Return a tensor, or one index of its first dimension, whose bytes are read only when they are used.

        It must not be written to.
        """
        source = self._source(name)
        self.unread.discard(self.stored_name(name))
        return source.view(index)

    def read(self, name: str) -> Tensor:
        """Return a copy, which a model may keep."""
        return self.view(name).clone()

    def _source(self, name: str) -> LazyTensor:
        source = self._sources.get(name)
        if source is None:
            raise MissingTensor(f"The checkpoint in {self.path} has no tensor `{name}`, which its config calls for.")
        return source
