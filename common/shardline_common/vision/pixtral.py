"""Mistral 3: an image keeps its shape, is scaled down if it must be, and is read line by line."""

import math
from typing import ClassVar

from shardline_common.vision.images import Size
from shardline_common.vision.processor import CLIP_COLOURS, Json, Resizer


class PixtralProcessor(Resizer):
    DEFAULTS: ClassVar[Json] = {**CLIP_COLOURS, "size": {"longest_edge": 1024}}

    def __init__(self, config: Json, settings: Json) -> None:
        super().__init__(config, settings)
        self.image_token_id = config.get("image_token_index", 10)
        self.cell = config["vision_config"].get("patch_size", 16) * config.get("spatial_merge_size", 2)
        self._longest_edge: int = self.settings["size"]["longest_edge"]

    def placeholders(self, size: Size) -> list[str | int]:
        columns, rows = self.grid(size)
        line: list[str | int] = [*[self.image_token_id] * columns, "[IMG_BREAK]"]
        return [*(line * rows)[:-1], "[IMG_END]"]

    def grid(self, size: Size) -> Size:
        shrink = max(max(size) / self._longest_edge, 1)
        width, height = (max(math.floor(edge / shrink), 1) for edge in size)
        return math.ceil(width / self.cell), math.ceil(height / self.cell)
