"""Drafts from the checkpoint's multi-token-prediction (MTP) head."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.execution.transfer import upload
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.prediction import PredictionHead, has_head, load_head
from shardline_shard.parallel import Group
from shardline_shard.speculation.decoding import Wanted, decode_drafts, warm_up_decoding
from shardline_shard.speculation.interface import AcceptanceRate, LoadedSpeculator, Speculator, Target

logger = logging.getLogger(__name__)

PRIORS = (0.8, 0.6, 0.5)
"""By depth. A head is trained for its first draft; for later ones it is fed its own hidden states."""


def load(target: Target) -> LoadedSpeculator | None:
    """Load the checkpoint's head, unsharded, if it has one."""
    family, model = target.family, target.model
    if family is None or not isinstance(model, Decoder):
        return None
    if target.settings.disable_prediction_head or model.spec.pooling is not None:
        return None
    if not has_head(family):
        return None
    try:
        head = family.derive(model, _build_head)
    except LaunchError as error:  # Quantizers often drop a part of the head, and answers do not depend on it.
        logger.warning("The checkpoint's multi-token-prediction head cannot be used: %s", error)
        return None
    return LoadedSpeculator(partial(MtpSpeculator, head), tuple(head.spec.caches))


def _build_head(family: Llama, target: Decoder) -> PredictionHead:
    unsharded = type(family)(replace(family.loader, group=Group(), linears=[]))
    unsharded.table = family.table
    return load_head(unsharded, target)


@dataclass(slots=True)
class HeadState:
    acceptance: AcceptanceRate
    rows: range = range(0)
    """Where the target's hidden states for the sequence's last step are kept: its last sure row, and its drafts."""
    has_sampled: bool = False


class MtpSpeculator(Speculator):
    """The head has one layer in the KV cache, under the target's block ids.

    It needs the target's hidden states, which are gone after a step. So it stores its keys and values in every step,
    drafting or not, and blocks from the prefix cache have them too. The last entry of a cached prefix was computed
    for whichever token followed in another sequence, which at worst costs a draft.
    """

    name = "mtp"
    drafts_ahead = True

    def __init__(self, head: PredictionHead, target: Runner) -> None:
        capacity, cache = target.capacity, target.cache
        head.reserve(max((capacity.rows, *capacity.buckets)))
        self._head = head
        # A pass that drafts has one row for each sequence.
        buckets = capacity.buckets[: bisect_left(capacity.buckets, capacity.sequences) + 1]
        self._runner = Runner(head, head.ops, replace(capacity, drafts=0, buckets=buckets), cache)
        # Storing keys and values needs only the QKV projection. A captured graph would run the whole layer.
        self._storing_runner = Runner(head, head.ops, replace(capacity, buckets=()), cache)
        self._states: WeakKeyDictionary[Sequence, HeadState] = WeakKeyDictionary()
        self._kept = head.no_states()
        target.reader = self._store

    def _store(self, chunks: list[Chunk], hidden: Tensor, futures: Futures) -> None:
        """Store the head's keys and values for a step that the target has just run.

        Each token is paired with the hidden state of the position before it. For a chunk's first token, that state
        is from the previous step, at its last accepted row.
        """
        first, self._kept = len(self._kept), torch.cat([self._kept, hidden])
        shifted_chunks: list[Chunk] = []
        rows: list[int] = []
        accepted: list[int] = []
        for chunk in chunks:
            sequence, own = chunk.sequence, range(first, first + len(chunk.token_ids))
            state = self._states.get(sequence)
            if state is not None:
                shifted_chunks.append(Chunk(sequence, chunk.start - 1, chunk.token_ids, accepted=chunk.accepted))
                rows.append(state.rows.start)
                accepted.append(chunk.accepted)
            else:
                state = self._states[sequence] = HeadState(AcceptanceRate(PRIORS))
                if len(own) > 1:
                    shifted_chunks.append(Chunk(sequence, chunk.start, chunk.token_ids[1:]))
            rows += own[:-1]
            accepted += [0] * (len(own) - 1)
            state.rows, state.has_sampled = own[-max(chunk.samples, 1) :], chunk.samples > 0
            first = own.stop
        if shifted_chunks:
            self._head.set_states(self._recall(rows, accepted, futures))
            self._storing_runner.forward(shifted_chunks, futures=futures)
        self._drop_unneeded_states()

    def _recall(self, rows: list[int], accepted: list[int], futures: Futures) -> Tensor:
        """Return the hidden states that lie so many accepted drafts after these rows."""
        firsts, counts = upload(np.array([rows, accepted]), self._kept.device)
        return self._kept[firsts + futures.resolve(counts)]

    def _drop_unneeded_states(self) -> None:
        needed: list[int] = []
        for state in self._states.values():
            needed += state.rows
            state.rows = range(len(needed) - len(state.rows), len(needed))
        self._kept = self._kept[upload(np.array(needed), self._kept.device)]

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        state = self._states.get(sequence)
        if state is None or not state.has_sampled:
            return []
        return state.acceptance.probabilities(0, limit)

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        wanted = []
        for chunk, count in zip(chunks, counts, strict=True):
            own = Chunk(chunk.sequence, chunk.start - 1, chunk.token_ids, samples=1, accepted=chunk.accepted)
            wanted.append(Wanted(chunk, count, own))
        # The most drafts first, so that the sequences that go on are always the leading rows of `hidden`.
        wanted.sort(key=lambda each: -each.drafts)
        rows = [self._states[each.own.sequence].rows.start for each in wanted]
        hidden = self._recall(rows, [each.own.accepted for each in wanted], futures)

        def forward(running: list[Chunk]) -> Tensor:
            nonlocal hidden
            self._head.set_states(hidden[: len(running)])
            hidden = self._runner.forward(running, futures=futures)
            return hidden

        drafts = decode_drafts(self._runner, forward, wanted, self._head.spec.vocab_size, futures)
        return [drafts[chunk.sequence] for chunk in chunks]

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:
        self._states[sequence].acceptance.record(0, drafts, tokens)

    def drop_captures(self) -> None:
        self._runner.drop_captures()

    def warm_up(self, dummy: Chunk, batch_size: int) -> None:
        self._runner.capture_graphs(adapters=False)
        warm_up_decoding(self._runner, dummy, batch_size, batch_size)
