"""What can happen to a running launcher. Threads and signal handlers post these, and the main thread acts on them."""

from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

from shardline_launcher.config.plan import Command
from shardline_proto.nodes_pb2 import Note


@dataclass(frozen=True)
class Outcome:
    error: str | None = None
    load_seconds: float = 0.0
    """How long the shards took to load, after a start."""


Answer = Callable[[Outcome], None]
"""Replies to the router."""


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Ready:
    command: Command


@dataclass(frozen=True)
class Exited:
    command: Command
    status: int
    """As subprocess gives it: negative for a signal."""


@dataclass(frozen=True)
class Failed:
    """A child or another node has given up, or a node is lost."""

    message: str
    command: Command | None = None
    """The child's, or None for a node."""


@dataclass(frozen=True)
class Received:
    node_rank: int
    note: Note


@dataclass(frozen=True)
class Asked:
    """The router wants a model's shards to be running, or to be stopped."""

    action: Literal["start", "stop"]
    model: str
    answer: Answer


Event = Signalled | Ready | Exited | Failed | Received | Asked
# Its `put` may be called from a signal handler, which that of queue.Queue may not.
Events = SimpleQueue[Event]
