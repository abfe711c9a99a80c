"""Speed on one shard and on several, which share the same cores: `python -m benchmarks.shards`.

The last column is a hash of the answers' ids and logprobs, which must be the same in every row.
"""

import argparse
import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardline_common.settings import DEFAULT_MODEL
from tests.server import Server, launch

USERS = 16
PROMPT_TOKENS = 1024
ORDINARY_IDS = range(100, 250)


def complete(server: Server, seed: int, prompt_tokens: int, new_tokens: int) -> Any:
    prompt = random.Random(seed).choices(ORDINARY_IDS, k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return server.post("/v1/completions", body)["choices"][0]["logprobs"]


def measure(server: Server, tokens: int, rounds: int) -> tuple[list[float], str]:
    """Return the best tokens per second of each load, and the hash."""
    loads = [(1, 8, tokens), (USERS, 8, tokens // 2), (1, PROMPT_TOKENS, 1)]
    speeds, digest = [], hashlib.sha256()
    with ThreadPoolExecutor(USERS) as clients:
        for users, prompt_tokens, new_tokens in loads:
            seconds = []
            for _ in range(rounds):
                start = time.perf_counter()
                calls = [clients.submit(complete, server, user, prompt_tokens, new_tokens) for user in range(users)]
                answers = [call.result() for call in calls]
                seconds.append(time.perf_counter() - start)
            digest.update(repr(answers).encode())
            counted = prompt_tokens if new_tokens == 1 else new_tokens
            speeds.append(users * counted / min(seconds))
    return speeds, digest.hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    print(f"| Shards | Decode, 1 user | Decode, {USERS} users | Prefill, {PROMPT_TOKENS} tokens | Answers |")
    for shards in options.shards:
        plain = ("--speculate", 0, "--prefix-caching", "false")
        with launch(options.model, "--num-shard", shards, *plain, *flags) as server:
            speeds, digest = measure(server, options.tokens, options.rounds)
        print(f"| {shards} | {' | '.join(f'{speed:.0f} tokens/s' for speed in speeds)} | {digest} |", flush=True)


if __name__ == "__main__":
    main()
