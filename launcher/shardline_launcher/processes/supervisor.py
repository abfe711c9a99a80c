"""The life of one node: download, meet the other nodes, load, serve, drain.

The launcher never restarts a shard by itself. The router, which knows the requests, asks for that over `Control`.
"""

import json
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path
from queue import Empty

from shardline_common.process.errors import LaunchError
from shardline_common.process.inherited import stop_signals
from shardline_common.process.logs import STANDARD_OUTPUT
from shardline_common.settings import Options, Prepared, RouterSettings
from shardline_launcher.config import host, plan
from shardline_launcher.config.memory_plan import Demand, plan_memory
from shardline_launcher.config.options import SECRET_VARIABLE
from shardline_launcher.processes.children import EXIT_GRACE_SECONDS, Children, describe_exit
from shardline_launcher.processes.control import Control
from shardline_launcher.processes.events import (
    Asked,
    Event,
    Events,
    Exited,
    Failed,
    Outcome,
    Ready,
    Received,
    Signalled,
)
from shardline_launcher.processes.nodes import Nodes
from shardline_launcher.processes.shard_group import ShardGroup
from shardline_proto.nodes_pb2 import Note, ShardsFailed, Terms

logger = logging.getLogger(__name__)

_WAITING_NOTICE_INTERVAL = 10.0


class _Stopped(Exception):
    """The server ends as it was asked to."""


@contextmanager
def supervising(
    models: Sequence[Options], environment: Mapping[str, str], gpus: int, log_descriptor: int = STANDARD_OUTPUT
) -> Iterator["Supervisor"]:
    """A supervisor for each model's settled options, with a runtime directory that lasts as long as the block."""
    options = models[0]
    with host.runtime_directory(options.shard_uds_path) as directory:
        inherited = host.scratch_places(directory) | plan.child_environment(options, environment)
        if gpus and not all(model.disable_custom_kernels for model in models):
            inherited["TRITON_CACHE_DIR"] = str(host.triton_cache(inherited, directory))
        yield Supervisor(models, inherited, directory, gpus, log_descriptor)


