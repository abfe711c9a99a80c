"""`shardline batch` against a saturated server, and its memory as lines grow: `python -m benchmarks.batch`."""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.race.models import HUB_IDS, model_path
from benchmarks.race.work import SAMPLED, WORDS
from shardline_launcher.processes.workers import for_each
from tests.checkpoints import tiny_checkpoint
from tests.server import clean_environment, launch

ROUTE = "/v1/completions"
CONCURRENCY = 128
LINES, PROMPT_WORDS, NEW_TOKENS = 256, 16, 24
THROUGHPUT_TARGET, MOST_GROWTH = 0.95, 1.1
PROCESSES = ("launcher", "router", "shard")

Body = dict[str, Any]


def bodies(count: int, seed: int, new_tokens: int) -> list[Body]:
    draw = random.Random(seed)
    prompts = (" ".join(draw.choices(WORDS, k=PROMPT_WORDS)) for _ in range(count))
    options = {"max_tokens": new_tokens, "ignore_eos": True, "seed": seed} | SAMPLED
    return [{"prompt": prompt} | options for prompt in prompts]


async def server_seconds(url: str, work: list[Body]) -> float:
    """As many clients as the server admits, each with its next request ready."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:

        async def send(body: Body) -> None:
            async with http.post(url + ROUTE, json=body) as response:
                await response.read()

        start = time.perf_counter()
        await for_each(work, send, CONCURRENCY)
        return time.perf_counter() - start


def run_batch(model: Path, work: list[Body], *flags: str) -> tuple[float, dict[str, int]]:
    """Return the seconds from the start of the progress bar to the last answer, and each process's peak memory."""
    peaks = dict.fromkeys(PROCESSES, 0)
    with tempfile.TemporaryDirectory() as directory:
        source, target, log = (Path(directory, name) for name in ("in.jsonl", "out.jsonl", "log"))
        lines = ({"custom_id": str(index), "url": ROUTE, "body": body} for index, body in enumerate(work))
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        command = [sys.executable, "-m", "shardline_launcher", "batch", str(source), "--output", str(target)]
        command += ["--model-id", str(model), *flags]
        with log.open("wb") as file, subprocess.Popen(command, stderr=file, env=clean_environment()) as process:
            while process.poll() is None and b"line/s" not in log.read_bytes():
                time.sleep(0.01)
            start = time.time()
            while process.poll() is None:
                note_peaks(process.pid, peaks)
                time.sleep(0.5)
        if process.returncode:
            raise SystemExit(log.read_text())
        if [json.loads(line)["error"] for line in target.read_bytes().splitlines()] != [None] * len(work):
            raise SystemExit("not every line was answered")
        return target.stat().st_mtime - start, peaks


def note_peaks(launcher: int, peaks: dict[str, int]) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(launcher), *psutil.Process(launcher).children()]:
            for name in PROCESSES:
                if f"shardline_{name}" in process.cmdline():
                    peaks[name] = max(peaks[name], process.memory_info().rss)


def throughput(model: Path, rounds: int) -> bool:
    shares = []
    print("| Round | Server, tokens/s | Batch, tokens/s | Share |\n|---|--:|--:|--:|")
    for seed in range(rounds):
        work = bodies(LINES, seed, NEW_TOKENS)
        with launch(model) as server:  # A new one each time, as the batch has.
            served = LINES * NEW_TOKENS / asyncio.run(server_seconds(server.url, work))
        batched = LINES * NEW_TOKENS / run_batch(model, work)[0]
        shares.append(batched / served)
        print(f"| {seed + 1} | {served:.0f} | {batched:.0f} | {shares[-1]:.0%} |", flush=True)
    print(f"The median share is {statistics.median(shares):.0%}, and the target {THROUGHPUT_TARGET:.0%}.")
    return statistics.median(shares) >= THROUGHPUT_TARGET


def memory() -> bool:
    """A tiny model, so that growth shows. Its cache is small enough for the shorter run to fill it too."""
    with tempfile.TemporaryDirectory() as directory:
        model = tiny_checkpoint("llama", Path(directory))
        flags = ("--max-batch-total-tokens", "16384")
        few, many = (run_batch(model, bodies(count, 0, 8), *flags)[1] for count in (1_000, 10_000))
    print("| Peak memory, MB | 1,000 lines | 10,000 lines |\n|---|--:|--:|")
    for name in PROCESSES:
        print(f"| {name} | {few[name] / 1e6:.0f} | {many[name] / 1e6:.0f} |")
    return all(0 < many[name] <= MOST_GROWTH * few[name] for name in PROCESSES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["throughput", "memory"])
    parser.add_argument("--model", choices=HUB_IDS, default="135m")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    is_fast = options.only == "memory" or throughput(model_path(options.model), options.rounds)
    is_flat = options.only == "throughput" or memory()
    if not (is_fast and is_flat):
        raise SystemExit("The batch is slower than its target." if is_flat else "Memory grows with the lines.")


if __name__ == "__main__":
    main()
