"""Decoding images and cutting them into tiles. The router counts the tiles that the shard later encodes."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import Image, ImageOps, UnidentifiedImageError

from shardline_common.model_files import read_config, read_json, read_optional_json
from shardline_common.process.errors import LaunchError

FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP", "AVIF")
"""Pillow knows many more, some through outside programs, which a client's bytes should not reach."""
LONGEST_EDGE = 4096
"""Idefics3 scales no image beyond this."""

Size = tuple[int, int]
"""Width, then height."""


class BadImage(ValueError):
    pass


def decode(data: bytes, max_pixels: int | None = None) -> Image.Image:
    """Return a file's first frame as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
        if max_pixels is None or image.width * image.height <= max_pixels:
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except UnidentifiedImageError:
        raise BadImage(f"invalid image: the file is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise BadImage(str(error)) from error
    except Exception as error:  # decoders report a damaged file with all kinds of exceptions
        raise BadImage(f"invalid image: {error}") from error
    raise BadImage(f"Image size {image.width}x{image.height} is above the limit of {max_pixels} pixels")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # A plain conversion would clip every value above 255 to white.
        return image.convert("I").point(lambda value: value / 256).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def read_preprocessor(model_path: str) -> dict[str, Any]:
    """Return a checkpoint's image settings, from either of the files that transformers keeps them in."""
    processor, preprocessor = Path(model_path, "processor_config.json"), Path(model_path, "preprocessor_config.json")
    if section := read_optional_json(processor).get("image_processor"):
        return dict(section)
    if not preprocessor.is_file():
        raise LaunchError(f"{model_path} holds a vision model, but no preprocessor_config.json")
    return read_json(preprocessor)


@dataclass(frozen=True, slots=True)
class Tiling:
    """Idefics3's way: scale the image, cut it into a grid of square tiles, and add one tile that shows all of it.

    The rounding follows transformers' processor exactly, since one pixel can add a row of tiles.
    """

    edge: int
    """Of a tile, in pixels."""
    longest_edge: int | None
    """What the image is first scaled to, up or down."""
    split: bool
    resample: Image.Resampling
    tokens_per_tile: int
    image_token_id: int

    @classmethod
    def from_checkpoint(cls, model_path: str) -> Self:
        config = read_config(model_path)
        settings = read_preprocessor(model_path)
        edge = settings.get("max_image_size", {}).get("longest_edge", 364)
        size = settings.get("size", {"longest_edge": 4 * 364})
        if not size.get("longest_edge"):
            raise LaunchError(f"the image processor's size is {size}; only a longest_edge is supported")
        patches = edge // config["vision_config"].get("patch_size", 32)
        return cls(
            edge=edge,
            longest_edge=size["longest_edge"] if settings.get("do_resize", True) else None,
            split=settings.get("do_image_splitting", True),
            resample=Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS)),
            tokens_per_tile=(patches // config.get("scale_factor", 2)) ** 2,
            image_token_id=config.get("image_token_id", 128257),
        )

    def grid(self, size: Size) -> Size:
        """Return the columns and rows of tiles; (0, 0) if the tile that shows all of the image is the only one."""
        if not self.split:
            return 0, 0
        scaled = self._scaled(size)
        width, height = _with_longest_edge(scaled, math.ceil(max(scaled) / self.edge) * self.edge)
        grid = math.ceil(width / self.edge), math.ceil(height / self.edge)
        return (0, 0) if grid == (1, 1) else grid

    def tiles(self, image: Image.Image) -> list[Image.Image]:
        """Return the grid row by row, then the whole image."""
        columns, rows = self.grid(image.size)
        image = image.resize(self._scaled(image.size), self.resample)
        if columns:
            image = image.resize((columns * self.edge, rows * self.edge), self.resample)
        corners = [(column * self.edge, row * self.edge) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + self.edge, y + self.edge)) for x, y in corners]
        return [*tiles, image.resize((self.edge, self.edge), self.resample)]

    def _scaled(self, size: Size) -> Size:
        if self.longest_edge is None:
            return size
        size = _with_longest_edge(size, self.longest_edge, even=True)
        return _with_longest_edge(size, LONGEST_EDGE) if max(size) > LONGEST_EDGE else size


def _with_longest_edge(size: Size, longest: int, even: bool = False) -> Size:
    width, height = size
    shortest = int(longest / (width / height)) if width >= height else int(longest * (width / height))
    shortest = max(1, shortest + shortest % 2 if even else shortest)
    return (longest, shortest) if width >= height else (shortest, longest)
