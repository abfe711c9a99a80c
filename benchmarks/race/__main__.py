"""Race servers on the same work. They take turns, so that noise hits all alike; nothing else may run meanwhile."""

import argparse
import asyncio
import shlex
import statistics
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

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
"""In the other precisions, shardline serves the very file that llama.cpp does."""
PLAIN_WORK = ["solo", "crowd", "long"]
RACES = {
    "360m": {"16-bit": [*PLAIN_WORK, "warm", "copy", "deep", "agent"], "int8": PLAIN_WORK},
    "1.7b": {"Q4_K_M": ["solo", "long"], "Q2_K": ["solo", "long"]},
    "experts": {"int8": ["solo", "long"]},
    "hybrid": {"16-bit": ["solo", "long"]},
    "smolvlm": {"16-bit": ["picture"]},
}
"""By model: the precisions that are raced by default, and their workloads."""
AGAINST_FLAGS = [*PLAIN_WORK, "warm", "copy", "edit"]
SINGLE_ROUND = {"agent"}  # which takes minutes, and so evens out the noise by itself


class Entrant(NamedTuple):
    server: str
    setting: str = ""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--model", choices=TITLES, default="360m")
    parser.add_argument("--precision", choices=peers.PEERS, help="default: by the model, or 16-bit with --against")
    parser.add_argument("--only", type=lambda text: text.split(","), help=f"some of {','.join(WORK)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=lambda text: text.split(","), help="some formats, as in bf16,fp16, or none")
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


@asynccontextmanager
async def connect(urls: dict[Entrant, str], seed: int) -> AsyncIterator[dict[Entrant, Client]]:
    timeout, connector = aiohttp.ClientTimeout(total=3600), aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as http:
        clients = {entrant: Client(http, url, seed) for entrant, url in urls.items()}
        for client in clients.values():
            await client.seconds(client.words(512), new_tokens=8)  # allocates the buffers of a full step
        yield clients


async def take_turns(urls: dict[Entrant, str], work: str, args: argparse.Namespace) -> dict[Entrant, float]:
    """Return each server's median speed. After the first round, a server goes on only in its fastest setting."""
    async with connect(urls, args.seed + list(WORK).index(work)) as clients:
        first = {entrant: await WORK[work](client) for entrant, client in clients.items()}
        fastest = {entrant.server: entrant for entrant in sorted(first, key=first.__getitem__)}
        runs = {entrant: [speed] for entrant, speed in first.items() if entrant in fastest.values()}
        order = deque(runs)
        for _ in range(0 if work in SINGLE_ROUND else args.rounds - 1):
            order.rotate(-1)  # so that no server always goes first
            for entrant in order:
                runs[entrant].append(await WORK[work](clients[entrant]))
    return {entrant: statistics.median(speeds) for entrant, speeds in runs.items()}


async def side_note(url: str, args: argparse.Namespace) -> str:
    async with connect({Entrant("shardline"): url}, args.seed - 1) as clients:
        (client,) = clients.values()
        if args.against:
            costs = await schema_costs(client, args.rounds)
            return (
                f"A JSON schema changed the time per token of `crowd` by {statistics.median(costs):+.1%}: the median "
                f"of back-to-back pairs, which ranged from {min(costs):+.1%} to {max(costs):+.1%}."
            )
        gap, first_token = await stream_gap(client)
        return (
            f"While 2,048 tokens were prefilled, the longest gap in another stream was {gap:.2f} s, "
            f"{gap / first_token:.0%} of that prompt's {first_token:.1f} s to its first token."
        )


def run_heat(heat: Heat, rivals: list[peers.Peer], args: argparse.Namespace) -> None:
    model, flags = model_path(args.model), FLAGS.get(heat.title, [])
    if heat.title not in FLAGS:
        model = peers.prepare(peers.Peer("llama.cpp", heat.title), args.model)
    usual = AGAINST_FLAGS if args.against else RACES.get(args.model, {}).get(heat.title, PLAIN_WORK)
    settings: defaultdict[str, list[str]] = defaultdict(list)
    with ExitStack() as servers:
        start = time.perf_counter()
        ours = servers.enter_context(launch(model, *flags))
        ready, memory = time.perf_counter() - start, ours.children("shardline_shard")[0].memory_info().rss
        urls = {Entrant("shardline"): ours.url}
        for other in args.against or ():
            urls[Entrant(f"`{other}`")] = servers.enter_context(launch(model, *flags, *shlex.split(other))).url
        for work in args.only or usual:
            with ExitStack() as others:
                for peer in rivals:
                    for setting in peers.SETTINGS[peer.program]:
                        serving = peers.serve(peer, peers.prepare(peer, args.model), work, usable_cores(), setting)
                        urls[Entrant(peer.name, setting)] = others.enter_context(serving)
                speeds = asyncio.run(take_turns(urls, work, args))
            heat.speeds[work] = {entrant.server: speed for entrant, speed in speeds.items()}
            for entrant in speeds:
                if entrant.setting:
                    settings[f"{entrant.server} ran with `{entrant.setting}`"].append(work)
            print(*([heat.header()] if len(heat.speeds) == 1 else []), heat.row(work), sep="\n", flush=True)
        heat.notes += [f"{choice} on `{'`, `'.join(works)}`." for choice, works in settings.items()]
        if not args.against:
            heat.notes.append(f"shardline was ready in {ready:.1f} s, and its shard then held {memory / 1e6:,.0f} MB.")
        if not args.only and heat.title == "16-bit" and args.model == "360m":
            heat.notes.append(asyncio.run(side_note(ours.url, args)))
    print("", *heat.notes, "", sep="\n", flush=True)


def main() -> None:
    args = parse_arguments()
    precisions = ["16-bit"] if args.against else list(RACES.get(args.model, ["16-bit", "int8"]))
    if args.precision:
        precisions = [args.precision]
    ops = CpuOps(torch.bfloat16)
    formats = ["none"] if args.against else args.peers
    rivals = {name: peers.chosen(args.model, name, formats, ops.instruction_set) for name in precisions}
    for peer in (peer for group in rivals.values() for peer in group):
        peers.prepare(peer, args.model)
    if args.prepare:
        return

    limits, size = measure_limits(ops), Size.of(model_path(args.model))
    machine = f"{ops.threads} cores of {device_name(ops.device)} ({ops.instruction_set})"
    intro = (
        f"On {machine}, which read {limits.bandwidth / 1e9:.0f} GB/s and peak at "
        f"{2 * limits.multiply_adds['bfloat16'] / 1e9:.0f} GFLOP/s on 16-bit weights and "
        f"{2 * limits.multiply_adds['int8'] / 1e9:.0f} on 8-bit ones. "
        + (f"Medians of {args.rounds} rounds." if args.rounds > 1 else "One round.")
    )
    print(intro, end="\n\n", flush=True)
    heats = [Heat(precision, against_peers=not args.against) for precision in precisions]
    for heat in heats:
        if size is not None and heat.against_peers:
            heat.bounds = bounds(size, limits, heat.title)
        run_heat(heat, rivals[heat.title], args)
    if args.write and (args.against or args.model in RACES):
        section = f"{'flags' if args.against else 'race'} {args.model}"
        report.write_section(section, "\n\n".join([intro, *(heat.markdown() for heat in heats)]))
        if section == "race 360m" and all(rivals.values()):
            report.plot(heats, f"{TITLES[args.model]} on {machine}")


if __name__ == "__main__":
    main()
