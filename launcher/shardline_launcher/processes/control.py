"""The Unix socket on which the router asks the launcher to start or stop a model's shards.

Each connection carries one JSON line each way: `{"action": "start" | "stop", "model": NAME}`, and then
`{"error": null | MESSAGE, "load_seconds": N}`. The router's end is `shardline_router.backend.launcher`.
"""

import json
import socket
import threading
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from shardline_launcher.processes.events import Asked, Events, Outcome


class Control:
    """Requests arrive as `Asked` events."""

    def __init__(self, path: Path, events: Events) -> None:
        self._events = events
        self._unanswered: set[socket.socket] = set()
        self._lock = threading.Lock()
        self._closed = False
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, name="shardline-control", daemon=True).start()

    def close(self) -> None:
        """Hang up on the requests that wait, and refuse later ones."""
        with self._lock:
            self._closed = True
            for connection in self._unanswered:
                connection.close()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            with suppress(OSError, ValueError):  # The router hung up, or the listener is closed.
                connection, _ = self._listener.accept()
                self._receive(connection)

    def _receive(self, connection: socket.socket) -> None:
        with connection.makefile() as lines:
            request = json.loads(lines.readline())
        with self._lock:
            if self._closed:
                connection.close()
                return
            self._unanswered.add(connection)
        self._events.put(Asked(request["action"], request["model"], partial(self._answer, connection)))

    def _answer(self, connection: socket.socket, outcome: Outcome) -> None:
        with self._lock:
            self._unanswered.remove(connection)
        with connection, suppress(OSError):
            connection.sendall(json.dumps(asdict(outcome)).encode() + b"\n")
