"""How many drafts each sequence gets: as many as raise the whole step's tokens per second, which may be none."""

import time
from collections import Counter, defaultdict
from collections.abc import Container
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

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


def choose_counts(
    probabilities: list[list[float]], rows: int, costs: Costs, stall: float = 0.0, free: Container[int] = ()
) -> Counter[int]:
    """Return the number of drafts for each sequence, by its index, that gives the most expected tokens per second.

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
        return Counter()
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
    return Counter(indices[: throughput.argmax()])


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
        """The seconds that the device idles before a step with drafts, which cannot be launched ahead."""
        self.wanted = True
        """Whether drafts paid at the last decision."""
        self._declined = False
        """Whether drafts were on offer at the last decision, and none paid."""
        self._lookups: WeakKeyDictionary[Sequence, Speculator] = WeakKeyDictionary()
        """The sequences that were given to a lookup at their last decision."""
        self._review_credit = 0
        self._drafting_seconds = 0.0

    def propose(self, chunks: list[Chunk], spare_rows: list[int]) -> list[tuple[Chunk, list[int]]]:
        """Return drafts for some of the chunks, within the rows that their grants have to spare."""
        if self._declined and not self._review_is_due(chunks):
            return []
        counts = self._decide(chunks, spare_rows)
        indices_of: dict[Speculator, list[int]] = defaultdict(list)
        for index in counts:
            indices_of[self._lookups.get(chunks[index].sequence, self.speculator)].append(index)
        modelled = indices_of.pop(self.speculator, [])

        proposals = []
        if modelled:
            backlog = sum([self.speculator.backlog(chunks[index].sequence) for index in modelled])
            started = time.perf_counter()
            proposals = _draft(self.speculator, chunks, counts, modelled)
            self._drafting_seconds = time.perf_counter() - started
            depths = [len(drafts) for _, drafts in proposals]
            if any(depths):
                self._costs.record_drafting(max(depths), backlog + sum(depths), self._drafting_seconds)
        for lookup, indices in indices_of.items():
            proposals += _draft(lookup, chunks, counts, indices)
        return proposals

    def review(self, chunks: list[Chunk]) -> None:
        """Update `wanted` after these chunks, whose next step was launched ahead and so without drafts."""
        if self._review_is_due(chunks):
            spare_rows = [0 if chunk.sequence.finish else MAX_STEP_DRAFTS for chunk in chunks]
            self._decide(chunks, spare_rows)

    def _review_is_due(self, chunks: list[Chunk]) -> bool:
        self._review_credit += SEQUENCES_PER_REVIEW
        if self._review_credit < len(chunks):
            return False
        self._review_credit = 0
        return True

    def _decide(self, chunks: list[Chunk], spare_rows: list[int]) -> Counter[int]:
        """Pick each chunk's speculator, and return its number of drafts by its index."""
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        backlog_per_token = MAX_BACKLOG_SHARE * self._costs.free_rows / max(len(chunks), 1)
        draft_cost = self._draft_cost(rows, len(chunks))

        offers: list[list[float]] = []  # each chunk's acceptance probabilities
        lookup_indices = set()
        for chunk, spare in zip(chunks, spare_rows, strict=True):
            sequence = chunk.sequence
            self._lookups.pop(sequence, None)
            tokens_left = sequence.room
            # The sample after the last draft is emitted too, so the last token allowed needs no draft.
            room = min(spare, tokens_left - 1)
            if room <= 0:
                offers.append([])
                continue

            offer = []
            limit = min(room, self._capacity.drafts)
            if self.uses_speculator and self.speculator.backlog(sequence) <= backlog_per_token * tokens_left:
                offer = self.speculator.acceptance_probabilities(sequence, limit)
            offer_cost = draft_cost
            for lookup, most in self._lookups_for(sequence):
                lookup_offer = lookup.acceptance_probabilities(sequence, min(room, most))
                if lookup_offer and speedup(lookup_offer) > speedup(offer, offer_cost):
                    offer, offer_cost = lookup_offer, 0.0
                    lookup_indices.add(len(offers))
                    self._lookups[sequence] = lookup
            offers.append(offer)

        counts = choose_counts(offers, rows, self._costs, self.stall, free=lookup_indices)
        self.wanted = bool(counts)
        self._declined = any(offers) and not counts
        return counts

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

    def observe(
        self, chunks: list[Chunk], accepted: list[list[Sample]], hidden: Tensor, decode_rows: int, seconds: float
    ) -> None:
        """Learn from a finished step. `hidden` has its sampled rows, and `decode_rows` is 0 if it had any prefill."""
        if decode_rows:
            self._costs.record_step(decode_rows, seconds)
        self._drafting_seconds = 0.0
        speculators = [each for each in (self.speculator, self._prompt_lookup) if each is not None]
        first_row = 0
        for chunk, samples in zip(chunks, accepted, strict=True):
            sequence = chunk.sequence
            if not sequence.finish:
                tokens = [sample.id for sample in samples]
                last_row = first_row + len(samples) - 1
                source = self._lookups.get(sequence, self.speculator) if chunk.drafts else None
                for speculator in speculators:
                    own_drafts = chunk.drafts if speculator is source else []
                    speculator.observe(sequence, own_drafts, tokens, hidden, last_row)
            first_row += chunk.samples


def _draft(
    speculator: Speculator, chunks: list[Chunk], counts: Counter[int], indices: list[int]
) -> list[tuple[Chunk, list[int]]]:
    """Return the chunks at `indices`, each with the speculator's drafts."""
    chosen = [chunks[index] for index in indices]
    drafts = speculator.draft([chunk.sequence for chunk in chosen], [counts[index] for index in indices])
    return list(zip(chosen, drafts, strict=True))
