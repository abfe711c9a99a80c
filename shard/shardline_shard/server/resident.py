"""What a rank holds in memory: first the weights, and then an engine, whose cache takes the memory that they leave."""

import gc
import logging
from dataclasses import replace
from pathlib import Path

from shardline_common.identity import CheckpointIdentity
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import return_freed_memory
from shardline_common.settings import ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.execution.lora import Adapters
from shardline_shard.models.reload import Reload, prepare_reload
from shardline_shard.ops.device import release_unused_memory
from shardline_shard.ops.interface import Ops
from shardline_shard.parallel import Group
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.fingerprint import rank_fingerprint
from shardline_shard.server.memory import start_engine
from shardline_shard.server.service import describe

logger = logging.getLogger(__name__)


class ResidentModel:
    """Every rank makes the same calls in the same order, and none while a step runs."""

    def __init__(self, settings: ShardSettings, identity: CheckpointIdentity, ops: Ops, group: Group) -> None:
        self.settings, self.ops, self.group = settings, ops, group
        self.identity = identity
        """Of the checkpoint that the weights are from: the one of the launch, until an update is committed."""
        self.info = pb.InfoResponse()
        self.assembly: Assembly | None = None
        self.adapters: Adapters | None = None
        self.engine: Engine | None = None
        self._speculator_is_stale = False

    @property
    def cache_tokens(self) -> int:
        assert self.assembly is not None
        return self.info.pool_blocks[0] * self.info.block_size // self.assembly.plan.pool_sizes(1, 0)[0]

    def load_weights(self) -> None:
        if self.assembly is not None:
            return
        try:
            self.identity.check_unchanged()
        except LaunchError:  # A trainer has saved over the files of the launch. The router sees the new fingerprint.
            self.identity = CheckpointIdentity(self.identity.directory)
        self.assembly = Assembly.load(self._settings_for(self.identity.directory), self.ops, self.group)
        self.assembly.model.identity = self.identity  # Its files are hashed already, or are being hashed.
        self._speculator_is_stale = False
        if self.settings.max_loaded_adapters:
            self.adapters = Adapters(self.assembly.model, self.ops, self.settings)
        self.info.fingerprint = rank_fingerprint(self.assembly.model, self.ops, self.settings)
        return_freed_memory()

    def start_engine(self) -> Engine:
        if self.engine is None:
            assert self.assembly is not None
            logger.info("Warming up model")
            self.engine = start_engine(self.assembly, self.adapters)
            self._update_drafter()
            info = describe(self.engine, self.settings.max_loaded_adapters)
            info.fingerprint = self.info.fingerprint
            info.addresses.extend(self.info.addresses)
            self.info.CopyFrom(info)
        return self.engine

    def unload(self) -> None:
        """Give back the memory of the weights, the adapters, the cache and the captured graphs."""
        self.assembly = self.adapters = self.engine = None
        gc.unfreeze()  # `calm_collector` has exempted the model from collection.
        gc.collect()
        release_unused_memory()
        return_freed_memory()

    def prepare(self, directory: Path) -> Reload:
        """Check a checkpoint against the model, or raise `LaunchError`. Nothing is written."""
        assert self.assembly is not None
        reload = prepare_reload(self.assembly.model, self.ops, self.group, self._settings_for(directory))
        if self.settings.local_rank == 0:
            reload.identity.start_hashing()
        return reload

    def commit(self, reload: Reload) -> None:
        captures_are_valid = reload.apply()
        if not captures_are_valid and self.engine is not None:
            self.engine.runner.drop_captures()
            if self.engine.drafter is not None:
                self.engine.drafter.speculator.drop_captures()
        self._speculator_is_stale = reload.leaves_speculator_stale
        self._update_drafter()
        self.identity = reload.identity
        self.info.fingerprint = rank_fingerprint(reload.model, self.ops, self.settings)
        return_freed_memory()

    def _update_drafter(self) -> None:
        if self.engine is not None and self.engine.drafter is not None:
            self.engine.drafter.uses_speculator = not self._speculator_is_stale

    def _settings_for(self, directory: Path) -> ShardSettings:
        return replace(self.settings, model_path=str(directory))
