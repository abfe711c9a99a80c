"""Describes how an architecture's GGUF tensors map to transformers' names and layouts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class GgufMapping:
    """How one GGUF tensor, or some of its rows, maps to transformers' name and layout."""

    name: str
    """A module, to which the tensor's own `.weight` or `.bias` is added. `{expert}` stands for an expert's number,
    and `{half}` for `gate` and `up` where each matrix holds both."""
    bare: bool = False
    """`name` is the tensor's, and nothing is added."""
    rows: Tensor | None = None
    """For each of transformers' rows, its index in the file. `columns` is the same for columns."""
    columns: Tensor | None = None
    transposed: bool = False
    """transformers keeps the unquantized matrix as `[inputs, outputs]`."""
    restore: Callable[[Tensor], Tensor] | None = None
    """Undoes any other change that the converter made. It gets the weights in float32."""
    shape: tuple[int, ...] | None = None
    """Of the result, if it is not the stored one. One size may be -1."""


Place = str | GgufMapping | tuple[GgufMapping, ...]
"""A string is a module. A tuple divides the tensor's rows among several."""


@dataclass(frozen=True, slots=True)
class Join:
    """A tensor that the converter cut into parts. Each name is the end of a mapped one."""

    name: str
    shape: tuple[int, ...]
    parts: Mapping[str, tuple[int, ...]]
    """With the shape that each must have."""
    combine: Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True, slots=True)
class Naming:
    """The places of a model's tensors, by GGUF name. A key has the name's suffix only where that matters."""

    model: Mapping[str, Place] = field(default_factory=dict)
    layer: Mapping[str, Place] = field(default_factory=dict)
    blocks: str = "blk"
    """What the file's names have before a layer's number."""
    layers: str = "model.layers"
    """What transformers' names have there."""
    joins: tuple[Join, ...] = ()
    second_stack: "Naming | None" = None
    """For a model that has other layers too."""

    def changed(self, **layer: Place) -> "Naming":
        return self.with_layer(layer)

    def with_layer(self, layer: Mapping[str, Place]) -> "Naming":
        return replace(self, layer={**self.layer, **layer})

    def with_model(self, model: Mapping[str, Place]) -> "Naming":
        return replace(self, model={**self.model, **model})

    def with_norms_less_one(self) -> "Naming":
        """The converter adds the 1 that these models add to their norms' weights."""

        def restored(places: Mapping[str, Place]) -> dict[str, Place]:
            norms = [stem for stem in places if stem.endswith("norm")]
            return {stem: less_one(_as_mappings(places[stem])[0].name) for stem in norms}

        return self.with_model(restored(self.model)).with_layer(restored(self.layer))

    def find(self, name: str) -> list[tuple[str, GgufMapping]]:
        """Return a tensor's names in transformers, and how each is arranged. An unknown tensor has none."""
        places, prefix, rest = self.model, "", name
        block = re.match(rf"{re.escape(self.blocks)}\.(\d+)\.", name)
        if block is not None:
            places, prefix, rest = self.layer, f"{self.layers}.{block[1]}.", name[block.end() :]
        stem, dot, suffix = rest.rpartition(".")
        place = places.get(rest)
        if place is None and suffix in ("weight", "bias"):
            place = places.get(stem)
        if place is None:
            return [] if self.second_stack is None else self.second_stack.find(name)
        return [(prefix + each.name + ("" if each.bare else dot + suffix), each) for each in _as_mappings(place)]


def _as_mappings(place: Place) -> tuple[GgufMapping, ...]:
    if isinstance(place, str):
        return (GgufMapping(place),)
    return place if isinstance(place, tuple) else (place,)


def bare(name: str, shape: tuple[int, ...] | None = None) -> GgufMapping:
    return GgufMapping(name, bare=True, shape=shape)


def less_one(module: str) -> GgufMapping:
    return GgufMapping(module, restore=lambda weight: weight - 1)


def paired(module: str, heads: int, head_dim: int) -> GgufMapping:
    """The converter permutes q and k so that RoPE rotates adjacent pairs, not the two halves of a head."""
    return GgufMapping(module, rows=torch.arange(heads * head_dim).view(heads, -1, 2).mT.flatten())
