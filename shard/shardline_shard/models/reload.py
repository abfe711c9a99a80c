"""Loads new weights into a running native model, into the buffers that it already has.

    reload = prepare_reload(model, ops, group, settings)  # checks everything and writes nothing
    captures_are_valid = reload.apply()                   # between steps, once every rank has prepared

No family has code for this. The new checkpoint goes through the ordinary load, except that each matrix is left as a
`Deferred` and not packed. The result is compared with the running model, attribute by attribute: settings must be
equal, and every tensor and `Deferred` becomes a pending write. That covers tensors that a family derives at load.
Until `apply`, the extra memory is that of the unpacked tensors: norms, rotary tables, and on a GPU a vision tower.
`apply` needs room for at most one matrix, or one stack of experts, at a time.

The caller must drop what was computed from the old weights, such as cached prefixes, and load its adapters again.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from functools import partial
from operator import setitem
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from shardline_common.identity import CheckpointIdentity
from shardline_common.model_files import read_config
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.layers.linear import Part
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import DryLoader, Loader
from shardline_shard.models.registry import checkpoint_dtype, load_with_family
from shardline_shard.ops.interface import Ops, Packed, Stack, Weight
from shardline_shard.ops.select import select_dtype
from shardline_shard.parallel import Group
from shardline_shard.weights.mapped import MappedTable

logger = logging.getLogger(__name__)

SETTING_TYPES = (bool, int, float, str, range, slice, Enum, torch.dtype, torch.device, type(None))


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """Stands for a packed matrix or stack that has not been read yet."""

    pack: Callable[[Packed | None], Packed]
    """Reads and packs it. The argument is the `into` of `Ops.pack`."""


class DeferringOps:
    """A back end whose `pack` only returns a `Deferred`."""

    def __init__(self, ops: Ops) -> None:
        self.real = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def pack(self, weight: Weight) -> Deferred:
        return Deferred(partial(self.real.pack, weight))


class DeferringLoader(Loader):
    """Checks the shape and format of each matrix now, and leaves reading it for later."""

    def pack(self, parts: Sequence[Part], into: Packed | None = None) -> Deferred:
        for part in parts:
            self._as(DryLoader).read(part)
        return Deferred(partial(self._as(Loader).pack, parts))

    def pack_stack(self, matrices: Sequence[Sequence[Part]], into: Stack | None = None) -> Deferred:
        dry = self._as(DryLoader)
        for stack in dry.split_stack(matrices):
            for parts in stack:
                dry.weight(parts)
        return Deferred(partial(self._as(Loader).pack_stack, matrices))

    def _as(self, kind: type[Loader]) -> Loader:
        ops = cast(DeferringOps, self.ops).real
        return kind(self.settings, ops, self.group, self.checkpoint, self.format, self.config)


@dataclass(slots=True)
class MatrixWrite:
    old: Packed
    new: Deferred
    setters: list[Callable[[Packed], None]] = field(default_factory=list)
    """One for each place in the model that holds `old`, in case `new` needs other buffers."""


@dataclass(slots=True)
class Reload:
    """New weights that have been checked against a model, and not written yet. It keeps their files mapped."""

    model: Model
    identity: CheckpointIdentity
    tensors: list[tuple[Tensor, Tensor]]
    matrices: list[MatrixWrite]
    leaves_speculator_stale: bool
    """The checkpoint lacks the speculator's weights, so the speculator must not draft afterwards."""

    @torch.inference_mode()
    def apply(self) -> bool:
        """Write the new weights, while no step runs. Return whether captured steps are still valid.

        If they are not, every runner of the model and of its drafter must drop its captures before the next step.
        That happens when the new values need another layout: a bfloat16 matrix that no longer packs in 12 bits,
        zero points or a bias that were absent, or a tied head that now differs from the embedding.
        """
        self.identity.check_unchanged()
        for target, source in self.tensors:
            target.copy_(source)
        captures_are_valid = True
        written: set[int] = set()
        while self.matrices:
            write = self.matrices.pop()  # so that replaced buffers are freed as we go
            # A matrix comes up twice if a tied head has become untied. Only one of the two can keep the buffers.
            into = None if id(write.old) in written else write.old
            written.add(id(write.old))
            packed = write.new.pack(into)
            if packed is not write.old:
                captures_are_valid = False
                for setter in write.setters:
                    setter(packed)
        self.tensors.clear()
        self.model.identity = self.identity
        return captures_are_valid


