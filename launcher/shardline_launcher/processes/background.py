"""A node that runs on a thread, for a caller with work of its own: `shardline batch` and `shardline.LLM`."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from shardline_common.process.errors import LaunchError
from shardline_common.process.logs import STANDARD_ERROR
from shardline_common.settings import Options, RouterSettings
from shardline_launcher.config.host import gpus_for
from shardline_launcher.config.options import settle
from shardline_launcher.config.plan import Front
from shardline_launcher.processes.supervisor import supervising


class BackgroundNode:
    """It touches no signal, and its children log to standard error: standard output is the caller's."""

    def __init__(self, options: Options, environment: Mapping[str, str], front: Front) -> None:
        if options.models:
            raise LaunchError("Offline work runs one model. Name it with --model-id, and drop --models.")
        gpus = gpus_for(options, environment)
        options = settle(options, environment, gpus)
        if options.node_rank > 0:
            raise LaunchError("Offline work runs on node 0. Start the other nodes with `shardline serve`.")
        self.ready: Future[RouterSettings] = Future()
        """Gives the router's settings once it can connect, or raises LaunchError."""
        self.ready.set_running_or_notify_cancel()  # A waiter that gives up cannot cancel it for the thread.
        self.failure: BaseException | None = None
        self._cleanup = ExitStack()
        self._supervisor = self._cleanup.enter_context(supervising([options], environment, gpus, STANDARD_ERROR))
        # The children live as long as the thread that starts them, so it is one of ours and not the caller's.
        self._thread = threading.Thread(target=self._run, args=(front,), name="shardline-node", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the children and wait for them."""
        self._supervisor.stop()
        self._thread.join()
        self._cleanup.close()

    def _run(self, front: Front) -> None:
        try:
            self._supervisor.serve(self.ready.set_result, front)
        except BaseException as error:
            self.failure = error
        if not self.ready.done():
            self.ready.set_exception(self.failure or LaunchError("Stopped before the model was loaded."))
