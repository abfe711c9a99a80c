"""Idefics3 and SmolVLM: scale the image, cut it into a grid of square tiles, and add one tile that shows all of it."""

import math
from typing import ClassVar

from PIL.Image import Image, Resampling

from shardline_common.process.errors import LaunchError
from shardline_common.vision.images import Size
from shardline_common.vision.processor import Json, Processor

LONGEST_EDGE = 4096
"""No image is scaled beyond this."""
BOUNDARY = "<fake_token_around_image>"


class Idefics3Processor(Processor):
    DEFAULTS: ClassVar[Json] = {"resample": Resampling.LANCZOS, "size": {"longest_edge": 4 * 364}}

    def __init__(self, config: Json, settings: Json) -> None:
        super().__init__(config, settings)
        settings = self.settings
        if not settings["size"].get("longest_edge"):
            raise LaunchError(f"the image processor's size is {settings['size']}; only a longest_edge is supported")
        self.image_token_id = config.get("image_token_id", 128257)
        self._edge: int = settings.get("max_image_size", {}).get("longest_edge", 364)
        self._longest_edge = settings["size"]["longest_edge"] if settings.get("do_resize", True) else None
        patches = self._edge // config["vision_config"].get("patch_size", 32)
        self._tokens_per_tile: int = (patches // config.get("scale_factor", 2)) ** 2

    def placeholders(self, size: Size) -> list[str | int]:
        columns, rows = self._grid(size)
        tile = [self.image_token_id] * self._tokens_per_tile
        parts: list[str | int] = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                parts += [BOUNDARY, f"<row_{row}_col_{column}>", *tile]
            parts.append("\n\n" if row == rows else "\n")
        return [*parts, BOUNDARY, "<global-img>", *tile, BOUNDARY]

    def tiles(self, image: Image) -> list[Image]:
        """Return the grid row by row, then the whole image."""
        edge = self._edge
        columns, rows = self._grid(image.size)
        image = image.resize(self._scaled(image.size), self.resample)
        if columns:
            image = image.resize((columns * edge, rows * edge), self.resample)
        corners = [(column * edge, row * edge) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + edge, y + edge)) for x, y in corners]
        return [*tiles, image.resize((edge, edge), self.resample)]

    def largest_tile(self) -> Size:
        return self._edge, self._edge

    def _grid(self, size: Size) -> Size:
        """Return the columns and rows of tiles; (0, 0) if the tile that shows all of the image is the only one."""
        if not self.settings.get("do_image_splitting", True):
            return 0, 0
        scaled = self._scaled(size)
        width, height = _with_longest_edge(scaled, math.ceil(max(scaled) / self._edge) * self._edge)
        grid = math.ceil(width / self._edge), math.ceil(height / self._edge)
        if grid == (1, 1):
            return 0, 0
        return grid

    def _scaled(self, size: Size) -> Size:
        if self._longest_edge is None:
            return size
        size = _with_longest_edge(size, self._longest_edge, even=True)
        if max(size) > LONGEST_EDGE:
            return _with_longest_edge(size, LONGEST_EDGE)
        return size


def _with_longest_edge(size: Size, longest: int, even: bool = False) -> Size:
    width, height = size
    aspect = width / height

    def rounded(edge: float) -> int:
        pixels = int(edge)
        if even:
            pixels += pixels % 2
        return max(1, pixels)

    if width >= height:
        return longest, rounded(longest / aspect)
    return rounded(longest * aspect), longest
