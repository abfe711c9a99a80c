"""Idefics3 and SmolVLM: transformers' vision tower and connector, in front of the native decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import Idefics3Config
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from shardline_common.process.cores import usable_cores
from shardline_common.process.errors import LaunchError
from shardline_common.vision.images import Tiling, decode, read_preprocessor
from shardline_shard.layers.batch import Batch, Embeddings
from shardline_shard.layers.cache import LayerCaches
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.interface import Encoding, Model, Source
from shardline_shard.models.loader import Loader
from shardline_shard.weights.formats.plain import FLOAT_TYPES


class Tower:
    """Maps one tile to `[tokens_per_tile, width]`. Every rank has all of it."""

    def __init__(self, loader: Loader, width: int) -> None:
        stored = loader.checkpoint.config
        # Of the text model, the connector needs only the width.
        config = Idefics3Config(
            vision_config={**stored["vision_config"], "model_type": "idefics3_vision"},
            text_config={"model_type": "llama", "hidden_size": width, "num_attention_heads": 1},
            scale_factor=stored.get("scale_factor", 2),
            attn_implementation="sdpa",
        )
        self.device = loader.ops.device
        # Most processors have no fast 16-bit products for torch to use.
        self.dtype = torch.float32 if self.device.type == "cpu" else loader.ops.dtype
        with torch.device("meta"):
            vision, connector = Idefics3VisionTransformer(config.vision_config), Idefics3Connector(config)
        self._vision = self._filled(vision, loader, "model.vision_model")
        self._connector = self._filled(connector, loader, "model.connector")

        settings = read_preprocessor(loader.settings.model_path)
        normalized = settings.get("do_normalize", True)
        self._factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        self._mean = torch.tensor(settings.get("image_mean", 0.5) if normalized else 0.0)
        self._deviation = torch.tensor(settings.get("image_std", 0.5) if normalized else 1.0)

    def _filled(self, module: Any, loader: Loader, prefix: str) -> Any:
        tensors = {}
        for name, expected in module.state_dict().items():
            stored = f"{prefix}.{name}"
            if stored not in loader.checkpoint or loader.checkpoint.view(stored).dtype not in FLOAT_TYPES:
                raise LaunchError(f"The checkpoint has no unquantized `{stored}`; the vision tower needs one.")
            if loader.checkpoint.shape(stored) != expected.shape:
                raise LaunchError(f"`{stored}` does not have the shape {list(expected.shape)} that the config implies.")
            tensors[name] = loader.checkpoint.view(stored).to(self.device, self.dtype, copy=True)
        module.load_state_dict(tensors, assign=True)
        return module.eval().requires_grad_(False)

    def __call__(self, tile: Image) -> Tensor:
        pixels = (torch.from_numpy(np.array(tile)) * self._factor - self._mean) / self._deviation
        patches = self._vision(pixels.permute(2, 0, 1)[None].to(self.device, self.dtype).contiguous())
        embeddings: Tensor = self._connector(patches.last_hidden_state)[0]
        return embeddings


class SmolVlm(Model):
    def __init__(self, loader: Loader, text: Decoder) -> None:
        settings = loader.settings
        self.spec = replace(text.spec, accepts_images=True)
        self.linears = text.linears
        self._text, self._group = text, loader.group
        self._tiling = Tiling.from_checkpoint(settings.model_path)
        self._tower = Tower(loader, text.spec.width)
        self._threads = settings.threads or max(1, usable_cores() // settings.local_world_size)

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        tiling = self._tiling
        places, values = [], []
        for image in source.images:
            tiles = tiling.tiles(decode(image.data))
            own = [place for place, token in enumerate(image.token_ids, image.start) if token == tiling.image_token_id]
            if len(own) != len(tiles) * tiling.tokens_per_tile:
                raise ValueError(
                    f"an image needs {len(tiles) * tiling.tokens_per_tile} placeholders, and has {len(own)}"
                )
            places += own
            values.append(self._embed(tiles))
            yield len(own)
        return Embeddings(torch.tensor(places), torch.cat(values))

    def _embed(self, tiles: list[Image]) -> Tensor:
        """Ranks take turns, one tile at a time, so neither memory nor a tile's result depends on the other tiles."""
        shape = (len(tiles), self._tiling.tokens_per_tile, self.spec.width)
        values = torch.zeros(shape, dtype=self._tower.dtype, device=self._tower.device)
        with torch_threads(self._threads):
            for index in range(self._group.rank, len(tiles), self._group.size):
                values[index] = self._tower(tiles[index])
        return self._group.all_reduce(values.flatten(0, 1))

    def forward(self, batch: Batch, cache: LayerCaches) -> Tensor:
        return self._text.forward(batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._text.logits(hidden)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Beside the CPU kernels torch has one thread, but they are idle while the tower runs."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
