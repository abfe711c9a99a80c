"""The router's time and memory at ten times the usual sizes: `python -m benchmarks.scaling`. Linux only."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import uvloop

from benchmarks.sleeping_server import Server, StreamClient, prompt, sleeping_server

FACTOR = 10
ALLOWANCE = 1.25
"""For noise. A cost that grew with the square would be far beyond it."""
# Less than this is the allocator's business, and a ratio to it would mean nothing.
MEMORY_FLOOR_MB = 2.0
BATCH_SIZE = 32


@dataclass(frozen=True)
class Load:
    requests: int
    prompt_tokens: int
    new_tokens: int


USUAL = {
    "prompt_tokens": Load(requests=64, prompt_tokens=4_000, new_tokens=1),
    "new_tokens": Load(requests=16, prompt_tokens=32, new_tokens=500),
    "requests": Load(requests=128, prompt_tokens=200, new_tokens=32),
}


async def send(server: Server, load: Load, first_seed: int) -> None:
    """All at once, with stop strings that are often begun and never completed."""
    parameters = {"max_new_tokens": load.new_tokens, "stop": [" w1 never", " w2 never"], "details": True}
    seeds = range(first_seed, first_seed + load.requests)
    clients = [StreamClient({"inputs": prompt(load.prompt_tokens, seed), "parameters": parameters}) for seed in seeds]
    await asyncio.gather(*(client.connect(server) for client in clients))
    await asyncio.gather(*(client.closed for client in clients))
    if any(client.events != load.new_tokens for client in clients):
        raise SystemExit(f"an answer is incomplete under {load}")


def peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.router.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def measure(load: Load, rounds: int) -> tuple[float, float]:
    """Processor seconds for a round, and the growth of peak memory in the first, in a router of its own."""
    with sleeping_server(0.001, BATCH_SIZE, max_concurrent_requests=max(load.requests, BATCH_SIZE)) as server:
        uvloop.run(send(server, Load(4, 32, 32), first_seed=rounds * load.requests))
        seconds, megabytes = server.router_seconds(), peak_megabytes(server)
        uvloop.run(send(server, load, first_seed=0))
        growth = peak_megabytes(server) - megabytes
        for index in range(1, rounds):
            uvloop.run(send(server, load, first_seed=index * load.requests))
        return (server.router_seconds() - seconds) / rounds, growth


def main() -> None:
    print("| Grows | From, to | Router seconds | Ratio | Added MB | Ratio |\n|---|---|---|---|---|---|")
    worst = 0.0
    for name, usual in USUAL.items():
        size = getattr(usual, name)
        seconds, megabytes = measure(usual, rounds=3)  # One is too short to time.
        more_seconds, more_megabytes = measure(replace(usual, **{name: FACTOR * size}), rounds=1)
        time_ratio, memory_ratio = more_seconds / seconds, more_megabytes / max(megabytes, MEMORY_FLOOR_MB)
        worst = max(worst, time_ratio, memory_ratio)
        print(
            f"| {name} | {size:,}, {FACTOR * size:,} | {seconds:.2f}, {more_seconds:.2f} | {time_ratio:.1f} "
            f"| {megabytes:.1f}, {more_megabytes:.1f} | {memory_ratio:.1f} |",
            flush=True,
        )
    if worst > FACTOR * ALLOWANCE:
        raise SystemExit(f"A cost grew {worst:.1f} times for {FACTOR} times the work.")


if __name__ == "__main__":
    main()
