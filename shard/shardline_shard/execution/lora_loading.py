"""Turns an adapter's changes into what a step uses: updates for the LoRA banks, and the adapter's own layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.execution.lora_layout import LoraLayout, check_finite, common_name
from shardline_shard.layers.adapter_layers import AdapterLayers, TableUpdate
from shardline_shard.layers.linear import Part
from shardline_shard.layers.projection import Projection
from shardline_shard.models.interface import Model
from shardline_shard.models.loader import dense_copy
from shardline_shard.ops.interface import LoraBank, Norm, Ops, Packed, Unsharded, Weight
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.deepseek_v4 import add_transformers_names
from shardline_shard.weights.formats import weight_format
from shardline_shard.weights.peft import Change, LoraUpdate
from shardline_shard.weights.peft_updates import (
    changed_weight,
    full_rank_update,
    low_rank_update,
    needs_base,
    replaces_weight,
)


def write_affine(affine: Tensor, update: LoraUpdate, rows: slice | Tensor, with_shift: bool = True) -> bool:
    """Write the gain and the shift of some outputs as a `LoraBank` has them. Return whether there are any."""
    shift = update.shift if with_shift else None
    if update.gain is None and shift is None:
        return False
    affine[0] = 0 if update.gain is None else update.gain[rows] - 1
    affine[1] = 0 if shift is None else shift[rows]
    return True


class BaseWeights:
    """Reads whole matrices from the model's checkpoint, since a rank has only its share of each, and that packed."""

    def __init__(self, model: Model) -> None:
        self._identity = model.identity

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        self._identity.check_unchanged()
        checkpoint = Checkpoint(self._identity.directory)
        if checkpoint.config["model_type"] == "deepseek_v4":
            add_transformers_names(checkpoint)
        return checkpoint

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        modules = {name.rpartition(".")[0] for name in self._checkpoint}
        return {common_name(module): module for module in modules}

    def read(self, names: Sequence[str], shape: tuple[int, int], transposed: bool = False) -> Weight:
        """Read the first of these modules that is stored. `--quantize` is not applied."""
        try:
            stored = next((self._stored_names[name] for name in names if name in self._stored_names), None)
            checkpoint, reader = self._checkpoint, weight_format(self._checkpoint.config, None)
            if stored is None or reader.shape(checkpoint, stored, transposed) != shape:
                raise ValueError(f"it needs the base model's {names[0]}, which the checkpoint has in another form")
            weight = reader.read(checkpoint, stored, transposed=transposed)
        except LaunchError as error:  # Its message has a path, which clients must not see.
            raise ValueError(
                f"it needs the base model's {names[0]}, and the checkpoint's files have changed since the launch"
            ) from error
        if f"{stored}.bias" in checkpoint:
            return replace(weight, bias=checkpoint.view(f"{stored}.bias"))
        return weight


