"""Follows an answer through the client's prediction of it. The shard drafts with this, and the router counts usage."""

from collections.abc import Iterable

LONGEST_MATCH = 16
CONFIRMING_MATCH = 4
"""A match of this many tokens is taken to be no coincidence."""


class PredictionCursor:
    """The place in a prediction that an answer has reached. It depends on their tokens alone.

    Where the answer departs from the prediction, the cursor moves to the longest match of the answer's last tokens.
    Among equals it takes the first one after its last confirmed place, since edits mostly keep the order of a text.
    """

    def __init__(self, prediction: Iterable[int]) -> None:
        # Tokens are kept as one character each, so that `str.find` can search them without an index.
        self._prediction = "".join(map(chr, prediction))
        self._recent = ""
        self._position = 0
        self._confirmed_position = 0
        self.match_length = LONGEST_MATCH
        """How many of the answer's last tokens lie before the cursor; 0 if it is lost. The start is a full match."""
        self._appeared = bytearray(len(self._prediction))
        self._unconfirmed = 0
        """The answer's tokens since the last confirmed match."""

    @property
    def accepted(self) -> int:
        """How many of the prediction's tokens have appeared in the answer."""
        return self._appeared.count(1)

    @property
    def rejected(self) -> int:
        return self._appeared.count(0)

    def upcoming(self, count: int) -> list[int]:
        """Return up to `count` tokens that are predicted to come next."""
        if not self.match_length:
            return []
        return list(map(ord, self._prediction[self._position : self._position + count]))

    def advance(self, token_id: int) -> None:
        """Take in the answer's next token."""
        token = chr(token_id)
        self._recent = (self._recent + token)[-LONGEST_MATCH:]
        self._unconfirmed += 1
        if self.match_length and self._prediction.startswith(token, self._position):
            self._position += 1
            self.match_length = min(self.match_length + 1, LONGEST_MATCH)
        else:
            self._relocate()
        if self.match_length >= CONFIRMING_MATCH:
            count = min(self.match_length, self._unconfirmed)
            self._appeared[self._position - count : self._position] = b"\1" * count
            self._confirmed_position = self._position
            self._unconfirmed = 0

    def _relocate(self) -> None:
        self.match_length = 0
        for length in range(1, len(self._recent) + 1):
            suffix = self._recent[-length:]
            start = self._prediction.find(suffix, max(self._confirmed_position - length + 1, 0))
            if start < 0:
                start = self._prediction.rfind(suffix, 0, self._confirmed_position)
            if start < 0:
                return
            self.match_length = length
            self._position = start + length
