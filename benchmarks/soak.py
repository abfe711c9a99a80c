"""Mixed clients on a small cache for a long time. Every accepted request must get the answer it gets alone.

usage: python -m benchmarks.soak [--seconds 600] [--clients 128] [--model ID]
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
from tqdm import tqdm

from shardline_common.settings import DEFAULT_MODEL
from shardline_launcher.prepare.download import MODEL_WEIGHTS, Repository
from tests.adapters import tiny_adapter
from tests.server import Server, launch

ADAPTERS = ("amber", "birch", "cedar")
# Fewer slots than adapters, and room for a fraction of the clients, so that both are fought over.
SERVER_FLAGS = ("--max-loaded-adapters", 2, "--max-batch-total-tokens", 1024)
IDLE_GAUGES = ("shardline_kv_blocks_used", "shardline_concurrent_requests", "tgi_queue_size", "tgi_batch_current_size")
WARM_UP_SHARE = 0.2
GRAMMARS = [
    {"type": "regex", "value": "( (red|green|blue)){12}"},
    {"type": "json", "value": {"type": "object", "properties": {"done": {"type": "boolean"}}, "required": ["done"]}},
]
BAD_BODIES = [
    b'{"inputs": "cut sho',
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"inputs": ""}',
    b'{"inputs": "a", "parameters": {"temperature": -1}}',
    b'{"inputs": "a", "parameters": {"adapter_id": "nobody"}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "(ab"}}}',
    json.dumps({"inputs": "pebble " * 5000}).encode(),
]

Body = dict[str, Any]
# The id and the logprob of each token.
Answer = list[tuple[int, float]]


class Refused(Exception):
    """The server answered 429."""


def make_requests(count: int, rng: random.Random) -> list[Body]:
    openings = ["", "You are the keeper of a lighthouse, and you write in your log every night. " * 2, "tick tock " * 8]
    requests = []
    for index in range(count):
        parameters: Body = {"max_new_tokens": rng.randint(4, 40), "top_n_tokens": rng.choice([0, 0, 3])}
        if index % 4 == 0:  # Outgrows the room that it was admitted with.
            parameters |= {"max_new_tokens": rng.randint(100, 200), "ignore_eos": True}
        if rng.random() < 0.5:
            parameters |= {"do_sample": True, "seed": index, "top_p": 0.9, "repetition_penalty": 1.1}
        if rng.random() < 0.25:
            parameters["grammar"] = rng.choice(GRAMMARS)
        if rng.random() < 0.3:
            parameters["adapter_id"] = rng.choice(ADAPTERS)
        if rng.random() < 0.2:
            parameters["stop"] = ["."]
        requests.append(
            {"inputs": f"{rng.choice(openings)}Entry {index}:", "parameters": parameters | {"details": True}}
        )
    return requests


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 429:
        raise Refused
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {await response.text()}")


async def ask(http: aiohttp.ClientSession, body: Body, stream: bool) -> Answer:
    async with http.post("/generate_stream" if stream else "/generate", json=body) as response:
        await check_status(response)
        if stream:
            events = [json.loads(line[5:]) async for line in response.content if line.startswith(b"data:")]
            if not events or events[-1].get("generated_text") is None:
                raise RuntimeError(f"a stream ended with {events[-1:]}")
            tokens = [event["token"] for event in events]
        else:
            tokens = (await response.json())["details"]["tokens"]
    return [(token["id"], token["logprob"]) for token in tokens]


@dataclass
class Soak:
    http: aiohttp.ClientSession
    server: Server
    cases: list[tuple[Body, Answer]]
    seconds: float
    start: float = field(default_factory=time.monotonic)
    counts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    health_seconds: list[float] = field(default_factory=list)
    resident_bytes: list[int] = field(default_factory=list)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    async def client(self, rng: random.Random) -> None:
        while self.elapsed < self.seconds:
            acts = [self.finish, self.leave_at_any_time, self.leave_in_mid_stream, self.send_bad_body]
            (act,) = rng.choices(acts, weights=[6, 1, 1, 2])
            try:
                self.counts[await act(rng)] += 1
            except Refused:
                self.counts["refused with 429"] += 1
                await asyncio.sleep(0.1)
            except (RuntimeError, aiohttp.ClientError, TimeoutError) as error:
                self.faults[repr(error)[:200]] += 1
                await asyncio.sleep(1)

    async def finish(self, rng: random.Random) -> str:
        body, alone = rng.choice(self.cases)
        if await ask(self.http, body, stream=rng.random() < 0.6) != alone:
            raise RuntimeError(f"the answer to {body['inputs'][-12:]!r} differs from its answer alone")
        return "answered as when alone"

    async def leave_at_any_time(self, rng: random.Random) -> str:
        try:
            await asyncio.wait_for(self.finish(rng), rng.expovariate(1 / 8))
        except TimeoutError:
            return "disconnected"
        return "answered as when alone"

    async def leave_in_mid_stream(self, rng: random.Random) -> str:
        async with self.http.post("/generate_stream", json=rng.choice(self.cases)[0]) as response:
            await check_status(response)
            await response.content.readline()
            response.close()
        return "disconnected"

    async def send_bad_body(self, rng: random.Random) -> str:
        async with self.http.post("/generate", data=rng.choice(BAD_BODIES)) as response:
            if not 400 <= response.status < 500:
                raise RuntimeError(f"a bad body got status {response.status}")
        return "bad bodies refused"

    async def watch(self) -> None:
        launcher = psutil.Process(self.server.process.pid)
        processes = [launcher, *launcher.children()]
        with tqdm(total=round(self.seconds), unit="s", desc="soak", disable=None) as progress:
            while self.elapsed < self.seconds:
                sent = time.perf_counter()
                async with self.http.get("/health") as response:
                    if response.status != 200:
                        self.faults[f"/health answered {response.status}"] += 1
                self.health_seconds.append(time.perf_counter() - sent)
                if self.elapsed > WARM_UP_SHARE * self.seconds:
                    self.resident_bytes.append(sum(process.memory_info().rss for process in processes))
                progress.update(int(self.elapsed) - progress.n)
                await asyncio.sleep(0.1)


async def run(server: Server, seconds: float, clients: int, distinct: int) -> Soak:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
        requests = tqdm(make_requests(distinct, random.Random(0)), desc="answers alone", disable=None)
        soak = Soak(http, server, [(body, await ask(http, body, stream=False)) for body in requests], seconds)
        await asyncio.gather(soak.watch(), *(soak.client(random.Random(seed)) for seed in range(clients)))
    await asyncio.sleep(2)  # for the last disconnects to be noticed
    return soak


def judge(soak: Soak, metrics: dict[str, float]) -> dict[str, bool]:
    """Each promise, with its figure, and whether it was kept."""
    health = 1e3 * float(np.percentile(soak.health_seconds, 99))
    first, peak = soak.resident_bytes[0], max(soak.resident_bytes)
    held = {name: metrics[name] for name in IDLE_GAUGES if metrics[name]}
    preemptions, answers = metrics["shardline_preemptions_total"], soak.counts["answered as when alone"]
    return {
        f"{answers} whole answers, {sum(soak.faults.values())} faults": answers > 0 and not soak.faults,
        f"/health p99 {health:.0f} ms (limit 100)": health < 100,
        f"resident memory {first / 1e6:.0f} MB after warm-up, {peak / 1e6:.0f} MB at most (limit +5%)": (
            peak <= 1.05 * first
        ),
        f"held at the end: {held or 'nothing'}": not held,
        f"{preemptions:.0f} preemptions (the cache must have been full)": preemptions > 0,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--distinct", type=int, default=64, help="different requests that the clients draw from")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()

    model = Repository.open(arguments.model)
    model.fetch_weights(MODEL_WEIGHTS)
    with tempfile.TemporaryDirectory() as adapters:
        for seed, name in enumerate(ADAPTERS):
            tiny_adapter(model.path, Path(adapters, name), seed=seed, strength=0.05)
        with launch(model.path, "--lora-adapter-dir", adapters, *SERVER_FLAGS) as server:
            soak = asyncio.run(run(server, arguments.seconds, arguments.clients, arguments.distinct))
            verdicts = judge(soak, server.metrics())
    for what, count in (soak.counts + soak.faults).most_common():
        print(f"{count:>7}  {what}")
    for promise, kept in verdicts.items():
        print(f"{'ok' if kept else 'FAILED':>7}  {promise}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
