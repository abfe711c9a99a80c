"""What the router and the shard must agree on about an image: its placeholders, and the pixels behind them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Image, Resampling

from shardline_common.vision.images import Size

Json = Mapping[str, Any]

CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

TOKEN_BREAK = "\ufdd0\ufdef"
"""For prompts with images that the shard tokenizes. The router puts this inside each control token that a client
typed, so that the token stays text, and the shard's tokenizer drops it. These are two of Unicode's noncharacters."""


def with_token_breaks(text: str) -> str:
    """Return `text` such that none of its characters joins the next in a token."""
    return "".join(character + TOKEN_BREAK for character in text)


def escape_token_breaks(text: str) -> str:
    """Keep the tokenizer from dropping a `TOKEN_BREAK` that is part of the client's text."""
    return text.replace(TOKEN_BREAK, with_token_breaks(TOKEN_BREAK))


class Processor(ABC):
    """One family's image preprocessing. Sizes are rounded exactly as in transformers, since one pixel can add tokens.

    `config` is the checkpoint's config.json, and `settings` are those of its image processor.
    """

    image_token_id: int
    """The token whose embedding a row of the tower's output replaces."""
    attends_both_ways = False
    """Whether an image's rows see each other, so that they must run in one step."""
    DEFAULTS: ClassVar[Json] = {}

    def __init__(self, config: Json, settings: Json) -> None:
        given = {name: value for name, value in settings.items() if value is not None}
        self.settings = settings = {**self.DEFAULTS, **given}
        self.resample = Resampling(settings.get("resample", Resampling.BICUBIC))
        # A tower takes (pixel * factor - mean) / deviation.
        self.factor: float = 1.0
        self.mean: float | list[float] = 0.0
        self.deviation: float | list[float] = 1.0
        if settings.get("do_rescale", True):
            self.factor = settings.get("rescale_factor", 1 / 255)
        if settings.get("do_normalize", True):
            self.mean, self.deviation = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)

    @abstractmethod
    def placeholders(self, size: Size) -> Sequence[str | int]:
        """Return the texts and token ids that the model reads in place of an image, or raise BadImage."""

    def extent(self, size: Size) -> int:
        """Return how many rotary positions the placeholders span under M-RoPE, or 0 if each token has its own."""
        return 0

    @abstractmethod
    def tiles(self, image: Image) -> list[Image]:
        """Return the pictures that the tower encodes, each by itself, in the order of their placeholders."""

    @abstractmethod
    def largest_tile(self) -> Size: ...


class Resizer(Processor):
    """For a tower that takes an image whole, in squares of `cell` pixels that become one token each."""

    cell: int

    @abstractmethod
    def grid(self, size: Size) -> Size:
        """Return the columns and rows of cells."""

    def tiles(self, image: Image) -> list[Image]:
        columns, rows = self.grid(image.size)
        return [image.resize((columns * self.cell, rows * self.cell), self.resample)]

    def largest_tile(self) -> Size:
        columns, rows = self.grid((8192, 8192))
        return columns * self.cell, rows * self.cell
