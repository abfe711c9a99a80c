"""The real launcher on a free port, for tests and benchmarks."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from shardline_common.flags import flags_of
from shardline_common.settings import Options

SERVE = (sys.executable, "-m", "shardline_launcher", "serve")
# Generous, because a busy machine can be many times slower than an idle one.
START_TIMEOUT = 180.0

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def logs(self) -> str:
        """All that the launcher and its children have written so far."""
        return self.log_path.read_text(errors="replace")

    def open(self, path: str, body: object = None, timeout: float = 120) -> Any:
        """GET, or POST `body` as JSON, and return the open response. An error status raises urllib's HTTPError."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return _opener.open(request, timeout=timeout)

    def get(self, path: str) -> Any:
        return self.post(path, None)

    def post(self, path: str, body: object) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def generate(self, inputs: str, **parameters: object) -> Any:
        return self.post("/generate", {"inputs": inputs, "parameters": {"details": True, **parameters}})

    def metrics(self) -> dict[str, float]:
        """Each series by name, summed over its labels."""
        with self.open("/metrics") as response:
            # Without the TYPE lines, the parser does not add `_total` to the names of TGI's counters.
            samples = "".join(line.decode() for line in response if not line.startswith(b"#"))
        totals: dict[str, float] = {}
        for sample in (sample for family in text_string_to_metric_families(samples) for sample in family.samples):
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def is_healthy(self) -> bool:
        try:
            self.open("/health", timeout=5).close()
        except OSError:
            return False
        return True

    def children(self, module: str = "shardline_") -> list[psutil.Process]:
        """The launcher's children in the order they started; `shardline_shard` or `shardline_router` picks a kind."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if (words := child.cmdline()) and words[-1].startswith(module):
                    found.append(child)
        return sorted(found, key=lambda child: (child.create_time(), child.pid))

    def wait_for(self, condition: Callable[[], object], timeout: float = START_TIMEOUT) -> None:
        """Poll until `condition` holds. If the launcher exits or time runs out, fail with the logs."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.process.poll() is not None:
                raise RuntimeError(f"the launcher exited with status {self.process.returncode}:\n{self.logs}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"still waiting after {timeout} s:\n{self.logs}")
            time.sleep(0.05)

    def wait_until_ready(self) -> None:
        self.wait_for(self.is_healthy)


def events(response: Iterable[bytes]) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    return (json.loads(line[5:]) for line in response if line.startswith(b"data:") and b"[DONE]" not in line[:12])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def clean_environment() -> dict[str, str]:
    """This process's environment, less any variable that the launcher would take for a flag."""
    variables = {variable for name, flag in flags_of(Options).items() for variable in flag.variables(name)}
    return {name: value for name, value in os.environ.items() if name not in variables - {"HUGGINGFACE_HUB_CACHE"}}


@contextmanager
def start(command: Sequence[object], port: int, env: Mapping[str, str] | None = None, **popen: Any) -> Iterator[Server]:
    """Run any command that ends up as a launcher on `port`, without waiting for it, and end it afterwards."""
    with tempfile.TemporaryDirectory(prefix="server-") as directory:
        log_path = Path(directory, "log")
        # A launcher that a test kills cannot remove its sockets, so they go where they are removed anyway.
        environment = {**clean_environment(), "TMPDIR": directory, **(env or {})}
        with log_path.open("ab") as log:
            # The launcher keeps ignoring what its parent ignored, as a runner in the background does with SIGINT.
            words = ["env", "--default-signal=INT,HUP", *map(str, command)]
            options: dict[str, Any] = {"stdout": log, "stderr": log} | popen
            process = subprocess.Popen(words, env=environment, **options)
        try:
            yield Server(process, port, log_path)
        finally:
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def launch(
    model: str | Path, *flags: object, env: Mapping[str, str] | None = None, port: int | None = None, wait: bool = True
) -> Iterator[Server]:
    """Serve `model` on loopback until the block ends. With `wait`, the server is healthy when the block starts."""
    port = port or free_port()
    with start([*SERVE, "--model-id", model, "--hostname", "127.0.0.1", "--port", port, *flags], port, env) as server:
        if wait:
            server.wait_until_ready()
        yield server
