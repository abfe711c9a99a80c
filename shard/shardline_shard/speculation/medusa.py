"""Drafts from Medusa heads: head `i` reads the state that chose the last token, and guesses `i + 1` tokens past it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardline_common.errors import LaunchError
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import Activation, Ops, Weight
from shardline_shard.sequence import Chunk, Sequence
from shardline_shard.speculation.draft import guess
from shardline_shard.speculation.interface import Luck

WEIGHTS_FILE = "medusa_lm_head.safetensors"


@dataclass(frozen=True, slots=True)
class Head:
    ops: Ops[Any, Any]
    blocks: list[Any]
    to_logits: Callable[[Tensor], Tensor]

    def __call__(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = hidden + self.ops.linear(hidden, block, Activation("silu"))
        return self.to_logits(hidden).float()


def load_heads(path: Path, model: Model, ops: Ops[Any, Any], sharded: bool) -> list[Head]:
    """Read `{head}.{layer}.linear.*`, then `{head}.{layers}.weight`; a head without that uses the model's own."""
    try:
        config = json.loads((path / "config.json").read_text())
        count, layers = config["medusa_num_heads"], config["medusa_num_layers"]
        with safe_open(path / WEIGHTS_FILE, "pt") as file:

            def matrix(name: str, rows: int, bias: Tensor | None = None) -> Any:
                values = file.get_tensor(f"{name}.weight")
                if values.shape != (rows, model.facts.width):
                    raise ValueError(f"{name}.weight is {list(values.shape)}, not {[rows, model.facts.width]}")
                return ops.pack(Weight(values.to(ops.dtype), bias))

            heads, names = [], set(file.keys())
            for head in range(count):
                blocks = [
                    matrix(name, model.facts.width, file.get_tensor(f"{name}.bias"))
                    for name in (f"{head}.{layer}.linear" for layer in range(layers))
                ]
                if f"{head}.{layers}.weight" in names:
                    output = matrix(f"{head}.{layers}", model.facts.vocab_size)
                    heads.append(Head(ops, blocks, partial(ops.linear, weight=output)))
                elif sharded:
                    raise ValueError("they share the model's output layer, which needs --num-shard 1")
                else:
                    heads.append(Head(ops, blocks, model.logits))
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise LaunchError(f"cannot use the Medusa heads in {path}: {error}") from error
    return heads


class MedusaSpeculator:
    name = "medusa"

    def __init__(self, heads: list[Head], ops: Ops[Any, Any], width: int) -> None:
        self._heads, self._ops, self._width = heads, ops, width
        self._states: WeakKeyDictionary[Sequence, tuple[Tensor, Luck]] = WeakKeyDictionary()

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
        luck = Luck((0.6,) * len(self._heads)) if state is None else state[1]
        luck.record(0, drafts, tokens)
        self._states[sequence] = hidden[row].clone(), luck

    def warm_up(self, idle: Chunk, sequences: int) -> None:
        hidden = torch.zeros(1, self._width, dtype=self._ops.activation_dtype, device=self._ops.device)
        self.observe(idle.sequence, [], [], hidden, 0)
        self.draft([idle.sequence] * sequences, [len(self._heads)] * sequences)
