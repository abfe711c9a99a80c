"""How many drafts each sequence gets: as many as raise the tokens per second of the whole step, perhaps none."""

import time
from collections import Counter
from collections.abc import Container
from itertools import accumulate

import numpy as np
from torch import Tensor

from shardline_shard.execution.generation import Sample
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.speculation.costs import Costs, follow
from shardline_shard.speculation.interface import Speculator

# Bounds the logits of a step, whatever the number of sequences.
MAX_STEP_DRAFTS = 256
# Chances and costs are estimates, so a gain smaller than this is not worth the risk.
MARGIN = 1.03
# While no drafts are made, their worth is checked for this many sequences a step, on average.
SEQUENCES_PER_REVIEW = 8
# Drafts use the rows that a step has for free, and its sequences share those. For each token that a sequence has left,
# a backlog may take this part of its share.
BACKLOG_SHARE = 1 / 3


def choose_counts(
    chances: list[list[float]], rows: int, costs: Costs, stall: float = 0.0, free: Container[int] = ()
) -> Counter[int]:
    """Return the drafts for each list of `chances`, in a step that has `rows` rows without them.

    A certain row is worth 1 and a draft its chance. Chances fall along a run, so taking the best first takes a
    leading part of each. `stall` is the seconds that having any drafts at all adds to the step. The runs that
    `free` lists take no time to draft.
    """
    ranked = sorted(
        (-chance, depth, owner) for owner, run in enumerate(chances) for depth, chance in enumerate(run, start=1)
    )[:MAX_STEP_DRAFTS]
    if not ranked:
        return Counter()
    negated, depths, owners = zip(*ranked, strict=True)
    depths = tuple(0 if owner in free else depth for depth, owner in zip(depths, owners, strict=True))
    worth = rows - np.cumsum((0, *negated))
    seconds = costs.seconds(rows + np.arange(len(worth))) + costs.draft_seconds * np.maximum.accumulate((0, *depths))
    seconds[1:] += stall
    rates = worth / seconds
    rates[0] *= MARGIN
    return Counter(owners[: rates.argmax()])


def speedup(chances: list[float], price: float = 0.0) -> float:
    """The most that a leading part of a run can gain, if making a draft takes `price` times as long as a step."""
    tokens = accumulate(chances, initial=1.0)
    return max(expected / (1 + drafts * price) for drafts, expected in enumerate(tokens))


class Drafter:
    def __init__(self, speculator: Speculator, max_drafts: int, costs: Costs, copier: Speculator | None = None) -> None:
        """A `copier` drafts at no cost, and takes the speculator's place for a sequence whenever it promises more."""
        self.speculator, self._copier = speculator, copier
        self._copying: set[Sequence] = set()
        """Those for which the copier promised more, when drafts were last weighed."""
        self._max_drafts, self._costs = max_drafts, costs
        self._unreviewed = 0
        self._drafting_seconds = 0.0
        self.stall = 0.0
        """The seconds for which the device would wait for a step with drafts, and not for one without."""
        self.wanted = True
        """Whether drafts paid the last time that this was worked out."""
        self._declined = False
        """Whether there were some then, and none paid."""

    def _counts(self, chunks: list[Chunk], spare_rows: list[int]) -> Counter[int]:
        chances, backlog_per_token = [], BACKLOG_SHARE * self._costs.free_rows / max(len(chunks), 1)
        rows = sum([len(chunk.token_ids) for chunk in chunks])
        price = self._costs.draft_seconds / self._costs.seconds(np.array([max(rows, 1)]))[0] if self._copier else 0.0
        self._copying.clear()
        for chunk, spare in zip(chunks, spare_rows, strict=True):
            sequence = chunk.sequence
            # The sample after the last draft is emitted too, so the last token allowed needs no draft.
            limit = min(spare, self._max_drafts, sequence.room - 1)
            worthwhile = limit > 0 and self.speculator.backlog(sequence) <= backlog_per_token * sequence.room
            chances.append(self.speculator.chances(sequence, limit) if worthwhile else [])
            if self._copier is not None and limit > 0:
                copied = self._copier.chances(sequence, limit)
                if speedup(copied) > speedup(chances[-1], price):
                    chances[-1] = copied
                    self._copying.add(sequence)
        free = {owner for owner, chunk in enumerate(chunks) if chunk.sequence in self._copying}
        counts = choose_counts(chances, rows, self._costs, self.stall, free)
        self.wanted, self._declined = bool(counts), any(chances) and not counts
        return counts

    def review(self, chunks: list[Chunk]) -> None:
        """Work out whether drafts would have paid after these chunks, whose next step was launched without any."""
        if self._review_is_due(chunks):
            self._counts(chunks, [0 if chunk.sequence.finish else self._max_drafts for chunk in chunks])

    def _review_is_due(self, chunks: list[Chunk]) -> bool:
        self._unreviewed += SEQUENCES_PER_REVIEW
        if self._unreviewed < len(chunks):
            return False
        self._unreviewed = 0
        return True

    def propose(self, chunks: list[Chunk], spare_rows: list[int]) -> list[tuple[Chunk, list[int]]]:
        """Return drafts for some of the chunks, within the rows that their grants have to spare."""
        if self._declined and not self._review_is_due(chunks):
            return []
        counts = self._counts(chunks, spare_rows)
        proposed: dict[int, list[int]] = {}

        def draft(speculator: Speculator, owners: list[int]) -> None:
            drafts = speculator.draft([chunks[owner].sequence for owner in owners], [counts[owner] for owner in owners])
            proposed.update(zip(owners, drafts, strict=True))

        if owners := [owner for owner in counts if chunks[owner].sequence not in self._copying]:
            started = time.perf_counter()
            draft(self.speculator, owners)
            self._drafting_seconds = time.perf_counter() - started
            if depth := max(map(len, proposed.values())):
                self._costs.record_drafting(depth, self._drafting_seconds)
        if self._copier is not None:
            draft(self._copier, [owner for owner in counts if chunks[owner].sequence in self._copying])
        return [(chunks[owner], drafts) for owner, drafts in proposed.items()]

    def record_preparation(self, seconds: float) -> None:
        """Learn the stall from the host's time between a request and its forward pass, of which drafting is no part."""
        # Finishing a step takes the host about as long as preparing one.
        stall = 2 * max(seconds - self._drafting_seconds, 0)
        self.stall = follow(self.stall, stall) if self.stall else stall

    def observe(
        self, chunks: list[Chunk], accepted: list[list[Sample]], hidden: Tensor, decode_rows: int, seconds: float
    ) -> None:
        """Learn from a step whose sampled rows had the states `hidden`. Only steps without prompt rows are timed."""
        if decode_rows:
            self._costs.record_step(decode_rows, seconds)
        self._drafting_seconds = 0.0
        first = 0
        for chunk, samples in zip(chunks, accepted, strict=True):
            if not chunk.sequence.finish:
                tokens, row = [sample.id for sample in samples], first + len(samples) - 1
                own, copied = ([], chunk.drafts) if chunk.sequence in self._copying else (chunk.drafts, [])
                self.speculator.observe(chunk.sequence, own, tokens, hidden, row)
                if self._copier is not None:
                    self._copier.observe(chunk.sequence, copied, tokens, hidden, row)
            first += chunk.samples
