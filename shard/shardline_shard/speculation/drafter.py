"""How many drafts each sequence gets: as many as raise the whole step's tokens per second, which may be none."""

import time
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_shard.execution.futures import Futures
from shardline_shard.execution.generation import Sample
from shardline_shard.execution.runner import Capacity
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.speculation.costs import Costs, update_estimate
from shardline_shard.speculation.interface import Speculator
from shardline_shard.speculation.predicted_output import PredictedOutputSpeculator

MAX_STEP_DRAFTS = 256
"""Bounds the size of a step's logits, whatever the number of sequences."""
MIN_SPEEDUP = 1.03
"""Probabilities and costs are estimates, so a smaller predicted gain is not worth the risk."""
SEQUENCES_PER_REVIEW = 8
"""While drafts do not pay, check again only every `batch size / this` steps, which bounds the host's work."""
MAX_BACKLOG_SHARE = 1 / 3
"""Skip drafting when a draft model's catch-up prefill exceeds this fraction of the sequence's remaining spare rows:
its share of a step's free rows, times the tokens that it may still generate."""


class Choice(NamedTuple):
    counts: Counter[int]
    """The number of drafts for each sequence, by its index."""
    tokens_per_second: float


@dataclass(slots=True)
class Drafting:
    """The work of a model that drafted for one step."""

    depth: int
    rows: int
    host_seconds: float
    device_seconds: float = 0.0
    """How long the host then waited for the drafts."""


def choose_counts(
    probabilities: list[list[float]], rows: int, costs: Costs, stall: float = 0.0, free: Container[int] = ()
) -> Choice:
    """Return the numbers of drafts that give the most expected tokens per second.

    `probabilities` has each sequence's cumulative acceptance probabilities, and `rows` is the step's size without
    drafts. `stall` is the seconds that having any drafts adds to the step. The sequences in `free` take no time to
    draft for.
    """
    # Rank all drafts, the likeliest first. A sequence's probabilities fall with depth, so its drafts stay in order.
    candidates = []
    for index, own in enumerate(probabilities):
        for depth, probability in enumerate(own, start=1):
            candidates.append((-probability, depth, index))
    if not candidates:
        return Choice(Counter(), 0.0)
    candidates.sort()
    negated_probabilities, depths, indices = zip(*candidates[:MAX_STEP_DRAFTS], strict=True)
    if free:
        depths = tuple([0 if index in free else depth for depth, index in zip(depths, indices, strict=True)])
    modelled_depths = np.array((0, *depths))

    # Entry k of these arrays describes the step with the k likeliest drafts. A row that is no draft yields one token.
    expected_tokens = rows - np.cumsum((0, *negated_probabilities))
    verify_seconds = costs.seconds(rows + np.arange(len(expected_tokens)))
    draft_seconds = costs.draft_seconds(np.maximum.accumulate(modelled_depths), np.cumsum(modelled_depths > 0))
    seconds = verify_seconds + draft_seconds
    seconds[1:] += stall
    throughput = expected_tokens / seconds
    throughput[0] *= MIN_SPEEDUP
    return Choice(Counter(indices[: throughput.argmax()]), throughput.max())


def speedup(probabilities: list[float], draft_cost: float = 0.0) -> float:
    """Return one sequence's speedup at its best number of drafts, if making a draft takes `draft_cost` steps."""
    best = expected_tokens = 1.0
    for drafts, probability in enumerate(probabilities, start=1):
        expected_tokens += probability
        best = max(best, expected_tokens / (1 + drafts * draft_cost))
    return best


