"""How large a request's body may be.

`--payload-limit` counts every byte. Without it, a conversation, or any body for a model with images, has room for a few
photographs, and the rest of it keeps the limit on text. Bodies above that limit share the budget of waiting images.
"""

import re
import string
from typing import Any, Self

from shardline_common.settings import RouterSettings
from shardline_router.admission.media import Reservation
from shardline_router.core.turns import Quota
from shardline_router.http.errors import ApiError

DEFAULT_TEXT_BYTES = 2_000_000
DEFAULT_BYTES_WITH_IMAGES = 50_000_000

_BASE64_ALPHABET = f"{string.ascii_letters}{string.digits}+/-_=".encode()
_MARKUP_OPENING = re.compile(r"!\[\]\(data:")
# The keys under which the dialects have prompts, and below them the keys that lead to the parts of a message.
_PROMPT_KEYS = ("inputs", "prompt")
_MESSAGES_KEYS = ("messages", "input", "questions")
_PARTS_KEYS = ("content", "output", "source", "instructions")


class BodyLimit:
    """For one request. It is a context manager, which gives the request's share of the budget back."""

    def __init__(self, settings: RouterSettings, image_budget: Quota | None = None) -> None:
        """Without `image_budget` the body has no room for images."""
        self.max_text_bytes = settings.payload_limit or DEFAULT_TEXT_BYTES
        self.max_bytes = self.max_text_bytes
        self.size = 0
        """Of the body once decompressed, from the time that `check_bytes` has seen it."""
        self._reservation = None
        if image_budget is not None and settings.payload_limit is None:
            self.max_bytes = DEFAULT_BYTES_WITH_IMAGES
            self._reservation = Reservation(image_budget)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._reservation:
            self._reservation.release()

    def hold(self, size: int) -> None:
        """Count the request as `size` bytes from now on, or raise Overloaded. Call it on the event loop."""
        if self._reservation and size > max(self.max_text_bytes, self._reservation.size):
            self._reservation.grow(size - self._reservation.size)

    def check_bytes(self, data: bytes) -> None:
        """Before parsing: JSON's punctuation is not base64, so this bounds the number of values to be built."""
        self.size = len(data)
        if self.size > self.max_text_bytes:
            self._check_text(len(data.translate(None, _BASE64_ALPHABET)))

    def check_value(self, body: Any) -> None:
        """After parsing: only what stands in the place of an image may exceed the limit on text."""
        if self.size > self.max_text_bytes:
            self._check_text(self.size - _image_bytes(body))

    def check_form(self, size: int, file_bytes: int) -> None:
        """In place of those two, for a form: only its file may exceed the limit on text."""
        self.size = size
        self._check_text(size - file_bytes, "file")

    def _check_text(self, size: int, media: str = "images") -> None:
        if size > self.max_text_bytes:
            message = f"the body is larger than {self.max_text_bytes} bytes without its {media} (--payload-limit)"
            raise ApiError(413, "validation", message)


def _image_bytes(body: Any) -> int:
    if not isinstance(body, dict):
        return 0
    total = 0
    for request in (body, *_as_list(body.get("instances"))):
        if isinstance(request, dict):
            total += sum(_in_markup(prompt) for key in _PROMPT_KEYS for prompt in _as_list(request.get(key)))
            total += sum(_in_parts(request.get(key)) for key in _MESSAGES_KEYS)
    return total + _in_image_list(body)


def _in_image_list(holder: dict[str, Any]) -> int:
    """Ollama's bodies and messages have their images beside the text, in bare base64."""
    return sum(len(image) for image in _as_list(holder.get("images")) if isinstance(image, str))


def _in_markup(prompt: Any) -> int:
    if not isinstance(prompt, str):
        return 0
    total = stop = 0
    while (opening := _MARKUP_OPENING.search(prompt, stop)) and (stop := prompt.find(")", opening.end())) >= 0:
        total += stop - opening.end()
    return total


def _in_parts(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_in_parts, value))
    if not isinstance(value, dict):
        return 0
    match value:
        case {"type": "image_url", "image_url": {"url": str(image)}}:
            return len(image)
        case {"type": "image_url" | "input_image", "image_url": str(image)}:
            return len(image)
        case {"type": "image", "source": {"type": "base64", "data": str(image)}}:
            return len(image)
    return _in_image_list(value) + sum(_in_parts(value[key]) for key in _PARTS_KEYS if key in value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
