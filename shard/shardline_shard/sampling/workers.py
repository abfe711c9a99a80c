"""The shard's side of the processes in `matcher`. Nothing here waits for one of them."""

import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from contextlib import suppress

from shardline_common.process.budget import data_bytes, processor_seconds
from shardline_shard.sampling.messages import Budget, Hello, Masks, Question, Start

TOTAL_BYTES = 1 << 30
"""By which all workers together may have grown. Past it the largest is ended."""
WATCHING_SECONDS = 0.1
FREE_SECONDS = 0.5
"""A worker that takes this much more processor time than quick masks would leaves the cores to the steps first."""
IDLE_WORKERS = 16
"""Kept for their compiled grammars, if they have grown by less than IDLE_BYTES."""
IDLE_BYTES = 16 << 20
_LENGTH = struct.Struct("!i")  # as `multiprocessing.connection` frames a message


class Worker:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.grammar = ""
        """The last that it was given."""
        self.is_gone = False
        self.is_demoted = False
        self._masks = 0
        self.outbox = bytearray()
        self._inbox = bytearray()
        self._hello: Hello | None = None

    @property
    def grown_bytes(self) -> int:
        if self._hello is None or self.is_gone:
            return 0
        return data_bytes(self._hello.pid) - self._hello.data_bytes

    def demote_if_slow(self, budget: Budget) -> None:
        if self._hello is None or self.is_gone or self.is_demoted:
            return
        if processor_seconds(self._hello.pid) > FREE_SECONDS + budget.quick_seconds * self._masks:
            self.is_demoted = True
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._hello.pid, 19)

    def send(self, message: Start | Question) -> None:
        data = pickle.dumps(message)
        self.outbox += _LENGTH.pack(len(data)) + data
        self._flush()

    def receive(self) -> Masks | None:
        """Return the reply if all of it has arrived."""
        self._flush()
        try:
            while data := self.socket.recv(1 << 16):
                self._inbox += data
            self.is_gone = True
        except BlockingIOError:
            pass
        except OSError:
            self.is_gone = True
        while len(self._inbox) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                break
            message: Hello | Masks = pickle.loads(self._inbox[_LENGTH.size : end])
            del self._inbox[:end]
            if isinstance(message, Masks):
                self._masks += len(message.rows)
                return message
            self._hello = message
        return None

    def kill(self) -> None:
        while self.receive():  # While its socket is open, the pid is still the worker's.
            pass
        if self._hello is not None and not self.is_gone:
            with suppress(ProcessLookupError):
                os.kill(self._hello.pid, signal.SIGKILL)
        self.is_gone = True

    def _flush(self) -> None:
        with suppress(OSError):  # The buffer is full, or `receive` will find the worker gone.
            if self.outbox:
                del self.outbox[: self.socket.send(self.outbox)]


class Workers:
    """They and their parent end when their sockets close, so with the shard at the latest."""

    def __init__(self, tokenizer_path: str, vocab_size: int) -> None:
        self.budget = Budget()
        self._arguments = [tokenizer_path, str(vocab_size)]
        self._control: socket.socket | None = None
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._watched = 0.0

    def take(self, grammar: str, fresh: bool = False) -> Worker:
        """Return one that has compiled the grammar, if one is idle. Raise OSError if the host allows no more."""
        worker = next((worker for worker in self._idle if worker.grammar == grammar and not fresh), None)
        if worker is None:
            worker = self._fork()
        else:
            self._idle.remove(worker)
        self._busy.add(worker)
        return worker

    def give_back(self, worker: Worker, reusable: bool) -> None:
        self._busy.remove(worker)
        if reusable and not (worker.is_gone or worker.is_demoted) and worker.grown_bytes < IDLE_BYTES:
            self._idle.append(worker)
            if len(self._idle) <= IDLE_WORKERS:
                return
            worker = self._idle.pop(0)
        worker.kill()
        worker.socket.close()

    def watch(self) -> None:
        """Demote the slow, and hold all to TOTAL_BYTES. Call it at every step that has a grammar."""
        if time.monotonic() < self._watched + WATCHING_SECONDS:
            return
        self._watched = time.monotonic()
        for worker in self._busy:
            worker.demote_if_slow(self.budget)
        grown = {worker: worker.grown_bytes for worker in self._busy}
        while sum(grown.values()) > TOTAL_BYTES:
            largest = max(grown, key=grown.__getitem__)
            del grown[largest]
            largest.kill()

    def _fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control or self._start_parent(), [b"."], [theirs.fileno()])
            except ConnectionError:  # The parent was killed.
                socket.send_fds(self._start_parent(), [b"."], [theirs.fileno()])
        return Worker(ours)

    def _start_parent(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "shardline_shard.sampling.matcher", *self._arguments, str(self.budget)]
        with theirs:
            # In a session of its own, so that a Ctrl-C, which the server answers by draining, does not reach it.
            parent = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
        weakref.finalize(self, _stop, parent, ours)
        self._control = ours
        return ours


def _stop(parent: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    parent.kill()
    parent.wait()
