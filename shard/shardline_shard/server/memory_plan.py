"""Divides a rank's free memory between the KV cache and what requests allocate. `shardline check` uses it too.

| What requests allocate                      | Is bounded by                | And counted by                          |
|---------------------------------------------|------------------------------|-----------------------------------------|
| Activations, kernels' scratch, pooling      | a step's rows                | the warm-up on a GPU, else the reserve  |
| Logits, prompt logprobs, penalties          | a step's samples             | the warm-up on a GPU, else `on_host`    |
| Logits that wait for a grammar              | the batch size               | `on_gpu` and `on_host`                  |
| A step's rows of images, and rows sent on   | a step's rows                | `_step_bytes`                           |
| Images' embeddings, and encoded sources     | `Encoders`, which queues     | `Room.encoder_outputs`                  |
| A vision tower's activations                | `ImageEncoder`, which queues | `Room.towers`                           |
| Adapters' saved modules                     | `Adapters`, which refuses    | `Room.saved_modules`                    |
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from heapq import nlargest
from pathlib import Path

from shardline_common.modalities import IMAGE
from shardline_common.settings import ShardSettings
from shardline_shard.execution.runner import Capacity
from shardline_shard.layers.linear import Linear
from shardline_shard.models.interface import ModelSpec
from shardline_shard.sampling.logprobs import PROMPT_SLICE_ROWS
from shardline_shard.weights.peft import count_saved_values

# These leave memory for the router, the page cache and whatever else shares the machine or the card.
HOST_SHARE = 0.8
HOST_RESERVE = 256 * 2**20
GPU_RESERVE = 2**30
LEAST_ENCODER_RESERVE = 2 * 2**30
ENCODER_SHARE = 1 / 16
"""Of a card, for a vision tower's activations or the sources that are being encoded. The warm-up has neither."""
MOST_TILE_SHARE = 1 / 3
"""Of the free memory. Up to this, a tower gets more if its largest tile needs it."""
LOGIT_COPIES = 3
"""Sampling holds up to three float32 copies of a step's logits."""
PENALTY_VECTORS = 3
"""A sequence may have two vectors of token counts, and one of biases."""
IMAGE_ROW_COPIES = 3
"""A step has the embeddings of its images as they arrive, and twice more while DeepStack spreads them over its rows."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Room:
    """The bytes that each may take on one rank."""

    cache: int
    encoder_outputs: float
    saved_modules: float
    towers: float = math.inf
    """Only a GPU has a limit. On the host, a tower asks what is free."""

    def with_cache(self, size: int) -> "Room":
        """Divide what a cache of `size` bytes leaves of its room between adapters and images."""
        half = max(self.cache - size, 0) // 2
        room = replace(self, cache=size, saved_modules=self.saved_modules + half)
        if math.isinf(self.towers):
            return replace(room, encoder_outputs=self.encoder_outputs + half)
        return replace(room, towers=self.towers + half)  # A GPU keeps no image's embeddings.


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    settings: ShardSettings
    spec: ModelSpec
    capacity: Capacity
    itemsize: int
    """Of the model's type."""
    residual_width: int
    bank_bytes: int
    """See `count_bank_bytes`."""

    def on_host(self, free: int) -> Room:
        """`free` is what the weights of all ranks leave, with empty adapter slots, which are not resident yet."""
        settings, capacity = self.settings, self.capacity
        vectors = LOGIT_COPIES * max(capacity.samples, min(PROMPT_SLICE_ROWS, capacity.rows))
        vectors += (PENALTY_VECTORS + 1) * capacity.sequences
        reserved = HOST_RESERVE + self._logit_bytes(vectors) + (settings.max_host_cache_bytes or 0)
        share = (free - reserved) / settings.local_world_size
        listed_modules = saved_module_bytes(settings, self.itemsize)
        cache = int(HOST_SHARE * share) - self.bank_bytes - listed_modules - self._step_bytes()
        half_of_the_rest = int((1 - HOST_SHARE) * share / 2)
        room = Room(cache=cache, encoder_outputs=half_of_the_rest, saved_modules=listed_modules + half_of_the_rest)
        return self._capped(room)

    def on_gpu(self, free: int, total: int, free_on_host: int) -> Room:
        """`free` is what the weights, the adapter slots and the largest step leave of a card of `total` bytes."""
        settings, spec, capacity = self.settings, self.spec, self.capacity
        listed_modules = saved_module_bytes(settings, self.itemsize)
        encoders = 0
        if spec.modalities or spec.is_encoder_decoder:
            encoders = max(
                LEAST_ENCODER_RESERVE, int(ENCODER_SHARE * total), min(spec.tile_bytes, int(MOST_TILE_SHARE * free))
            )
        held_logits = self._logit_bytes(capacity.sequences + capacity.samples)  # and a copy, to join them
        reserved = GPU_RESERVE + int((1 - settings.cuda_memory_fraction) * total)
        cache = free - reserved - encoders - held_logits - listed_modules - self._step_bytes()
        encoder_outputs = encoders
        if not spec.is_encoder_decoder:  # Images' embeddings wait for their steps in host memory.
            on_host = free_on_host - HOST_RESERVE - (settings.max_host_cache_bytes or 0)
            encoder_outputs = on_host // (2 * settings.local_world_size)
        saved_modules = listed_modules + GPU_RESERVE // 4
        room = Room(cache=cache, encoder_outputs=encoder_outputs, saved_modules=saved_modules, towers=encoders)
        return self._capped(room)

    def _capped(self, room: Room) -> Room:
        cache = min(room.cache, self.settings.max_cache_bytes or room.cache)
        if self.settings.models:  # What lies above the cap is the other models' memory.
            return replace(room, cache=cache)
        return room.with_cache(cache)

    def _logit_bytes(self, vectors: int) -> int:
        return 4 * vectors * self.spec.vocab_size

    def _step_bytes(self) -> int:
        """What a step may hold beyond the warm-up's: images, and the earlier steps that a stage has passed on."""
        image_width = self.spec.image_depth * self.spec.width if IMAGE in self.spec.modalities else 0
        sent_width = (self.settings.pipeline_parallel_size - 1) * (self.residual_width + image_width)
        return self.capacity.rows * (IMAGE_ROW_COPIES * image_width + sent_width) * self.itemsize


def count_bank_bytes(settings: ShardSettings, linears: Iterable[Linear], itemsize: int) -> int:
    """Return the size of the adapter slots beside these layers."""
    widths = sum(sum(part.widths) for linear in linears for part in linear.parts)
    return settings.max_loaded_adapters * settings.max_lora_rank * widths * itemsize


def saved_module_bytes(settings: ShardSettings, itemsize: int) -> int:
    """Return the most that the saved modules of `--lora-adapters` take at once. They are loaded after the cache."""
    counts = (count_saved_values(Path(path)) for path in settings.lora_adapters.values())
    return sum(nlargest(settings.max_loaded_adapters, counts)) * itemsize
