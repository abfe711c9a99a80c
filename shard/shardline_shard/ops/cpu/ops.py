"""`Ops` on the C++ kernels. Each method checks shapes, finds room for the result and encodes one call."""

import operator
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor, int32

from shardline_common.process.cores import usable_cores
from shardline_shard.ops.cpu.calls import expect
from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.matrix import Matrix, Packer
from shardline_shard.ops.cpu.memory import Buffers, give_back, reserve
from shardline_shard.ops.cpu.native import TYPES, Kernels
from shardline_shard.ops.cpu.sparse import CpuSparse
from shardline_shard.ops.cpu.streams import CpuStreams
from shardline_shard.ops.cpu.transport import Transport
from shardline_shard.ops.interface import (
    LARGEST_LOGIT,
    Activation,
    Adjustments,
    ExpertLora,
    ExpertSplit,
    GateFunction,
    Gather,
    Heads,
    Layout,
    LoraBank,
    Norm,
    Rotation,
    Routing,
    SamplingRows,
    Scores,
    Weight,
    cached_bytes,
)
from shardline_shard.ops.recurrence import Convolution, Recurrence, StateLayout
from shardline_shard.parallel import Group

LARGEST_REUSED = 4 << 20
"""In elements. Larger results are rare, so their memory is freed and not pooled."""
CACHE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


@dataclass(frozen=True, slots=True)
class Pages:
    """One layer's keys and values, laid out as `kernels/cache.h` describes."""

    memory: Tensor
    record: Record


@dataclass(frozen=True, slots=True)
class Matrices:
    """A stack of matrices."""

    each: list[Matrix]
    table: Tensor
    """The matrices' records, concatenated."""
    record: Record


@dataclass(slots=True)
class _Graph:
    source: Callable[[], Tensor]
    """Keeps the input tensors alive, since the encoded calls hold only their addresses."""
    calls: list[bytes] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    """Results outside the shared buffers, which must live as long as the calls that write them."""


class _Caller(threading.local):
    def __init__(self) -> None:
        self.buffers = Buffers()
        self.graph: _Graph | None = None


