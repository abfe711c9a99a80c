"""The connections between the launchers of a group, from node 0 to each of the others.

torch.distributed notices a dead peer only inside a collective. These connections notice one at any time, also
during a download, and keep a node with the wrong secret away from the rendezvous. Messages are lines of JSON.
"""

import hmac
import json
import logging
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from shardline_common.settings import Options
from shardline_launcher.config import host
from shardline_launcher.processes.events import Events, Failed, Received

logger = logging.getLogger(__name__)

_HANDSHAKE_TIMEOUT = 10.0
_RETRY_INTERVAL = 0.25
_LONGEST_MESSAGE = 65536
# A machine that loses power sends nothing, so it is probed, and given up after about 15 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_HANDSHAKE_TIMEOUT)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.connection = connection
        self.local_address: str = connection.getsockname()[0]
        self._lines = connection.makefile("rb")

    def send(self, message: dict[str, Any]) -> None:
        with suppress(OSError):  # The reader reports the loss.
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """Return the next message, or an empty one when the peer is gone or is no launcher."""
        try:
            message = json.loads(self._lines.readline(_LONGEST_MESSAGE))
        except (OSError, ValueError, RecursionError):
            return {}
        return message if isinstance(message, dict) else {}


class Nodes:
    """This launcher's peers. Their messages arrive as `Received`, and their failure or loss as `Failed`."""

    def __init__(self, options: Options, secret: str, events: Events) -> None:
        self._options = options
        self._secret = secret
        self._events = events
        self._links: dict[int, _Link] = {}
        self._lock = threading.Lock()
        self._greeting: list[dict[str, Any]] = []

    def connect(self) -> None:
        """Start looking for the peers, in the background. A single node has none."""
        options = self._options
        if options.node_rank > 0:
            threading.Thread(target=self._join, daemon=True).start()
        elif options.nnodes > 1:
            listener = host.listen(self.bind_address, options.master_port, "--master-port")
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    @property
    def bind_address(self) -> str:
        address = self._options.master_addr
        if address in ("localhost", "127.0.0.1", "::1"):
            return "127.0.0.1" if address == "localhost" else address
        return "::" if ":" in address else "0.0.0.0"

    def interface(self) -> str | None:
        """The network interface over which the peers were reached."""
        addresses = {link.local_address for link in self._links.values()}
        owners = {name for name, bound in psutil.net_if_addrs().items() if addresses & {item.address for item in bound}}
        return owners.pop() if len(owners) == 1 else None

    def send(self, **message: Any) -> None:
        """Tell every peer, also those that join later."""
        with self._lock:
            self._greeting.append(message)
            for link in self._links.values():
                link.send(message)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(ConnectionError):
                connection, address = listener.accept()
                threading.Thread(target=self._admit, args=(connection, address[0]), daemon=True).start()

    def _admit(self, connection: socket.socket, address: str) -> None:
        with connection:
            link = _Link(connection)
            challenge = secrets.token_hex(16)
            link.send({"challenge": challenge})
            answer = link.receive()
            if not answer:
                return
            rank = answer.get("node_rank", 0)
            if not hmac.compare_digest(ascii(answer.get("proof")), ascii(self._prove(challenge))):
                refusal = "its SHARDLINE_GROUP_SECRET differs from that of node 0"
            elif rank not in range(1, self._options.nnodes):
                refusal = f"node 0 runs with --nnodes {self._options.nnodes}, which leaves no --node-rank {rank}"
            elif not self._register(rank, link):
                refusal = f"another node has joined with --node-rank {rank}"
            else:
                logger.info("Node %d joined from %s", rank, address)
                self._relay(rank, link)
                return
            logger.warning("Refused a node at %s: %s.", address, refusal)
            link.send({"error": f"This node was refused: {refusal}."})

    def _join(self) -> None:
        while True:
            # Nodes start in any order, and the name of node 0 may not resolve until it has.
            address = (self._options.master_addr, self._options.master_port)
            with suppress(OSError), socket.create_connection(address, _HANDSHAKE_TIMEOUT) as connection:
                link = _Link(connection)
                if challenge := link.receive().get("challenge"):
                    link.send({"node_rank": self._options.node_rank, "proof": self._prove(str(challenge))})
                    self._register(0, link)
                    self._relay(0, link)
                    return
            time.sleep(_RETRY_INTERVAL)

    def _prove(self, challenge: str) -> str:
        return hmac.new(self._secret.encode(), challenge.encode(), "sha256").hexdigest()

    def _register(self, rank: int, link: _Link) -> bool:
        with self._lock:
            if rank in self._links:
                return False
            self._links[rank] = link
            for message in self._greeting:
                link.send(message)
        return True

    def _relay(self, rank: int, link: _Link) -> None:
        link.connection.settimeout(None)
        while message := link.receive():
            self._events.put(Failed(message["error"]) if "error" in message else Received(rank, message))
        self._events.put(Failed(f"Lost the connection to node {rank}."))
