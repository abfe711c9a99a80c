"""One model's shards on this node, which start, fail and stop together."""

import logging
import time
from pathlib import Path

from shardline_common.settings import Options, Prepared
from shardline_launcher.config import plan
from shardline_launcher.processes.children import Children, describe_exit
from shardline_launcher.processes.events import Answer, Exited, Failed, Outcome, Ready

logger = logging.getLogger(__name__)


class ShardGroup:
    """It is stopped, loading, ready or failed. Only `stop` clears a failure: the router decides what follows one."""

    def __init__(self, options: Options, prepared: Prepared, directory: Path, children: Children) -> None:
        self.options = options
        self.prepared = prepared
        self.directory = directory
        self.commands: list[plan.Command] = []
        """Those of the current start, or none while the group is stopped."""
        self.failure: str | None = None
        self._children = children
        self._loading: set[plan.Command] = set()
        self._waiting: list[Answer] = []
        self._started = 0.0
        self._load_seconds = 0.0

    @property
    def loading(self) -> bool:
        return bool(self._loading)

    def start(self, rendezvous: str) -> None:
        """Start the shards, in place of any earlier ones."""
        self.stop()
        logger.info("Loading %s", self.options.model_id, extra={"shards": self.options.num_shard})
        self._started = time.monotonic()
        self.commands = plan.shard_commands(self.options, self.prepared, self.directory, rendezvous)
        self._loading = set(self.commands)
        for command in self.commands:
            self._children.start(command)

    def stop(self) -> None:
        """Return once the shards have exited, and so have given back their memory."""
        self.fail("The shards were stopped.")
        self.commands = []
        self.failure = None

    def fail(self, cause: str) -> None:
        """End all the shards, since those that are left may be waiting in a collective for the one that failed."""
        self.failure = self.failure or cause
        self._children.stop(self.commands)
        self._loading.clear()
        self._answer_waiting()

    def when_loaded(self, answer: Answer) -> None:
        """Call `answer` once every shard is ready, or they have failed."""
        self._waiting.append(answer)
        if not self.loading:
            self._answer_waiting()

    def handle(self, event: Ready | Failed | Exited) -> None:
        """Take in an event of one of `commands`."""
        match event:
            case Ready(command):
                self._load_seconds = time.monotonic() - self._started
                logger.info("Shard ready in %.1fs", self._load_seconds, extra={"child": command.name})
                self._loading.discard(command)
                if not self.loading:
                    self._answer_waiting()
            case Failed(message):
                self.fail(message)
            # A shard that is ready exits with 0 only when the router has told it to.
            case Exited(command, status) if status != 0 or command in self._loading:
                self.fail(describe_exit(event))

    def _answer_waiting(self) -> None:
        while self._waiting:
            answer = self._waiting.pop()
            answer(Outcome(self.failure, self._load_seconds))
