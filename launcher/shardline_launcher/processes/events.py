"""What can happen to a running launcher. Threads and signal handlers post these, and the main thread acts on them."""

from dataclasses import dataclass
from queue import SimpleQueue

from shardline_proto.nodes_pb2 import Note


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Ready:
    name: str


@dataclass(frozen=True)
class Exited:
    name: str
    status: int
    """As subprocess gives it: negative for a signal."""


@dataclass(frozen=True)
class Failed:
    """A child or another node has given up, or a node is lost."""

    message: str


@dataclass(frozen=True)
class Received:
    node_rank: int
    note: Note


Event = Signalled | Ready | Exited | Failed | Received
# Its `put` may be called from a signal handler, which that of queue.Queue may not.
Events = SimpleQueue[Event]
