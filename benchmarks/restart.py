"""What `--state-dir` gains after a restart, and what its writes cost a stream: `python -m benchmarks.restart`.

A conversation's next turn is timed to its first token: on a server that has never seen it, after a restart with the
files in the page cache, and after one with the files on the disk alone. Then a server that writes and one that does not
take turns at the same streams.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.race.models import HUB_IDS, model_path
from benchmarks.race.work import WORDS
from tests.server import Server, events, launch

MIN_SPEEDUP = 20
MAX_WRITING_COST = 0.05
QUESTION_TOKENS = 16

Messages = list[dict[str, str]]


class Turn(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    text: str


def words(count: int, seed: int) -> str:
    return "".join(" " + word for word in random.Random(seed).choices(WORDS, k=count))


def chat(server: Server, messages: Messages) -> Turn:
    body = {"messages": messages, "max_tokens": 16, "ignore_eos": True, "temperature": 0, "stream": True}
    start = time.perf_counter()
    times, texts = [], []
    with server.open("/v1/chat/completions", body | {"stream_options": {"include_usage": True}}) as response:
        for chunk in events(response):
            for choice in chunk["choices"]:
                if choice["delta"].get("content"):
                    times.append(time.perf_counter() - start)
                    texts.append(choice["delta"]["content"])
    usage = chunk["usage"]
    return Turn(times[0], usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], "".join(texts))


def warm_up(server: Server) -> None:
    chat(server, [{"role": "user", "content": "Hello"}])


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stream_seconds(server: Server, new_tokens: int, other_prompt_tokens: int, seed: int) -> float:
    """Time a stream from its first token to its last. Another user's prompt, if any, arrives with its first token."""
    body = {"prompt": words(16, seed), "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    with ThreadPoolExecutor(1) as other_user, server.open("/v1/completions", body) as response:
        chunks = events(response)
        next(chunks)
        start = time.perf_counter()
        other = None
        if other_prompt_tokens:
            other = other_user.submit(server.generate, words(other_prompt_tokens, seed + 1), max_new_tokens=1)
        list(chunks)
        seconds = time.perf_counter() - start
    if other is not None:
        other.result()
    time.sleep(0.3)  # The last blocks are written now, and not during the other server's turn.
    return seconds


def writing_cost(plain: Server, writing: Server, new_tokens: int, other_prompt_tokens: int, rounds: int) -> float:
    """Return the median share by which a stream is slower on the server that writes."""
    costs = []
    for number in range(rounds):
        seed = 2 * (number + rounds * other_prompt_tokens) + 10
        order = (plain, writing) if number % 2 else (writing, plain)
        seconds = {server.port: stream_seconds(server, new_tokens, other_prompt_tokens, seed) for server in order}
        costs.append(seconds[writing.port] / seconds[plain.port] - 1)
    return statistics.median(costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("--model", choices=HUB_IDS, default="360m")
    parser.add_argument("--tokens", type=int, default=6000, help="in the conversation")
    parser.add_argument("--stream-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--directory", help="on the disk to measure; by default the temporary directory")
    options, flags = parser.parse_known_args()
    model = model_path(options.model)
    other_prompt_tokens = 4 * options.stream_tokens
    messages = [{"role": "user", "content": words(options.tokens, seed=0)}]

    with tempfile.TemporaryDirectory(dir=options.directory) as state:
        with launch(model, "--state-dir", state, *flags) as server:
            messages.append({"role": "assistant", "content": chat(server, messages).text})
        messages.append({"role": "user", "content": words(QUESTION_TOKENS, seed=1)})
        written = set(Path(state, "prefixes").iterdir())
        with launch(model, "--state-dir", state, *flags) as server:
            warm_up(server)
            from_page_cache = chat(server, messages)
        for path in set(Path(state, "prefixes").iterdir()) - written:
            path.unlink()  # The next restart must find no more than this one did.
        drop_from_page_cache(Path(state, "prefixes"))
        with launch(model, "--state-dir", state, *flags) as writing, launch(model, *flags) as plain:
            warm_up(writing)
            warm_up(plain)
            from_disk, cold = chat(writing, messages), chat(plain, messages)
            alone = writing_cost(plain, writing, options.stream_tokens, 0, options.rounds)
            beside = writing_cost(plain, writing, options.stream_tokens, other_prompt_tokens, options.rounds)

    turns = {"Cold": cold, "Restarted, files in the page cache": from_page_cache, "Restarted, from disk": from_disk}
    print(f"| Next turn, of {cold.prompt_tokens:,} tokens | Cached | First token | Sooner |\n|---|--:|--:|--:|")
    for name, turn in turns.items():
        speedup = cold.first_token_seconds / turn.first_token_seconds
        print(f"| {name} | {turn.cached_tokens:,} | {turn.first_token_seconds:.2f} s | {speedup:.0f}x |")
    print(f"\n| A stream of {options.stream_tokens} tokens | Slower for writing |\n|---|--:|")
    print(f"| Alone | {alone:+.1%} |\n| Beside a prompt of {other_prompt_tokens} tokens | {beside:+.1%} |")
    if len({turn.text for turn in turns.values()}) > 1:
        raise SystemExit("The answers differ.")
    slowest = max(from_page_cache.first_token_seconds, from_disk.first_token_seconds)
    if cold.first_token_seconds < MIN_SPEEDUP * slowest or max(alone, beside) >= MAX_WRITING_COST:
        raise SystemExit(f"Short of the targets: {MIN_SPEEDUP}x sooner, for under {MAX_WRITING_COST:.0%}.")


if __name__ == "__main__":
    main()
