"""LoRA adapter slots: preallocated banks beside every linear layer, which can be filled while steps run."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.execution.lora_layout import LoraLayout, common_name
from shardline_shard.execution.lora_loading import AdapterLoader, write_affine
from shardline_shard.layers.adapter_layers import AdapterLayers
from shardline_shard.layers.linear import Linear, Part
from shardline_shard.layers.saved_norms import NormBanks
from shardline_shard.models.interface import Model
from shardline_shard.ops.interface import LoraBank, Ops
from shardline_shard.weights.peft import Change, LoraUpdate

# Loads run one at a time, because concurrent ones lose half their time to GIL handovers. A load that is stuck on a
# slow disk delays another by at most this long.
TURN_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class BankedPart:
    """A part of a linear layer, with its rows of the banks."""

    part: Part
    down: Tensor
    up: Tensor
    affine: Tensor
    """As in `LoraBank`."""


class Adapters:
    """Gives a bank to each part of the model's linears. Create it before any step is captured.

    An update is sharded as its matrix is. A column-parallel layer has all of `down` and its own rows of `up`. A
    row-parallel layer has its own columns of `down` and all of `up`, and the layer's all-reduce sums the results.
    """

    def __init__(self, model: Model, ops: Ops, settings: ShardSettings) -> None:
        self._slots, self._max_rank = settings.max_loaded_adapters, settings.max_lora_rank
        self._model, self._ops = model, ops
        model.adapter_layers = self._layers = [AdapterLayers()] * (self._slots + 1)
        self._layout = LoraLayout(model, ops.dtype, settings.max_lora_rank)
        self._targets: list[BankedPart] = []
        self._norms = NormBanks((named.norm for named in model.norms), self._slots + 1, ops)
        self._turn = threading.Lock()
        self.room = math.inf
        """The bytes that the saved modules of all slots may take. They are allocated at load."""
        self._saved_bytes = [0] * (self._slots + 1)
        # A row for each target, so that one write switches a slot in all of them.
        shape = sum(len(linear.parts) for linear in model.linears), self._slots + 1
        self._ranks = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        self._has_affine = torch.zeros_like(self._ranks)
        self._scales = torch.zeros(shape, device=ops.device)
        for matrices in sorted({linear.matrices for linear in model.linears}):
            self._add_banks(ops, [linear for linear in model.linears if linear.matrices == matrices], matrices)
        self._names = [common_name(target.part.name) for target in self._targets]

    def _add_banks(self, ops: Ops, linears: Sequence[Linear], matrices: int) -> None:
        """The matrices of a stack share a bank, in which each has a run of slots."""
        slots = self._slots + 1
        banked = [(linear, parts) for linear in linears for parts in linear.parts_by_columns()]
        widths = [width for _, parts in banked for width in parts[0].widths]
        try:
            halves = iter(ops.allocate_lora(matrices * slots, self._max_rank, widths))
            affines = ops.allocate_lora(matrices * slots, 2, widths[1::2])
        except (OSError, RuntimeError) as error:
            raise LaunchError(
                f"too little memory for {self._slots} adapters of rank {self._max_rank}: {error}. "
                "Lower --max-loaded-adapters or --max-lora-rank"
            ) from error
        for (linear, parts), affine in zip(banked, affines, strict=True):
            rows = slice(len(self._targets), len(self._targets) + matrices)
            ranks, scales, has_affine = (
                table[rows].flatten() for table in (self._ranks, self._scales, self._has_affine)
            )
            bank = LoraBank(next(halves), next(halves), ranks, scales, affine, has_affine)
            self._targets += map(BankedPart, parts, bank.down.split(slots), bank.up.split(slots), affine.split(slots))
            start = sum(earlier.up.shape[2] for _, earlier in linear.lora)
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
        self._layers[slot] = AdapterLayers()
        try:
            changes = self._layout.read(parts)
            self._claim_room(slot, changes)
            loader = AdapterLoader(self._model, self._ops, self._layout, changes)
            updates, norms, layers = loader.linear_updates(), loader.norms(), loader.layers()
        except ValueError as error:
            self._saved_bytes[slot] = 0
            raise ValueError(f"adapter {name!r} cannot be served: {error}") from error
        except (MemoryError, OSError, torch.OutOfMemoryError) as error:
            self._saved_bytes[slot] = 0
            raise ValueError(f"adapter {name!r} cannot be served: too little memory for its saved modules") from error
        self._write(slot, updates)
        self._norms.write(slot, norms)
        self._layers[slot] = replace(layers, norms=self._norms) if norms else layers

    def _claim_room(self, slot: int, changes: Mapping[str, Change]) -> None:
        """An allocation that succeeds could still take the memory of the next step."""
        saved = {id(tensor): tensor.numel() for change in changes.values() for tensor in change.saved.values()}
        needed = self._saved_bytes[slot] = sum(saved.values()) * self._ops.dtype.itemsize
        left = self.room - (sum(self._saved_bytes) - needed)
        if needed > max(left, 0):
            raise ValueError(
                f"its saved modules need {needed / 2**20:.0f} MiB of memory, and {max(left, 0) / 2**20:.0f} MiB are "
                "left for them. List it in --lora-adapters, or lower --max-batch-total-tokens"
            )

    def _write(self, slot: int, updates: Mapping[str, LoraUpdate]) -> None:
        count = len(self._targets)
        ranks, scales, has_affine = [0] * count, [0.0] * count, [False] * count
        for index, target in enumerate(self._targets):
            update = updates.get(self._names[index])
            if update is None:
                continue
            rank = len(update.down)
            ranks[index], scales[index] = rank, update.scale
            by_input, by_output = target.down, target.up
            if target.part.backwards:
                by_input, by_output = by_output, by_input
            by_input[slot, :rank] = update.down[:, target.part.columns]
            # Transposing the source instead would take torch three times as long.
            by_output[slot, :rank].T.copy_(update.up[target.part.rows])
            if not target.part.backwards:
                # As with a bias, an all-reduce must count the shift once.
                adds_bias = target.part.with_bias and target.part.inputs.start == 0
                has_affine[index] = write_affine(target.affine[slot], update, target.part.rows, adds_bias)
        self._has_affine[:, slot] = torch.tensor(has_affine)
        self._scales[:, slot] = torch.tensor(scales)
        self._ranks[:, slot] = torch.tensor(ranks)
