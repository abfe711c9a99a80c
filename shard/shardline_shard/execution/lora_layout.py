"""Matches an adapter's matrices with a model's, whatever names and layout its trainer gave them."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from shardline_shard.layers.projection import Dense
from shardline_shard.layers.vocabulary import VocabParallelEmbedding
from shardline_shard.models.interface import Model
from shardline_shard.weights.peft import Adapter, Change, TokenRows, merge, read_adapter
from shardline_shard.weights.unread import harmless_patterns
from shardline_shard.weights.wrappers import text_name

EXPERT_NAMES = {".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"}
BODY_PREFIX = re.compile(r"^((model|backbone|transformer|bert|roberta|distilbert|mpnet)\.)+")
"""transformers' `base_model_prefix`. It differs between implementations, and a model without a head has none."""
INPUTS_FIRST = ("gpt_oss",)
"""The model types whose experts transformers stacks as `[experts, inputs, outputs]`."""
ADDED_TOKENS = ". If the embedding was resized for training, save the resized base model and serve that"


def common_name(module: str) -> str:
    """Normalize a module's name, which differs with the code that wrote the checkpoint or the adapter."""
    module = BODY_PREFIX.sub("", text_name(module)).replace(".block_sparse_moe.", ".mlp.")
    if ".experts." in module and module[-3:] in EXPERT_NAMES:
        return module[:-3] + EXPERT_NAMES[module[-3:]]
    return module


