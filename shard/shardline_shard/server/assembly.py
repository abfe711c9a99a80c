"""Builds an engine from a model: chooses the speculator, plans the cache, and wires the parts together."""

import logging
from typing import Self

from shardline_common.settings import ShardSettings
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.cache import Cache
from shardline_shard.execution.runner import Runner
from shardline_shard.models.families.llama import Llama
from shardline_shard.models.interface import Model
from shardline_shard.models.registry import load_with_family
from shardline_shard.offload.offloader import Offloader
from shardline_shard.offload.store import open_store
from shardline_shard.ops.interface import Ops
from shardline_shard.ops.traits import Traits, traits_of
from shardline_shard.parallel import Group
from shardline_shard.sampling.sampler import Sampler
from shardline_shard.server.cache_plan import MIN_STATES, CachePlan, can_verify_drafts, step_capacity
from shardline_shard.speculation.costs import Costs
from shardline_shard.speculation.drafter import Drafter
from shardline_shard.speculation.interface import NoSpeculator, Target
from shardline_shard.speculation.table import Speculation, choose_speculation

logger = logging.getLogger(__name__)


class Assembly:
    """The parts of an engine that do not depend on the size of the cache. Every rank has one."""

    def __init__(
        self, settings: ShardSettings, model: Model, ops: Ops, group: Group, family: Llama | None = None
    ) -> None:
        """Without the model's `family`, nothing can draft with weights from the model's own checkpoint."""
        self.settings, self.model, self.ops, self.group = settings, model, ops, group
        self.traits = traits_of(ops)
        self._speculation, self.plan = plan_engine(Target(settings, model, ops, group, family), self.traits)
        self.block_store = open_store(settings, model.spec, self.traits)

    @classmethod
    def load(cls, settings: ShardSettings, ops: Ops, group: Group) -> Self:
        """Load the model in `settings.model_path`, and its speculator."""
        model, family = load_with_family(settings, ops, group)
        return cls(settings, model, ops, group, family)

    def engine(self, blocks: int, costs: Costs | None = None, states: int = MIN_STATES) -> Engine:
        return self.engine_with_pools(self.plan.pool_sizes(blocks, states), costs)

    def engine_with_pools(self, pool_sizes: list[int], costs: Costs | None = None) -> Engine:
        plan = self.plan
        cache = Cache(plan.pools, pool_sizes, self.ops, plan.dtype)
        runner = Runner(self.model, self.ops, plan.capacity, cache)
        sampler = None
        if self.group.is_leader:
            sampler = Sampler(self.ops, self.model.spec.vocab_size, self.settings.tokenizer_path)
        costs = costs or Costs(self.traits.free_rows)
        drafter = None
        if self._speculation is not None:
            drafter = self._speculation.attach(runner, costs)
        elif self.group.is_leader and plan.capacity.predicted_drafts:
            drafter = Drafter(NoSpeculator(), plan.capacity, costs)
        engine = Engine(runner, self.group, sampler, drafter)
        if self.block_store is not None:
            engine.offloader = Offloader(cache, self.ops, self.group, self.block_store)
        return engine


def plan_engine(target: Target, traits: Traits) -> tuple[Speculation | None, CachePlan]:
    """Load the speculator, unless speculation is off, and plan a cache for its layers and the model's."""
    settings, spec = target.settings, target.model.spec
    asked_for_drafts = settings.speculate or settings.draft_model_path or settings.medusa_path
    if asked_for_drafts and not can_verify_drafts(spec):
        logger.warning("Speculation is off: this model cannot verify drafts")
    if step_capacity(settings, spec, traits).drafts == 0:
        return None, CachePlan(settings, spec, (), target.ops, traits)
    speculation = choose_speculation(target)
    return speculation, CachePlan(settings, spec, speculation.caches, target.ops, traits)
