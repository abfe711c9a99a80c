"""Kills shards and replicas under load, and compares every answer with its twin from a server that nothing disturbed.

The load comes in waves. Each has one kill, and ends when its answers are complete and both replicas are ready again.
The seed sets the requests, the victims, and how many answers precede each kill.
"""

import asyncio
import itertools
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
from tqdm import tqdm

from benchmarks.soak.chaos_load import Case, CaseMaker, comparable, write_model
from examples.moving_stream import stream
from tests.server import free_port, launch

SHARD, REPLICA, BOTH = "a shard", "a replica", "both replicas"
KILLS = [(SHARD, 2), (REPLICA, 1), (BOTH, 2), (SHARD, 1), (REPLICA, 2)]
"""What is killed, and the shard count of the replica that it is in or that goes first."""
CLIENTS = 24
PATIENCE = 300
"""Seconds that a client goes on trying without getting an event."""
# Fewer slots than adapters and a cache that cannot hold all clients, so that both are fought over.
FLAGS = ("--threads", 1, "--max-loaded-adapters", 2, "--max-batch-total-tokens", 2048)

Answer = list[str]
"""The data of each event, or the one body of a reply that is not streamed."""


class Replica:
    """A server that comes back on the same port."""

    def __init__(self, model: Path, *flags: object) -> None:
        self._model = model
        self._flags = flags
        self._port = free_port()
        self._running = ExitStack()
        self.start()

    def start(self) -> None:
        self.close()
        self.server = self._running.enter_context(launch(self._model, *self._flags, port=self._port, wait=False))

    def close(self) -> None:
        self._running.close()

    def kill(self, rank: int, *, whole: bool) -> int:
        """Kill one rank or all processes, and return how many sequences were running.

        The rank is frozen first, so that none of those can end before the kill.
        """
        shard = self.server.children("shardline_shard")[rank]
        launcher = psutil.Process(self.server.process.pid)
        victims = [launcher, *launcher.children(recursive=True)] if whole else [shard]
        shard.suspend()
        time.sleep(0.1)  # for the router to take in the last reply
        running = self.server.metrics()["tgi_batch_current_size"]
        for process in victims:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return int(running)


@dataclass
class Client:
    urls: Sequence[str]
    retries: int = 0
    moves: int = 0
    """The retries that took a stream up in its middle."""
    answered: int = 0
    answer_came: asyncio.Event = field(default_factory=asyncio.Event)

    async def ask_all(self, cases: Sequence[Case]) -> list[Answer]:
        """Take the servers in turns."""
        trace = aiohttp.TraceConfig()
        trace.on_request_start.append(self._count_attempt)
        trace.on_request_end.append(self._count_move)
        places = asyncio.Semaphore(CLIENTS)
        self.retries -= len(cases)

        async def ask(index: int, case: Case) -> Answer:
            first = index % len(self.urls)
            urls = [url + case.path for url in (*self.urls[first:], *self.urls[:first])]
            async with places:
                if case.is_streamed:
                    answer = [data async for data in stream(session, urls, case.body, PATIENCE)]
                else:
                    answer = [await _whole_reply(session, urls, case.body)]
            self.answered += 1
            self.answer_came.set()
            return answer

        timeout = aiohttp.ClientTimeout(sock_read=PATIENCE)
        async with aiohttp.ClientSession(timeout=timeout, trace_configs=[trace]) as session:
            return await asyncio.gather(*itertools.starmap(ask, enumerate(cases)))

    async def wait_for_answers(self, count: int) -> None:
        while self.answered < count:
            self.answer_came.clear()
            await self.answer_came.wait()

    async def _count_attempt(self, _session: object, _context: object, _request: object) -> None:
        self.retries += 1

    async def _count_move(self, _session: object, _context: object, request: aiohttp.TraceRequestEndParams) -> None:
        if request.response.ok and request.headers.get("Last-Event-ID", "0") != "0":
            self.moves += 1


async def _whole_reply(session: aiohttp.ClientSession, urls: Sequence[str], body: object) -> str:
    deadline = time.monotonic() + PATIENCE
    turns = itertools.cycle(urls)
    while True:
        try:
            async with session.post(next(turns), json=body) as response:
                if 400 <= response.status < 500:
                    raise ValueError(await response.text())
                response.raise_for_status()
                return await response.text()
        except aiohttp.ClientError:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)


