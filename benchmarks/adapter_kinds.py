"""What each kind of adapter costs its own users, and others: `python -m benchmarks.adapter_kinds`.

The workload is the race's `crowd`. PEFT writes the adapters. Shares are of the base model's throughput, measured
before any adapter is loaded.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.adapters import crowd
from benchmarks.race.models import HUB_IDS, model_path
from benchmarks.race.work import CROWD, Client
from tests.adapters import trained_adapter
from tests.checkpoints import stock_model
from tests.server import launch

KINDS: dict[str, dict[str, Any]] = {
    "lora": {},
    "dora": {"use_dora": True},
    "saved-tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "trained-tokens": {"trainable_token_indices": list(range(1000, 1100))},
}


async def measure(url: str, base: str, kinds: list[str]) -> None:
    async with aiohttp.ClientSession() as http:
        client = Client(http, url, seed=0)
        await client.seconds(client.words(16), new_tokens=8)
        before = await crowd(client, [base] * len(CROWD))
        print("| Requests for | Seconds to load | Tokens/s | Share |\n|---|--:|--:|--:|")
        print(f"| the base model | | {before:.1f} | 100% |")
        for kind in kinds:
            start = time.perf_counter()
            async with client.post(client.words(1), 1, model=kind) as response:
                response.raise_for_status()
            loading = time.perf_counter() - start
            rate = await crowd(client, [kind] * len(CROWD))
            print(f"| {kind} | {loading:.2f} | {rate:.1f} | {rate / before:.0%} |")
        after = await crowd(client, [base] * len(CROWD))
        print(f"| the base model, with all these loaded | | {after:.1f} | {after / before:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=HUB_IDS, default="135m")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--threads", help="the server's flag")
    options = parser.parse_args()
    model = model_path(options.model)
    flags = ["--threads", options.threads] if options.threads else []
    with tempfile.TemporaryDirectory() as directory:
        for kind in options.kinds:
            trained_adapter(stock_model(model), Path(directory, kind), r=16, target_modules="all-linear", **KINDS[kind])
        with launch(model, "--lora-adapter-dir", directory, "--speculate", "0", *flags) as server:
            asyncio.run(measure(server.url, server.get("/info")["model_id"], options.kinds))


if __name__ == "__main__":
    main()