class Supervisor:
    """`download` and `serve` return after a clean stop, and raise LaunchError otherwise."""

    def __init__(
        self, models: Sequence[Options], environment: dict[str, str], directory: Path, gpus: int, log_descriptor: int
    ) -> None:
        self._models = models
        self._options = models[0]
        """For the flags that apply to the whole server."""
        self._directory = directory
        self._gpus = gpus
        self._events = Events()
        self._children = Children(environment, self._events, log_descriptor)
        self._nodes = Nodes(self._options, environment.get(SECRET_VARIABLE, ""), self._events)
        self._groups: dict[str, ShardGroup] = {}
        """By the name of their model. Several nodes serve only one."""
        self._starts = count()
        self._router: plan.Command | None = None
        self._ready: set[plan.Command] = set()
        """The children that have reported ready and have not exited."""
        self._download: plan.Command | None = None
        self._terms: dict[int, Mapping[str, str]] = {}
        self._rendezvous_port = 0
        """Where the shards of several nodes last met."""
        self._signalled = False
        self._leaving_node: int | None = None
        self._drain_deadline: float | None = None

    def handle_signals(self) -> None:
        """Stop on the usual signals. Only a command does this, on its main thread; a library leaves them alone."""
        numbers = stop_signals()
        if os.getpid() == 1:
            numbers.append(signal.SIGCHLD)
        for number in numbers:
            signal.signal(number, lambda number, _: self._events.put(Signalled(number)))

    def stop(self) -> None:
        """Act as on SIGTERM. Any thread may call this."""
        self._events.put(Signalled(signal.SIGTERM))

    def download(self) -> list[Prepared]:
        try:
            return [self._prepare(index, "download") for index in range(len(self._models))]
        except _Stopped:
            raise LaunchError("The download was interrupted.") from None
        finally:
            self._children.stop()

    def serve(self, on_ready: Callable[[RouterSettings], None], front: plan.Front = "port") -> None:
        """Call `on_ready` on node 0 once all children are ready."""
        try:
            self._nodes.connect()
            self._make_groups()
            if self._options.node_rank == 0:
                self._lead(on_ready, front)
            else:
                self._follow()
        except _Stopped:
            self._nodes.send(Note(stopped=True))
        except LaunchError as error:
            self._nodes.send(Note(error=f"Node {self._options.node_rank} failed: {error}"))
            raise
        finally:
            self._children.stop()
            self._nodes.close()
        if self._leaving_node is not None and not self._signalled:
            raise LaunchError(f"Node {self._leaving_node} was stopped, and the group cannot serve without it.")

    def _directory_of(self, index: int) -> Path:
        return self._directory / str(index) if self._options.models else self._directory

    def _prepare(self, index: int, purpose: plan.Purpose) -> Prepared:
        options, directory = self._models[index], self._directory_of(index)
        directory.mkdir(exist_ok=True)
        # The machine that downloads need not be the one that serves.
        on_cpu = host.runs_on_cpu(options, self._gpus) and purpose == "serve"
        self._download = plan.prepare_command(options, directory, on_cpu, purpose)
        self._children.start(self._download)
        try:
            self._wait(lambda: self._download is None)
        finally:
            self._download = None
        return Prepared(**json.loads((directory / plan.PREPARED_FILE).read_text()))

    def _make_groups(self) -> None:
        """Fetch each model's files, and share out the memory. A model of a set fails alone."""
        for index, options in enumerate(self._models):
            name = options.model_names[0]
            try:
                prepared = self._prepare(index, "serve")
            except LaunchError as error:
                if not options.models:
                    raise
                logger.error("The model %s is unavailable: %s", name, error)
                prepared = Prepared(model_path="", tokenizer_path="", download_failure=str(error))
            self._groups[name] = ShardGroup(options, prepared, self._directory_of(index), self._children)
        if self._options.models:
            groups = [group for group in self._groups.values() if not group.prepared.download_failure]
            demands = [Demand.of(group.options, group.prepared, self._gpus) for group in groups]
            for group, planned in zip(groups, plan_memory(demands), strict=True):
                group.options = planned

    def _lead(self, on_ready: Callable[[RouterSettings], None], front: plan.Front) -> None:
        options, groups = self._options, list(self._groups.values())
        # Wait until every node has its files, so that no download counts against torch's time limit.
        self._wait(lambda: len(self._terms) == options.nnodes - 1, f"all {options.nnodes} nodes to join")
        _check_agreement(plan.group_terms(options, groups[0].prepared), self._terms)
        each_model = [plan.router_settings(group.options, group.prepared, group.directory, front) for group in groups]
        settings = each_model[0]
        if settings.model_set_file:
            Path(settings.model_set_file).write_text(json.dumps([asdict(model) for model in each_model]))
        # It closes before the children are stopped, so the router ends its streams and waits for no restart.
        with closing(Control(self._directory / plan.CONTROL_SOCKET, self._events)):
            for group in groups:  # The router would ask for these, but only once it has started.
                if not group.options.loads_on_demand and not group.prepared.download_failure:
                    self._start_shards(group)
            if front == "caller":
                self._wait(lambda: not groups[0].loading, "the model to load")
            else:
                self._router = plan.router_command(settings)
                self._children.start(self._router)
                self._wait(lambda: self._router in self._ready, "the model to load")
            on_ready(settings)
            self._wait(lambda: False)

    def _follow(self) -> None:
        """Run this node's shards whenever node 0 says so."""
        options = self._options
        (group,) = self._groups.values()
        self._nodes.send(Note(terms=Terms(values=plan.group_terms(options, group.prepared))))
        master = host.authority(options.master_addr, options.master_port)
        self._wait(lambda: bool(group.commands), f"node 0 at {master} and the rest of the group")
        self._wait(lambda: not group.loading, "the model to load")
        self._wait(lambda: False)

    def _start_shards(self, group: ShardGroup) -> None:
        """Each start has a rendezvous of its own, so it finds nothing that an earlier one has left."""
        options = self._options
        if options.nnodes == 1:
            group.start(f"file://{self._directory}/rendezvous-{next(self._starts)}")
            return
        if options.node_rank == 0:
            self._rendezvous_port = host.check_port(self._nodes.bind_address, 0, "--master-addr")
            self._nodes.send(Note(rendezvous_port=self._rendezvous_port))
        # Left alone, gloo offers the address of the host's name, which is often a loopback address.
        if interface := self._nodes.interface():
            self._children.set_default("GLOO_SOCKET_IFNAME", interface)
        group.start(f"tcp://{host.authority(options.master_addr, self._rendezvous_port)}")

    def _wait(self, done: Callable[[], bool], waiting_for: str | None = None) -> None:
        while not done():
            timeout = _WAITING_NOTICE_INTERVAL if waiting_for else None
            if self._drain_deadline is not None:
                timeout = max(self._drain_deadline - time.monotonic(), 0)
            try:
                self._handle(self._events.get(timeout=timeout))
            except Empty:
                if self._drain_deadline is not None:
                    logger.warning("--graceful-termination-timeout has passed; dropping the remaining requests.")
                    self._cut_off()
                    raise _Stopped from None
                logger.info("Waiting for %s", waiting_for)

    def _handle(self, event: Event) -> None:
        match event:
            case Signalled(signal.SIGCHLD):
                self._children.reap_orphans()
            case Signalled(number):
                if number == signal.SIGINT and self._signalled:
                    self._cut_off()
                    raise LaunchError("Interrupted again; dropping the remaining requests.")
                self._signalled = True
                self._drain()
            case Failed(message, None):
                raise LaunchError(message)
            case Ready() | Failed() | Exited():
                self._handle_child(event)
            case Received(rank, note):
                self._handle_note(rank, note)
            case Asked("start", model, answer):
                group = self._groups[model]
                if not group.commands:
                    self._start_shards(group)
                group.when_loaded(answer)
            case Asked("stop", model, answer):
                self._groups[model].stop()
                answer(Outcome())

    def _handle_note(self, rank: int, note: Note) -> None:
        match note.WhichOneof("kind"):
            case "terms":
                self._terms[rank] = note.terms.values
            case "rendezvous_port":
                self._rendezvous_port = note.rendezvous_port
                (group,) = self._groups.values()
                self._start_shards(group)
            case "shards_failed" if note.shards_failed.rendezvous_port == self._rendezvous_port:
                (group,) = self._groups.values()
                if group.commands:
                    group.fail(f"Node {rank} failed: {note.shards_failed.cause}")
            case "drain":
                self._leaving_node = rank
                self._drain()
            case "stopped":
                self._leaving_node = rank or None
                raise _Stopped

    def _handle_child(self, event: Ready | Failed | Exited) -> None:
        command = event.command
        assert command is not None
        if command.module == plan.SHARD_MODULE:
            self._handle_shard(command, event)
            return
        if command not in (self._router, self._download):
            return  # The exit of a download that has reported its failure.
        match event:
            case Ready():
                self._ready.add(command)
            case Failed(message):
                raise LaunchError(message)
            case Exited(_, status) if status != 0:
                raise LaunchError(describe_exit(event))
            case Exited() if command is self._router:
                if self._drain_deadline is None:
                    raise LaunchError("The router stopped unasked.")
                raise _Stopped
            case Exited():
                self._download = None

    def _handle_shard(self, command: plan.Command, event: Ready | Failed | Exited) -> None:
        if isinstance(event, Ready):
            self._ready.add(command)
        elif isinstance(event, Exited) and command in self._ready:
            self._ready.remove(command)
            # Also if its group has been stopped meanwhile: the router is often the first to notice a death.
            if event.status not in (0, -signal.SIGTERM):
                logger.warning("%s", describe_exit(event))
        for group in self._groups.values():
            if command in group.commands and not group.failure:
                group.handle(event)
                if group.failure and self._options.node_rank > 0:
                    failed = ShardsFailed(rendezvous_port=self._rendezvous_port, cause=group.failure)
                    self._nodes.send(Note(shards_failed=failed))

    def _drain(self) -> None:
        """Let the accepted requests finish. Before the router is up there are none."""
        if self._drain_deadline is not None:
            return
        if self._router and self._router in self._ready:
            self._children.terminate(self._router)
        elif self._options.node_rank > 0 and self._rendezvous_port:
            self._nodes.send(Note(drain=True))
        else:
            raise _Stopped
        logger.info("Finishing the accepted requests")
        self._drain_deadline = time.monotonic() + self._options.graceful_termination_timeout
        if self._options.node_rank > 0:
            self._drain_deadline += EXIT_GRACE_SECONDS  # The router needs this node's shards until it has stopped.

    def _cut_off(self) -> None:
        """Stop the router before the shards, so that its streams end with the cause and not with a lost shard."""
        if self._router:
            self._children.stop([self._router])


def _check_agreement(ours: Mapping[str, str], others: Mapping[int, Mapping[str, str]]) -> None:
    for rank, theirs in sorted(others.items()):
        for name, value in ours.items():
            if theirs.get(name, value) != value:
                raise LaunchError(f"Nodes 0 and {rank} differ in {name}: {value} and {theirs[name]}.")
