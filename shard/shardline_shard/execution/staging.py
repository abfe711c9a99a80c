"""From chunks to a `Batch`, through one buffer whose place on the device never changes."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_shard.execution.sequence import ON_DEVICE, Chunk
from shardline_shard.execution.transfer import upload
from shardline_shard.layers.batch import Batch, Embeddings, Outputs
from shardline_shard.ops.interface import Layout

ROW_FIELDS = ("token_ids", "positions", "slots", "adapters", "output_rows")
SEQUENCE_FIELDS = ("row_starts", "output_starts", "lengths", "block_starts", "source_lengths", "source_starts")


@dataclass(frozen=True, slots=True)
class Shape:
    """All that a forward pass knows on the host. Batches of one shape differ only in the contents of the buffer."""

    rows: int
    sequences: int
    max_rows: int
    outputs: int
    adapters: bool

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "Shape":
        counts = [len(chunk.token_ids) for chunk in chunks]
        outputs = sum([chunk.outputs for chunk in chunks])
        adapters = any(chunk.sequence.adapter_slot for chunk in chunks)
        return cls(sum(counts), len(chunks), max(counts), outputs, adapters)


def as_ints(parts: list[bytes]) -> NDArray[np.int32]:
    return np.frombuffer(b"".join(parts), np.int32)


class Staging:
    def __init__(
        self, device: torch.device, rows: int, blocks: int, block_size: int, scratch_block: int, has_source: bool
    ) -> None:
        """Make room for `rows` rows, in as many sequences, and for `blocks` entries of block tables."""
        self._device, self._block_size, self._has_source = device, block_size, has_source
        self._scratch_slot = scratch_block * block_size

        # Block tables come last, so that only the part in use is copied. Fields start on 64-byte boundaries.
        names = (*ROW_FIELDS, *SEQUENCE_FIELDS, "blocks")
        stride = (rows + 16) // 16 * 16
        self._fixed = stride * (len(names) - 1)
        self._host = torch.zeros(self._fixed + blocks, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._buffer = self._host.to(device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None
        sizes = [stride] * (len(names) - 1) + [blocks]
        self._arrays = {name: part.numpy() for name, part in zip(names, self._host.split(sizes), strict=True)}
        self._tensors = dict(zip(names, self._buffer.split(sizes), strict=True))

    def write(self, chunks: list[Chunk], shape: Shape, carried: Tensor | None = None) -> None:
        """Put the chunks on the device, padded to `shape` with sequences of no rows and rows of no sequence."""
        if self._copied is not None:
            self._copied.synchronize()  # long done, unless the last step sampled nothing
        arrays, count = self._arrays, len(chunks)
        token_ids = as_ints([chunk.token_ids.tobytes() for chunk in chunks])
        rows = len(token_ids)
        row_starts = self._write_starts("row_starts", [len(chunk.token_ids) for chunk in chunks], shape)
        lengths = arrays["lengths"]
        lengths[:count] = [chunk.stop for chunk in chunks]
        lengths[count : shape.sequences] = 0
        used = self._write_blocks(chunks, shape)

        owners = np.repeat(np.arange(count), row_starts[1:] - row_starts[:-1])
        positions = np.arange(rows) + (lengths[:count] - row_starts[1:])[owners]
        index, offset = np.divmod(positions, self._block_size)
        slots = arrays["blocks"][arrays["block_starts"][owners] + index] * self._block_size + offset
        fields = [("token_ids", token_ids, 0), ("positions", positions, 0), ("slots", slots, self._scratch_slot)]
        if shape.adapters:
            fields.append(("adapters", np.array([chunk.sequence.adapter_slot for chunk in chunks])[owners], 0))
        for name, values, padding in fields:
            arrays[name][:rows] = values
            arrays[name][rows : shape.rows] = padding

        if shape.outputs < shape.rows:
            starts = self._write_starts("output_starts", [chunk.outputs for chunk in chunks], shape)
            shifts = np.repeat(row_starts[1:] - starts[1:], starts[1:] - starts[:-1])
            arrays["output_rows"][: shape.outputs] = np.arange(shape.outputs) + shifts
        if self._copied is not None:
            self._buffer[: self._fixed + used].copy_(self._host[: self._fixed + used], non_blocking=True)
            self._copied.record()
        if carried is not None:
            self._tensors["token_ids"][upload(np.flatnonzero(token_ids == ON_DEVICE), self._device)] = carried

    def _write_starts(self, name: str, counts: list[int], shape: Shape) -> NDArray[np.int32]:
        starts: NDArray[np.int32] = self._arrays[name][: len(counts) + 1]
        starts[:] = list(accumulate(counts, initial=0))
        self._arrays[name][len(starts) : shape.sequences + 1] = starts[-1]
        return starts

    def _write_blocks(self, chunks: list[Chunk], shape: Shape) -> int:
        """Lay the block tables end to end, and return how many entries they have."""
        tables = [chunk.sequence.blocks for chunk in chunks]
        used = int(self._write_starts("block_starts", [len(table) for table in tables], shape)[-1])
        self._arrays["blocks"][:used] = as_ints([table.tobytes() for table in tables])
        if not self._has_source:
            return used
        sources = [chunk.sequence.source for chunk in chunks]
        starts = self._write_starts("source_starts", [len(source.blocks) for source in sources], shape)
        starts += used
        self._arrays["blocks"][used : starts[-1]] = np.concatenate([source.blocks for source in sources])
        self._arrays["source_lengths"][: len(chunks)] = [len(source.token_ids) for source in sources]
        self._arrays["source_lengths"][len(chunks) : shape.sequences] = 0
        return int(starts[-1])

    def batch(self, shape: Shape, embeddings: Embeddings | None = None) -> Batch:
        """Return views of the buffer, which show whatever was written last."""
        tensors = self._tensors

        def layout(row_starts: str, lengths: str, block_starts: str) -> Layout:
            count = shape.sequences
            views = tensors[row_starts][: count + 1], tensors[lengths][:count], tensors[block_starts][:count]
            return Layout(*views, tensors["blocks"], shape.max_rows)

        outputs = None
        if shape.outputs < shape.rows:
            outputs = Outputs(
                tensors["output_rows"][: shape.outputs], layout("output_starts", "lengths", "block_starts")
            )
        return Batch(
            token_ids=tensors["token_ids"][: shape.rows],
            positions=tensors["positions"][: shape.rows],
            slots=tensors["slots"][: shape.rows],
            layout=layout("row_starts", "lengths", "block_starts"),
            outputs=outputs,
            source_layout=layout("row_starts", "source_lengths", "source_starts") if self._has_source else None,
            adapters=tensors["adapters"][: shape.rows] if shape.adapters else None,
            embeddings=embeddings,
        )


def embeddings_of(chunks: list[Chunk], device: torch.device) -> Embeddings | None:
    """Collect the encoder outputs that fall within the chunks. A sequence keeps their positions on the host."""
    rows, values, first_row = [], [], 0
    for chunk in chunks:
        if (embeddings := chunk.sequence.embeddings) is not None:
            places = embeddings.places.numpy()
            low, high = np.searchsorted(places, [chunk.start, chunk.stop])
            if low < high:
                rows.append(places[low:high] + (first_row - chunk.start))
                values.append(embeddings.values[low:high])
        first_row += len(chunk.token_ids)
    return Embeddings(upload(np.concatenate(rows), device), torch.cat(values)) if rows else None
