"""Builds a `Batch` from chunks, in one persistent input buffer that captured graphs read."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.execution.cache import Cache
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.sequence import Chunk
from shardline_shard.execution.transfer import staging_buffers, upload, upload_into
from shardline_shard.layers.batch import Batch, Embeddings, Outputs, Spans
from shardline_shard.ops.device import Event, mark
from shardline_shard.ops.interface import Layout
from shardline_shard.ops.recurrence import StateLayout

SHARED_FIELDS = ("token_ids", "positions", "adapters", "output_rows", "row_starts", "output_starts")
STATE_FIELDS = ("state_blocks", "settled", "certain")
GROUP_FIELDS = ("slots", "lengths", "block_starts")
PAGED_KINDS = (pb.CACHE_KIND_FULL, pb.CACHE_KIND_WINDOW)

Field = str | tuple[str, int]
Ints = list[int] | NDArray[np.integer]
Table = TypeVar("Table", Tensor, NDArray[Any])


@dataclass(frozen=True, slots=True)
class BatchShape:
    """All that a forward pass knows on the host. Batches of one shape differ only in the contents of the buffer."""

    rows: int
    sequences: int
    max_rows: int
    outputs: int
    adapters: bool
    updates_tokens: bool = False
    """An adapter changes the token embedding."""
    saved_norms: bool = False
    """An adapter has norms of its own."""

    @classmethod
    def of(cls, chunks: list[Chunk], adaptable: bool) -> "BatchShape":
        counts = [len(chunk.token_ids) for chunk in chunks]
        outputs = sum([chunk.outputs for chunk in chunks])
        adapters = adaptable and any(chunk.sequence.adapter_slot for chunk in chunks)
        return cls(sum(counts), len(chunks), max(counts), outputs, adapters)


def as_ints(parts: list[bytes]) -> NDArray[np.int32]:
    return np.frombuffer(b"".join(parts), np.int32)


class Staging:
    def __init__(self, device: torch.device, rows: int, blocks: int, block_size: int, cache: Cache) -> None:
        """Make room for `rows` rows, in as many sequences, and for `blocks` entries of block tables."""
        self._device, self._block_size, self._cache = device, block_size, cache
        self._kinds = [group.kind for group in cache.groups]
        self._paged_groups = [group for group, kind in enumerate(self._kinds) if kind in PAGED_KINDS]

        # Block tables come last, so that only the part in use is copied. Fields start on 64-byte boundaries.
        grouped = [(name, group) for group in range(len(self._kinds)) for name in GROUP_FIELDS]
        state_fields = STATE_FIELDS if pb.CACHE_KIND_STATE in self._kinds else ()
        names: list[Field] = [*SHARED_FIELDS, *state_fields, *grouped, "blocks"]
        stride = (rows + 16) // 16 * 16
        self._fixed = stride * (len(names) - 1)
        self._host, self._buffer = staging_buffers(self._fixed + blocks, device, pinned=False)
        self._copied: Event | None = None
        sizes = [stride] * (len(names) - 1) + [blocks]
        self._arrays = {name: part.numpy() for name, part in zip(names, self._host.split(sizes), strict=True)}
        self._tensors = dict(zip(names, self._buffer.split(sizes), strict=True))
        self._offsets = {name: index * stride for index, name in enumerate(names)}

    def write(self, chunks: list[Chunk], shape: BatchShape, futures: Futures | None = None) -> None:
        """Put the chunks on the device, padded to `shape` with empty sequences and with rows that belong to none."""
        if self._copied is not None and not futures:
            self._copied.synchronize()  # Or the host would queue all the chunks of a prompt, ahead of later arrivals.
        is_shifted = bool(futures) and any(chunk.accepted < 0 for chunk in chunks)
        token_ids = as_ints([chunk.token_ids.tobytes() for chunk in chunks])
        stops = np.array([chunk.stop for chunk in chunks], np.int32)
        row_starts = self._write_starts("row_starts", [len(chunk.token_ids) for chunk in chunks], shape)
        owners = np.repeat(np.arange(len(chunks)), row_starts[1:] - row_starts[:-1])
        positions = np.arange(len(token_ids)) + (stops - row_starts[1:])[owners]
        self._write("token_ids", token_ids, shape.rows)
        self._write("positions", positions, shape.rows)
        for number, chunk in enumerate(chunks):
            for start, size in chunk.sequence.gaps:
                own = self._arrays["positions"][row_starts[number] : row_starts[number + 1]]
                own[max(start - chunk.start, 0) :] -= size
        if shape.adapters:
            self._write("adapters", np.array([chunk.sequence.adapter_slot for chunk in chunks])[owners], shape.rows)
        if shape.outputs < shape.rows:
            starts = self._write_starts("output_starts", [chunk.outputs for chunk in chunks], shape)
            shifts = np.repeat(row_starts[1:] - starts[1:], starts[1:] - starts[:-1])
            self._arrays["output_rows"][: shape.outputs] = np.arange(shape.outputs) + shifts

        used = 0
        for group, kind in enumerate(self._kinds):
            if kind == pb.CACHE_KIND_SOURCE:
                lengths: Ints = [chunk.sequence.source.length for chunk in chunks]
            else:
                lengths = stops
            self._write(("lengths", group), lengths, shape.sequences)
            starts = self._write_tables(group, chunks, shape, used)
            used = int(starts[-1])
            if kind == pb.CACHE_KIND_STATE:
                self._write("state_blocks", self._arrays["blocks"][starts[:-1]], shape.sequences)
                self._write("settled", [chunk.sequence.settled for chunk in chunks], shape.sequences)
                self._write("certain", [chunk.certain for chunk in chunks], shape.sequences)
            elif kind in PAGED_KINDS:
                places = starts[owners] * self._block_size + positions
                slots = places if is_shifted else self._slots(self._arrays["blocks"], places)
                scratch = self._cache.scratch_block(group) * self._block_size
                self._write(("slots", group), slots, shape.rows, padding=scratch)

        if self._buffer is not self._host:
            upload_into(self._buffer[: self._fixed + used], self._host[: self._fixed + used])
            self._copied = mark(self._device)
        if futures:
            own_ids = self._tensors["token_ids"][: len(token_ids)]
            own_ids.copy_(futures.resolve(own_ids))
            if is_shifted:
                self._shift(np.array([chunk.accepted for chunk in chunks]), owners, futures)

    def _slots(self, blocks: Table, places: Table) -> Table:
        """Return the slots of places, which count the positions of all block tables end to end."""
        slots: Table = blocks[places // self._block_size] * self._block_size + places % self._block_size
        return slots

    def _shift(self, accepted: NDArray[np.int64], owners: NDArray[np.int64], futures: Futures) -> None:
        """On the device, move chunks past the drafts that the host does not know to be accepted. Then find slots."""
        by_row: list[Field] = ["positions", *(("slots", group) for group in self._paged_groups)]
        by_chunk: list[Field] = [("lengths", group) for group in self._paged_groups]
        if pb.CACHE_KIND_STATE in self._kinds:
            by_chunk += ["certain", ("lengths", self._kinds.index(pb.CACHE_KIND_STATE))]
        shifts = dict.fromkeys(by_row, accepted[owners]) | dict.fromkeys(by_chunk, accepted)
        entries = np.concatenate([self._offsets[name] + np.arange(len(own)) for name, own in shifts.items()])
        numbers = np.concatenate(list(shifts.values()))
        unread_entries, placeholders = upload(np.stack([entries[numbers < 0], numbers[numbers < 0]]), self._device)
        self._buffer.index_add_(0, unread_entries, futures.values[placeholders])
        for group in self._paged_groups:
            places = self._tensors["slots", group][: len(owners)]
            places.copy_(self._slots(self._tensors["blocks"], places))

    def _write(self, name: Field, values: Ints, padded: int, padding: int = 0) -> None:
        field = self._arrays[name]
        field[: len(values)] = values
        if len(values) < padded:
            field[len(values) : padded] = padding

    def _write_starts(self, name: Field, counts: list[int], shape: BatchShape, first: int = 0) -> NDArray[np.int32]:
        starts = list(accumulate(counts, initial=first))
        self._write(name, starts, shape.sequences + 1, padding=starts[-1])
        written: NDArray[np.int32] = self._arrays[name][: len(starts)]
        return written

    def _write_tables(self, group: int, chunks: list[Chunk], shape: BatchShape, first: int) -> NDArray[np.int32]:
        """Lay a group's block tables end to end from entry `first` on. Return their starts, and the last one's end."""
        tables = [chunk.sequence.tables[group] for chunk in chunks]
        starts = self._write_starts(("block_starts", group), [len(table) for table in tables], shape, first)
        self._arrays["blocks"][first : starts[-1]] = as_ints([table.tobytes() for table in tables])
        return starts

    def batch(self, shape: BatchShape, embeddings: Embeddings | None = None) -> Batch:
        """Return views of the buffer, which show whatever was written last."""
        tensors, count, groups = self._tensors, shape.sequences, range(len(self._kinds))

        def layout(group: int) -> Layout:
            lengths, block_starts = tensors["lengths", group][:count], tensors["block_starts", group][:count]
            return Layout(tensors["row_starts"][: count + 1], lengths, block_starts, tensors["blocks"], shape.max_rows)

        states = None
        if pb.CACHE_KIND_STATE in self._kinds:
            rows = layout(self._kinds.index(pb.CACHE_KIND_STATE))
            blocks, settled, certain = (tensors[name][:count] for name in STATE_FIELDS)
            states = StateLayout(rows.row_starts, rows.lengths, blocks, settled, certain, shape.max_rows)
        outputs = None
        if shape.outputs < shape.rows:
            outputs = Outputs(tensors["output_rows"][: shape.outputs], tensors["output_starts"][: count + 1])
        return Batch(
            token_ids=tensors["token_ids"][: shape.rows],
            positions=tensors["positions"][: shape.rows],
            layouts=[layout(group) for group in groups],
            slots=[tensors["slots", group][: shape.rows] for group in groups],
            outputs=outputs,
            adapters=tensors["adapters"][: shape.rows] if shape.adapters else None,
            embeddings=embeddings,
            states=states,
        )


def embeddings_of(chunks: list[Chunk], device: torch.device) -> Embeddings | None:
    """Upload the encoder outputs that fall within the chunks. The others wait on the host, however many there are."""
    rows, values, offsets, first_row = [], [], [], 0
    for chunk in chunks:
        embeddings = chunk.sequence.embeddings
        if embeddings is not None:
            places = embeddings.places.numpy()
            low, high = np.searchsorted(places, [chunk.start, chunk.stop])
            if low < high:
                rows.append(places[low:high] + (first_row - chunk.start))
                values.append(embeddings.values[low:high])
                if embeddings.offsets is not None:
                    offsets.append(embeddings.offsets[low:high])
        first_row += len(chunk.token_ids)
    if not rows:
        return None
    all_rows = upload(np.concatenate(rows), device)
    all_offsets = torch.cat(offsets).to(device) if offsets else None
    return Embeddings(all_rows, torch.cat(values).to(device), all_offsets, spans_of(chunks, device))


def spans_of(chunks: list[Chunk], device: torch.device) -> Spans | None:
    """Collect the bidirectional spans in the chunks. A span lies wholly within a chunk, or wholly outside."""
    rows: list[int] = []
    row_starts, sequences, stops, first_row = [0], [], [], 0
    for number, chunk in enumerate(chunks):
        for span in chunk.sequence.spans:
            if chunk.start <= span.start < chunk.stop:
                rows += (first_row + position - chunk.start for position in span)
                row_starts.append(len(rows))
                sequences.append(number)
                stops.append(span.stop)
        first_row += len(chunk.token_ids)
    if not rows:
        return None
    fields = [upload(np.array(values, np.int32), device) for values in (rows, row_starts, sequences, stops)]
    return Spans(fields[0], fields[1], fields[2], fields[3], max_rows=int(np.diff(row_starts).max()))
