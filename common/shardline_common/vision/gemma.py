"""Gemma 3 makes every image the same square. Gemma 4 keeps its shape, and fills a budget of tokens."""

import math
from typing import ClassVar

from PIL.Image import Image, Resampling

from shardline_common.vision.images import Size
from shardline_common.vision.processor import Json, Processor, Resizer


class Gemma3Processor(Processor):
    DEFAULTS: ClassVar[Json] = {"resample": Resampling.BILINEAR, "size": {"width": 224, "height": 224}}
    attends_both_ways = True

    def __init__(self, config: Json, settings: Json) -> None:
        super().__init__(config, settings)
        self.image_token_id = config.get("image_token_index", 262144)
        self._start, self._end = config.get("boi_token_index", 255999), config.get("eoi_token_index", 256000)
        self._tokens: int = config.get("mm_tokens_per_image", 256)
        self._size = self.settings["size"]["width"], self.settings["size"]["height"]

    def placeholders(self, size: Size) -> list[str | int]:
        return ["\n\n", self._start, *[self.image_token_id] * self._tokens, self._end, "\n\n"]

    def tiles(self, image: Image) -> list[Image]:
        return [image.resize(self._size, self.resample)]

    def largest_tile(self) -> Size:
        return self._size


class Gemma4Processor(Resizer):
    DEFAULTS: ClassVar[Json] = {
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 280,
    }

    def __init__(self, config: Json, settings: Json) -> None:
        super().__init__(config, settings)
        self.image_token_id = config["image_token_id"]
        self._start, self._end = config["boi_token_id"], config["eoi_token_id"]
        usual = "vision" if config["model_type"] == "gemma4_unified" else None
        self.attends_both_ways = config["text_config"].get("use_bidirectional_attention", usual) == "vision"
        self.cell = self.settings["patch_size"] * self.settings["pooling_kernel_size"]
        self._max_tokens: int = self.settings["max_soft_tokens"]

    def placeholders(self, size: Size) -> list[int]:
        return [self._start, *[self.image_token_id] * math.prod(self.grid(size)), self._end]

    def grid(self, size: Size) -> Size:
        width, height = size
        growth = math.sqrt(self._max_tokens * self.cell**2 / (width * height))
        columns, rows = math.floor(growth * width / self.cell), math.floor(growth * height / self.cell)
        if not rows:
            return min(width // height, self._max_tokens), 1
        if not columns:
            return 1, min(height // width, self._max_tokens)
        return columns, rows
