"""Builds this rank's layers from a checkpoint's modules."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import ClassVar, Literal

import torch
from torch import Tensor

from shardline_common.model_files import Config
from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.layers.attention import NO_ROTATION, Attention
from shardline_shard.layers.cache import KeysAndValues
from shardline_shard.layers.linear import AllGather, Linear, Mlp, OutputProjection, Part
from shardline_shard.layers.routes import RouteLog
from shardline_shard.layers.vocabulary import VocabParallelEmbedding
from shardline_shard.models.interface import NamedNorm, Stage
from shardline_shard.ops.interface import (
    Activation,
    Heads,
    Norm,
    Ops,
    Packed,
    Rotation,
    Scores,
    Stack,
    Unsharded,
    Weight,
)
from shardline_shard.ops.reference import dense, dequantize
from shardline_shard.ops.traits import traits_of
from shardline_shard.parallel import Group, split_heads, split_range, split_width
from shardline_shard.weights.checkpoint import Checkpoint
from shardline_shard.weights.formats import WeightFormat, concatenate, runs
from shardline_shard.weights.stacks import Expert, Tensors

ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
ROWS_AT_ONCE = 4096
"""Bounds the copies that going through a whole matrix needs."""
OUTPUT_MULTIPLE = 32
"""The kernels are quickest on whole panels of this many outputs."""


def activation(name: str, *, gated: bool = False) -> Activation:
    if name not in ACTIVATIONS:
        raise LaunchError(f"The activation `{name}` is not supported; these are: {', '.join(ACTIVATIONS)}.")
    return Activation(ACTIVATIONS[name], gated)


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def joined(weights: Sequence[Weight]) -> Weight:
    """Concatenate into a copy. A back end may keep what it is given, and a view would keep its file mapped."""
    if len(weights) == 1:
        return weights[0].map(dense_copy)
    return concatenate(weights)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset, span.step)


@dataclass(frozen=True, slots=True)
class HeadSplit:
    """A model's attention heads, and which of them this rank has."""

    total: Heads
    query: range
    kv: range
    all_queries: Sequence[range]
    """Every rank's `query`."""

    @property
    def local(self) -> Heads:
        return Heads(len(self.query), len(self.kv), self.total.width)

    def columns(self, heads: range) -> range:
        return range(heads.start * self.total.width, heads.stop * self.total.width)

    @property
    def output_shares(self) -> list[range]:
        """For each rank, the columns of the attention output that it computes."""
        return [self.columns(heads) for heads in self.all_queries]

    def separate(self, query: str, key: str, value: str, inputs: int) -> list[Part]:
        """Return the parts of `[queries | keys | values]`, from three separate modules."""
        total = self.total
        shares = [(query, total.query, self.query), (key, total.kv, self.kv), (value, total.kv, self.kv)]
        return [
            Part(module, (count * total.width, inputs), [self.columns(heads)], range(inputs))
            for module, count, heads in shares
        ]

    def fused(self, module: str, inputs: int, *, transposed: bool = False) -> list[Part]:
        """Return the same parts from one module that has all queries, then all keys, then all values."""
        query, kv = self.total.query, self.total.kv
        key_heads, value_heads = shifted(self.kv, query), shifted(self.kv, query + kv)
        outputs = [self.columns(heads) for heads in (self.query, key_heads, value_heads)]
        return [Part(module, ((query + 2 * kv) * self.total.width, inputs), outputs, range(inputs), transposed)]

    def output(self, module: str, outputs: int, *, transposed: bool = False) -> Part:
        shape = (outputs, self.total.query * self.total.width)
        return Part(module, shape, [range(outputs)], self.columns(self.query), transposed)