@dataclass
class Chaos:
    replicas: dict[int, Replica]
    """By their shard counts."""
    rng: random.Random
    # These three are by what was killed.
    kills: Counter[str] = field(default_factory=Counter)
    hits: Counter[str] = field(default_factory=Counter)
    """The sequences that were running."""
    retries: Counter[str] = field(default_factory=Counter)
    moves: int = 0
    loaded_blocks: float = 0
    """The most that one replica has read from the state folder."""

    async def wave(self, cases: Sequence[Case], what: str, shards: int) -> list[Answer]:
        client = Client([replica.server.url for replica in self.replicas.values()])
        answers_before = self.rng.randint(1, max(len(cases) // 2, 1))
        rank = self.rng.randrange(shards)

        async def disturb() -> None:
            await client.wait_for_answers(answers_before)
            await asyncio.to_thread(self._kill, what, shards, rank)

        answers, _ = await asyncio.gather(client.ask_all(cases), disturb())
        self.retries[what] += client.retries
        self.moves += client.moves
        return answers

    def wait_until_ready(self) -> None:
        for replica in self.replicas.values():
            replica.server.wait_until_ready()
            loaded = replica.server.metrics()["shardline_kv_blocks_loaded_total"]
            self.loaded_blocks = max(self.loaded_blocks, loaded)

    def _kill(self, what: str, shards: int, rank: int) -> None:
        self.kills[what] += 1
        first = self.replicas[shards]
        self.hits[what] += first.kill(rank, whole=what != SHARD)
        if what == BOTH:
            (other,) = (replica for replica in self.replicas.values() if replica is not first)
            self.hits[what] += other.kill(rank=0, whole=True)
            other.start()
        if what != SHARD:
            first.start()


def run_chaos(count: int, waves: int, seed: int, more_flags: Sequence[str]) -> dict[str, bool]:
    """Return each promise, with its figure, and whether it was kept."""
    rng = random.Random(seed)
    cases = [CaseMaker(rng).case() for _ in range(count)]
    equal = 0
    with tempfile.TemporaryDirectory() as directory, ExitStack() as running:
        model, adapters = write_model(Path(directory))
        flags = (*FLAGS, "--lora-adapter-dir", adapters, *more_flags)
        shared = ("--state-dir", Path(directory, "state"), "--max-shard-restarts", waves)
        replicas = {}
        for shards in (1, 2):
            replicas[shards] = running.enter_context(closing(Replica(model, *flags, *shared, "--num-shard", shards)))
        undisturbed = running.enter_context(launch(model, *flags))

        chaos = Chaos(replicas, rng)
        for wave in tqdm(range(waves), desc="kills", disable=None):
            chaos.wait_until_ready()
            own_cases = cases[wave * count // waves : (wave + 1) * count // waves]
            answers = asyncio.run(chaos.wave(own_cases, *KILLS[wave % len(KILLS)]))
            twin_cases = [case.twin(answer) for case, answer in zip(own_cases, answers, strict=True)]
            twins = asyncio.run(Client([undisturbed.url]).ask_all(twin_cases))
            equal += sum(map(_is_like_its_twin, own_cases, answers, twins))
        chaos.wait_until_ready()
        servers = [undisturbed, *(replica.server for replica in replicas.values())]
        fingerprints = {server.get("/info")["fingerprint"] for server in servers}

    for feature, uses in Counter(feature for case in cases for feature in case.features).most_common():
        print(f"{uses:>7}  {feature}")
    verdicts = {
        f"{equal} of {count} answers equal their undisturbed twins": equal == count,
        f"{len(fingerprints)} fingerprint among servers of 1 and 2 shards": len(fingerprints) == 1,
        f"{chaos.moves} streams were taken up in their middle": chaos.moves > 0,
        f"a replica loaded {chaos.loaded_blocks:.0f} blocks from the state folder": chaos.loaded_blocks > 0,
        f"{chaos.retries[SHARD]} retries after the death of a shard (limit 0)": chaos.retries[SHARD] == 0,
    }
    for what in (SHARD, REPLICA, BOTH):
        hits = chaos.hits[what]
        verdicts[f"{chaos.kills[what]} kills of {what} hit {hits} running sequences (at least 1)"] = hits > 0
    return verdicts


def _is_like_its_twin(case: Case, answer: Answer, twin: Answer) -> bool:
    lines = itertools.zip_longest(comparable(answer).split("\n"), comparable(twin).split("\n"))
    for number, (line, twin_line) in enumerate(lines, start=1):
        if line != twin_line:
            print(f"Event {number} of {case}\n  is {line}\n  and in its twin {twin_line}")
            return False
    return True