class AdapterLoader:
    """Serves one load. The checkpoint is opened only if a change depends on the base model's weights."""

    def __init__(self, model: Model, ops: Ops, layout: LoraLayout, changes: Mapping[str, Change]) -> None:
        self._model, self._ops, self._layout, self._changes = model, ops, layout, changes
        self._base = BaseWeights(model)

    def linear_updates(self) -> dict[str, LoraUpdate]:
        parts = self._layout.parts
        return {name: self._linear(name, parts[name]) for name in self._changes if name in parts}

    def norms(self) -> dict[int, Norm]:
        """Return the saved norms, by the `id` of the norm that each replaces."""
        norms = self._layout.norms
        return {id(named.norm): self._norm(name) for name, named in norms.items() if name in self._changes}

    def layers(self) -> AdapterLayers:
        layout, tower = self._layout, self._model.tower
        in_tower = {name: change for name, change in self._changes.items() if name in layout.tower}
        return AdapterLayers(
            embedding=self._table(layout.embedding),
            head=self._table(layout.head),
            projections=self._projections(),
            tower=tower.adapted(in_tower) if tower is not None and in_tower else None,
        )

    def _linear(self, name: str, part: Part) -> LoraUpdate:
        change = self._changes[name]
        if change.update is not None and not needs_base(change):
            return change.update
        base = self._base.read([name], part.shape, part.transposed)
        if self._layout.needs_full_rank(name, change):
            update = full_rank_update(change, base)
        else:
            update = low_rank_update(change, base)
        check_finite(name, [update.gain, update.shift], self._ops.dtype)
        return update

    def _norm(self, name: str) -> Norm:
        named, saved = self._layout.norms[name], self._changes[name].saved
        placed = {key: tensor.to(self._ops.device, torch.float32) for key, tensor in saved.items()}
        weight = placed["weight"] + named.offset if "weight" in placed else named.norm.weight
        return replace(named.norm, weight=weight, bias=placed.get("bias", named.norm.bias))

    def _projections(self) -> list[Projection] | None:
        changed = {}
        for name, dense in self._layout.classifier.items():
            if name in self._changes:
                weight = changed_weight(self._changes[name], Weight(dense.weight, dense.bias))
                changed[id(dense)] = replace(dense, weight=weight.values, bias=weight.bias)
        pooling = self._model.spec.pooling
        if pooling is None or not changed:
            return None
        return [changed.get(id(projection), projection) for projection in pooling.projections]

    def _table(self, name: str) -> TableUpdate | None:
        change = self._changes.get(name)
        if change is None or self._layout.tables[name].weight is None:  # Only the first pipeline stage has tables.
            return None
        ops, layout, table = self._ops, self._layout, self._layout.tables[name]
        own = slice(table.tokens.start, table.tokens.stop)
        update, weight, bias = change.update, None, None
        if needs_base(change) or change.tokens is not None:
            names = [name, *layout.tables] if layout.is_tied else [name]
            base = self._base.read(names, (table.size, table.width))
            if name == layout.embedding:
                base = replace(base, bias=None)
            if replaces_weight(change, base):
                base = Weight(change.saved["weight"], change.saved.get("bias", base.bias))
                weight = self._pack_rows(base, own)
            elif "bias" in change.saved:
                update = low_rank_update(change, base)
            if change.magnitude is not None:
                update = low_rank_update(change, base)
                check_finite(name, [update.gain], ops.dtype)
            bias = base.bias

        token_ids = token_rows = None
        if change.tokens is not None:
            places = [place for place, token_id in enumerate(change.tokens.ids) if token_id in table.tokens]
            if places:
                ids = torch.tensor(change.tokens.ids)[places]
                token_ids = (ids - table.tokens.start).to(ops.device)
                trained = Weight(change.tokens.rows, None if bias is None else bias[list(change.tokens.ids)])
                token_rows = self._pack_rows(trained, torch.tensor(places))
        elif weight is None and update is None:
            return None

        bank = factors = None
        if update is not None and change.is_embedding:
            factors = update.down.T.contiguous().to(ops.device)
            bank = self._bank(replace(update, down=torch.eye(len(update.down))), slice(None))
        elif update is not None:
            bank = self._bank(update, own)
        return TableUpdate(ops, weight, token_ids, token_rows, bank, factors)

    def _pack_rows(self, whole: Weight, rows: slice | Tensor) -> Packed:
        own = whole.map(lambda tensor: dense_copy(tensor[rows]))
        if self._ops.reproducible and own.shape != whole.shape:
            own = replace(own, unsharded=Unsharded(whole.shape[0], lambda: iter([whole])))
        return self._ops.pack(own)

    def _bank(self, update: LoraUpdate, rows: slice) -> LoraBank:
        """Return a bank whose only slot has these outputs of the update."""
        device, dtype = self._ops.device, self._ops.dtype
        down, up = (half.to(device, dtype).contiguous()[None] for half in (update.down, update.up[rows].T))
        affine = torch.empty(1, 2, up.shape[2], dtype=dtype, device=device)
        has_affine = write_affine(affine[0], update, rows)
        ranks, flags = torch.tensor([[len(update.down)], [has_affine]], dtype=torch.int32, device=device)
        return LoraBank(down, up, ranks, torch.tensor([update.scale], device=device), affine, flags)
