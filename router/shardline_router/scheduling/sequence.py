"""What the router knows of one answer: its tokens, and its place in the cache."""

import sys
from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.scheduling.blocks import block_hash

NEVER = sys.maxsize

new_call = count().__next__
"""Returns a number for the sequences of one call to share."""


class QueueKey(NamedTuple):
    """Orders the prompts of one tenant: the lowest key gets rows first."""

    priority: float
    finish: float
    """Its virtual finish time: when it would be computed, if the tenant's calls shared each step evenly."""
    arrival: int


@dataclass(slots=True)
class BlockTable:
    """The blocks that a sequence holds in one cache group."""

    cached: list[int] = field(default_factory=list)
    """The blocks that it found in the prefix cache."""
    blocks: list[int] = field(default_factory=list)
    borrowed: list[int] = field(default_factory=list)
    """A parent's partly filled block, which the shards copy. It is among `cached`, and not among `blocks`."""
    first: int = 0
    """The index in the sequence of `blocks[0]`. Earlier blocks lie behind a sliding window, and are not held."""
    new: list[int] = field(default_factory=list)
    """The blocks that the shards have not been told of yet."""
    snapshots: deque[pb.Snapshot] = field(default_factory=deque)
    """State snapshots that were requested and are not confirmed yet."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class Sequence:
    def __init__(
        self,
        admit: pb.Admit,
        salts: Mapping[int, bytes],
        token_ids: "array[int] | None" = None,
        priority: int = 0,
        tenant: str = "",
        call: int | None = None,
    ) -> None:
        """`admit` describes a fresh sequence, and may be shared by several that differ only in `seed`.

        `salts` maps a position to extra bytes for its block's hash, such as the digest of an adapter or an image.
        `token_ids`, if given, equals `admit.token_ids` and is quicker to copy.
        A lower `priority` goes first. `call` comes from `new_call`; without it, the sequence is a call of its own.
        """
        self.admit = admit
        self.salts = salts
        self.seed = admit.sampling.seed
        self.token_ids = array("I", admit.token_ids if token_ids is None else token_ids)
        self.prompt_length = len(self.token_ids)
        self.source_length = len(admit.source_ids) + sum(file.source_length for file in admit.media)
        self.spans = [range(span.start, span.start + span.length) for span in admit.spans]
        self.spans_end = max((span.stop for span in self.spans), default=0)
        # The last token of an answer is never computed.
        self.row_limit = self.prompt_length + max(admit.limits.max_new_tokens - 1, 0)
        self.has_prediction = bool(admit.prediction)
        self.unscored = self.prompt_length
        """The first prompt token whose logprob is still owed."""
        if admit.scoring.HasField("prefill_from"):
            self.unscored = admit.scoring.prefill_from
        self.unrouted = NEVER
        """The first position whose routed experts are still owed. Like an unscored one, it must be computed."""
        self.hashes: list[bytes] = []
        self.cached_tokens: int | None = None
        """How much of the prompt its first admission found in the cache."""

        self.priority = priority
        self.tenant = tenant
        self.call = new_call() if call is None else call
        self.arrival = 0
        self.key = QueueKey(priority, 0, 0)
        self.overtaken = 0
        """How many later arrivals were admitted before it."""
        self.protected = False
        """It waited so long for its admission that more urgent sequences no longer preempt it."""
        self.preemptions = 0

        self.parent: Sequence | None = None
        """A sequence whose tokens begin this one. Its first admission goes on from there, if the parent is kept."""
        self.keep = False
        """It is a parent: once it has finished, it holds its cache until `Scheduler.let_go`."""
        self.waiting_children: int | None = None
        """If known: how many have yet to go on from it. The scheduler lets it go after the last."""
        self.kept_length = NEVER
        """The most of its tokens that its children inherit."""
        self.kept_id = 0
        """The id by which the shards know it, while it is finished and kept."""

        # The rest describes the current admission.
        self.id = 0
        """0 unless it is running. Each admission gets a new id, so late replies to an earlier one are ignored."""
        self.tables: list[BlockTable] = []
        self.allocated = 0
        """The rows that every table has blocks for."""
        self.has_new_blocks = False
        self.resumed = 0
        """How many blocks it was admitted with."""
        self.published = 0
        """How many of its blocks have been offered to the prefix cache."""
        self.computed = 0
        """The rows that the shards have confirmed."""
        self.horizon = 0
        """An upper bound on `computed` once the steps in flight are answered."""
        self.encoding = False
        """Whether its encoder has work left."""
        self.fork = 0
        """The length at which its prompt diverges from a cached one, if a snapshot or a window should be kept there."""
        self.next_snapshot = NEVER
        self.temporary_snapshot = b""
        """The hash of its latest snapshot within the answer, which the next one replaces."""

    @property
    def rows_left(self) -> int:
        """How many of its known tokens have not been granted a row yet."""
        return len(self.token_ids) - self.horizon

    @property
    def kept_parent(self) -> "Sequence | None":
        if self.parent is not None and self.parent.kept_id:
            return self.parent
        return None

    def span_around(self, length: int) -> range | None:
        """The span that a cut after `length` tokens would split."""
        for span in self.spans:
            if span.start < length < span.stop:
                return span
        return None

    def cut_before_span(self, length: int) -> int:
        """`length`, or the start of the span that a cut there would split."""
        span = self.span_around(length)
        return length if span is None else span.start

    def needs_encoder(self) -> bool:
        """Whether the tokens that are left depend on encoder inputs."""
        if self.source_length and self.kept_parent is None:
            return True
        return any(file.start + file.length > self.computed for file in self.admit.media)

    def hash_blocks(self, count: int, block_size: int) -> None:
        """Extend `hashes` to the first `count` blocks."""
        for start in range(len(self.hashes) * block_size, count * block_size, block_size):
            stop = start + block_size
            salt = b"".join(salt for position, salt in self.salts.items() if start <= position < stop)
            parent = self.hashes[-1] if self.hashes else bytes(32)
            self.hashes.append(block_hash(parent, self.token_ids[start:stop], salt))
