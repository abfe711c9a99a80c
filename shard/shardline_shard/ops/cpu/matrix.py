"""Packing a `Weight` into the panels that `kernels/matrix.h` describes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shard.ops.codebook import Codebook
from shardline_shard.ops.codebook import tables as codebook_tables
from shardline_shard.ops.cpu.fields import Record
from shardline_shard.ops.cpu.memory import Arena
from shardline_shard.ops.cpu.native import TYPES, Kernels, Type
from shardline_shard.ops.interface import FP4, Unsharded, Weight

PADDING = 64
ROWS_TESTED_AT_ONCE = 256
BITS = {Type.F32: 32, Type.BF16: 16, Type.F16: 16, Type.BF12: 12, Type.E4M3: 8, Type.INT8: 8, Type.INT4: 4}
MOST_STRAYS = 0.002
"""The largest fraction of a matrix that may not fit in 12 bits. Beyond it, the corrections cost more than is saved."""


class BlockFormat(NamedTuple):
    """One of the formats in `kernels/blocks.h`."""

    type: Type
    span: int
    """Inputs that share a scale."""
    bits: float
    """Per weight, scales and mins included."""
    super_type: torch.dtype


# By the type and the bits of the values, and the type of the scales. Those with unsigned scales have mins.
BLOCK_FORMATS = {
    (torch.int8, 4, torch.float16): BlockFormat(Type.Q4_0, 32, 4.5, torch.float32),
    (torch.int8, 5, torch.float16): BlockFormat(Type.Q5_0, 32, 5.5, torch.float32),
    (torch.int8, 4, torch.uint8): BlockFormat(Type.Q4_K, 32, 4.5, torch.float16),
    (torch.int8, 5, torch.uint8): BlockFormat(Type.Q5_K, 32, 5.5, torch.float16),
    (torch.int8, 6, torch.int8): BlockFormat(Type.Q6_K, 16, 6.5, torch.float16),
    (FP4, 8, torch.float8_e8m0fnu): BlockFormat(Type.MXFP4, 32, 4.25, torch.float32),
    (FP4, 8, torch.float8_e4m3fn): BlockFormat(Type.NVFP4, 16, 4.5, torch.float32),
}
BUFFERS = (
    *("panels", "scales", "zeros", "super_scales", "super_mins"),
    *("bias", "order", "stray_starts", "strays", "codebook"),
)
"""The pointers in a `Matrix` record."""


@dataclass(frozen=True, slots=True)
class Matrix:
    type: Type
    outputs: int
    inputs: int
    """The columns of `x` that it reads. A weight's `order` may repeat some of them."""
    reordered: bool
    record: Record
    buffers: dict[str, Tensor]
    """The memory that `record` points to, by the name of its field."""

    @property
    def nbytes(self) -> int:
        """The bytes that a product reads."""
        total = sum(buffer.nbytes for name, buffer in self.buffers.items() if name != "strays")
        if "strays" in self.buffers:
            total += int(self.buffers["stray_starts"][-1]) * self.buffers["strays"].itemsize
        return total


@dataclass(frozen=True, slots=True)
class _Encoding:
    """How one weight is to be packed."""

    type: Type
    bits: float
    groups: int
    tables: dict[str, Tensor]
    """Kept beside the panels, as they are."""
    values: Tensor
    scales: Tensor | None = None
    mins: Tensor | None = None
    """The `Pack` kernel writes these three into the panels."""


