"""From a sequence's image files to the embeddings of their placeholders, in time slices."""

import logging
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import torch
from PIL.Image import Image
from torch import Tensor

from shardline_common.modalities import IMAGE
from shardline_common.process.cores import usable_cores
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import available_memory
from shardline_common.vision.families import load_processor
from shardline_common.vision.images import Size, decode
from shardline_shard.layers.batch import Embeddings
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.interface import Encoding, Source, SourceMedia
from shardline_shard.models.loader import Loader
from shardline_shard.models.time_slices import in_background, in_lockstep, in_time_slices
from shardline_shard.models.vision.slicer import FlopSlicer
from shardline_shard.models.vision.tower import Tower
from shardline_shard.ops.traits import traits_of, use_device

logger = logging.getLogger(__name__)

IMAGES_AT_ONCE = 2
"""Over all requests. It bounds the memory for pixels and activations, and lets small images overtake a large one."""
ROWS_REDUCED_AT_ONCE = 1024
HOST_SLICE_FLOPS = 8e9
ACCELERATOR_SLICE_FLOPS = 2e12
"""About a tenth of a second on one core, and a few milliseconds on a GPU."""
THREAD_ROW_FLOPS = 1.2e8
"""Caps the FLOPs for each thread that count as one row, so that steps stay short beside a large text model."""


@dataclass(slots=True, eq=False)
class Job:
    """The work on one image. Its fields change at the same slice on every rank."""

    rows: Tensor
    """On the host: the embeddings of this rank's tiles, and zeros for the others'."""
    slices: Generator[float, None, None] = field(init=False)
    working_bytes: int = 0
    """What the tower needs for it, which is known once it is decoded."""
    in_tower: bool = False
    error: str | None = None
    offsets: Tensor | None = None


