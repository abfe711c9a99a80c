"""Drafts from Medusa heads. Head `i` reads the hidden state that gave the last token, and predicts `i + 1` past it."""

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
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import Activation, Ops, Weight
from shardline_shard.parallel import Group
from shardline_shard.sampling.logprobs import PROMPT_SLICE_ROWS
from shardline_shard.speculation.decoding import sample_drafts
from shardline_shard.speculation.interface import AcceptanceRate, LoadedSpeculator, Speculator, Target
from shardline_shard.weights.files import reading

PRIOR = 0.6


@dataclass(frozen=True, slots=True)
class MedusaHead:
    ops: Ops
    blocks: list[Any]
    """The packed matrices of its residual blocks."""
    to_logits: Callable[[Tensor], Tensor]

    def __call__(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = hidden + self.ops.linear(hidden, block, Activation("silu"))
        return self.to_logits(hidden).float()


def load(target: Target) -> LoadedSpeculator | None:
    path = target.settings.medusa_path
    if path is None:
        return None
    heads = []
    if target.group.is_leader and not target.loader_type.is_dry:  # A dry run has not downloaded the heads.
        heads = read_heads(Path(path), target.model, target.ops)
    heads = unshard_output_layer(heads, target.model, target.ops, target.group)
    return LoadedSpeculator(partial(MedusaSpeculator, heads))


def read_tensors(directory: Path) -> dict[str, Tensor]:
    safetensors, pickled = directory / "medusa_lm_head.safetensors", directory / "medusa_lm_head.pt"
    if pickled.is_file() and not safetensors.is_file():
        with reading(pickled):
            return dict(torch.load(pickled, map_location="cpu", weights_only=True))
    with reading(safetensors):
        return load_file(safetensors)


def read_heads(directory: Path, model: Model, ops: Ops) -> list[MedusaHead]:
    """Read each head's blocks, `{head}.{layer}.linear.*`, and its output matrix, `{head}.{layers}.weight`.

    A head without an output matrix uses the model's.
    """
    config = read_json(directory / "config.json")
    tensors = read_tensors(directory)
    width = model.spec.width

    def matrix(name: str, rows: int, bias: Tensor | None = None) -> Any:
        values = tensors[f"{name}.weight"]
        if values.shape != (rows, width):
            raise ValueError(f"{name}.weight is {list(values.shape)}, not {[rows, width]}")
        return ops.pack(Weight(values.to(ops.dtype), bias))

    def head(index: int, layers: int) -> MedusaHead:
        names = [f"{index}.{layer}.linear" for layer in range(layers)]
        blocks = [matrix(name, width, tensors[f"{name}.bias"]) for name in names]
        if f"{index}.{layers}.weight" not in tensors:
            return MedusaHead(ops, blocks, model.logits)
        output = matrix(f"{index}.{layers}", model.spec.vocab_size)
        return MedusaHead(ops, blocks, partial(ops.linear, weight=output))

    try:
        return [head(index, config["medusa_num_layers"]) for index in range(config["medusa_num_heads"])]
    except KeyError as error:
        raise LaunchError(f"cannot use the Medusa heads in {directory}: {error} is missing") from error
    except ValueError as error:
        raise LaunchError(f"cannot use the Medusa heads in {directory}: {error}") from error


@torch.no_grad()
def unshard_output_layer(heads: list[MedusaHead], model: Model, ops: Ops, group: Group) -> list[MedusaHead]:
    """Give the heads that use the model's sharded output layer a whole copy of it, because rank 0 drafts alone.

    Every rank calls this; only rank 0 has heads. The matrix is recovered from the logits of unit vectors, which works
    for any model and weight format.
    """
    if group.size == 1:
        return heads
    sharing = [index for index, head in enumerate(heads) if head.to_logits == model.logits]
    if not group.gather_text("shared" if sharing else "")[0]:
        return heads
    units = torch.eye(model.spec.width, dtype=ops.activation_dtype, device=ops.device)
    bias = model.logits(torch.zeros_like(units[:1]))
    columns = []
    for part in units.split(PROMPT_SLICE_ROWS):
        logits = model.logits(part)
        if group.rank == 0:
            columns.append((logits - bias).T.to("cpu", ops.dtype))
    if group.rank != 0:
        return heads
    output = ops.pack(Weight(torch.cat(columns, dim=1).contiguous(), bias[0].cpu()))
    unsharded = list(heads)
    for index in sharing:
        unsharded[index] = replace(heads[index], to_logits=partial(ops.linear, weight=output))
    return unsharded


class MedusaSpeculator(Speculator):
    """Drafts one chain of tokens, not a tree."""

    name = "medusa"

    def __init__(self, heads: list[MedusaHead], target: Runner) -> None:
        self._heads = heads
        self._ops = target.ops
        self._model = target.model
        self._states: WeakKeyDictionary[Sequence, Tensor] = WeakKeyDictionary()
        """The hidden state that gave each sequence's last token."""
        self._rates: WeakKeyDictionary[Sequence, AcceptanceRate] = WeakKeyDictionary()

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        if sequence not in self._states:
            return []
        if sequence not in self._rates:
            self._rates[sequence] = AcceptanceRate((PRIOR,) * len(self._heads))
        return self._rates[sequence].probabilities(0, min(limit, len(self._heads)))

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        hidden = torch.stack([self._states[chunk.sequence] for chunk in chunks])
        heads = self._heads[: max(counts)]
        logits = torch.cat([head(hidden) for head in heads])  # [heads * chunks, vocabulary]
        depths = [row // len(chunks) for row in range(len(logits))]
        tokens = sample_drafts(self._ops, logits, chunks * len(heads), depths, futures)
        return [list(tokens[index :: len(chunks)][:count]) for index, count in enumerate(counts)]

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:
        if drafts:
            self._rates[sequence].record(0, drafts, tokens)

    def read_states(self, chunks: list[Chunk], accepted: list[list[Sample]], hidden: Tensor) -> None:
        states, first_row = self._model.final_states(hidden).clone(), 0
        for chunk, samples in zip(chunks, accepted, strict=True):
            self._states[chunk.sequence] = states[first_row + len(samples) - 1]
            first_row += chunk.samples

    def warm_up(self, dummy: Chunk, batch_size: int) -> None:
        if not self._heads:
            return
        hidden = torch.zeros(self._model.spec.width, dtype=self._ops.activation_dtype, device=self._ops.device)
        self._states[dummy.sequence] = hidden
        self.draft([dummy] * batch_size, [len(self._heads)] * batch_size, Futures())
