"""`python -m shardline_shard`, as the launcher starts it."""

import logging
import os
import signal

from shardline_common.identity import CheckpointIdentity
from shardline_common.process import lifeline, logs
from shardline_common.process.errors import LaunchError
from shardline_common.process.memory import share_one_heap
from shardline_common.settings import ShardSettings

logger = logging.getLogger("shardline_shard")


def main() -> None:
    share_one_heap()
    settings = ShardSettings.from_environment()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher decides when a rank stops
    lifeline.exit_with_launcher()
    model = f"{settings.model_names[0]}/" if settings.models else ""
    logs.configure(settings, f"{model}shard-{settings.rank}")
    status = 1
    with lifeline.reporting_failure():
        identity = CheckpointIdentity(settings.model_path)
        if settings.local_rank == 0:
            identity.start_hashing()
        # Importing torch takes seconds, during which the weights are hashed and the launcher may already be gone.
        from shardline_shard.server.rank import serve
        from shardline_shard.server.service import RouterLost

        try:
            serve(settings, identity)
            status = 0
        except RouterLost:
            logger.error("Lost the connection to the router")
        except LaunchError:
            identity.stop_hashing()
            raise
        except Exception:
            logger.exception("The shard failed")
    logging.shutdown()
    os._exit(status)  # an orderly exit could wait in a collective for a rank that is gone


main()
