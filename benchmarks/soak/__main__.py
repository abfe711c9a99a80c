"""Four rounds: a crowd that fights over a small cache, a few beside heavy neighbours, embeddings, and chaos."""

import argparse
import asyncio
import gc
import math
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from tqdm import tqdm

from benchmarks.soak.chaos import run_chaos
from benchmarks.soak.clients import Clients, make_requests
from benchmarks.soak.embeddings import queries_beside_bulk
from benchmarks.soak.neighbours import fill_cache, heavy_neighbours
from benchmarks.soak.tenants import HEAVY, ORDINARY, PREFIX_KEPT_APART, launch_with_tenants, session
from shardline_common.process.memory import calm_collector
from shardline_common.settings import DEFAULT_MODEL
from shardline_launcher.prepare.download import MODEL_WEIGHTS, Repository
from tests.adapters import tiny_adapter
from tests.server import Server

ADAPTERS = ("amber", "birch", "cedar")
# Fewer slots than adapters, and room for a fraction of the clients, so that both are fought over.
CROWD_FLAGS = ("--max-loaded-adapters", 2, "--max-batch-total-tokens", 1024)
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# Room for all, since a preempted stream has a gap by design.
NEIGHBOUR_TOKENS = 24_576
NEIGHBOUR_FLAGS = ("--max-concurrent-requests", 256, "--max-batch-total-tokens", NEIGHBOUR_TOKENS)
IDLE_GAUGES = ("shardline_kv_blocks_used", "shardline_concurrent_requests", "tgi_queue_size", "tgi_batch_current_size")
WARM_UP_SHARE = 0.2

Verdicts = dict[str, bool]
"""Each promise, with its figure, and whether it was kept."""


