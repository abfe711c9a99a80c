"""The kinds of speculator, and the choice among them at launch.

To add a kind, write a module with a `Speculator` and a function that loads it, and give it a row in `SPECULATORS`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shardline_shard.execution.runner import Runner
from shardline_shard.layers.cache import CacheSpec
from shardline_shard.speculation import draft_model, medusa, mtp, ngram, self_draft
from shardline_shard.speculation.costs import Costs
from shardline_shard.speculation.drafter import Drafter
from shardline_shard.speculation.interface import LoadedSpeculator, Target


@dataclass(frozen=True, slots=True)
class SpeculatorKind:
    load: Callable[[Target], LoadedSpeculator | None]
    """Returns None if the flags or the checkpoint do not call for this kind."""
    with_prompt_lookup: bool = False
    """Prompt lookup runs beside it, and drafts in its place for a sequence that is quoting."""
    loads_on_every_rank: bool = False
    """`load` runs collectives. Otherwise only rank 0 calls it."""
    reads_every_row: bool = False
    """It sets `Runner.reader`, so every rank must compute the final hidden states of all rows, sampled or not."""


SPECULATORS = (
    SpeculatorKind(draft_model.load),
    SpeculatorKind(medusa.load, loads_on_every_rank=True),
    SpeculatorKind(mtp.load, with_prompt_lookup=True, reads_every_row=True),
    SpeculatorKind(self_draft.load, with_prompt_lookup=True),
    SpeculatorKind(ngram.load),
)
"""The first kind that loads is used. The last always does."""


@dataclass(frozen=True, slots=True)
class Speculation:
    """The kind that was chosen, as one rank knows it."""

    kind: SpeculatorKind
    loaded: LoadedSpeculator | None
    """None on every rank but 0."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """The layers that it adds to this rank's KV cache."""
        if self.loaded is None:
            return ()
        return self.loaded.caches

    def attach(self, runner: Runner, costs: Costs) -> Drafter | None:
        """Prepare the target's runner for this kind. On rank 0, also build the drafter."""
        if self.loaded is None:
            if self.kind.reads_every_row:
                runner.reader = lambda *_: None
            return None
        prompt_lookup = ngram.NgramSpeculator() if self.kind.with_prompt_lookup else None
        return Drafter(self.loaded.build(runner), runner.capacity, costs, prompt_lookup)


def choose_speculation(target: Target) -> Speculation:
    """Load the first kind that applies. Every rank calls this, and follows rank 0's choice."""
    for kind in SPECULATORS:
        loaded = None
        if target.group.is_leader:
            loaded = kind.load(target)
        elif kind.loads_on_every_rank:
            kind.load(target)
        verdicts = target.group.world.gather_text("loaded" if loaded else "")
        if verdicts[0]:
            return Speculation(kind, loaded)
    raise AssertionError("the last kind of speculator must always load")
