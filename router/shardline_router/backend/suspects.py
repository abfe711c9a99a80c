"""Finds the sequence that kills the shards, so that those which shared its step need not fail with it."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.shards import ShardFailure, ShardGone
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence

TOKENS_TO_CLEAR = 2
"""The first comes from computing the sequence again, and the second from a decode step, which runs other kernels."""
REFUSAL_SECONDS = 600.0
"""How long a killer's request is refused. Clients retry errors, and each retry would cost more restarts."""


@dataclass(slots=True)
class _Suspicion:
    cleared_at: int
    """The length at which the sequence is no longer suspected."""
    died_alone: bool = False
    """Whether it was the only sequence in a fatal step."""


class Suspects:
    """The sequences that were in a step when the shards died.

    On the new shards each runs alone, before any other sequence, until it has passed the place where it was. A death
    meanwhile can have no other sequence as its cause. It can have a cause outside, such as a second `kill -9`, so a
    death without an error convicts only a sequence that was alone in an earlier death too.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspicions: OrderedDict[Sequence, _Suspicion] = OrderedDict()
        self._refused_until: dict[bytes, float] = {}
        """By the digest of a killer's request."""

    def __len__(self) -> int:
        return len(self._suspicions)

    def note_death(self, failure: ShardFailure) -> Sequence | None:
        """Call this before the steps in flight are given up. Return the sequence that has now killed twice, if any."""
        scheduler = self._scheduler
        in_steps = list(dict.fromkeys(sequence for step in scheduler.in_flight for sequence in step.rows))
        for sequence in in_steps:
            self._suspicions.setdefault(sequence, _Suspicion(len(sequence.token_ids) + TOKENS_TO_CLEAR))
        if len(in_steps) != 1:
            return None

        (sequence,) = in_steps
        suspicion = self._suspicions[sequence]
        has_evidence = suspicion.died_alone or not isinstance(failure, ShardGone)
        if sequence is scheduler.alone and has_evidence:
            self._refused_until[_request_digest(sequence)] = monotonic() + REFUSAL_SECONDS
            return sequence
        suspicion.died_alone = True
        return None

    def is_known_killer(self, sequence: Sequence) -> bool:
        """Whether the same tenant's same request, with any seed, has lately killed the shards twice."""
        if not self._refused_until:
            return False
        now = monotonic()
        self._refused_until = {digest: until for digest, until in self._refused_until.items() if until > now}
        return _request_digest(sequence) in self._refused_until

    def take_turns(self) -> None:
        """Call this before a step is planned. It drops those that are cleared or have ended, and runs the next."""
        scheduler = self._scheduler
        while self._suspicions:
            suspect, suspicion = next(iter(self._suspicions.items()))
            is_running = bool(suspect.id)
            if len(suspect.token_ids) < suspicion.cleared_at and (is_running or suspect in scheduler.waiting):
                scheduler.alone = suspect
                return
            del self._suspicions[suspect]
            if is_running and self._suspicions:  # Preempt it, so that the next is alone.
                scheduler.remove(suspect)
                scheduler.add(suspect)
        scheduler.alone = None


def _request_digest(sequence: Sequence) -> bytes:
    admit = pb.Admit()
    admit.CopyFrom(sequence.admit)
    admit.sampling.seed = 0
    admit.adapter_slot = 0  # The salts identify the adapter.
    digest = hashlib.sha256(repr((sequence.tenant, sorted(sequence.salts.items()))).encode())
    digest.update(admit.SerializeToString(deterministic=True))
    return digest.digest()
