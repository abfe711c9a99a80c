"""A launch on a simulated node: behind the harness's stand-in for the router, or behind the real router."""

from pathlib import Path

from shardline_common.identity import CheckpointIdentity
from shardline_common.settings import ShardSettings
from shardline_shard.server import rank as rank_life
from tests.harness import PATIENT, FreeRows, Shards
from tests.training import rig

SMALL_STEPS = {
    "max_batch_size": 4,
    "max_batch_prefill_tokens": 16,
    "max_total_tokens": 256,
    "max_batch_total_tokens": 1024,
    "cuda_graphs": [1, 4],
}
"""Flags that keep the warm-up of a tiny model short."""


def load_ranks(node, flags, ranks=None):
    """Start a rank on each card as `shardline serve --device cuda` does, up to the end of its warm-up.

    With more `ranks` than cards, the others are absent.
    """
    node.end_processes()

    def load(rank):
        place = {"rank": rank, "world_size": ranks or len(node.cards)}
        place |= {"local_rank": rank, "local_world_size": len(node.cards)}
        settings = ShardSettings(**{"threads": 1} | flags, **place, device="cuda")
        return rank_life.load(settings, CheckpointIdentity(settings.model_path))

    return node.on_every_card(load)


class CardShards(Shards):
    """Unlike `Shards`, it starts as a server does, and has a server's defaults, such as speculation."""

    def __init__(self, node, model_path, **flags):
        paths = {"model_path": str(model_path), "tokenizer_path": str(Path(model_path, "tokenizer.json"))}
        self.node = node
        self.residents = load_ranks(node, paths | SMALL_STEPS | flags)
        self.engines = [resident.engine for resident in self.residents]
        self.adapters = [resident.adapters for resident in self.residents]
        self.settings, self.info = self.residents[0].settings, self.residents[0].info
        leader = self.engines[0]
        leader.sampler.workers.budget = PATIENT
        if leader.drafter is not None:
            leader.drafter._costs = FreeRows()

    def on_every_rank(self, function, items):
        return self.node.on_every_card(lambda rank: function(items[rank]))


def serve_on(node, model_path, scratch, ranks=None, **flags):
    """The real router over gRPC, with the server's defaults. It starts the ranks again if they are lost."""
    defaults = ShardSettings(model_path="", tokenizer_path="")
    flags = {name: getattr(defaults, name) for name in rig.FLAGS} | flags
    return rig.serve(model_path, scratch, load=lambda flags, *_: load_ranks(node, flags, ranks), **flags)
