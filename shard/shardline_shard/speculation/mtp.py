"""Drafts from the checkpoint's multi-token-prediction (MTP) head."""

import logging
from array import array
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardline_common.process.errors import LaunchError
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.models.decoder import Decoder
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.prediction import PredictionHead, has_head, load_head
from shardline_shard.parallel import Group
from shardline_shard.speculation.decoding import decode_drafts, warm_up_decoding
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


@dataclass(frozen=True, slots=True)
class RecentStates:
    """The target's final hidden states for the last rows that a sequence ran, from position `start` on."""

    start: int
    hidden: Tensor
    acceptance: AcceptanceRate

    def at(self, position: int) -> Tensor:
        return self.hidden.narrow(0, position - self.start, 1)


class MtpSpeculator(Speculator):
    """The head has one layer in the KV cache, under the target's block ids.

    It needs the target's hidden states, which are gone after a step. So it stores its keys and values in every step,
    drafting or not, and blocks from the prefix cache have them too. The last entry of a cached prefix was computed
    for whichever token followed in another sequence, which at worst costs a draft.
    """

    name = "mtp"

    def __init__(self, head: PredictionHead, target: Runner) -> None:
        capacity, cache = target.capacity, target.cache
        head.reserve(max((capacity.rows, *capacity.buckets)))
        self._head = head
        # A pass that drafts has one row for each sequence.
        buckets = capacity.buckets[: bisect_left(capacity.buckets, capacity.sequences) + 1]
        self._runner = Runner(head, head.ops, replace(capacity, drafts=0, buckets=buckets), cache)
        # Storing keys and values needs only the QKV projection. A captured graph would run the whole layer.
        self._storing_runner = Runner(head, head.ops, replace(capacity, buckets=()), cache)
        self._recent: WeakKeyDictionary[Sequence, RecentStates] = WeakKeyDictionary()
        target.reader = self._store

    def _store(self, chunks: list[Chunk], hidden: Tensor, carried: Tensor | None) -> None:
        """Store the head's keys and values for a step that the target has just run.

        Each token is paired with the hidden state of the position before it. For a chunk's first token, that state
        is from the previous step.
        """
        shifted_chunks, inputs = [], []
        lengths = [len(chunk.token_ids) for chunk in chunks]
        by_chunk = hidden.split(lengths)
        # Any sampled row may turn out to be the last accepted one. One copy for all chunks is one launch on a GPU.
        tails = [own[-max(chunk.samples, 1) :] for chunk, own in zip(chunks, by_chunk, strict=True)]
        kept_by_chunk = torch.cat(tails).split([len(tail) for tail in tails])
        for chunk, own, kept in zip(chunks, by_chunk, kept_by_chunk, strict=True):
            sequence = chunk.sequence
            recent = self._recent.get(sequence)
            if recent is not None:
                acceptance = recent.acceptance
                shifted_chunks.append(Chunk(sequence, chunk.start - 1, chunk.token_ids))
                inputs.append(recent.at(chunk.start - 1))
            else:
                acceptance = AcceptanceRate(PRIORS)
                if len(own) > 1:
                    shifted_chunks.append(Chunk(sequence, chunk.start, chunk.token_ids[1:]))
            inputs.append(own[:-1])
            self._recent[sequence] = RecentStates(chunk.stop - len(kept), kept, acceptance)
        if shifted_chunks:
            self._head.set_states(torch.cat(inputs))
            self._storing_runner.forward(shifted_chunks, carried=carried)

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        recent = self._recent.get(sequence)
        if recent is None or recent.start + len(recent.hidden) < len(sequence.tokens) - 1:  # still in prefill
            return []
        return recent.acceptance.probabilities(0, limit)

    def draft(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        wanted = dict(zip(sequences, counts, strict=True))
        chunks, inputs = [], []
        # The most drafts first, so that the sequences that go on are always the leading rows of `hidden`.
        for sequence in sorted(sequences, key=wanted.__getitem__, reverse=True):
            position = len(sequence.tokens) - 2
            chunks.append(Chunk(sequence, position, array("i", [sequence.tokens[-1]]), samples=1))
            inputs.append(self._recent[sequence].at(position))
        hidden = torch.cat(inputs)

        def forward(running: list[Chunk], carried: Tensor | None) -> Tensor:
            nonlocal hidden
            self._head.set_states(hidden[: len(running)])
            hidden = self._runner.forward(running, carried=carried)
            return hidden

        return decode_drafts(self._runner, forward, chunks, wanted, self._head.spec.vocab_size)

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int], hidden: Tensor, row: int) -> None:
        self._recent[sequence].acceptance.record(0, drafts, tokens)

    def drop_captures(self) -> None:
        self._runner.drop_captures()

    def warm_up(self, dummy: Chunk, batch_size: int) -> None:
        self._runner.capture_graphs(adapters=False)
        warm_up_decoding(self._runner, dummy, batch_size, batch_size)
