"""What the first shard of each pipeline stage would hold of a native model."""

from dataclasses import dataclass, replace

from shardline_common.settings import ShardSettings
from shardline_shard.models.decoder import Decoder, caches_outside
from shardline_shard.models.dry_run import dry_run_load
from shardline_shard.models.interface import Model, ModelSpec
from shardline_shard.models.stages import count_parameters, cut_stages, matrices_in


@dataclass(frozen=True)
class Share:
    spec: ModelSpec
    weights: float
    """Its part of the checkpoint's parameters."""
    blocks: range = range(0)
    """Empty if there is only one stage."""


def find_shares(settings: ShardSettings, model: Model) -> list[Share]:
    """`model` is from `dry_run_load`, and its speculator has been loaded. Raises LaunchError if it cannot be cut."""
    if settings.world_size == 1:
        return [Share(model.spec, 1.0)]
    whole = dry_run_load(replace(settings, world_size=1, pipeline_parallel_size=1)).model
    stages = []
    if settings.pipeline_parallel_size > 1:
        stages = cut_stages(whole, settings.pipeline_parallel_size)
    if not (isinstance(model, Decoder) and isinstance(whole, Decoder)):
        return [Share(model.spec, 1 / settings.world_size)]

    # Some matrices are whole on every shard, and a prediction head is whole on the first.
    head = sum(count_parameters(matrices_in(list(vars(derived.model).values()))) for derived in model.derived)
    head_layers = 0
    if head:
        head_layers = head - count_parameters([whole.embed.tokens, whole.head])
        if settings.tensor_parallel_size == 1:  # It then uses the model's own tables.
            head = head_layers
    total = count_parameters(whole.linears) + _count_tables(whole) + head_layers
    outside_blocks = count_parameters(model.linears) - count_parameters(matrices_in(model.blocks))
    only_on_first = _count_tables(model) + head
    if not stages:
        return [Share(model.spec, (count_parameters(model.linears) + only_on_first) / total)]

    shares = []
    for stage in stages:
        held = outside_blocks + count_parameters(matrices_in(model.blocks[stage.blocks.start : stage.blocks.stop]))
        if stage is stages[0]:
            held += only_on_first
        spec = replace(model.spec, absent_caches=caches_outside(model.blocks, stage.blocks))
        shares.append(Share(spec, held / total, stage.blocks))
    return shares


def _count_tables(model: Decoder) -> int:
    """Count the embedding tables and the output head."""
    tables = [matrix for matrix in matrices_in(model.embed) if matrix not in model.linears]
    if model.head.weight is not model.embed.tokens.weight:
        tables.append(model.head)
    return count_parameters(tables)
