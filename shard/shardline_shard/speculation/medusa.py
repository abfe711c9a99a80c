"""Drafts from Medusa heads: head `i` reads the state that chose the last token, and guesses `i + 1` tokens past it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file
from torch import Tensor

from shardline_common.model_files import read_json
from shardline_common.process.errors import LaunchError
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import Activation, Ops, Weight
from shardline_shard.parallel import Group
from shardline_shard.sampling.logprobs import PROMPT_SLICE_ROWS
from shardline_shard.speculation.draft import guess
from shardline_shard.speculation.interface import AcceptanceRate
from shardline_shard.weights.files import reading


@dataclass(frozen=True, slots=True)
class Head:
    ops: Ops
    blocks: list[Any]
    to_logits: Callable[[Tensor], Tensor]

    def __call__(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = hidden + self.ops.linear(hidden, block, Activation("silu"))
        return self.to_logits(hidden).float()


def read_tensors(path: Path) -> dict[str, Tensor]:
    safe, pickled = path / "medusa_lm_head.safetensors", path / "medusa_lm_head.pt"
    file = pickled if pickled.is_file() and not safe.is_file() else safe
    with reading(file):
        return load_file(file) if file == safe else dict(torch.load(file, map_location="cpu", weights_only=True))


def load_heads(path: Path, model: Model, ops: Ops) -> list[Head]:
    """Read `{head}.{layer}.linear.*`, then `{head}.{layers}.weight`; a head without that uses the model's own."""
    config, tensors, width = read_json(path / "config.json"), read_tensors(path), model.spec.width

    def matrix(name: str, rows: int, bias: Tensor | None = None) -> Any:
        values = tensors[f"{name}.weight"]
        if values.shape != (rows, width):
            raise ValueError(f"{name}.weight is {list(values.shape)}, not {[rows, width]}")
        return ops.pack(Weight(values.to(ops.dtype), bias))

    def head(index: int, layers: int) -> Head:
        names = [f"{index}.{layer}.linear" for layer in range(layers)]
        blocks = [matrix(name, width, tensors[f"{name}.bias"]) for name in names]
        if f"{index}.{layers}.weight" not in tensors:
            return Head(ops, blocks, model.logits)
        return Head(ops, blocks, partial(ops.linear, weight=matrix(f"{index}.{layers}", model.spec.vocab_size)))

    try:
        return [head(index, config["medusa_num_layers"]) for index in range(config["medusa_num_heads"])]
    except KeyError as error:
        raise LaunchError(f"cannot use the Medusa heads in {path}: {error} is missing") from error
    except ValueError as error:
        raise LaunchError(f"cannot use the Medusa heads in {path}: {error}") from error


@torch.no_grad()
def make_local(heads: list[Head], model: Model, ops: Ops, group: Group) -> list[Head]:
    """Give the heads that use a sharded output layer a whole copy of it, since rank 0 drafts alone.

    Every rank calls this, the others without heads. The copy is read off the logits of unit vectors, which works
    for any model and weight format.
    """
    shared = [head.to_logits == model.logits for head in heads]
    if group.size == 1 or not group.gather_text("shared" if any(shared) else "")[0]:
        return heads
    units = torch.eye(model.spec.width, dtype=ops.activation_dtype, device=ops.device)
    bias = model.logits(torch.zeros_like(units[:1]))
    columns = []
    for part in units.split(PROMPT_SLICE_ROWS):
        logits = model.logits(part)
        if heads:
            columns.append((logits - bias).T.to("cpu", ops.dtype))
    if not heads:
        return heads
    output = partial(ops.linear, weight=ops.pack(Weight(torch.cat(columns, dim=1).contiguous(), bias[0].cpu())))
    return [replace(head, to_logits=output) if uses else head for head, uses in zip(heads, shared, strict=True)]


class MedusaSpeculator:
    name = "medusa"

    def __init__(self, heads: list[Head], ops: Ops, width: int) -> None:
        self._heads, self._ops, self._width = heads, ops, width
        self._states: WeakKeyDictionary[Sequence, tuple[Tensor, AcceptanceRate]] = WeakKeyDictionary()

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def chances(self, sequence: Sequence, limit: int) -> list[float]:
        state = self._states.get(sequence)
        return [] if state is None else state[1].chances(0, min(limit, len(self._heads)))

    def draft(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        hidden = torch.stack([self._states[sequence][0] for sequence in sequences])
        depth = max(counts)
        logits = torch.cat([head(hidden) for head in self._heads[:depth]])
        tokens = guess(self._ops, logits, sequences * depth, [ahead for ahead in range(depth) for _ in sequences])
        return [tokens[index :: len(sequences)][:count] for index, count in enumerate(counts)]

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int], hidden: Tensor, row: int) -> None:
        state = self._states.get(sequence)
        acceptance = AcceptanceRate((0.6,) * len(self._heads)) if state is None else state[1]
        acceptance.record(0, drafts, tokens)
        self._states[sequence] = hidden[row].clone(), acceptance

    def warm_up(self, idle: Chunk, sequences: int) -> None:
        hidden = torch.zeros(1, self._width, dtype=self._ops.activation_dtype, device=self._ops.device)
        self.observe(idle.sequence, [], [], hidden, 0)
        self.draft([idle.sequence] * sequences, [len(self._heads)] * sequences)
