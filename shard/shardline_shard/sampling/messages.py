"""What the sampler and a grammar's worker tell each other."""

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

from shardline_common.process.budget import GRAMMAR_BYTES


@dataclass(frozen=True, slots=True)
class Budget:
    """What one answer's grammar may take. Times are processor time."""

    seconds: float = 5.0
    """For compiling, and again for masks."""
    token_seconds: float = 0.025
    """Each token gives this much of `seconds` back."""
    bytes: int = GRAMMAR_BYTES
    items: int = 50_000
    """Earley items in one mask."""
    quick_seconds: float = 0.003
    """For one mask. A step waits about so long for each grammar, unless its last masks took longer."""
    longest_wait: float = 0.03
    """By the clock, for all the grammars of a step together."""

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str) -> "Budget":
        return cls(**json.loads(text))


class Hello(NamedTuple):
    """A worker's first message."""

    pid: int
    data_bytes: int


class Start(NamedTuple):
    """Begin a sequence. There is no reply."""

    grammar: str
    prefix: str


class Question(NamedTuple):
    """Go on by `tokens`, and reply with `Masks` for the next token and for the one after each draft."""

    tokens: list[int]
    drafts: list[int]


@dataclass(slots=True)
class Masks:
    rows: list[bytearray]
    """They end with the first that does not allow its draft."""
    may_end: list[bool]
    error: str = ""
    seconds: float = 0.0