@dataclass(frozen=True, slots=True)
class Loader:
    """Reads this rank's shard of each module. A model must not keep its loader, which keeps the files mapped."""

    settings: ShardSettings
    ops: Ops
    group: Group
    checkpoint: Checkpoint
    format: WeightFormat
    config: Config
    """The text model's config, also when the checkpoint is a multimodal wrapper."""
    linears: list[Linear] = field(default_factory=list)
    """Every `Linear` built so far that this rank holds."""
    absent_linears: list[Linear] = field(default_factory=list, kw_only=True)
    """Those that only other ranks hold. They have no weight."""
    norms: list[NamedNorm] = field(default_factory=list, kw_only=True)
    routes: RouteLog = field(default_factory=RouteLog, kw_only=True)
    stage: Stage | None = field(default=None, kw_only=True)
    """With several pipeline stages, this rank's. A family builds all layers, and those of others get no matrices."""
    is_dry: ClassVar[bool] = False
    """True in a dry run, which only finds out whether the model would be refused."""

    @property
    def can_capture(self) -> bool:
        """Whether graph capture works for steps that consist of ops and this group's collectives."""
        return self.group.size == 1 or traits_of(self.ops).records_collectives

    @property
    def splits_only_outputs(self) -> bool:
        """Whether every matrix is split by its outputs, so that any number of ranks gives the bits of one.

        That takes twice as many collectives, so it is done only for a back end whose bits are worth keeping.
        """
        return self.group.size > 1 and self.ops.reproducible

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.ops.device, torch.float32).contiguous()

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Read a whole tensor that is not a module's matrix, as it is stored."""
        tensor = self.checkpoint.read(name)
        if tensor.shape != shape:
            raise LaunchError(f"`{name}` has shape {list(tensor.shape)}, but the model's config implies {list(shape)}.")
        return tensor

    def norm(self, module: str, eps: float, *, centered: bool = False, offset: float = 0.0) -> Norm:
        """`offset` is added to the stored weight."""
        weight = self.place(self.checkpoint.read(f"{module}.weight")) + offset
        bias = None
        if f"{module}.bias" in self.checkpoint:
            bias = self.place(self.checkpoint.read(f"{module}.bias"))
        norm = Norm(weight, eps, centered, bias)
        self.norms.append(NamedNorm(module, norm, offset))
        return norm

    def pack(self, parts: Sequence[Part], into: Packed | None = None) -> Packed:
        """Pack the parts as one matrix, or as a list of matrices if they differ in format. See `Ops.pack`."""
        groups = runs([self.read(part) for part in parts])
        old = into if isinstance(into, list) else [into]
        if len(old) != len(groups):
            old = [None] * len(groups)
        packed, remaining = [], list(parts)
        for group, matrix in zip(groups, old, strict=True):
            own_parts, remaining = remaining[: len(group)], remaining[len(group) :]
            if matrix is not None and len(group) == 1 and traits_of(self.ops).repacks_weights:
                weight = group[0]  # In a reload, a copy of the embedding would take the memory of several layers.
            else:
                weight = joined(group)
            packed.append(self.ops.pack(self._with_unsharded(weight, own_parts), matrix))
        if all(map(operator.is_, packed, old)):
            return into
        if len(packed) == 1:
            return packed[0]
        return packed

    def pack_stack(self, matrices: Sequence[Sequence[Part]], into: Stack | None = None) -> Stack:
        """Pack matrices of one shape, each given by its parts. See `Ops.pack_experts`.

        If the parts differ in format, as an expert's gate and up may, the result is a tuple with a stack for each.
        """
        stacks = self.split_stack(matrices)
        old = into if isinstance(into, tuple) else (into,)
        if len(old) != len(stacks):
            old = (None,) * len(stacks)
        packed = []
        for stack, old_stack in zip(stacks, old, strict=True):
            weights = (self._with_unsharded(self.weight(parts), parts) for parts in stack)
            packed.append(self.ops.pack_experts(weights, old_stack))
        if all(map(operator.is_, packed, old)):
            return into
        if len(packed) == 1:
            return packed[0]
        return tuple(packed)

    def split_stack(self, matrices: Sequence[Sequence[Part]]) -> list[Sequence[Sequence[Part]]]:
        """Return the stack whole if its first matrix's parts can be concatenated, and else a stack for each part."""
        first = matrices[0]
        if len(first) == 1 or len(runs([self.read(part) for part in first])) == 1:
            return [matrices]
        return [[[parts[index]] for parts in matrices] for index in range(len(first))]

    def _with_unsharded(self, weight: Weight, parts: Sequence[Part]) -> Weight:
        own_outputs = sum(len(span) for part in parts for span in part.outputs)
        all_outputs = sum(len(span) for part in parts for span in part.unsharded)
        if not self.ops.reproducible or own_outputs == all_outputs:
            return weight
        return replace(weight, unsharded=Unsharded(all_outputs, partial(self._read_unsharded, parts)))

    def _read_unsharded(self, parts: Sequence[Part]) -> Iterator[Weight]:
        for part in parts:
            for span in part.unsharded:
                for start in range(0, len(span), ROWS_AT_ONCE):
                    yield self.read(replace(part, outputs=[span[start : start + ROWS_AT_ONCE]]))

    def weight(self, parts: Sequence[Part]) -> Weight:
        """Read the parts as one `Weight`, which a back end may keep."""
        weight = joined([self.read(part) for part in parts])
        if parts[0].backwards:  # Dequantized, since after transposing, the scales would run along the wrong axis.
            return Weight(dense(weight).T.contiguous())
        return weight

    def read(self, part: Part) -> Weight:
        """The result may be a view of the checkpoint's files."""
        tensors: Tensors = self.checkpoint
        module, transposed = part.module, part.transposed
        if part.expert is not None:
            tensors, transposed = Expert(self.checkpoint, part.expert, transposed), False
        reader = self.format.for_routers() if part.exact else self.format
        found, expected = reader.shape(tensors, module, transposed), part.shape
        if found != expected:
            if part.transposed:  # Report both as the file has them.
                found, expected = found[::-1], expected[::-1]
            raise LaunchError(
                f"`{module}.weight` has shape {list(found)}, but the model's config implies {list(expected)}."
            )
        weight = reader.read(tensors, module, part.rows, part.columns, transposed)
        if f"{module}.bias" not in tensors:
            return weight
        bias = tensors.view(f"{module}.bias")
        if bias.shape != part.shape[:1]:
            raise LaunchError(f"`{module}.bias` has shape {list(bias.shape)}, for {part.shape[0]} outputs.")
        # In a row-parallel layer only the first rank adds the bias, so that the all-reduce counts it once.
        if part.with_bias and part.inputs.start == 0:
            return replace(weight, bias=bias[part.rows])
        return weight

    def linear(self, parts: Sequence[Part], activation: Activation | None = None) -> Linear:
        return self._fill(Linear(self.ops, None, parts, activation), partial(self.pack, parts))

    def stacked_linear(self, matrices: Sequence[Sequence[Part]], activation: Activation | None = None) -> Linear:
        """Load one matrix for each expert, or for each attention head."""
        parts = list(chain.from_iterable(matrices))
        linear = Linear(self.ops, None, parts, activation, matrices=len(matrices))
        return self._fill(linear, partial(self.pack_stack, matrices))

    def _fill(self, linear: Linear, pack: Callable[[], Packed]) -> Linear:
        if self._holds(linear.parts[0].module):
            linear.weight = pack()
            self.linears.append(linear)
        else:
            self.absent_linears.append(linear)
        return linear

    def _holds(self, module: str) -> bool:
        return self.stage is None or module not in self.stage.absent_modules

    def leave_to_others(self, matrices: Sequence[Sequence[Part]]) -> None:
        """Check a stack that only other ranks hold, so that every rank accepts the same checkpoints and adapters."""
        parts = list(chain.from_iterable(matrices))
        for part in parts:
            self.read(replace(part, outputs=[range(1)]))
        self.absent_linears.append(Linear(self.ops, None, parts, matrices=len(matrices)))

    def output_projection(self, part: Part, shares: Sequence[range]) -> OutputProjection:
        """Load the layer that ends a mixer or an MLP.

        `shares` has, for each rank, the columns of the layer's input that it computes. `part` is the row-parallel
        slice for this rank's share.
        """
        return self.with_collectives(self.linear([self._output_slice(part)]), shares)

    def stacked_output_projection(self, parts: Sequence[Part], shares: Sequence[range]) -> OutputProjection:
        """The same with one matrix for each expert."""
        return self.with_collectives(self.stacked_linear([[self._output_slice(part)] for part in parts]), shares)

    def _output_slice(self, part: Part) -> Part:
        if not self.splits_only_outputs:
            return part
        outputs, inputs = part.shape
        return replace(part, outputs=[self.shares(outputs)[self.group.rank]], inputs=range(inputs), with_bias=True)

    def with_collectives(self, linear: Linear, input_shares: Sequence[range] | None) -> OutputProjection:
        """`input_shares` is None if this rank computes all of the layer's input."""
        if not self.splits_only_outputs:
            return OutputProjection(linear, self.group)
        outputs, _ = linear.parts[0].shape
        gather_inputs = None
        if input_shares is not None:
            gather_inputs = AllGather(self.ops, self.group, tuple(map(len, input_shares)))
        gather_outputs = AllGather(self.ops, self.group, tuple(map(len, self.shares(outputs))))
        return OutputProjection(linear, self.group, gather_inputs, gather_outputs)

    def split_heads(self, query: int, kv: int, width: int) -> HeadSplit:
        shares = split_heads(query, kv, self.group.size)
        own = shares[self.group.rank]
        return HeadSplit(Heads(query, kv, width), own.query, own.kv, [share.query for share in shares])

    def attention(
        self, heads: HeadSplit, qkv: Sequence[Part], out: Part, scores: Scores, rotation: Rotation = NO_ROTATION
    ) -> Attention:
        return Attention(
            ops=self.ops,
            qkv=self.linear(qkv),
            out=self.output_projection(out, heads.output_shares),
            heads=heads.local,
            scores=scores,
            rotation=rotation,
            cache_spec=KeysAndValues(heads.local, scores.window),
        )

    def shares(self, total: int) -> list[range]:
        """Split the width of some activations, such as an MLP's intermediate size, among the ranks."""
        if self.splits_only_outputs:
            return split_width(total, self.group.size, OUTPUT_MULTIPLE)
        return split_width(total, self.group.size, self.format.granule)

    def mlp(
        self, up: Sequence[str], down: str, width: int, inner: int, activation: Activation, *, transposed: bool = False
    ) -> Mlp:
        """`up` is `[up_proj]` or, for a gated activation, `[gate_proj, up_proj]` or a fused `[gate_up_proj]`."""
        shares = self.shares(inner)
        share = shares[self.group.rank]
        if activation.gated and len(up) == 1:
            parts = [Part(up[0], (2 * inner, width), [share, shifted(share, inner)], range(width), transposed)]
        else:
            parts = [Part(module, (inner, width), [share], range(width), transposed) for module in up]
        down_part = Part(down, (width, inner), [range(width)], share, transposed)
        return Mlp(self.linear(parts, activation), self.output_projection(down_part, shares))

    def vocabulary(self, module: str, size: int, width: int) -> VocabParallelEmbedding:
        shares = split_range(size, self.group.size)
        loader = replace(self, format=self.format.for_vocabulary())
        weight = None
        if self._holds(module):
            weight = loader.pack([Part(module, (size, width), [shares[self.group.rank]], range(width))])
        return VocabParallelEmbedding(self.ops, self.group, weight, tuple(shares), width, module)

    def token_rows(self, module: str, tokens: Sequence[int]) -> Tensor:
        """Return some rows of a vocabulary's matrix as its back end has them, in float32, whichever rank holds them."""
        weight = self.format.for_vocabulary().read(self.checkpoint, module, torch.tensor(tokens))
        rows = weight.values.to(self.ops.dtype) if weight.scales is None else dense(weight)
        return rows.to(self.ops.activation_dtype).float()

    def vocabularies(
        self, embedding: str, head: str, size: int, width: int, *, tied: bool
    ) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding]:
        """Return the token embedding and the output head, which are one matrix when tied."""
        stored = embedding
        if tied and self.has_matrix(embedding) and self.has_matrix(head):
            # As in transformers, a stored head that differs from the embedding wins over the config.
            tied = self.are_equal(embedding, head)
        elif tied and self.has_matrix(head):
            stored = head
        table = replace(self.vocabulary(stored, size, width), module=embedding)
        if tied:
            return table, replace(table, module=head)  # two objects, so that a reload can untie them
        return table, self.vocabulary(head, size, width)

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{name}" in self.checkpoint for name in ("weight", "qweight", "weight_packed"))

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two modules hold the same matrix."""
        reader, checkpoint = self.format.for_routers(), self.checkpoint
        shape = reader.shape(checkpoint, first)
        if reader.shape(checkpoint, second) != shape:
            return False
        for start in range(0, shape[0], ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            ours, theirs = (dequantize(reader.read(checkpoint, module, rows)) for module in (first, second))
            if not torch.equal(ours, theirs):
                return False
        return True

    def refuse_rope_scaling(self) -> None:
        if self.settings.rope_scaling or self.settings.rope_factor is not None:
            model_type = self.checkpoint.config["model_type"]
            raise LaunchError(f"--rope-scaling and --rope-factor do not apply: {model_type} has no rotary positions.")


class DryLoader(Loader):
    """Reads one row of each matrix. That checks its shape and its format, and counts its tensors as read."""

    is_dry = True

    def read(self, part: Part) -> Weight:
        return super().read(replace(part, outputs=[range(1)]))
