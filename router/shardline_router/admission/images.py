"""Prompts with `![](link)` markup: each link becomes a checked image file, and placeholders in the text."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from shardline_common.settings import RouterSettings
from shardline_common.vision.images import BadImage, Size, Tiling, decode
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.links import Fetcher, is_remote, read_data_link
from shardline_router.core.errors import InvalidRequest, Overloaded

MAX_IMAGES = 64
"""In one prompt."""
MAX_HELD_BYTES = 512_000_000
"""The image files of all queued and running requests together."""
FETCH_SECONDS = 10.0
"""For all the links of one prompt, which are fetched at the same time."""

OPENING = "![]("
PLACEHOLDER = "<image>"
BOUNDARY = "<fake_token_around_image>"


class Encoder(Protocol):
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...


@dataclass(slots=True)
class Budget:
    limit: int
    used: int = 0


class Reservation:
    """One prompt's share of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def grow(self, size: int) -> None:
        if self._size + size > self._budget.limit:
            raise InvalidRequest(f"Image size of the whole prompt is above the limit of {self._budget.limit} bytes")
        if self._budget.used + size > self._budget.limit:
            raise Overloaded(f"Model is overloaded: waiting images take up the limit of {self._budget.limit} bytes")
        self._size += size
        self._budget.used += size

    def release(self) -> None:
        self._budget.used -= self._size
        self._size = 0


@dataclass(frozen=True, slots=True)
class ImagePrompt:
    text: str
    """With placeholders in place of the markup."""
    token_ids: list[int]
    images: list[pb.Image]
    digests: list[bytes]
    """One for each image. Placeholders are the same for all, so these tell cached blocks apart."""
    release: Callable[[], None]
    """To be called when the request has ended."""


@dataclass(frozen=True, slots=True)
class Checked:
    data: bytes
    digest: bytes
    grid: Size


class Images:
    """`offload(function, *arguments)` runs a function off the event loop."""

    def __init__(self, settings: RouterSettings, tokenizer: Encoder, offload: Callable[..., Awaitable[Any]]) -> None:
        self._tiling = Tiling.from_checkpoint(settings.model_path)
        self._fetcher = Fetcher(settings.allowed_image_hosts, settings.max_image_fetch_size)
        self._max_pixels = settings.max_image_pixels
        self._budget = Budget(max(MAX_HELD_BYTES, settings.max_image_fetch_size, settings.payload_limit))
        self._tokenizer = tokenizer
        self._offload = offload

    async def prepare(self, text: str, add_special_tokens: bool = True) -> ImagePrompt | None:
        """Tokenize a prompt that has images, or return None for one that has none."""
        texts, links = split_markup(text)
        if not links:
            return None
        reservation = Reservation(self._budget)
        try:
            files = await self._files(links, reservation)
            # One at a time, so that other requests get their turn in between.
            images = [await self._offload(self._check, data) for data in files]
            expanded, token_ids, spans = await self._offload(self._tokenize, texts, images, add_special_tokens)
        except BaseException:
            reservation.release()
            raise
        return ImagePrompt(expanded, token_ids, spans, [image.digest for image in images], reservation.release)

    async def _files(self, links: list[str], reservation: Reservation) -> list[bytes]:
        files: dict[str, bytes] = {}
        for link in links:
            if not is_remote(link):
                files[link] = await self._offload(read_data_link, link)
                reservation.grow(len(files[link]))

        async def fetch(link: str) -> None:
            files[link] = await self._fetcher.fetch(link, reservation.grow)
            # Each use of a file is a copy in the message to the shards.
            reservation.grow(len(files[link]) * (links.count(link) - 1))

        try:
            async with asyncio.timeout(FETCH_SECONDS), asyncio.TaskGroup() as fetches:
                for link in dict.fromkeys(filter(is_remote, links)):
                    fetches.create_task(fetch(link))
        except TimeoutError:
            raise InvalidRequest(f"Could not fetch image: it took longer than {FETCH_SECONDS:g} seconds") from None
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [files[link] for link in links]

    def _check(self, data: bytes) -> Checked:
        """Decode all of the file, so that no shard meets one that it cannot."""
        try:
            size = decode(data, self._max_pixels).size
        except BadImage as error:
            raise InvalidRequest(str(error)) from error
        return Checked(data, hashlib.sha256(data).digest(), self._tiling.grid(size))

    def _tokenize(
        self, texts: list[str], images: list[Checked], add_special_tokens: bool
    ) -> tuple[str, list[int], list[pb.Image]]:
        per_tile = self._tiling.tokens_per_tile
        stand_ins = [placeholders(image.grid, per_tile) for image in images]
        expanded = "".join(text + stand_in for text, stand_in in zip(texts, [*stand_ins, ""], strict=True))
        token_ids = self._tokenizer.encode(expanded, add_special_tokens)
        places = [place for place, token in enumerate(token_ids) if token == self._tiling.image_token_id]
        counts = [(image.grid[0] * image.grid[1] + 1) * per_tile for image in images]
        if len(places) != sum(counts):
            raise InvalidRequest(
                f"invalid image content: a prompt with images cannot also hold the token {PLACEHOLDER}; "
                "the ![](link) markup takes its place"
            )
        spans, done = [], 0
        for image, count in zip(images, counts, strict=True):
            first, last = places[done], places[done + count - 1]
            spans.append(pb.Image(data=image.data, start=first, length=last + 1 - first))
            done += count
        return expanded, token_ids, spans


def split_markup(text: str) -> tuple[list[str], list[str]]:
    """Return the n links in `text`, after the n + 1 pieces around them."""
    texts: list[str] = []
    links: list[str] = []
    done = 0
    # A regular expression would search the rest of the text again at every opening that is never closed.
    while (start := text.find(OPENING, done)) >= 0 and (stop := text.find(")", start)) >= 0:
        if len(links) == MAX_IMAGES:
            raise InvalidRequest(f"invalid image content: a prompt may have {MAX_IMAGES} images at most")
        texts.append(text[done:start])
        links.append(text[start + len(OPENING) : stop])
        done = stop + 1
    return [*texts, text[done:]], links


def placeholders(grid: Size, tokens_per_tile: int) -> str:
    """Write the text that Idefics3 was trained to read in place of an image."""
    columns, rows = grid
    tile = PLACEHOLDER * tokens_per_tile
    lines = [
        "".join(f"{BOUNDARY}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join(lines) + ("\n" if lines else "") + f"{BOUNDARY}<global-img>{tile}{BOUNDARY}"
