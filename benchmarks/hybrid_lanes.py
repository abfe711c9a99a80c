"""A hybrid without native code, in the paged and in the stock lane: `python -m benchmarks.hybrid_lanes`."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.race.models import SHAPES, TITLES, model_path
from tests.server import Server, launch

TARGET = 4.0
"""The paged lane's tokens per second, over the stock lane's."""


def measure(server: Server, users: int, prompt_tokens: int, new_tokens: int) -> float:
    """Return the output tokens per second of all users together. No two prompts share a prefix."""
    generator = random.Random(new_tokens)
    prompts = [generator.choices(range(10, 250), k=prompt_tokens) for _ in range(users)]

    def complete(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
        with server.open("/v1/completions", body, timeout=3600) as reply:  # The stock lane takes minutes.
            return int(json.load(reply)["usage"]["completion_tokens"])

    started = time.perf_counter()
    with ThreadPoolExecutor(users) as threads:
        tokens = sum(threads.map(complete, prompts))
    return tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="granite", help=f"a folder, or one of {', '.join(SHAPES)}")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("flags", nargs="*", help="after --, more flags for the server")
    options = parser.parse_args()
    path = model_path(options.model) if options.model in SHAPES else Path(options.model)

    rates = {}
    for lane, lane_flags in {"paged": [], "stock": ["--disable-paged-lane"]}.items():
        # Random weights repeat themselves, so drafts would flatter the paged lane.
        with launch(path, "--speculate", 0, *lane_flags, *options.flags) as server:
            if server.get("/info")["implementation"] != lane:
                raise SystemExit(f"The model did not take the {lane} lane:\n{server.logs}")
            measure(server, users=2, prompt_tokens=4, new_tokens=2)  # a warm-up
            rates[lane] = measure(server, options.users, options.prompt_tokens, options.new_tokens)

    print(f"| {options.users} users on {TITLES.get(options.model, path.name)} | Tokens/s | Over the stock lane |")
    print("|---|--:|--:|")
    for lane, rate in rates.items():
        print(f"| {lane} | {rate:.1f} | {rate / rates['stock']:.1f}x |")
    if rates["paged"] < TARGET * rates["stock"]:
        raise SystemExit(f"The paged lane is below the target of {TARGET:g} times the stock lane.")


if __name__ == "__main__":
    main()