class CpuOps(CpuSparse, CpuStreams):
    """A row's bits depend on the instruction set, and not on the other rows, the threads or the cache blocks."""

    name = "cpu"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_size = 16
    reproducible = True

    def __init__(self, dtype: torch.dtype, threads: int | None = None, instruction_set: str | None = None) -> None:
        self.dtype = dtype
        self.threads = usable_cores() if threads is None else threads
        self.kernels = Kernels(instruction_set or os.environ.get("SHARDLINE_INSTRUCTION_SET"), self.threads)
        self.instruction_set = self.kernels.instruction_set
        self._packer = Packer(self.kernels, dtype)
        self._caller = _Caller()
        self._graph_buffers = Buffers()
        self._transports: dict[Group, Transport] = {}

    def pack(self, weight: Weight, into: Matrix | None = None) -> Matrix:
        return self._packer.pack(weight, into)

    def linear(self, x: Tensor, weight: Matrix | list[Matrix], activation: Activation | None = None) -> Tensor:
        if isinstance(weight, list):
            out = self._side_by_side(x, weight)
            return out if activation is None else self.activate(out, activation)
        count, width = x.shape[0], weight.outputs
        expect(x, count, weight.inputs)
        if activation is not None and activation.gated:
            width //= 2
            if width % self.kernels.panel_width:
                return self.activate(self.linear(x, weight), activation)
        out = self._result(count, width)
        self._call("Linear", rows=count, out=out, x=x, matrix=weight.record, activation=self._activation(activation))
        return out

    def _side_by_side(self, x: Tensor, matrices: list[Matrix]) -> Tensor:
        widths = [matrix.outputs for matrix in matrices]
        out = self._result(len(x), sum(widths))
        for matrix, columns in zip(matrices, out.split(widths, dim=1), strict=True):
            expect(x, len(x), matrix.inputs)
            self._call("Linear", rows=len(x), out=columns, x=x, matrix=matrix.record, activation=None)
        return out

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        count, width = x.shape
        if activation.gated:
            width //= 2
        out = self._result(count, width)
        self._call("Activate", rows=count, width=width, out=out, x=x, activation=self._activation(activation))
        return out

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        expect(y, *x.shape)
        out = self._result(*x.shape)
        self._call("Add", rows=x.shape[0], width=x.shape[1], out=out, x=x, y=y, gate=gate)
        return out

    def pack_experts(self, weights: Iterable[Weight], into: Matrices | None = None) -> Matrices:
        if into is None:
            each = [self.pack(weight) for weight in weights]
        else:
            each = [self.pack(weight, old) for weight, old in zip(weights, into.each, strict=True)]
            if all(map(operator.is_, each, into.each)):
                return into
        shapes = {(matrix.outputs, matrix.inputs) for matrix in each}
        if len(shapes) != 1:
            raise ValueError(f"the matrices of a stack must have one shape, not {shapes}")
        table = torch.frombuffer(bytearray().join(matrix.record.words for matrix in each), dtype=torch.uint8)
        record = self.kernels.record("Stack", matrices=table, count=len(each), inputs=each[0].inputs)
        return Matrices(each, table, record)

    def route(self, logits: Tensor, routing: Routing, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        chosen, weights = self._result(count, routing.active).view(int32), self._result(count, routing.active)
        self._call(
            "Route",
            rows=count,
            experts=experts,
            active=routing.active,
            chosen=chosen,
            weights=weights,
            logits=logits,
            function=routing.function,
            renormalize=routing.renormalize,
            eps=routing.eps,
            scale=routing.scale,
            scales=routing.scales,
            bias=routing.bias,
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            by_token=routing.by_token,
            token_ids=token_ids,
        )
        return chosen, weights

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        up: Matrices | tuple[Matrices, Matrices],
        down: Matrices,
        activation: Activation,
        lora: ExpertLora | None = None,
        gather: Gather | None = None,
        split: ExpertSplit | None = None,
    ) -> Tensor:
        count, active = chosen.shape
        ups = up if isinstance(up, tuple) else (up,)
        for stack in ups:
            expect(x, count, stack.each[0].inputs)
        expect(weights, count, active)
        out = self._result(count, down.each[0].outputs if split is None else len(split.columns))
        slots, slots_each = None, 0
        up_lora = second_up_lora = down_lora = None
        if lora is not None:
            slots, slots_each = lora.slots, len(lora.down.ranks) // len(down.each)
            up_lora, down_lora = self._bank(lora.up[0]), self._bank(lora.down)
            if len(lora.up) > 1:
                second_up_lora = self._bank(lora.up[1])
        experts = self.kernels.record(
            "Experts",
            rows=count,
            active=active,
            out=out,
            x=x,
            chosen=chosen,
            weights=weights,
            up=ups[0].record,
            second_up=ups[1].record if len(ups) > 1 else None,
            down=down.record,
            activation=self._activation(activation),
            slots=slots,
            slots_each=slots_each,
            up_lora=up_lora,
            second_up_lora=second_up_lora,
            down_lora=down_lora,
        )
        if split is not None:
            self._run_split_experts(experts, count * active, down.each[0].outputs, split)
            return out
        if gather is None:
            self._run(experts)
            return out
        up_outputs = sum(stack.each[0].outputs for stack in ups)
        own_inner = self._result(count * active, up_outputs // (2 if activation.gated else 1))
        self._call("ExpertsUp", experts=experts, inner=own_inner)
        inner = gather(own_inner)
        expect(inner, count * active, down.each[0].inputs)
        self._call("ExpertsDown", experts=experts, inner=inner)
        return out

    def _run_split_experts(self, experts: Record, pairs: int, width: int, split: ExpertSplit) -> None:
        """Only the kernel knows how many pairs each rank gets, so it writes the widths that the gather then reads."""
        group, count = split.group, split.shares[-1].stop
        own, gathered = self._result(1, pairs * width), self._result(1, pairs * width)
        floats = self._result(1, group.size).view(int32)
        transport = self._transport(group)
        shares = transport.widths([len(share) for share in split.shares])
        self._call(
            "OwnExperts", experts=experts, rank=group.rank, ranks=group.size, shares=shares, updates=own, floats=floats
        )
        self._call("Gather", rows=1, out=gathered, x=own, widths=floats, **transport.fields())
        updates = gathered.view(pairs, width)[:, split.columns.start : split.columns.stop]
        self._call("SumExperts", experts=experts, count=count, width=len(split.columns), updates=updates)

    def linear_by_head(
        self, x: Tensor, stack: Matrices, lora: LoraBank | None = None, slots: Tensor | None = None
    ) -> Tensor:
        count, heads, first = x.shape[0], len(stack.each), stack.each[0]
        kept = max(0, x.shape[1] // heads - first.inputs)
        expect(x, count, heads * (kept + first.inputs))
        out = self._result(count, heads * (kept + first.outputs))
        if lora is None:
            bank, slots, slots_each = None, None, 0
        else:
            bank, slots_each = self._bank(lora), len(lora.ranks) // heads
        self._call(
            "LinearByHead",
            rows=count,
            kept=kept,
            out=out,
            x=x,
            stack=stack.record,
            slots=slots,
            slots_each=slots_each,
            lora=bank,
        )
        return out

    def gate(self, x: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
        count, width = x.shape
        out = self._result(count, width)
        expect(gate, count, width)
        self._call("Gate", rows=count, width=width, out=out, x=x, gate=gate, function=function or "none")
        return out

    def allocate_lora(self, slots: int, rank: int, widths: Sequence[int]) -> list[Tensor]:
        """All banks share one allocation, in which each (slot, rank) is a single row across them. An adapter then
        fills whole huge pages, and a step reads it as a few sequential streams from layer to layer."""
        total, line = sum(widths), 64 // self.dtype.itemsize
        stride = (-(-total // line) | 1) * line  # an odd number of cache lines spreads the rows over the cache's sets
        memory = torch.from_numpy(reserve(slots * rank * stride * self.dtype.itemsize)).view(self.dtype)
        return list(memory.view(slots, rank, stride)[:, :, :total].split(list(widths), dim=2))

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> None:
        count, outputs, inputs = slots.shape[0], bank.up.shape[2], bank.down.shape[2]
        expect(out, count, outputs)
        expect(x, count, inputs)
        self._call("AddLora", rows=count, out=out, x=x, bank=self._bank(bank), slots=slots)

    def embed(
        self, ids: Tensor, weight: Matrix, scale: float = 1.0, add: Tensor | None = None, share: range | None = None
    ) -> Tensor:
        if weight.reordered:
            raise ValueError("an embedding cannot have its columns in another order")
        out = self._result(ids.shape[0], weight.inputs)
        if add is not None:
            expect(add, *out.shape)
        embed = self.kernels.record(
            "Embed", rows=len(ids), out=out, ids=ids, matrix=weight.record, scale=scale, add=add
        )
        if share is None:
            self._run(embed)
        else:
            self._call("EmbedShare", embed=embed, first=share.start, end=share.stop)
        return out

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        transport = self._transport(group)
        expect(x, len(x), widths[group.rank])
        out = self._result(len(x), sum(widths))
        self._call("Gather", rows=len(x), out=out, x=x, widths=transport.widths(widths), **transport.fields())
        return out

    def _transport(self, group: Group) -> Transport:
        if group not in self._transports:
            self._transports[group] = Transport(group)
        return self._transports[group]

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, norm, None, None)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        expect(residual, *x.shape)
        total = self._result(*x.shape)
        return self._normalize(x, norm, residual, total), total

    def _normalize(self, x: Tensor, norm: Norm, residual: Tensor | None, total: Tensor | None) -> Tensor:
        count, width = x.shape
        out = self._result(count, width)
        self._call(
            "Normalize",
            rows=count,
            width=width,
            out=out,
            x=x,
            norm=self._norm(norm, width),
            residual=residual,
            total=total,
        )
        return out

    def allocate_cache(self, blocks: int, heads: Heads, dtype: torch.dtype) -> Pages:
        if dtype not in CACHE_DTYPES or (dtype == torch.int8 and heads.latent):
            raise ValueError(f"the CPU kernels have no cache of {dtype} for {heads}")
        padded_width = heads.width + -heads.width % 16
        pages = blocks * heads.kv * (1 if heads.latent else 2)
        memory = torch.from_numpy(reserve(pages * self.block_size * cached_bytes(padded_width, dtype)))
        record = self.kernels.record(
            "Cache", type=TYPES[dtype], data=memory, kv_heads=heads.kv, width=heads.width, latent=heads.latent
        )
        return Pages(memory.view(blocks, -1), record)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: Pages
    ) -> Tensor:
        count = slots.shape[0]
        expect(qkv, count, (heads.query + 2 * heads.kv) * heads.width)
        self._call(
            "RotateAndStore",
            rows=count,
            query_heads=heads.query,
            kv_heads=heads.kv,
            width=heads.width,
            qkv=qkv,
            positions=positions,
            slots=slots,
            table=rotation.table,
            turning=0 if rotation.table is None else rotation.table.shape[1] // 2,
            query_norm=self._norm(rotation.query_norm, heads.width),
            key_norm=self._norm(rotation.key_norm, heads.width),
            value_norm=self._norm(rotation.value_norm, heads.width),
            query_scales=rotation.query_scales,
            cache=cache.record,
        )
        return qkv[:, : heads.query * heads.width]

    def store_latents(
        self, keys: Tensor, positions: Tensor, slots: Tensor, heads: Heads, rotation: Rotation, cache: Pages
    ) -> None:
        expect(keys, slots.shape[0], heads.width)
        self._call(
            "StoreLatents",
            rows=slots.shape[0],
            keys=keys,
            positions=positions,
            slots=slots,
            table=rotation.table,
            norm=self._norm(rotation.key_norm, heads.latent),
            cache=cache.record,
        )

    def attend(self, queries: Tensor, heads: Heads, scores: Scores, layout: Layout, cache: Pages) -> Tensor:
        out = self._result(queries.shape[0], heads.query * heads.value_width)
        expect(queries, out.shape[0], heads.query * heads.width)
        self._call(
            "Attend",
            rows=out.shape[0],
            query_heads=heads.query,
            out=out,
            queries=queries,
            cache=cache.record,
            scale=scores.scale,
            soft_cap=scores.soft_cap or 0,
            causal=scores.causal,
            window=scores.window or 0,
            alibi=scores.alibi,
            sinks=scores.sinks,
            distance_bias=scores.distance_bias,
            reach=0 if scores.distance_bias is None else scores.distance_bias.shape[1] // 2,
            sequences=layout.lengths.shape[0],
            row_starts=layout.row_starts,
            lengths=layout.lengths,
            block_starts=layout.block_starts,
            blocks=layout.blocks,
        )
        return out

    def allocate_states(self, blocks: int, width: int) -> Tensor:
        return torch.from_numpy(reserve(4 * blocks * width)).view(torch.float32).view(blocks, width)

    def block_views(self, cache: Pages | Tensor) -> list[Tensor]:
        return [cache.memory if isinstance(cache, Pages) else cache]

    def discard(self, cache: Pages | Tensor, blocks: range) -> None:
        (memory,) = self.block_views(cache)
        block_bytes = memory.stride(0) * memory.itemsize
        give_back(memory.data_ptr() + blocks.start * block_bytes, len(blocks) * block_bytes)

    def convolve(self, x: Tensor, convolution: Convolution, layout: StateLayout, rings: Tensor) -> Tensor:
        count, width = x.shape
        out = self._result(count, width)
        expect(convolution.taps, len(convolution.taps), width)
        self._call(
            "Convolve", rows=count, width=width, reach=len(convolution.taps), out=out, x=x, taps=convolution.taps,
            bias=convolution.bias, silu=convolution.silu, layout=self._states(layout), rings=rings,
            ring_rows=rings.shape[1] // width,
        )  # fmt: skip
        return out

    def scan(
        self, x: Tensor, gates: Tensor, rule: Recurrence, layout: StateLayout, rings: Tensor, states: Tensor
    ) -> Tensor:
        count = x.shape[0]
        least, most = rule.step_limits
        expect(x, count, rule.inputs)
        expect(gates, count, rule.gates)
        expect(states, len(rings), rule.state_size)
        out = self._result(count, rule.heads * rule.value_width)
        self._call(
            "Scan", rows=count, key_heads=rule.key_heads, heads=rule.heads, key_width=rule.key_width,
            value_width=rule.value_width, gate_columns=rule.gates, out=out, x=x, gates=gates, rates=rule.rates,
            step_bias=rule.step_bias, skip=rule.skip, least_step=least, most_step=most, layout=self._states(layout),
            rings=rings, ring_rows=rings.shape[1] // (rule.inputs + rule.gates), states=states,
            head_size=rule.state_size // rule.heads, given_decays=rule.given_decays,
        )  # fmt: skip
        return out

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        rows, vocabulary = logits.shape
        tensors = {each.name: getattr(adjustments, each.name) for each in fields(adjustments)}
        self._call(
            "Adjust",
            rows=rows,
            vocabulary=vocabulary,
            most_drafts=adjustments.drafts.shape[1],
            largest=LARGEST_LOGIT,
            logits=logits,
            **tensors,
        )

    def sample(self, logits: Tensor, choice: SamplingRows) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=int32)
        if choice.allowed is not None and 32 * choice.allowed.shape[1] < logits.shape[1]:
            raise ValueError(f"a mask of {choice.allowed.shape[1]} words does not cover {logits.shape[1]} tokens")
        self._call(
            "Sample",
            rows=logits.shape[0],
            vocabulary=logits.shape[1],
            out=out,
            logits=logits,
            temperature=choice.temperature,
            **choice.filters,
            keys=choice.keys,
            allowed=choice.allowed,
            keep=(out,),
        )
        return out

    def score(self, logits: Tensor, ids: Tensor, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
        count, vocabulary = logits.shape
        expect(ids, count)
        logprobs = torch.empty(count)
        top_ids, top_logprobs = torch.empty(count, top_n, dtype=int32), torch.empty(count, top_n)
        self._call(
            "Score",
            rows=count,
            vocabulary=vocabulary,
            top_n=top_n,
            logits=logits,
            ids=ids,
            logprobs=logprobs,
            top_ids=top_ids,
            top_logprobs=top_logprobs,
            keep=(logprobs, top_ids, top_logprobs),
        )
        return logprobs, top_ids, top_logprobs

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A graph is a list of encoded kernel calls, and nothing is computed during capture. A buffer is reused as
        soon as `run` drops it, as in eager mode, and all graphs share one pool of buffers."""
        graph = self._caller.graph = _Graph(run)
        try:
            result = run()
        finally:
            self._caller.graph = None
            self._graph_buffers.release_all()
        graph.calls = [b"".join(graph.calls)]

        def replay() -> Tensor:
            self.kernels.run(graph.calls[0])
            return result

        return replay

    def _result(self, count: int, width: int) -> Tensor:
        caller = self._caller
        if caller.graph is not None:
            return self._graph_buffers.take(count, width)
        if count * width <= LARGEST_REUSED:
            return caller.buffers.take(count, width)
        return torch.empty(count, width)

    def _activation(self, activation: Activation | None) -> Record | None:
        if activation is None:
            return None
        return self.kernels.record(
            "Activation",
            function=activation.function,
            gated=activation.gated,
            sharpness=activation.sharpness,
            limit=activation.limit or 0,
            up_shift=activation.up_shift,
        )

    def _bank(self, bank: LoraBank) -> Record:
        if any(half.dtype is not self.dtype or half.stride(2) != 1 for half in (bank.down, bank.up)):
            raise TypeError(f"adapters must have dense {self.dtype} rows")
        affine_strides = (0, 0) if bank.affine is None else bank.affine.stride()
        return self.kernels.record(
            "Bank",
            outputs=bank.up.shape[2],
            inputs=bank.down.shape[2],
            type=TYPES[self.dtype],
            down=bank.down,
            down_slot_stride=bank.down.stride(0),
            down_stride=bank.down.stride(1),
            up=bank.up,
            up_slot_stride=bank.up.stride(0),
            up_stride=bank.up.stride(1),
            ranks=bank.ranks,
            scales=bank.scales,
            affine=bank.affine,
            affine_slot_stride=affine_strides[0],
            affine_stride=affine_strides[1],
            has_affine=bank.has_affine,
        )

    def _norm(self, norm: Norm | None, width: int) -> Record | None:
        if norm is None:
            return None
        expect(norm.weight, width)
        return self.kernels.record("Norm", weight=norm.weight, bias=norm.bias, eps=norm.eps, centered=norm.centered)

    def _states(self, layout: StateLayout) -> Record:
        return self.kernels.record(
            "StateLayout", sequences=len(layout.lengths), row_starts=layout.row_starts, lengths=layout.lengths,
            blocks=layout.blocks, settled=layout.settled, certain=layout.certain,
        )  # fmt: skip

    def _call(self, kernel: str, /, keep: tuple[Tensor, ...] = (), **fields: object) -> None:
        self._run(self.kernels.record(kernel, **fields), keep)

    def _run(self, arguments: Record, keep: tuple[Tensor, ...] = ()) -> None:
        """Run a kernel, or add it to the graph in capture. `keep` has the results that did not come from `_result`."""
        call = self.kernels.encode(arguments)
        graph = self._caller.graph
        if graph is None:
            self.kernels.run(call)
        else:
            graph.calls.append(call)
            graph.written.extend(keep)
