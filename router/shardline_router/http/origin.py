"""The one source of what a reply takes from chance and from the clock: its ids, its times and its seeds."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from typing import Self

SEED_BITS = 53
"""JavaScript reads integers exactly only up to here, and a client must be able to send a seed back."""


@dataclass(frozen=True, slots=True)
class Origin:
    """Calls with the same origin and the same body get the same reply. That is what lets a stream move."""

    key: bytes
    created: int
    """Unix time, in seconds."""
    clock_is_stopped: bool = False

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_bytes(16), int(time.time()))

    def unique(self, label: str) -> str:
        """Return 32 hex digits for an id. They reveal nothing about those of another label."""
        return hashlib.blake2s(label.encode(), key=self.key, digest_size=16).hexdigest()

    def seed(self, position: int) -> int:
        """Return a seed for the request at this position in the call."""
        return int(self.unique(f"seed {position}"), 16) % (1 << SEED_BITS)

    def now(self) -> float:
        if self.clock_is_stopped:
            return self.created
        return time.time()