class ImageEncoder:
    def __init__(self, loader: Loader, text: Decoder, tower: Tower) -> None:
        settings = loader.settings
        self._tower, self._processor, self._group = tower, tower.processor, loader.group
        self._width = text.spec.width * tower.depth
        # A block of the text model has about twelve square matrices, which the ranks share.
        self._row_flops = 2 * 12 * len(text.blocks) * text.spec.width**2 / loader.group.size
        self._slice_flops = ACCELERATOR_SLICE_FLOPS
        self._on_host = not traits_of(loader.ops).is_accelerator
        if self._on_host:
            threads = settings.threads or max(1, usable_cores() // settings.local_world_size)
            self._row_flops = min(self._row_flops, THREAD_ROW_FLOPS * threads)
            self._slice_flops = HOST_SLICE_FLOPS
        self._queue: list[Job] = []

    def __call__(self, source: Source, adapted: Tower | None) -> Encoding:
        """`adapted` is the tower of the sequence's adapter, if that changes it."""
        tower = adapted or self._tower
        places = [self._placeholder_positions(image) for image in source.media]
        counts = [len(own) for own in places]
        values = torch.empty(sum(counts), self._width, dtype=self._tower.dtype)
        offsets: list[Tensor] = []
        for image, rows in zip(source.media, values.split(counts), strict=True):
            job = Job(rows)
            job.slices = self._encode(job, tower, image, source.tower_room)
            yield from self._in_turn(job, source.tower_room)
            if job.offsets is not None:
                offsets.append(job.offsets)
            if self._group.size > 1:
                for part in rows.split(ROWS_REDUCED_AT_ONCE):
                    part.copy_(self._group.all_reduce(part.to(tower.device)))
        all_places = torch.tensor(list(chain.from_iterable(places)))
        return Embeddings(all_places, values, torch.cat(offsets) if offsets else None)

    def _placeholder_positions(self, image: SourceMedia) -> list[int]:
        token_id = self._processor.image_token_id
        return [position for position, token in enumerate(image.token_ids, image.start) if token == token_id]

    def _in_turn(self, job: Job, room: float) -> Generator[float, None, None]:
        """Run a job once its turn has come.

        Until then, advance a job that it waits for, since that job's own sequence may get no grants.
        """
        queue = self._queue
        queue.append(job)
        try:
            while job in queue:
                current = self._next_job(job, room)
                try:
                    flops = next(current.slices, None)
                except ValueError as error:
                    flops, current.error = None, str(error)
                if flops is None:
                    queue.remove(current)
                else:
                    yield flops / self._row_flops
        finally:
            job.slices.close()
            if job in queue:
                queue.remove(job)
        if job.error is not None:
            raise ValueError(job.error)

    def _next_job(self, job: Job, room: float) -> Job:
        """A job must be among the first in the queue, and enters the tower only if it fits beside those in there."""
        if job not in self._queue[:IMAGES_AT_ONCE]:
            job = self._queue[0]
        in_tower = [other for other in self._queue if other.in_tower]
        if not job.in_tower and job.working_bytes + sum(other.working_bytes for other in in_tower) > room:
            return in_tower[0]
        return job

    def _encode(self, job: Job, tower: Tower, image: SourceMedia, room: float) -> Generator[float, None, None]:
        """Whatever fails on one rank, such as an allocation, raises the same ValueError on all."""
        tiles: list[Image] = []

        def cut() -> Generator[float, None, None]:
            tiles.extend((yield from in_background(partial(self._cut, image.data, len(job.rows)))))
            self._check_memory(tiles[0].size, room)

        yield from in_lockstep(self._group, cut())
        job.working_bytes = tower.working_bytes(tiles[0].size)
        yield 0  # `_next_job` decides when it goes on.
        job.in_tower = True
        yield from in_lockstep(self._group, self._embed(job, tower, tiles))

    def _embed(self, job: Job, tower: Tower, tiles: list[Image]) -> Generator[float, None, None]:
        """Run this rank's share of the tiles, which are independent."""
        job.offsets = tower.offsets(tiles[0].size)
        parts = job.rows.zero_().chunk(len(tiles))
        for index in range(self._group.rank, len(tiles), self._group.size):
            work = partial(_run_tower, tower, tiles[index])
            slicer = FlopSlicer(self._slice_flops, self._tower.arithmetic())
            parts[index].copy_((yield from in_time_slices(work, slicer)))

    def _check_memory(self, size: Size, room: float) -> None:
        """On a GPU a tower that took more than its room would make a step fail. On the host it would be killed."""
        needed = self._tower.working_bytes(size)
        if self._on_host:
            room = min(room, available_memory() / min(len(self._queue), IMAGES_AT_ONCE))
        if needed > room:
            raise ValueError(
                f"encoding an image of {size[0]}x{size[1]} pixels needs {needed >> 20} MiB of memory, and "
                f"{int(room) >> 20} MiB are free; send a smaller one"
            )

    def _cut(self, data: bytes, placeholders: int) -> list[Image]:
        image = decode(data)
        needed = self._processor.placeholders(image.size).count(self._processor.image_token_id)
        if needed != placeholders:
            raise ValueError(f"an image needs {needed} placeholders, and has {placeholders}")
        return self._processor.tiles(image)


def _run_tower(tower: Tower, tile: Image) -> Tensor:
    use_device(tower.device)
    return tower(tile)


def add_tower(loader: Loader, text: Decoder, tower: type[Tower]) -> None:
    """Add a vision tower to a text model. If the tower cannot be loaded, the model serves text only."""
    try:
        loaded = tower(loader, load_processor(loader.settings.model_path))
    except LaunchError as error:
        logger.warning("Serving text only. %s", error)
    else:
        text.tower, text.encode_images = loaded, ImageEncoder(loader, text, loaded)
        tile_bytes = loaded.working_bytes(loaded.processor.largest_tile())
        text.spec = replace(text.spec, modalities=(IMAGE,), image_depth=loaded.depth, tile_bytes=tile_bytes)
