"""Adapter slots: room for low-rank updates beside every linear layer, which can be filled while steps run."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.layers.linear import Linear, Part
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import LoraBank, Ops
from shardline_shard.weights.peft import Update, merge, read_adapter
from shardline_shard.weights.wrappers import text_name

# Loads take turns, because side by side they spend as long again handing over the interpreter's lock. One that is stuck
# on a slow disk holds up another for this long at most.
TURN_SECONDS = 1.0


EXPERT_NAMES = {".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"}


def common_name(module: str) -> str:
    """Checkpoints and adapters name a module as the release of transformers that wrote them did."""
    module = text_name(module).replace(".block_sparse_moe.", ".mlp.")
    if ".experts." in module and module[-3:] in EXPERT_NAMES:
        return module[:-3] + EXPERT_NAMES[module[-3:]]
    return module


@dataclass(frozen=True, slots=True)
class Target:
    part: Part
    down: Tensor
    up: Tensor
    """As in `LoraBank`."""


class Adapters:
    """Gives a bank to each part of the model's linears. Create it before any step is recorded.

    An update is split as its matrix is. Where ranks divide the outputs, each has all of `down` and its rows of `up`;
    where they divide the inputs, its columns of `down` and all of `up`, and the layer's own all-reduce adds them up.
    """

    def __init__(self, model: Model, ops: Ops, settings: ShardSettings) -> None:
        self._slots, self._max_rank, self._dtype = settings.max_loaded_adapters, settings.max_lora_rank, ops.dtype
        self._targets: list[Target] = []
        self._turn = threading.Lock()
        # A row for each target, so that one write switches a slot in all of them.
        shape = sum(len(linear.parts) for linear in model.linears), self._slots + 1
        self._ranks = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        self._scales = torch.zeros(shape, device=ops.device)
        for matrices in sorted({linear.matrices for linear in model.linears}):
            self._add_banks(ops, [linear for linear in model.linears if linear.matrices == matrices], matrices)
        self._shapes = {common_name(target.part.name): target.part.shape for target in self._targets}

    def _add_banks(self, ops: Ops, linears: Sequence[Linear], matrices: int) -> None:
        """The matrices of a stack share a bank, in which each has a run of slots."""
        slots = self._slots + 1
        banked = [(linear, parts) for linear in linears for parts in linear.parts_by_columns()]
        widths = [width for _, parts in banked for width in parts[0].widths]
        try:
            halves = iter(ops.allocate_lora(matrices * slots, self._max_rank, widths))
        except (OSError, RuntimeError) as error:
            raise LaunchError(
                f"too little memory for {self._slots} adapters of rank {self._max_rank}: {error}. "
                "Lower --max-loaded-adapters or --max-lora-rank"
            ) from error
        for linear, parts in banked:
            rows = slice(len(self._targets), len(self._targets) + matrices)
            bank = LoraBank(next(halves), next(halves), self._ranks[rows].flatten(), self._scales[rows].flatten())
            self._targets += map(Target, parts, bank.down.split(slots), bank.up.split(slots))
            start = linear.lora[-1][0].stop if linear.lora else 0
            linear.lora.append((slice(start, start + bank.up.shape[2]), bank))

    def load(self, slot: int, name: str, parts: Sequence[tuple[str, float]]) -> None:
        """Fill a slot that no sequence uses, from any thread. For a bad adapter, empty it and raise ValueError.

        `parts` are the directories and weights of the adapters to merge, which is usually one of weight 1.
        """
        if not 1 <= slot <= self._slots:
            raise ValueError(f"there is no adapter slot {slot}; they run from 1 to {self._slots}")
        has_turn = self._turn.acquire(timeout=TURN_SECONDS)
        try:
            self._fill(slot, name, parts)
        finally:
            if has_turn:
                self._turn.release()

    @torch.inference_mode()
    def _fill(self, slot: int, name: str, parts: Sequence[tuple[str, float]]) -> None:
        self._ranks[:, slot] = 0
        try:
            named = merge((dict(self._named(read_adapter(Path(path)))), weight) for path, weight in parts)
            updates = {module: self._checked(module, update) for module, update in named.items()}
        except ValueError as error:
            raise ValueError(f"adapter {name!r} cannot be served: {error}") from error
        ranks, scales = [0] * len(self._targets), [0.0] * len(self._targets)
        for index, target in enumerate(self._targets):
            if (update := updates.get(common_name(target.part.name))) is not None:
                ranks[index], scales[index] = len(update.down), update.scale
                by_input, by_output = (target.up, target.down) if target.part.backwards else (target.down, target.up)
                by_input[slot, : ranks[index]] = update.down[:, target.part.columns]
                # Transposing the source instead would take torch three times as long.
                by_output[slot, : ranks[index]].T.copy_(update.up[target.part.rows])
        self._scales[:, slot] = torch.tensor(scales)
        self._ranks[:, slot] = torch.tensor(ranks)

    def _named(self, updates: Mapping[str, Update]) -> Iterator[tuple[str, Update]]:
        """An adapter has an expert's gate and up as one matrix even where the checkpoint has two."""
        for stored, update in updates.items():
            module = common_name(stored)
            owner = module.removesuffix("gate_up_proj")
            if ".experts." in module and f"{owner}gate_proj" in self._shapes:
                for half, up in zip(("gate_proj", "up_proj"), update.up.tensor_split(2), strict=True):
                    yield owner + half, Update(update.down, up, update.scale)
            else:
                yield module, update

    def _checked(self, module: str, update: Update) -> Update:
        """Return the update in the model's type. All of it is checked, so that every rank decides alike."""
        if module not in self._shapes:
            kinds = sorted({known.rpartition(".")[2] for known in self._shapes})
            raise ValueError(f"it changes {module}, but adapters apply only to this model's {', '.join(kinds)} layers")
        if (shape := (len(update.up), update.down.shape[1])) != self._shapes[module]:
            raise ValueError(f"it is for another model: its {module} is {shape}, and this one's {self._shapes[module]}")
        if len(update.down) > self._max_rank:
            raise ValueError(f"its {module} has rank {len(update.down)}, above --max-lora-rank {self._max_rank}")
        down, up = update.down.to(self._dtype), update.up.to(self._dtype)
        # The extremes show any NaN or infinity, in a fraction of the time that `isfinite` takes.
        if not all(map(math.isfinite, (*down.aminmax(), *up.aminmax()))):
            raise ValueError(f"its weights for {module} are not all finite in {self._dtype}")
        return Update(down, up, update.scale)