def prepare_reload(model: Model, ops: Ops, group: Group, settings: ShardSettings) -> Reload:
    """Check the checkpoint in `settings.model_path` against `model`, or raise `LaunchError` with the reason.

    The other settings, `ops` and `group` are those that the model was loaded with. Every rank calls this.
    """
    if model.spec.implementation != "native":
        raise LaunchError(f"Only native models can load new weights; this one is {model.spec.implementation}.")
    _check_model_type(model, settings.model_path)
    dtype = select_dtype(settings, ops.device, checkpoint_dtype(settings.model_path))
    if dtype != ops.dtype:
        raise LaunchError(
            f"The checkpoint in {settings.model_path} would be served in {dtype}, and the model runs in {ops.dtype}. "
            "Save it in that type, or start the server with --dtype."
        )
    new, family = load_with_family(settings, cast(Ops, DeferringOps(ops)), group, DeferringLoader)
    comparison = Comparison(settings.model_path)
    comparison.compare_attributes(model, new, "model")
    leaves_speculator_stale = False
    if isinstance(model, Decoder) and isinstance(new, Decoder):
        for derived in model.derived:
            try:
                rebuilt = derived.build(family, new)
            except LaunchError as error:  # Trainers drop a checkpoint's MTP head.
                logger.warning("Only prompt lookup will draft for the new weights: %s", error)
                leaves_speculator_stale = True
            else:
                comparison.compare_attributes(derived.model, rebuilt, "speculator")
    matrices = list(comparison.matrices.values())
    return Reload(model, new.identity, comparison.tensors, matrices, leaves_speculator_stale)


def _check_model_type(model: Model, path: str) -> None:
    model_type = read_config(path)["model_type"]
    if model_type != model.spec.model_type:
        raise LaunchError(f"The checkpoint in {path} has the model type {model_type}, not {model.spec.model_type}.")


class Comparison:
    """Walks a running model and its deferred twin side by side, and collects the writes that make them equal."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._visited: set[tuple[int, int]] = set()
        self.tensors: list[tuple[Tensor, Tensor]] = []
        self.matrices: dict[tuple[int, int], MatrixWrite] = {}

    def compare_attributes(self, old: Any, new: Any, name: str) -> None:
        if is_dataclass(new):
            attributes = [each.name for each in fields(new) if each.compare]
        else:
            attributes = list(vars(old) | vars(new))
        for attribute in attributes:
            # Layers are frozen dataclasses. This is the only code that changes them after loading.
            setter = partial(object.__setattr__, old, attribute)
            self._compare_member(getattr(old, attribute), getattr(new, attribute), f"{name}.{attribute}", setter)

    def _compare_member(self, old: Any, new: Any, name: str, setter: Callable[[Packed], None]) -> None:
        if isinstance(new, MappedTable):
            new = Deferred(new.take_place_of)
        if isinstance(new, Deferred) and old is not None:
            write = self.matrices.setdefault((id(old), id(new)), MatrixWrite(old, new))
            write.setters.append(setter)
        else:
            self._compare(old, new, name)

    def _compare(self, old: Any, new: Any, name: str) -> None:
        if _holds_no_weights(new):
            return
        if isinstance(old, SETTING_TYPES) or isinstance(new, SETTING_TYPES):
            if old != new:
                self._refuse(name, _describe(old), _describe(new))
        elif isinstance(old, list | tuple) and isinstance(new, list | tuple):
            self._compare_items(old, new, name)
        elif type(old) is not type(new):
            self._refuse(name, _describe(old), _describe(new))
        elif type(new).__module__.startswith("shardline_"):  # layers, specs, and a tower's `PackedWeight`
            if (id(old), id(new)) not in self._visited:
                self._visited.add((id(old), id(new)))
                self.compare_attributes(old, new, name)
        elif isinstance(new, Tensor):
            if old.shape != new.shape or old.dtype != new.dtype:
                self._refuse(name, _describe(old), _describe(new))
            self.tensors.append((old, new))
        elif isinstance(new, dict):
            self._compare_dicts(old, new, name)
        elif isinstance(new, torch.nn.Module):
            if repr(old) != repr(new):  # It shows the classes, sizes and settings of all submodules.
                self._refuse(name, "one torch module", "another")
            self._compare_dicts(_tensors_of(old), _tensors_of(new), name)
        elif isinstance(new, partial):
            self._compare([old.func, old.args, old.keywords], [new.func, new.args, new.keywords], name)
        elif callable(new) and old != new:  # A closure could hide weights from this walk.
            self._refuse(name, repr(old), repr(new))

    def _compare_items(self, old: Any, new: Any, name: str) -> None:
        if len(old) != len(new):
            self._refuse(f"the length of {name}", str(len(old)), str(len(new)))
        for index, item in enumerate(new):
            self._compare_member(old[index], item, f"{name}[{index}]", partial(setitem, old, index))

    def _compare_dicts(self, old: dict[Any, Any], new: dict[Any, Any], name: str) -> None:
        for key in old | new:
            self._compare_member(old.get(key), new.get(key), f"{name}[{key!r}]", partial(setitem, old, key))

    def _refuse(self, name: str, old: str, new: str) -> NoReturn:
        raise LaunchError(
            f"The checkpoint in {self._path} does not fit the running model: {name} would change from {old} to {new}. "
            "Only the values of the weights can change without a restart."
        )


def _holds_no_weights(value: object) -> bool:
    """Takes a value from the new model. What is empty there is run-time state: adapter banks, input buffers, queues."""
    if isinstance(value, Tensor):
        return value.numel() == 0
    if isinstance(value, list):
        return not value
    return isinstance(value, DeferringOps | Group | CheckpointIdentity)


def _tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    if isinstance(value, SETTING_TYPES):
        return repr(value)
    return f"a {type(value).__name__}"