class Drafter:
    """Rank 0's policy for drafts. The engine calls `propose` before a step, and `observe` after it."""

    def __init__(
        self, speculator: Speculator, capacity: Capacity, costs: Costs, prompt_lookup: Speculator | None = None
    ) -> None:
        """Lookups take no time to draft, and replace `speculator` for a sequence where they gain more.

        They are `prompt_lookup`, and the sequence's own predicted output.
        """
        self.speculator = speculator
        self.uses_speculator = True
        """False once the model has new weights and the speculator does not."""
        self._prompt_lookup = prompt_lookup
        self._predicted_output = PredictedOutputSpeculator()
        self._capacity = capacity
        self._costs = costs
        self.stall = 0.0
        """The seconds that the device idles before a step that cannot be launched ahead."""
        self.needs_tokens = True
        """Whether, at the last decision, drafts paid that can be made only from tokens on the host."""
        self._declined = False
        """Whether drafts were on offer at the last decision, and none paid."""
        self._has_guessed = False
        """Whether lookups have been asked since the last step. They learn from its tokens even without drafts."""
        self._steps = 0
        self._drafting_seconds = 0.0

    def may_propose(self, chunks: list[Chunk], is_ahead: bool) -> bool:
        if is_ahead and not self.speculator.drafts_ahead:
            return False
        return not self._declined or self._review_is_due(chunks)

    def propose(self, chunks: list[Chunk], spare_rows: list[int], futures: Futures) -> Drafting | None:
        """Add drafts to some of the chunks, within the rows that they have to spare.

        If there are `futures` already, the step is being launched ahead.
        """
        is_ahead = bool(futures)
        counts, lookups = self._decide(chunks, spare_rows, has_tokens=not is_ahead)
        indices_of: dict[Speculator, list[int]] = defaultdict(list)
        for index in counts:
            indices_of[lookups.get(index, self.speculator)].append(index)
        modelled = indices_of.pop(self.speculator, [])
        for lookup, indices in indices_of.items():
            _draft(lookup, chunks, counts, indices, futures)
        if not modelled:
            return None

        backlog = sum([self.speculator.backlog(chunks[index].sequence) for index in modelled])
        started = time.perf_counter()
        _draft(self.speculator, chunks, counts, modelled, futures)
        self._drafting_seconds = time.perf_counter() - started
        depths = [len(chunks[index].drafts) for index in modelled]
        if not any(depths):
            return None
        # Ahead of another step, the host's time is hidden.
        return Drafting(max(depths), backlog + sum(depths), 0.0 if is_ahead else self._drafting_seconds)

    def review(self, chunks: list[Chunk]) -> None:
        """Update `needs_tokens` after these chunks, whose next step was launched ahead and so without lookups."""
        if self._review_is_due(chunks):
            spare_rows = [0 if chunk.sequence.finish else chunk.sequence.room - 1 for chunk in chunks]
            self._decide(chunks, spare_rows, has_tokens=True)

    def _review_is_due(self, chunks: list[Chunk]) -> bool:
        return self._steps % max(len(chunks) // SEQUENCES_PER_REVIEW, 1) == 0

    def _decide(
        self, chunks: list[Chunk], spare_rows: list[int], has_tokens: bool
    ) -> tuple[Counter[int], dict[int, Speculator]]:
        """Return each chunk's number of drafts, and the lookups that stand in for the speculator, by its index."""
        rows = sum([len(chunk.token_ids) - len(chunk.drafts) for chunk in chunks])
        offers = self._offers(chunks, spare_rows)
        stall = 0.0 if self.speculator.drafts_ahead else self.stall
        choice = choose_counts(offers, rows, self._costs, stall)
        lookups: dict[int, Speculator] = {}
        if has_tokens:
            self._has_guessed = True
            lookups = self._prefer_lookups(chunks, spare_rows, offers, self._draft_cost(rows, len(chunks)))
            with_lookups = choose_counts(offers, rows, self._costs, self.stall, lookups) if lookups else choice
            if with_lookups.counts and with_lookups.tokens_per_second > choice.tokens_per_second:
                choice = with_lookups
            else:
                lookups = {}
            self.needs_tokens = bool(choice.counts) and (bool(lookups) or not self.speculator.drafts_ahead)
        self._declined = any(offers) and not choice.counts
        return choice.counts, lookups

    def _offers(self, chunks: list[Chunk], spare_rows: list[int]) -> list[list[float]]:
        """Return the speculator's acceptance probabilities for each chunk."""
        backlog_per_token = MAX_BACKLOG_SHARE * self._costs.free_rows / max(len(chunks), 1)
        offers = []
        for chunk, spare in zip(chunks, spare_rows, strict=True):
            sequence, offer = chunk.sequence, []
            may_draft = spare > 0 and self.uses_speculator
            if may_draft and self.speculator.backlog(sequence) <= backlog_per_token * sequence.room:
                offer = self.speculator.acceptance_probabilities(sequence, min(spare, self._capacity.drafts))
            offers.append(offer)
        return offers

    def _prefer_lookups(
        self, chunks: list[Chunk], spare_rows: list[int], offers: list[list[float]], draft_cost: float
    ) -> dict[int, Speculator]:
        """Replace the offers that a lookup beats, and return those lookups by the index of their chunk."""
        lookups = {}
        for index, (chunk, spare) in enumerate(zip(chunks, spare_rows, strict=True)):
            for lookup, most in self._lookups_for(chunk.sequence) if spare else ():
                offer = lookup.acceptance_probabilities(chunk.sequence, min(spare, most))
                if offer and speedup(offer) > speedup(offers[index], 0.0 if index in lookups else draft_cost):
                    offers[index], lookups[index] = offer, lookup
        return lookups

    def _lookups_for(self, sequence: Sequence) -> list[tuple[Speculator, int]]:
        """Return the lookups that may draft for a sequence, each with its most drafts."""
        lookups = []
        if self._prompt_lookup is not None:
            lookups.append((self._prompt_lookup, self._capacity.drafts))
        if sequence.has_prediction:
            lookups.append((self._predicted_output, self._capacity.predicted_drafts))
        return lookups

    def _draft_cost(self, rows: int, sequences: int) -> float:
        """Return the speculator's time for one draft of each sequence, as a fraction of a step of `rows` rows."""
        (draft_seconds,) = self._costs.draft_seconds(np.array([1]), np.array([sequences]))
        (step_seconds,) = self._costs.seconds(np.array([max(rows, 1)]))
        return float(draft_seconds / step_seconds)

    def record_preparation(self, seconds: float) -> None:
        """Update `stall` from the host's time between a step's arrival and its forward pass."""
        preparing = max(seconds - self._drafting_seconds, 0)
        stall = 2 * preparing  # Finishing the previous step takes the host about as long again.
        if self.stall:
            stall = update_estimate(self.stall, stall)
        self.stall = stall

    def record_times(self, decode_rows: int, seconds: float, drafting: Drafting | None) -> None:
        """Learn how long a step took from its launch on. `decode_rows` is 0 if it had any prefill."""
        self._steps += 1
        self._drafting_seconds = 0.0
        if drafting is not None:
            self._costs.record_drafting(drafting.depth, drafting.rows, drafting.host_seconds + drafting.device_seconds)
            seconds -= drafting.device_seconds
        if decode_rows:
            self._costs.record_step(decode_rows, seconds)

    def observe(self, chunks: list[Chunk], accepted: list[list[Sample]], hidden: Tensor) -> None:
        """Learn from a finished step's tokens. `hidden` has its sampled rows."""
        self.speculator.read_states(chunks, accepted, hidden)
        speculators = [each for each in (self.speculator, self._prompt_lookup) if each is not None]
        for chunk, samples in zip(chunks, accepted, strict=True):
            if (chunk.drafts or self._has_guessed) and not chunk.sequence.finish:
                tokens = [sample.id for sample in samples]
                for speculator in speculators:
                    own_drafts = chunk.drafts if chunk.speculator == speculator.name else []
                    speculator.observe(chunk.sequence, own_drafts, tokens)
        self._has_guessed = False


def _draft(
    speculator: Speculator, chunks: list[Chunk], counts: Counter[int], indices: list[int], futures: Futures
) -> None:
    """Add the speculator's drafts to the chunks at `indices`."""
    chosen = [chunks[index] for index in indices]
    drafts = speculator.draft(chosen, [counts[index] for index in indices], futures)
    for chunk, own in zip(chosen, drafts, strict=True):
        chunk.add_drafts(own, speculator.name)
