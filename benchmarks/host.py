"""Does the host starve a GPU? Streams from a model that sleeps for 5 ms a step: `python -m benchmarks.host`."""

import argparse
import asyncio
import time
from dataclasses import dataclass

import uvloop

from benchmarks.sleeping_server import Server, StreamClient, prompt, sleeping_server

STEP_SECONDS = 0.005
BUSY_STREAMS, BUSY_TARGET = 32, 0.9
RATE_STREAMS, RATE_TARGET = 256, 35_000


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    router_load: float
    """Its share of its one core."""


async def measure(server: Server, streams: int, seconds: float) -> Measurement:
    parameters = {"max_new_tokens": 60_000}
    clients = [StreamClient({"inputs": prompt(128, index), "parameters": parameters}) for index in range(streams)]
    transports = [await client.connect(server) for client in clients]
    await asyncio.sleep(1)

    def read() -> tuple[float, ...]:
        return sum(client.events for client in clients), server.router_seconds(), time.perf_counter()

    before = read()
    await asyncio.sleep(seconds)
    tokens, router_seconds, elapsed = (end - start for start, end in zip(before, read(), strict=True))
    if any(client.closed.done() or not client.events for client in clients):
        raise SystemExit("a stream did not last through the measurement")
    for transport in transports:
        transport.abort()
    await asyncio.sleep(0.5)
    return Measurement(tokens / elapsed, router_seconds / elapsed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="length of each measurement")
    parser.add_argument("--step", type=float, default=STEP_SECONDS, help="a shorter one shows what the host can do")
    args = parser.parse_args()
    with sleeping_server(args.step, RATE_STREAMS, max_concurrent_requests=RATE_STREAMS) as server:
        results = {count: uvloop.run(measure(server, count, args.seconds)) for count in (BUSY_STREAMS, RATE_STREAMS)}
    busy = {streams: result.tokens_per_second / streams * args.step for streams, result in results.items()}

    print("| Streams | Device busy | Streamed tokens/s | Router's share of one core |\n|---|---|---|---|")
    for streams, result in results.items():
        print(f"| {streams} | {busy[streams]:.1%} | {result.tokens_per_second:,.0f} | {result.router_load:.0%} |")
    if busy[BUSY_STREAMS] < BUSY_TARGET or results[RATE_STREAMS].tokens_per_second < RATE_TARGET:
        raise SystemExit(
            f"Below target: {BUSY_TARGET:.0%} busy with {BUSY_STREAMS} streams, "
            f"{RATE_TARGET:,} tokens/s with {RATE_STREAMS}."
        )


if __name__ == "__main__":
    main()