class Packer:
    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._arena = Arena()

    def pack(self, weight: Weight, into: Matrix | None = None) -> Matrix:
        """See `Ops.pack`."""
        encoding = self._choose_encoding(weight)
        tables = dict(encoding.tables)
        if weight.bias is not None:
            tables["bias"] = weight.bias.to(torch.float32, copy=True).contiguous()
        if weight.order is not None:
            tables["order"] = weight.order.to(torch.int32, copy=True).contiguous()

        if into is not None and self._fits(into, weight, encoding, tables):
            matrix = into
            for name, table in tables.items():
                if name != "strays":  # written by the kernel
                    matrix.buffers[name].copy_(table)
        else:
            outputs, inputs = weight.shape
            padded_outputs = outputs + -outputs % self._kernels.panel_width
            padded_inputs = inputs + -inputs % PADDING
            panels = self._arena.take(round(padded_outputs * padded_inputs * encoding.bits / 8))
            matrix = self._describe(weight, encoding, tables | {"panels": torch.from_numpy(panels)})

        values, scales, mins = map(_contiguous, (encoding.values, encoding.scales, encoding.mins))
        self._kernels.call("Pack", matrix=matrix.record, values=values, scales=scales, mins=mins)
        return matrix

    def _describe(self, weight: Weight, encoding: _Encoding, buffers: dict[str, Tensor]) -> Matrix:
        outputs, inputs = weight.shape
        record = self._kernels.record(
            "Matrix",
            type=encoding.type,
            outputs=outputs,
            inputs=inputs,
            groups=encoding.groups,
            exact=self._dtype is torch.float32,
            **{name: buffers.get(name) for name in BUFFERS},
        )
        columns = inputs if weight.order is None else int(weight.order.max()) + 1
        return Matrix(encoding.type, outputs, columns, weight.order is not None, record, buffers)

    def _fits(self, matrix: Matrix, weight: Weight, encoding: _Encoding, tables: dict[str, Tensor]) -> bool:
        """Whether `matrix` can hold the weight under its present record, of which captured steps have copies."""
        if tables.keys() != matrix.buffers.keys() - {"panels"}:
            return False
        if "codebook" in tables and not torch.equal(tables["codebook"], matrix.buffers["codebook"]):
            return False
        described = self._describe(weight, encoding, matrix.buffers)
        return described.record == matrix.record and described.inputs == matrix.inputs

    def _choose_encoding(self, weight: Weight) -> _Encoding:
        if weight.scales is None:
            return self._encode_floats(weight)
        inputs, groups = weight.shape[1], weight.scales.shape[1]
        if inputs % groups:
            raise ValueError(f"{inputs} inputs do not fall into {groups} equal groups")
        if weight.codebook is not None:
            return self._encode_coded(weight, weight.scales, weight.codebook)
        block_format = BLOCK_FORMATS.get((weight.values.dtype, weight.bits, weight.scales.dtype))
        if block_format is not None:
            return self._encode_blocks(weight, weight.scales, block_format)
        if weight.values.dtype == FP4 or weight.mins is not None or weight.super_scales is not None:
            raise ValueError(f"no kernel takes blocks of {weight.values.dtype} with {weight.scales.dtype} scales")
        kind, zeros = TYPES[weight.values.dtype], weight.zeros
        if kind is Type.INT4:  # the kernels centre four-bit values on 8
            if zeros is None:
                zeros = torch.zeros(weight.scales.shape)
            zeros = zeros - 8
        tables = {"scales": self._by_panel(weight.scales.float())}
        if zeros is not None and (zeros.any() or _has_zeros_in_other_rows(weight)):
            tables["zeros"] = self._by_panel(zeros.float())
        return _Encoding(kind, BITS[kind], groups, tables, weight.values)

    def _encode_floats(self, weight: Weight) -> _Encoding:
        values = weight.values.to(self._dtype).contiguous()
        if values.dtype is torch.float32 and _fits_float16(values):
            values = values.half()  # The kernel widens them again, so a product has the same bits for half the bytes.
        kind = TYPES[values.dtype]
        if kind is Type.BF16:
            tables = self._bf12_tables(values, weight.unsharded)
            if tables is not None:
                return _Encoding(Type.BF12, BITS[Type.BF12], 1, tables, values)
        return _Encoding(kind, BITS[kind], 0, {}, values)

    def _encode_blocks(self, weight: Weight, scales: Tensor, blocks: BlockFormat) -> _Encoding:
        outputs, inputs = weight.shape
        super_scales = weight.super_scales
        if super_scales is None:
            super_scales = torch.ones(outputs, 1, dtype=blocks.super_type)
        groups = super_scales.shape[1]
        has_mins = weight.mins is not None and weight.super_mins is not None
        needs_mins = scales.dtype == torch.uint8
        whole_blocks = inputs == blocks.span * scales.shape[1] and (groups == 1 or inputs % (32 * groups) == 0)
        if not whole_blocks or super_scales.dtype != blocks.super_type or has_mins != needs_mins:
            raise ValueError(f"the scales and mins of these weights are not those of {blocks.type}")
        tables = {"super_scales": self._by_panel(super_scales)}
        if weight.super_mins is not None:
            tables["super_mins"] = self._by_panel(weight.super_mins)
        return _Encoding(blocks.type, blocks.bits, groups, tables, weight.values, scales, weight.mins)

    def _encode_coded(self, weight: Weight, scales: Tensor, book: Codebook) -> _Encoding:
        """See `kernels/codebook.h`."""
        shared = codebook_tables(book, scales.device)
        sizes = ("block_bytes", "shared_bits", "indices", "index_bits", "planes", "spans", "scale_bits", "min_bits")
        record = self._kernels.record(
            "Codebook",
            **{name: getattr(book, name) for name in (*sizes, "scale_step", "scale_base")},
            grid=shared.grid_words,
            levels=shared.unsigned_levels,
        )
        tables = {
            "codebook": torch.frombuffer(bytearray(record.words), dtype=torch.int64),
            "super_scales": self._by_panel(scales),
        }
        if weight.mins is not None:
            tables["super_mins"] = self._by_panel(weight.mins)
        rows, inputs = weight.values.flatten(1), weight.shape[1]
        if rows.shape[1] % 4:
            rows = functional.pad(rows, (0, -rows.shape[1] % 4))
        bits = 8 * rows.shape[1] / (inputs + -inputs % PADDING)
        return _Encoding(Type.CODED, bits, scales.shape[1], tables, rows)

    def _bf12_tables(self, values: Tensor, unsharded: Unsharded | None) -> dict[str, Tensor] | None:
        """Return the tables for packing bfloat16 losslessly in 12 bits, or None if the values do not suit that.

        A stray is a value whose exponent is too far below its row's largest. Strays are kept in a list of their own.
        Products round differently in the two forms, so the unsharded matrix decides.
        """
        scales, counts = self._survey(values)
        all_scales, all_counts = scales, counts
        if unsharded is not None:
            surveys = [self._survey(rows.values.to(self._dtype).contiguous()) for rows in unsharded.read()]
            all_scales, all_counts = map(torch.cat, zip(*surveys, strict=True))
        most_strays = MOST_STRAYS * (len(all_counts) * values.shape[1])
        if all_counts.sum() > most_strays or not all_scales.isfinite().all():
            return None
        strays_by_panel = self._by_panel(counts).sum(dim=(1, 2))
        return {
            "scales": self._by_panel(scales),
            "stray_starts": functional.pad(strays_by_panel.cumsum(0), (1, 0)).int(),
            # Room for the most that any weights may have, so that a reload fits. The unused part is never touched.
            "strays": torch.empty(math.ceil(most_strays), dtype=torch.int64),
        }

    def _survey(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's BF12 scale and its number of strays, both `[outputs, 1]`."""
        outputs, inputs = values.shape
        scales, counts = torch.empty(outputs, 1), torch.empty(outputs, 1, dtype=torch.int32)
        self._kernels.call("Survey", values=values, outputs=outputs, inputs=inputs, scales=scales, strays=counts)
        return scales, counts

    def _by_panel(self, table: Tensor) -> Tensor:
        """Map `[outputs, groups]` to a new `[panels, groups, panel width]`."""
        width = self._kernels.panel_width
        if len(table) % width:
            table = functional.pad(table, (0, 0, 0, -len(table) % width))
        return table.reshape(-1, width, table.shape[1]).transpose(1, 2).clone(memory_format=torch.contiguous_format)


def _fits_float16(values: Tensor) -> bool:
    """Whether float16 loses nothing, as for a checkpoint that was trained in it and published in float32."""
    return all(torch.equal(rows.half().float(), rows) for rows in values.split(ROWS_TESTED_AT_ONCE))


def _has_zeros_in_other_rows(weight: Weight) -> bool:
    """Zero points matter even to rows without any in one case: they move int8 with one group to another kernel."""
    if weight.unsharded is None or weight.zeros is None:
        return False
    if weight.values.dtype != torch.int8 or weight.zeros.shape[1] > 1:
        return False
    return any(rows.zeros is not None and rows.zeros.any() for rows in weight.unsharded.read())


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
