"""What a rank knows of an admitted request, and of its share of one step."""

import sys
from array import array
from collections import deque
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.layers.batch import Embeddings, Memo
from shardline_shard.models.interface import ModelSpec, Source, SourceMedia


class PendingSnapshot(NamedTuple):
    """When the sequence has computed `length` tokens, its recurrent state is copied to `block`."""

    length: int
    block: int


class Sequence:
    """Only rank 0 keeps `tokens`, `computed` and `finish` up to date; it tells the others which rows to run."""

    def __init__(self, admit: pb.Admit) -> None:
        self.admit = admit
        self.tokens = array("i", admit.token_ids)
        self.computed = admit.cached_length
        """How many of its tokens are in the KV cache: vLLM's `num_computed_tokens`."""
        self.tables: list[array[int]] = []
        """Its blocks in each cache group."""
        self.borrowed: dict[int, int] = {}
        """By cache group: a parent's partly filled block, until it has been copied to the first new block."""
        self.snapshots: deque[PendingSnapshot] = deque()
        self.settled = admit.cached_length
        """How many tokens its recurrent state includes. Drafts are kept in a ring buffer until they are accepted."""
        self.spans = [range(span.start, span.start + span.length) for span in admit.spans]
        """Runs of prompt tokens that attend to each other both ways, such as an image's. Each runs in one step."""
        self.finish = pb.FINISH_REASON_UNFINISHED
        self.error = ""
        self.reported = False
        """Whether a reply has carried `finish`."""
        self.released = False
        """A step that is still in the pipeline may have its rows."""

        # Reading a message's field costs ten times a plain attribute, and these are read at every step.
        self.request_id = admit.request_id
        self.prompt_length = admit.prompt_length
        self.max_length = admit.prompt_length + admit.limits.max_new_tokens
        self.adapter_slot = admit.adapter_slot
        self.has_prediction = bool(admit.prediction)
        self.eos = frozenset(() if admit.limits.ignore_eos else admit.limits.eos_token_ids)
        self._scored_from: int | None = None
        """The first row whose logits give a prompt logprob."""
        if admit.scoring.HasField("prefill_from"):
            self._scored_from = admit.scoring.prefill_from - 1
        self.routes_from = admit.scoring.routes_from if admit.scoring.HasField("routes_from") else sys.maxsize
        """The first row whose experts are reported."""

        media = [
            source_media(file, self.tokens[file.start : file.start + file.length])
            for file in admit.media
            if file.source_length or file.start + file.length > admit.cached_length
        ]
        self.memo = Memo(admit.pooling.token_types)
        self.source_blocks = array("i")
        """The block table of the source group. The first grant fills it, before the encoder runs."""
        self.source = Source(
            token_ids=list(admit.source_ids),
            blocks=self.source_blocks,
            media=media,
            adapter_slot=admit.adapter_slot,
            scored_from=self._scored_from,
            memo=self.memo,
            length=len(admit.source_ids) + sum(file.source_length for file in admit.media),
        )
        self.pooled = 0
        """How many of the prompt's last rows make its vector."""
        if admit.HasField("pooling"):
            self.pooled = self.prompt_length - admit.pooling.skip if self.spans else 1
        self.gaps = [(file.start + file.length, file.length - file.extent) for file in admit.media if file.extent]
        """For M-RoPE: the token after each image that has fewer positions than tokens, and how many fewer."""
        inherits_source = bool(self.source.length and admit.parent_id)
        self.encoding = bool(media or admit.source_ids) and not inherits_source
        self.embeddings: Embeddings | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens may be generated."""
        return self.max_length - len(self.tokens)

    def last_stop(self, limit: int) -> int:
        """Where a chunk that could reach `limit` must end: at the next snapshot, or before a span that it cuts."""
        if self.snapshots:
            limit = min(limit, self.snapshots[0].length)
        for span in self.spans:
            if span.start < limit < span.stop:
                return span.start
        return limit

    def chunk(self, start: int, token_ids: "array[int]", samples: int) -> "Chunk":
        """Return these rows, marking those whose prompt logprobs the request asks for."""
        if self.pooled and start + len(token_ids) == self.prompt_length:
            return Chunk(self, start, token_ids, pooled=self.pooled)
        if self._scored_from is None:
            return Chunk(self, start, token_ids, samples, start - self.settled)
        scored = range(max(start, self._scored_from), min(start + len(token_ids), self.prompt_length - 1))
        return Chunk(self, start, token_ids, samples, start - self.settled, scored=scored)

    def check(self, spec: ModelSpec) -> None:
        """Fail the sequence on input that would crash the rank, such as a token id outside the vocabulary."""
        self._check_pooling(spec)
        self._check_tokens(spec.vocab_size)

    def _check_pooling(self, spec: ModelSpec) -> None:
        pooling = spec.pooling
        if not self.admit.HasField("pooling"):
            if pooling is not None and pooling.only:
                self.fail("this model only pools")
        elif pooling is None or self.room or self.pooled < 1:
            self.fail("pooling needs a model that has it, a token to pool, and no new tokens")
        elif self.spans != ([range(self.prompt_length)] if pooling.whole_inputs else []):
            self.fail("an input must be one span if the model pools whole inputs, and else have none")
        elif len(self.memo.token_types) not in (0, self.prompt_length):
            self.fail("token_types must have one entry for each token")

    def _check_tokens(self, vocabulary: int) -> None:
        admit = self.admit
        constraint = admit.constraint
        constrained = chain(
            constraint.allowed_token_ids,
            constraint.forced_tokens.values(),
            constraint.suppressed_token_ids,
            constraint.begin_suppressed_token_ids,
            constraint.reasoning_budget.end_ids,
            constraint.language_ids,
            [constraint.timestamps.first_id],
            *(word.ids for word in constraint.bad_words),
        )
        bias = admit.sampling.logit_bias
        highest_biased = np.array(bias.token_ids, np.int64).max(initial=0)  # It may name the whole vocabulary.
        named = [int(highest_biased)], constrained, admit.limits.eos_token_ids, admit.prediction
        highest = max(chain(self.tokens, self.source.token_ids, *named))
        if highest >= vocabulary:
            self.fail(f"token id {highest} is outside the vocabulary of {vocabulary}")
        if len(bias.token_ids) != len(bias.values):
            self.fail("a logit bias must have one value for each token id")
        if not all(word.ids for word in constraint.bad_words):
            self.fail("a bad word must have a token")
        if constraint.HasField("reasoning_budget") and not constraint.reasoning_budget.end_ids:
            self.fail("a reasoning budget must have end_ids")

    def fail(self, error: str) -> None:
        self.finish, self.error = pb.FINISH_REASON_ERROR, error


def source_media(file: pb.Media, token_ids: "array[int] | tuple[()]" = ()) -> SourceMedia:
    return SourceMedia(
        file.data, file.start, token_ids, file.text_before, file.text_after, file.add_special_tokens, file.modality
    )


@dataclass(slots=True)
class Chunk:
    """The rows that one sequence runs in one step. Its tokens, its drafts and `accepted` may be `Futures`."""

    sequence: Sequence
    start: int
    token_ids: "array[int]"
    """Tokens from position `start` on, drafts included."""
    samples: int = 0
    """How many of the last rows choose a token: none within the prompt, else one more than there are drafts."""
    accepted: int = 0
    """How many of the drafts of the sequence's last step were accepted. As a placeholder, it is not in `start` yet."""
    slack: int = 0
    """The most that such a placeholder can stand for."""
    scored: range = range(0)
    """The positions of the rows that give a wanted logprob to the prompt token after them."""
    drafts: list[int] = field(default_factory=list)
    pooled: int = 0
    """How many of the last rows make the sequence's vector."""
    speculator: str = ""
    """The name of the one that made the drafts."""

    def add_drafts(self, drafts: list[int], speculator: str) -> None:
        self.drafts, self.speculator = drafts, speculator
        self.token_ids.extend(drafts)
        self.samples += len(drafts)

    @property
    def is_known(self) -> bool:
        """Whether it has no placeholder."""
        return self.token_ids[0] >= 0 and self.token_ids[-1] >= 0

    def resolve(self, futures: list[int]) -> None:
        """Put their values in place of the placeholders of the drafts and of `accepted`."""
        if self.accepted < 0:
            self.accepted, self.slack = futures[self.accepted], 0
            self.start += self.accepted
            self.sequence.settled = self.certain
        if self.drafts and self.drafts[0] < 0:
            self.drafts = [futures[draft] for draft in self.drafts]
            self.token_ids[-len(self.drafts) :] = array("i", self.drafts)

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def reports_routes(self) -> bool:
        return self.stop > self.sequence.routes_from

    @property
    def certain(self) -> int:
        """The position at which its drafts begin. It goes by `samples`, since only rank 0 has `drafts`."""
        drafts = self.samples - 1 if self.samples else 0
        return self.start + len(self.token_ids) - drafts

    @property
    def outputs(self) -> int:
        """How many of the last rows need their hidden states."""
        if self.scored:
            return self.stop - self.scored.start
        if self.samples:
            return self.samples
        return self.pooled