@dataclass
class Round:
    server: Server
    seconds: float
    health_seconds: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)
    """Bytes before the clients come, about once a second while they are there, and after they have left."""

    async def generate(self, count: int, distinct: int, adapters: Sequence[str] = (), heavy: bool = False) -> Clients:
        """Without heavy neighbours, every other client belongs to the second tenant."""
        async with session(self.server, ORDINARY) as http, session(self.server, HEAVY) as other_http:
            clients = Clients(http)
            for body in tqdm(make_requests(distinct, adapters, random.Random(0)), desc="answers alone", disable=None):
                clients.cases.append((body, await clients.ask(body, stream=False)))
            if heavy:
                await fill_cache(http, NEIGHBOUR_TOKENS)
            tenants = [clients] if heavy else [clients, replace(clients, http=other_http)]  # with the same counts
            self.memory.append(self._memory())
            deadline = time.monotonic() + self.seconds
            work = [tenants[seed % len(tenants)].client(random.Random(seed), deadline) for seed in range(count)]
            if heavy:
                work.append(heavy_neighbours(clients, other_http, deadline))
            await self._run(clients, work)
        return await self._rest(clients)

    async def embed(self) -> Clients:
        async with session(self.server, ORDINARY) as http, session(self.server, HEAVY) as other_http:
            clients = Clients(http)
            await self._run(clients, [queries_beside_bulk(clients, other_http, self.seconds)])
        return await self._rest(clients)

    async def _run(self, clients: Clients, work: Sequence[Awaitable[None]]) -> None:
        working = asyncio.gather(*work)
        await asyncio.gather(working, self._watch(clients, working.done))

    async def _rest(self, clients: Clients) -> Clients:
        await asyncio.sleep(5)  # for the last disconnects to be noticed, and the server to come to rest
        self.memory.append(self._memory())
        return clients

    async def _watch(self, clients: Clients, is_over: Callable[[], bool]) -> None:
        started = time.monotonic()
        with tqdm(total=round(self.seconds), unit="s", desc="soak", disable=None) as progress:
            while not is_over():
                sent = time.perf_counter()
                async with clients.http.get("/health") as response:
                    if response.status != 200:
                        clients.faults[f"/health answered {response.status}"] += 1
                self.health_seconds.append(time.perf_counter() - sent)
                if len(self.health_seconds) % 10 == 0:
                    self.memory.append(await asyncio.to_thread(self._memory))
                progress.update(int(min(time.monotonic() - started, self.seconds)) - progress.n)
                await asyncio.sleep(0.1)

    def _memory(self) -> int:
        """Of all the server's processes. Pages that grammar workers share count once."""
        launcher, total = psutil.Process(self.server.process.pid), 0
        for process in (launcher, *launcher.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total


def common_verdicts(clients: Clients, server: Server, children: list[psutil.Process]) -> Verdicts:
    for what, count in (clients.counts + clients.faults).most_common():
        print(f"{count:>7}  {what}")
    held = {name: value for name, value in server.metrics().items() if name in IDLE_GAUGES and value}
    answers = clients.counts["answered as when alone"]
    return {
        f"{answers} whole answers, {clients.faults.total()} faults": answers > 0 and not clients.faults,
        f"held at the end: {held or 'nothing'}": not held,
        "the router and the shards are those that started": server.children() == children,
    }


def wait_verdicts(clients: Clients, soak: Round) -> Verdicts:
    health = max(soak.health_seconds)
    verdicts = {f"/health took {health:.2f} s at most (limit 0.5)": health < 0.5}
    for whose in ("another tenant", "the same tenant"):
        waits = clients.waits[whose] or [math.inf]
        took = f"{median(waits):.2f} s at the median and {max(waits):.2f} at most"
        verdicts[f"{len(clients.waits[whose])} small requests of {whose} took {took} (limit 2)"] = max(waits) < 2
    return verdicts


def crowd(arguments: argparse.Namespace) -> Verdicts:
    model = fetch(arguments.model)
    with tempfile.TemporaryDirectory() as adapters:
        for seed, name in enumerate(ADAPTERS):
            tiny_adapter(model, Path(adapters, name), seed=seed, strength=0.05)
        with launch_with_tenants(model, "--lora-adapter-dir", adapters, *CROWD_FLAGS, *arguments.flags) as server:
            children, soak = server.children(), Round(server, arguments.seconds)
            clients = asyncio.run(soak.generate(arguments.clients, arguments.distinct, ADAPTERS))
            verdicts = common_verdicts(clients, server, children)
            preemptions = server.metrics()["shardline_preemptions_total"]
    health = 1e3 * float(np.percentile(soak.health_seconds, 99))
    warm = soak.memory[int(WARM_UP_SHARE * len(soak.memory)) :]
    first, peak = warm[0] / 1e6, max(warm) / 1e6
    return verdicts | {
        f"/health p99 {health:.0f} ms (limit 100)": health < 100,
        f"memory {first:.0f} MB after warm-up, {peak:.0f} MB at most (limit +5%)": peak <= 1.05 * first,
        f"{preemptions:.0f} preemptions (the cache must have been full)": preemptions > 0,
    }


def neighbours(arguments: argparse.Namespace) -> Verdicts:
    with launch_with_tenants(fetch(VISION_MODEL), *NEIGHBOUR_FLAGS, *arguments.flags) as server:
        children, soak = server.children(), Round(server, arguments.seconds)
        clients = asyncio.run(soak.generate(count=4, distinct=8, heavy=True))
        verdicts = common_verdicts(clients, server, children) | wait_verdicts(clients, soak)
    kept_apart = clients.counts[PREFIX_KEPT_APART]
    before, peak, after = (size / 1e6 for size in (soak.memory[0], max(soak.memory), soak.memory[-1]))
    memory = f"memory {before:.0f} MB before, {peak:.0f} at most, {after:.0f} after"
    return verdicts | {
        f"longest gap between tokens {clients.longest_gap:.2f} s (limit 2)": 0 < clients.longest_gap < 2,
        f"{memory} (limit +10%)": after <= 1.1 * before,
        f"{kept_apart} {PREFIX_KEPT_APART} (finding one is a fault)": kept_apart > 0,
    }


def embeddings(arguments: argparse.Namespace) -> Verdicts:
    with launch_with_tenants(EMBEDDING_MODEL, *arguments.flags) as server:
        children, soak = server.children(), Round(server, arguments.seconds)
        clients = asyncio.run(soak.embed())
        verdicts = common_verdicts(clients, server, children) | wait_verdicts(clients, soak)
    bulk_calls = clients.counts["bulk calls answered"]
    return verdicts | {f"{bulk_calls} bulk calls answered": bulk_calls > 0}


def chaos(arguments: argparse.Namespace) -> Verdicts:
    return run_chaos(arguments.answers, arguments.kills, arguments.seed, arguments.flags)


def fetch(model_id: str) -> Path:
    model = Repository.open(model_id)
    model.fetch_weights(MODEL_WEIGHTS)
    return model.path


def main() -> int:
    rounds = {"crowd": crowd, "neighbours": neighbours, "embeddings": embeddings, "chaos": chaos}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--only", choices=rounds, action="append", help="a round to run; may be repeated")
    parser.add_argument("--seconds", type=float, default=600, help="of each round but chaos")
    parser.add_argument("--clients", type=int, default=128, help="in the crowd")
    parser.add_argument("--distinct", type=int, default=64, help="different requests that the crowd draws from")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for the crowd")
    parser.add_argument("--answers", type=int, default=1000, help="that the chaos round compares")
    parser.add_argument("--kills", type=int, default=7, help="in the chaos round; the first three are of all kinds")
    parser.add_argument("--seed", type=int, default=0, help="of the chaos round")
    parser.add_argument("flags", nargs="*", help="after --, more flags for each server")
    arguments = parser.parse_args()

    calm_collector()  # A collection among torch's objects takes half a second, which would be charged to the server.
    failed = False
    for name in arguments.only or rounds:
        print(name)
        for promise, kept in rounds[name](arguments).items():
            print(f"{'ok' if kept else 'FAILED':>7}  {promise}", flush=True)
            failed |= not kept
    gc.unfreeze()  # Triton lists its frozen objects as leaks at exit.
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
