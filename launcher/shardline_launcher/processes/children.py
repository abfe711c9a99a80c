"""The processes that a launcher starts: spawning, watching and ending them."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from shardline_common.process.lifeline import DESCRIPTOR_VARIABLE
from shardline_launcher.config.plan import Command
from shardline_launcher.processes.events import Events, Exited, Failed, Ready

EXIT_GRACE_SECONDS = 3.0
"""Time for the router to send each stream its error event."""


class Children:
    """Each child's readiness, failure and exit arrive as events, in that order."""

    def __init__(self, environment: dict[str, str], events: Events, log_descriptor: int) -> None:
        self._log_descriptor = log_descriptor
        self._environment = environment
        self._events = events
        self._processes: dict[Command, subprocess.Popen[bytes]] = {}

    def set_default(self, variable: str, value: str) -> None:
        """Give later children a variable, unless the operator has set it."""
        self._environment.setdefault(variable, value)

    def start(self, command: Command) -> None:
        """Call this from a thread that lasts: Linux sends the parent-death signal when the spawning thread ends."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                # -P keeps the working directory off the module path.
                [sys.executable, "-P", "-m", command.module],
                env=self._environment | command.environment | {DESCRIPTOR_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=self._log_descriptor,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches the launcher alone, which stops the others in order.
                start_new_session=True,
            )
        self._processes[command] = process
        threading.Thread(target=self._watch, args=(command, process, ours), daemon=True).start()

    def terminate(self, command: Command) -> None:
        self._processes[command].terminate()
        self._processes[command].send_signal(signal.SIGCONT)  # A stopped process acts on no SIGTERM.

    def stop(self, commands: Collection[Command] | None = None) -> None:
        """End these children or all, and whatever they started, within about `EXIT_GRACE_SECONDS`."""
        running = []
        for command, process in list(self._processes.items()):
            if commands is None or command in commands:
                if process.poll() is None:
                    running.append(process)
                    self.terminate(command)
                del self._processes[command]
        deadline = time.monotonic() + EXIT_GRACE_SECONDS
        for process in running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def reap_orphans(self) -> None:
        """Collect the dead processes that were handed to us for being PID 1."""
        ours = {process.pid for process in self._processes.values() if process.returncode is None}
        for child in psutil.Process().children():
            if child.pid not in ours:
                with suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def _watch(self, command: Command, process: subprocess.Popen[bytes], lifeline: socket.socket) -> None:
        with lifeline, lifeline.makefile() as reports, suppress(OSError, ValueError):
            for line in reports:
                report = json.loads(line)
                if "error" in report:
                    self._events.put(Failed(report["error"], command))
                else:
                    self._events.put(Ready(command))
        self._events.put(Exited(command, process.wait()))


def describe_exit(event: Exited) -> str:
    name = event.command.name
    subject = "S" + name[1:] if name.startswith("shard") else f"The {name}"
    if event.status == -signal.SIGKILL:
        return f"{subject} was killed (SIGKILL). Unless someone did that, the machine or container ran out of memory."
    if event.status < 0:
        return f"{subject} was ended by signal {-event.status} ({signal.strsignal(-event.status)})."
    return f"{subject} exited with status {event.status}."
