"""Race servers on the same work. They take turns, so that noise hits all alike; nothing else may run meanwhile."""

import argparse
import asyncio
import shlex
import statistics
import time
from collections import deque
from contextlib import ExitStack

import aiohttp
import torch

from benchmarks.limits import measure_limits
from benchmarks.race import peers, report
from benchmarks.race.bounds import bounds
from benchmarks.race.models import TITLES, Size, model_path
from benchmarks.race.report import Heat
from benchmarks.race.work import WORK, Client, schema_costs, stream_gap
from shardline_common.process.cores import usable_cores
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.ops.select import device_name
from tests.server import launch

FLAGS = {"16-bit": [], "int8": ["--quantize", "int8"]}
DEFAULT_WORK = {
    "16-bit": ["solo", "crowd", "long", "warm", "copy"],
    "int8": ["solo", "crowd", "long"],
    "flags": list(WORK),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--model", choices=TITLES, default="360m")
    parser.add_argument("--precision", choices=FLAGS, help="default: both against the peers, 16-bit with --against")
    parser.add_argument("--only", type=lambda text: text.split(","), help=f"some of {','.join(WORK)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=lambda text: text.split(","), help="some of f16,bf16,q8_0,fp16,int8, or none")
    parser.add_argument(
        "--against",
        action="append",
        metavar="FLAGS",
        help="race shardline with these flags instead of the peers, as in --against='--speculate 0'; may be repeated",
    )
    parser.add_argument("--seed", type=int, default=time.time_ns())
    parser.add_argument("--prepare", action="store_true", help="build the peers and convert the model, then stop")
    parser.add_argument("--write", action="store_true", help="write docs/ even though --only or --peers is given")
    args = parser.parse_args()
    if unknown := set(args.only or ()) - set(WORK):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORK)}")
    args.write |= not (args.only or args.peers or args.precision)
    return args


async def take_turns(heat: Heat, urls: dict[str, str], names: list[str], args: argparse.Namespace) -> None:
    timeout, connector = aiohttp.ClientTimeout(total=3600), aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as http:
        clients = {server: Client(http, url, args.seed) for server, url in urls.items()}
        for client in clients.values():
            await client.seconds(client.words(512), new_tokens=8)  # allocates the buffers of a full step
        for work in names:
            runs: dict[str, list[float]] = {server: [] for server in clients}
            order = deque(clients)
            for _ in range(args.rounds):
                for server in order:
                    runs[server].append(await WORK[work](clients[server]))
                order.rotate(-1)  # so that no server always goes first
            heat.speeds[work] = {server: statistics.median(speeds) for server, speeds in runs.items()}
            print(*([heat.header()] if work == names[0] else []), heat.row(work), sep="\n", flush=True)
        if heat.bounds and not args.only:
            gap, first_token = await stream_gap(clients["shardline"])
            heat.notes.append(
                f"While 2,048 tokens were prefilled, the longest gap in another stream was {gap:.2f} s, "
                f"{gap / first_token:.0%} of that prompt's {first_token:.1f} s to its first token."
            )
        if args.against and not args.only:
            costs = await schema_costs(clients["shardline"], args.rounds)
            heat.notes.append(
                f"A JSON schema changed the time per token of `crowd` by {statistics.median(costs):+.1%}: the median "
                f"of back-to-back pairs, which ranged from {min(costs):+.1%} to {max(costs):+.1%}."
            )


def run_heat(heat: Heat, rivals: list[peers.Peer], args: argparse.Namespace) -> None:
    model, flags = model_path(args.model), FLAGS[heat.title]
    with ExitStack() as servers:
        start = time.perf_counter()
        ours = servers.enter_context(launch(model, *flags))
        ready, shard = time.perf_counter() - start, ours.children("shardline_shard")[0]
        urls, idle_memory = {"shardline": ours.url}, shard.memory_info().rss
        for other in args.against or ():
            urls[f"`{other}`"] = servers.enter_context(launch(model, *flags, *shlex.split(other))).url
        for peer in rivals:
            urls[peer.name] = servers.enter_context(peers.serve(peer, peers.prepare(peer, args.model), usable_cores()))
        asyncio.run(take_turns(heat, urls, args.only or DEFAULT_WORK["flags" if args.against else heat.title], args))
        if not args.against:
            weights = Size.of(model).weights * (1 if heat.title == "int8" else 2)
            heat.notes.append(
                f"shardline was ready in {ready:.1f} s. With {weights / 1e6:,.0f} MB of weights, its shard held "
                f"{idle_memory / 1e6:,.0f} MB then, and {shard.memory_info().rss / 1e6:,.0f} MB after the race, "
                "when its prefix cache held every prompt."
            )
    print("", *heat.notes, "", sep="\n", flush=True)


def main() -> None:
    args = parse_arguments()
    precisions = [args.precision] if args.precision else ["16-bit"] if args.against else list(FLAGS)
    ops = CpuOps(torch.bfloat16)
    rivals = {name: [] if args.against else peers.chosen(name, args.peers, ops.instruction_set) for name in precisions}
    for peer in (peer for group in rivals.values() for peer in group):
        peers.prepare(peer, args.model)
    if args.prepare:
        return

    limits, size = measure_limits(ops), Size.of(model_path(args.model))
    machine = f"{ops.threads} cores of {device_name(ops.device)} ({ops.instruction_set})"
    intro = (
        f"On {machine}, which read {limits.bandwidth / 1e9:.0f} GB/s and peak at "
        f"{2 * limits.multiply_adds['bfloat16'] / 1e9:.0f} GFLOP/s on floats and "
        f"{2 * limits.multiply_adds['int8'] / 1e9:.0f} on integers. "
        + (f"Medians of {args.rounds} rounds." if args.rounds > 1 else "One round.")
    )
    print(intro, end="\n\n", flush=True)
    heats = [Heat(n, bounds={} if args.against else bounds(size, limits, n, ops.instruction_set)) for n in precisions]
    for heat in heats:
        run_heat(heat, rivals[heat.title], args)
    if args.write:
        section = f"{'flags' if args.against else 'race'} {args.model}"
        report.write_section(section, "\n\n".join([intro, *(heat.markdown() for heat in heats)]))
        if section == "race 360m" and all(rivals.values()):
            report.plot(heats, f"{TITLES[args.model]} on {machine}")


if __name__ == "__main__":
    main()
