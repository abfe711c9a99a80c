"""Which tokens would repeat an n-gram, at a cost for each token that depends on neither n nor the length."""

from array import array
from collections.abc import Iterable

MODULUS = 2**61 - 1
BASE = 0x1B873593CC9E2D51 % MODULUS


class NGrams:
    """Maps each run of n - 1 tokens, by its polynomial hash, to the tokens that have followed it."""

    def __init__(self, size: int, tokens: Iterable[int]) -> None:
        self._context = size - 1
        self._shift = pow(BASE, self._context, MODULUS)
        self._hashes = array("Q", [0])
        """Of each prefix."""
        self._followers: dict[int, array[int]] = {}
        for token in tokens:
            self.push(token)
        for key, followers in self._followers.items():
            if len(followers) > 1:  # Only a prompt can have an n-gram twice.
                self._followers[key] = array("i", set(followers))

    def __len__(self) -> int:
        return len(self._hashes) - 1

    def banned(self) -> "array[int]":
        return self._followers.get(self._key()) or array("i")

    def push(self, token: int) -> None:
        self._followers.setdefault(self._key(), array("i")).append(token)
        self._hashes.append((self._hashes[-1] * BASE + token + 1) % MODULUS)

    def pop(self) -> None:
        """Undo the last `push`."""
        self._hashes.pop()
        key = self._key()
        self._followers[key].pop()
        if not self._followers[key]:
            del self._followers[key]

    def _key(self) -> int:
        if len(self) < self._context:
            return -1 - len(self)  # which no other place has
        return (self._hashes[-1] - self._hashes[-1 - self._context] * self._shift) % MODULUS
