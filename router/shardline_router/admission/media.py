"""Prompts with images: each link becomes a checked file, and placeholders among the tokens."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.links import Fetcher, is_remote, read_data_link
from shardline_router.core.errors import InvalidRequest, Overloaded, PromptTooLong
from shardline_router.core.prompt import MAX_IMAGES, TOO_MANY_IMAGES, MediaLink, Part, Parts
from shardline_router.core.tasks import together
from shardline_router.core.turns import Quota, current_tenant
from shardline_router.core.workers import Offload
from shardline_router.text.tokenizer import Tokenizer

MAX_HELD_BYTES = 512_000_000
"""The media files of all queued and running requests together, and the large bodies that they came in."""
FETCH_SECONDS = 10.0
"""For all the links of one prompt, which are fetched at the same time."""


class Reservation:
    """One prompt's or one body's share of the budget."""

    def __init__(self, budget: Quota) -> None:
        self._budget = budget
        self._tenant = current_tenant.get()
        self.size = 0

    def grow(self, size: int) -> None:
        if self.size + size > self._budget.limit:
            rule = f"Image size of the whole prompt is above the limit of {self._budget.limit} bytes"
            raise InvalidRequest(f"{rule}; send fewer or smaller images")
        if not self._budget.allows(self._tenant, size):
            raise Overloaded(f"Model is overloaded: waiting files take up the limit of {self._budget.limit} bytes")
        self.size += size
        self._budget.add(self._tenant, size)

    def release(self) -> None:
        self._budget.add(self._tenant, -self.size)
        self.size = 0


@dataclass(frozen=True, slots=True)
class MediaPrompt:
    expanded: Parts
    """With placeholders in place of the links."""
    token_ids: list[int]
    media: list[pb.Media]
    digests: list[bytes]
    """One for each file. All files have the same placeholders, so the prefix cache tells them apart by these."""
    release: Callable[[], None]
    """To be called when the request has ended."""


@dataclass(frozen=True, slots=True)
class MediaFile:
    data: bytes
    digest: bytes
    size: tuple[int, int]
    """Its width and height."""


Decoder = Callable[[bytes], tuple[int, int]]
"""Decodes all of a file, so that no shard meets one that it cannot. Returns its size, or raises InvalidRequest."""


class Expansion(NamedTuple):
    expanded: Parts
    token_ids: list[int]
    media: list[pb.Media]


class Expander(Protocol):
    """Knows how many positions the model's encoder makes of a file."""

    attends_both_ways: bool
    """The placeholders of one file attend to each other in both directions."""

    async def expand(
        self, prompt: Parts, files: list[MediaFile], add_special_tokens: bool, max_tokens: int | None
    ) -> Expansion:
        """`files` has one entry for each link. A prompt may be refused early if it is sure to pass `max_tokens`."""


class MediaLoader:
    def __init__(
        self,
        settings: RouterSettings,
        tokenizer: Tokenizer,
        offload: Offload,
        decoder: Decoder,
        expander: Expander,
    ) -> None:
        self._decoder = decoder
        self._expander = expander
        self.attends_both_ways = expander.attends_both_ways
        self._fetcher = Fetcher(settings.allowed_image_hosts, settings.max_image_fetch_size)
        self.budget = Quota(max(MAX_HELD_BYTES, settings.max_image_fetch_size, settings.payload_limit or 0))
        self._tokenizer = tokenizer
        self._offload = offload

    async def prepare(
        self, prompt: Parts, add_special_tokens: bool = True, max_tokens: int | None = None
    ) -> MediaPrompt:
        """Tokenize a prompt that has links."""
        if len(prompt.links) > MAX_IMAGES:
            raise InvalidRequest(TOO_MANY_IMAGES)
        try:
            return await self._prepare(prompt, add_special_tokens, max_tokens)
        except PromptTooLong:
            raise
        except InvalidRequest:
            parts = await together(self._loadable(part) for part in prompt.parts)
            if parts == list(prompt.parts):
                raise
        prompt = Parts(parts)
        if prompt.links:
            return await self._prepare(prompt, add_special_tokens, max_tokens)
        token_ids = await self._offload(self._tokenizer.encode_parts, prompt, add_special_tokens)
        return MediaPrompt(prompt, token_ids, [], [], release=lambda: None)

    async def _loadable(self, part: Part) -> Part:
        """Return a link's fallback text if its file cannot be fetched or decoded."""
        if not isinstance(part, MediaLink) or part.fallback is None:
            return part
        reservation = Reservation(self.budget)
        try:
            (data,) = await self._files([part.link], reservation)
            await self._offload(self._check, data)
        except InvalidRequest:
            return part.fallback
        finally:
            reservation.release()
        return part

    async def _prepare(self, prompt: Parts, add_special_tokens: bool, max_tokens: int | None) -> MediaPrompt:
        reservation = Reservation(self.budget)
        try:
            contents = await self._files(prompt.links, reservation)
            # One at a time, so that other requests get their turn in between.
            files = [await self._offload(self._check, data) for data in contents]
            expansion = await self._expander.expand(prompt, files, add_special_tokens, max_tokens)
        except BaseException:
            reservation.release()
            raise
        return MediaPrompt(*expansion, [file.digest for file in files], reservation.release)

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
            async with asyncio.timeout(FETCH_SECONDS):
                await together(fetch(link) for link in dict.fromkeys(links) if is_remote(link))
        except TimeoutError:
            raise InvalidRequest(f"Could not fetch image: it took longer than {FETCH_SECONDS:g} seconds") from None
        return [files[link] for link in links]

    def _check(self, data: bytes) -> MediaFile:
        return MediaFile(data, hashlib.sha256(data).digest(), self._decoder(data))
