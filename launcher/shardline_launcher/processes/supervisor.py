"""The life of one node: download, meet the other nodes, load, serve, drain.

The launcher never restarts a shard by itself. The router, which knows the requests, asks for that over `Control`.
"""

import json
import logging
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from queue import Empty

from shardline_common.process.errors import LaunchError
from shardline_common.process.inherited import stop_signals
from shardline_common.process.logs import STANDARD_OUTPUT
from shardline_common.settings import Options, Prepared, RouterSettings
from shardline_launcher.config import host, plan
from shardline_launcher.config.options import SECRET_VARIABLE
from shardline_launcher.processes.children import EXIT_GRACE_SECONDS, Children, describe_exit
from shardline_launcher.processes.control import Control
from shardline_launcher.processes.events import Asked, Event, Events, Exited, Failed, Ready, Received, Signalled
from shardline_launcher.processes.nodes import Nodes
from shardline_launcher.processes.shard_group import ShardGroup
from shardline_proto.nodes_pb2 import Note, ShardsFailed, Terms

logger = logging.getLogger(__name__)

_WAITING_NOTICE_INTERVAL = 10.0


class _Stopped(Exception):
    """The server ends as it was asked to."""


@contextmanager
def supervising(
    options: Options, environment: Mapping[str, str], gpus: int, log_descriptor: int = STANDARD_OUTPUT
) -> Iterator["Supervisor"]:
    """A supervisor for settled options, with a runtime directory that lasts as long as the block."""
    with host.runtime_directory(options.shard_uds_path) as directory:
        inherited = host.scratch_places(directory) | plan.child_environment(options, environment)
        if gpus and not options.disable_custom_kernels:
            inherited["TRITON_CACHE_DIR"] = str(host.triton_cache(inherited, directory))
        on_cpu = gpus == 0 and options.device != "cuda"
        yield Supervisor(options, inherited, directory, on_cpu, log_descriptor)


class Supervisor:
    """`download` and `serve` return after a clean stop, and raise LaunchError otherwise."""

    def __init__(
        self, options: Options, environment: dict[str, str], directory: Path, on_cpu: bool, log_descriptor: int
    ) -> None:
        self._options = options
        self._directory = directory
        self._on_cpu = on_cpu
        self._events = Events()
        self._children = Children(environment, self._events, log_descriptor)
        self._nodes = Nodes(options, environment.get(SECRET_VARIABLE, ""), self._events)
        self._groups: dict[str, ShardGroup] = {}
        """By the name of their model. Several nodes serve only one."""
        self._starts = count()
        self._router: plan.Command | None = None
        self._ready: set[plan.Command] = set()
        """The children that have reported ready and have not exited."""
        self._downloading = False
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

    def download(self) -> Prepared:
        try:
            return self._prepare("download")
        except _Stopped:
            raise LaunchError("The download was interrupted.") from None
        finally:
            self._children.stop()

    def serve(self, on_ready: Callable[[RouterSettings], None], front: plan.Front = "port") -> None:
        """Call `on_ready` on node 0 once all children are ready."""
        try:
            self._nodes.connect()
            group = ShardGroup(self._options, self._prepare("serve"), self._directory, self._children)
            self._groups[self._options.model_names[0]] = group
            if self._options.node_rank == 0:
                self._lead(group, on_ready, front)
            else:
                self._follow(group)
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

    def _prepare(self, purpose: plan.Purpose) -> Prepared:
        on_cpu = self._on_cpu and purpose == "serve"  # The machine that downloads need not be the one that serves.
        self._children.start(plan.prepare_command(self._options, self._directory, on_cpu, purpose))
        self._downloading = True
        self._wait(lambda: not self._downloading)
        return Prepared(**json.loads((self._directory / plan.PREPARED_FILE).read_text()))

    def _lead(self, group: ShardGroup, on_ready: Callable[[RouterSettings], None], front: plan.Front) -> None:
        options = self._options
        # Wait until every node has its files, so that no download counts against torch's time limit.
        self._wait(lambda: len(self._terms) == options.nnodes - 1, f"all {options.nnodes} nodes to join")
        _check_agreement(plan.group_terms(options, group.prepared), self._terms)
        settings = plan.router_settings(options, group.prepared, self._directory, front)
        # It closes before the children are stopped, so the router ends its streams and waits for no restart.
        with closing(Control(self._directory / plan.CONTROL_SOCKET, self._events)):
            self._start_shards(group)
            if front == "caller":
                self._wait(lambda: not group.loading, "the model to load")
            else:
                self._router = plan.router_command(settings)
                self._children.start(self._router)
                self._wait(lambda: self._router in self._ready, "the model to load")
            on_ready(settings)
            self._wait(lambda: False)

    def _follow(self, group: ShardGroup) -> None:
        """Run this node's shards whenever node 0 says so."""
        options = self._options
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
                answer(None)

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
                self._downloading = False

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
