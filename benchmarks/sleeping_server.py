"""The real router and the real shard engine around a model that only takes time, as a GPU does.

Run as a module, this is the shard's process.
"""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import psutil
import tokenizers

from shardline_common.process.memory import calm_collector
from shardline_common.settings import RouterSettings

VOCABULARY = 512
POSITIONS = 65_536
START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    port: int
    router: psutil.Process

    def metric(self, name: str) -> float:
        """The sum over all labels."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))

    def router_seconds(self) -> float:
        times = self.router.cpu_times()
        return times.user + times.system


class StreamClient(asyncio.Protocol):
    """Counts the events of one `/generate_stream` and parses nothing, so as to leave the processor to the server."""

    def __init__(self, body: dict[str, Any]) -> None:
        self._body = orjson.dumps(body)
        self._tail = b""
        self.events = 0
        self.closed = asyncio.get_running_loop().create_future()

    async def connect(self, server: Server) -> asyncio.Transport:
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", server.port)
        head = "POST /generate_stream HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        transport.write(f"{head}Content-Length: {len(self._body)}\r\n\r\n".encode() + self._body)
        return transport

    def data_received(self, data: bytes) -> None:
        data = self._tail + data
        self.events += data.count(b'"token":')
        self._tail = data[-7:]

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)


def prompt(words: int, seed: int) -> str:
    """One token for each word. Different seeds share no prefix."""
    head = [seed % VOCABULARY, seed // VOCABULARY]
    return " ".join(f"w{word % VOCABULARY}" for word in [*head, *range(words - len(head))])


@contextmanager
def sleeping_server(step_seconds: float, batch_size: int, **settings: Any) -> Iterator[Server]:
    """The router gets a core of its own; the shard shares the others with this process."""
    with ExitStack() as exits:
        directory = exits.enter_context(tempfile.TemporaryDirectory())
        words = {f"w{index}": index for index in range(VOCABULARY)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(f"{directory}/tokenizer.json")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        router_settings = RouterSettings(
            model_path=directory,
            tokenizer_path=f"{directory}/tokenizer.json",
            shard_address=f"unix:{directory}/shard",
            hostname="127.0.0.1",
            port=port,
            log_level="warn",
            **settings,
        )
        cores = sorted(os.sched_getaffinity(0))
        exits.callback(os.sched_setaffinity, 0, cores)

        def start(own_cores: list[int], *arguments: str) -> psutil.Process:
            os.sched_setaffinity(0, own_cores)  # A child inherits it.
            environment = os.environ | router_settings.to_environment()
            child = subprocess.Popen([sys.executable, "-m", *arguments], env=environment)
            exits.callback(child.wait)
            exits.callback(child.kill)
            return psutil.Process(child.pid)

        shard = start(cores[1:] or cores, __spec__.name, directory, str(step_seconds), str(batch_size))
        router = start(cores[:1], "shardline_router")
        os.sched_setaffinity(0, cores[1:] or cores)
        server = Server(port, router)
        _wait_until_up(server, [router, shard])
        yield server


def _wait_until_up(server: Server, processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and all(process.status() != psutil.STATUS_ZOMBIE for process in processes):
        with suppress(OSError):
            server.metric("tgi_queue_size")
            return
        time.sleep(0.1)
    raise SystemExit("the server did not start")


def run_shard(directory: Path, step_seconds: float, batch_size: int) -> None:
    import torch

    from shardline_common.settings import ShardSettings
    from shardline_shard.execution import transfer
    from shardline_shard.layers.batch import Batch
    from shardline_shard.layers.cache import LayerCaches
    from shardline_shard.models.interface import Model, ModelSpec
    from shardline_shard.ops.cpu import CpuOps
    from shardline_shard.ops.traits import GPU
    from shardline_shard.parallel import Group
    from shardline_shard.server.assembly import Assembly
    from shardline_shard.server.service import GenerateService, RouterLost, describe, make_server
    from shardline_shard.speculation.costs import Costs

    class SleepingModel(Model):
        """`forward` returns at once, like a launch of kernels; the wait comes when the samples are read."""

        spec = ModelSpec(model_type="sleeping", vocab_size=VOCABULARY, width=1, max_positions=POSITIONS, caches=())
        busy_until = 0.0
        noise = torch.randn(4 * GPU.step_rows, VOCABULARY, generator=torch.Generator().manual_seed(0))
        offset = 0

        def forward(self, batch: Batch, cache: LayerCaches) -> torch.Tensor:
            self.busy_until = max(self.busy_until, time.perf_counter()) + step_seconds
            return torch.empty(len(batch.token_ids if batch.outputs is None else batch.outputs.rows), 1)

        def logits(self, hidden: torch.Tensor) -> torch.Tensor:
            self.offset = (self.offset + 1009) % (3 * GPU.step_rows + 1)
            return self.noise[self.offset : self.offset + len(hidden)].clone()

    class RepeatingOps(CpuOps):
        def capture(self, run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
            return run

    class SleepEvent:
        """Stands in for a CUDA event: it has happened when the steps launched before it have slept their time."""

        def __init__(self, device: torch.device) -> None:
            self._due = model.busy_until

        def query(self) -> bool:
            return time.perf_counter() >= self._due

        def synchronize(self) -> None:
            if (seconds := self._due - time.perf_counter()) > 0:
                time.sleep(seconds)

    transfer.mark = SleepEvent  # type: ignore[attr-defined]
    model = SleepingModel()
    settings = ShardSettings(
        model_path=str(directory),
        tokenizer_path=str(directory / "tokenizer.json"),
        max_batch_size=batch_size,
        max_batch_prefill_tokens=GPU.step_rows,
    )
    assembly = Assembly(settings, model, RepeatingOps(torch.float32, threads=1), Group())
    engine = assembly.engine(blocks=1 << 18, costs=Costs(GPU.free_rows))
    info = describe(engine)
    info.device = "cuda"  # so that both sides overlap their work with the device's
    info.addresses.append(f"unix:{directory}/shard")
    service = GenerateService(engine, info)
    server, _ = make_server(service, info.addresses[0])
    calm_collector()
    server.start()
    with suppress(RouterLost):
        service.ended.result()


if __name__ == "__main__":
    run_shard(Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