class LoraLayout:
    """Checks adapters against the unsharded shapes, so that every rank accepts and refuses the same ones.

    It reads none of the model's weights. Its tables have the modules that an adapter may change, by `common_name`.
    """

    def __init__(self, model: Model, dtype: torch.dtype, max_rank: int) -> None:
        self._dtype, self._max_rank = dtype, max_rank
        self._inputs_first = model.spec.model_type in INPUTS_FIRST
        self._unused = re.compile("|".join(harmless_patterns(takes_images=model.tower is not None, generates=True)))
        parts = [part for linear in chain(model.linears, model.absent_linears) for part in linear.parts]
        self.parts = {common_name(part.name): part for part in parts}
        """One part of each linear layer."""
        self._backwards = {common_name(part.name) for part in parts if part.backwards}
        self.norms = {common_name(named.module): named for named in model.norms}
        self.tower = {} if model.tower is None else model.tower.modules()
        projections = () if model.spec.pooling is None else model.spec.pooling.projections
        self.classifier = {
            common_name(each.module): each for each in projections if isinstance(each, Dense) and each.module
        }
        self.tables: dict[str, VocabParallelEmbedding] = {}
        self.embedding = self.head = ""
        """Their names. Each is empty unless adapters may change it."""
        vocabularies = model.vocabularies
        if vocabularies is not None and not model.spec.is_encoder_decoder:  # An encoder would need the changes too.
            self.embedding = common_name(vocabularies.embedding.module)
            self.tables[self.embedding] = vocabularies.embedding
        if vocabularies is not None and vocabularies.head is not None and not projections:  # They may copy its rows.
            self.head = common_name(vocabularies.head.module)
            self.tables[self.head] = vocabularies.head
        self._vocabularies = vocabularies

    @property
    def is_tied(self) -> bool:
        tables = self._vocabularies
        return tables is not None and tables.head is not None and tables.embedding.weight is tables.head.weight

    def read(self, parts: Sequence[tuple[str, float]]) -> dict[str, Change]:
        """Merge the adapters in some directories, each with its weight. Return the changes by `common_name`.

        Raises ValueError, with a clause that gives the cause, for an adapter that does not fit the model.
        """
        adapters = [(self._matched(read_adapter(Path(path))), weight) for path, weight in parts]
        changes, weight = adapters[0]
        if len(adapters) > 1 or weight != 1:
            changes = merge(adapters)
        if self.is_tied and self.embedding and self.head:
            self._share_with_tied(changes)
        for module, change in changes.items():
            self._check_shapes(module, change)
            self._convert(module, change)
        return changes

    def needs_full_rank(self, module: str, change: Change) -> bool:
        """Whether a linear layer's change is no low-rank update with a gain on the outputs."""
        return "weight" in change.saved or (change.magnitude is not None and module in self._backwards)

    def _matched(self, adapter: Adapter) -> dict[str, Change]:
        changes = dict(adapter.changes)
        is_transposed = self._has_transposed_stacks(adapter)
        for stored, update in adapter.stacked.items():
            changes[stored] = Change(update=update.transposed() if is_transposed else update)
        matched = {}
        for stored, whole in changes.items():
            for module, change in self._split(common_name(stored), whole):
                if module in matched:
                    raise ValueError(f"it changes {stored} twice, under two names")
                if self._tensor_shapes(module) is not None:
                    matched[module] = change
                elif not self._unused.search(f"{stored}.weight"):
                    known = [*self.parts, *self.tables, *self.norms, *self.classifier]
                    kinds = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
                    raise ValueError(f"it changes {stored}, but adapters apply only to this model's {kinds} layers")
        return matched

    def _has_transposed_stacks(self, adapter: Adapter) -> bool:
        """Whether `lora_A` belongs to the experts' outputs and `lora_B` to their inputs.

        Up to 0.18, PEFT took every stack for `[experts, inputs, outputs]`, and 0.19.0 had every stack the wrong way
        round. Which layout transformers had at the time is not saved, so a shape that is not square decides first.
        """
        if adapter.peft_release >= (0, 19, 1):
            return False
        for stored, update in adapter.stacked.items():
            outputs, inputs = update.shape
            module, _ = next(self._split(common_name(stored), Change(update=update)))
            if outputs != inputs and module in self.parts:
                return outputs == self.parts[module].shape[1]
        return adapter.peft_release == (0, 19, 0) or not self._inputs_first

    def _split(self, module: str, change: Change) -> Iterator[tuple[str, Change]]:
        """An adapter has an expert's gate and up as one matrix even where the checkpoint has two."""
        owner, update = module.removesuffix("gate_up_proj"), change.update
        if update is not None and ".experts." in module and f"{owner}gate_proj" in self.parts:
            for half, up in zip(("gate_proj", "up_proj"), update.up.tensor_split(2), strict=True):
                yield owner + half, replace(change, update=replace(update, up=up))
        else:
            yield module, change

    def _share_with_tied(self, changes: dict[str, Change]) -> None:
        """As in PEFT, a tied head gets the embedding's trained tokens, and each gets what is loaded into the other."""
        embedding, head = (changes.get(name, Change()) for name in (self.embedding, self.head))
        if embedding.tokens is not None and head.tokens is None:
            changes.setdefault(self.head, head).tokens = embedding.tokens
        for source, name, target in ((embedding, self.head, head), (head, self.embedding, embedding)):
            if source.saved_in_place and "weight" in source.saved:
                changes.setdefault(name, target).saved.setdefault("weight", source.saved["weight"])

    def _tensor_shapes(self, module: str) -> dict[str, tuple[int, ...]] | None:
        """The tensors of a module that an adapter may replace, or None if it may not change the module."""
        shape: tuple[int, ...]
        if module in self.parts:
            shape = self.parts[module].shape
        elif module in self.tables:
            shape = self.tables[module].size, self.tables[module].width
        elif module in self.norms:
            shape = self.norms[module].norm.weight.shape
        elif module in self.classifier:
            shape = self.classifier[module].weight.shape
        elif module in self.tower:
            own = self.tower[module]
            tensors = chain(own.named_parameters(recurse=False), own.named_buffers(recurse=False))
            return {name: tuple(tensor.shape) for name, tensor in tensors}
        else:
            return None
        if module == self.embedding:
            return {"weight": tuple(shape)}
        return {"weight": tuple(shape), "bias": (shape[0],)}

    def _check_shapes(self, module: str, change: Change) -> None:
        shapes = self._tensor_shapes(module) or {}
        part = self.parts.get(module)
        if part is not None and part.transposed and "weight" in change.saved:
            change.saved["weight"] = change.saved["weight"].t()
        for name, tensor in change.saved.items():
            if name not in shapes:
                raise ValueError(f"it has the tensor {module}.{name}, which is not supported")
            self._check_shape(module, tensor.shape, shapes[name])
        if change.tokens is not None:
            self._check_tokens(module, change.tokens)
        if part is not None and self.needs_full_rank(module, change):
            self._check_rank(f"change of {module} is not of low rank, so it", min(part.shape))
        update = change.update
        if update is None:
            return
        if len(shapes.get("weight", ())) < 2:
            raise ValueError(f"it has lora_A and lora_B for {module}, which has no matrix")
        if module not in self.tower and change.is_embedding != (module == self.embedding):
            raise ValueError(f"it is for another model: only one of the two has an embedding as {module}")
        matrix = shapes["weight"][0], math.prod(shapes["weight"][1:])
        self._check_shape(module, update.shape[::-1] if change.is_embedding else update.shape, matrix)
        self._check_rank(module, len(update.down))
        for vector in (change.magnitude, update.shift):
            if vector is not None:
                self._check_shape(module, vector.shape, update.shape[:1])

    def _check_tokens(self, module: str, tokens: TokenRows) -> None:
        if module not in self.tables:
            raise ValueError(f"it has trained tokens in {module}, which is neither the embedding nor the head")
        table = self.tables[module]
        if not all(0 <= token_id < table.size for token_id in tokens.ids):
            raise ValueError(f"it trains tokens beyond the model's {table.size}{ADDED_TOKENS}")
        if len(set(tokens.ids)) < len(tokens.ids):
            raise ValueError("its trainable_token_indices names a token twice")
        self._check_shape(module, tokens.rows.shape, (len(tokens.ids), table.width))

    def _check_shape(self, module: str, found: Sequence[int], expected: tuple[int, ...]) -> None:
        if tuple(found) == expected:
            return
        problem = f"it is for another model: its {module} is {tuple(found)}, and this one's {expected}"
        if module in self.tables and tuple(found[1:]) == expected[1:]:
            problem += ADDED_TOKENS
        raise ValueError(problem)

    def _check_rank(self, subject: str, rank: int) -> None:
        if rank > self._max_rank:
            raise ValueError(f"its {subject} has rank {rank}, above --max-lora-rank {self._max_rank}")

    def _convert(self, module: str, change: Change) -> None:
        """Give the update the model's type, and check that all values are finite in it."""
        tensors = [*change.saved.values(), change.magnitude]
        if change.tokens is not None:
            tensors.append(change.tokens.rows)
        if change.update is not None:
            down, up = change.update.down.to(self._dtype), change.update.up.to(self._dtype)
            change.update = replace(change.update, down=down, up=up)
            tensors += [down, up, change.update.shift]
        if module in self.tower:  # Its clipping bounds may be infinite.
            tensors = [tensor for tensor in tensors if tensor is not None and tensor.ndim]
        check_finite(module, tensors, self._dtype)


def check_finite(module: str, tensors: Iterable[Tensor | None], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if tensor is None or not tensor.numel():
            continue
        # The extremes show any NaN or infinity, in a fraction of the time that `isfinite` takes.
        if not all(math.isfinite(extreme.to(dtype)) for extreme in tensor.aminmax()):
            raise ValueError(f"its weights for {module} are not all finite in {dtype}")
