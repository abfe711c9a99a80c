"""One user's decoding speed in a server of its own, and beside idle models. Also the pause of a killed shard.

python -m benchmarks.idle_models [--model ID] [--idle ID ...]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from shardline_common.settings import DEFAULT_MODEL
from tests.server import SERVE, Server, free_port, launch, start

IDLE_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "openai/whisper-tiny",
]
PROMPT = "Write a story about a lighthouse keeper."


def seconds_for(server: Server, tokens: int) -> float:
    started = time.perf_counter()
    server.post(
        "/generate?model=busy", {"inputs": PROMPT, "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}
    )
    return time.perf_counter() - started


def tokens_per_second(servers: Sequence[Server], tokens: int, runs: int) -> list[float]:
    """The servers take turns, since a shared machine's speed drifts. The first run warms them up."""
    seconds = [[seconds_for(server, tokens) for server in servers] for _ in range(1 + runs)]
    return [tokens / statistics.median(own) for own in zip(*seconds[1:], strict=True)]


def idle_cores(server: Server, seconds: float) -> float:
    processes = [psutil.Process(server.process.pid), *server.children()]

    def used() -> float:
        return sum(times.user + times.system for times in (process.cpu_times() for process in processes))

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--idle", nargs="+", default=IDLE_MODELS)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--idle-seconds", type=float, default=10)
    arguments, flags = parser.parse_known_args()

    tables = {"busy": arguments.model} | {f"idle{index}": model for index, model in enumerate(arguments.idle)}
    with tempfile.TemporaryDirectory() as directory:
        path, port = Path(directory, "models.toml"), free_port()
        path.write_text("".join(f"[{name}]\nmodel-id = {json.dumps(model)}\n" for name, model in tables.items()))
        command = [*SERVE, "--models", path, "--port", port, *flags]
        with start(command, port) as server, launch(arguments.model, *flags) as single:
            server.wait_until_ready()
            if server.metrics()["shardline_model_loaded"] != len(tables):
                raise SystemExit(f"A model did not load:\n{server.logs}")
            alone, beside = tokens_per_second([single, server], arguments.tokens, arguments.runs)
            print(f"alone: {alone:.1f} tokens/s; beside {len(arguments.idle)} idle models: {beside:.1f}")
            print(f"all idle: {idle_cores(server, arguments.idle_seconds):.1%} of a core")
            single.children("shardline_shard")[0].kill()
            print(f"from a kill to the next token: {seconds_for(single, 1):.1f} s")


if __name__ == "__main__":
    main()
