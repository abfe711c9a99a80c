"""What a prompt is made of. A `str` among the parts is text in which special tokens count."""

from collections.abc import Sequence
from dataclasses import dataclass, field

MAX_IMAGES = 64
TOO_MANY_IMAGES = f"invalid image content: a prompt may have {MAX_IMAGES} images at most"


@dataclass(frozen=True, slots=True)
class PlainText:
    """Text that stays text, even where it spells a control token."""

    text: str


@dataclass(frozen=True, slots=True)
class TokenIds:
    ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class MediaLink:
    """An image. It stands for its placeholders and for the tokens that the model wants around them."""

    link: str
    """`data:`, `http:` or `https:`."""
    fallback: str | None = field(default=None, compare=False)
    """Text that takes the file's place if it cannot be fetched or decoded. Without any, the request is refused."""


Part = str | PlainText | TokenIds | MediaLink


@dataclass(frozen=True, slots=True)
class Parts:
    """Neighbouring texts and links are tokenized as one text, so where they are cut changes no token."""

    parts: Sequence[Part]

    @staticmethod
    def of(prompt: "str | Sequence[int] | Parts") -> "Parts":
        if isinstance(prompt, Parts):
            return prompt
        return Parts([prompt if isinstance(prompt, str) else TokenIds(prompt)])

    @property
    def media(self) -> list[MediaLink]:
        return [part for part in self.parts if isinstance(part, MediaLink)]

    @property
    def links(self) -> list[str]:
        return [part.link for part in self.media]

    @property
    def text(self) -> str:
        """All the text, without the links and the ids."""
        texts = (part.text if isinstance(part, PlainText) else part for part in self.parts)
        return "".join(text for text in texts if isinstance(text, str))

    @property
    def token_ids(self) -> list[int]:
        """Those that are given as ids."""
        return [token_id for part in self.parts if isinstance(part, TokenIds) for token_id in part.ids]

    def __len__(self) -> int:
        """Characters and ids, with those of the links."""
        ids = sum(len(part.ids) for part in self.parts if isinstance(part, TokenIds))
        return len(self.text) + ids + sum(len(link) or 1 for link in self.links)
