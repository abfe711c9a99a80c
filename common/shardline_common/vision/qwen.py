"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its shape, and its area is brought between two bounds."""

import math
from typing import ClassVar

from shardline_common.vision.images import BadImage, Size
from shardline_common.vision.processor import CLIP_COLOURS, Json, Resizer

MAX_ASPECT = 200


class QwenProcessor(Resizer):
    DEFAULTS: ClassVar[Json] = {**CLIP_COLOURS, "patch_size": 14, "merge_size": 2, "size": {}}

    def __init__(self, config: Json, settings: Json) -> None:
        super().__init__(config, settings)
        settings = self.settings
        self.image_token_id = config["image_token_id"]
        self._start, self._end = config["vision_start_token_id"], config["vision_end_token_id"]
        self.cell = settings["patch_size"] * settings["merge_size"]
        # In spite of their names, the two edges are areas.
        self._min_pixels: int = settings.get("min_pixels", settings["size"].get("shortest_edge", 56 * 56))
        self._max_pixels: int = settings.get("max_pixels", settings["size"].get("longest_edge", 28 * 28 * 1280))

    def placeholders(self, size: Size) -> list[int]:
        return [self._start, *[self.image_token_id] * math.prod(self.grid(size)), self._end]

    def extent(self, size: Size) -> int:
        return max(self.grid(size))

    def grid(self, size: Size) -> Size:
        width, height = size
        if max(size) > MAX_ASPECT * min(size):
            raise BadImage(f"Image size {width}x{height} has one side more than {MAX_ASPECT} times the other")
        cell = self.cell
        columns, rows = round(width / cell), round(height / cell)
        area = columns * rows * cell**2
        if area > self._max_pixels:
            shrink = math.sqrt(width * height / self._max_pixels)
            return max(1, math.floor(width / shrink / cell)), max(1, math.floor(height / shrink / cell))
        if area < self._min_pixels:
            growth = math.sqrt(self._min_pixels / (width * height))
            return math.ceil(width * growth / cell), math.ceil(height * growth / cell)
        return columns, rows
