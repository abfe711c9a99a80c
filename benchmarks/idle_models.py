"""One user's decoding speed in a server of its own, and beside idle models. Also the pause of a killed shard.

python -m benchmarks.idle_models [--model ID] [--idle ID ...]
"""

import argparse
import json
import statistics
import tempfile
import time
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


def tokens_per_second(server: Server, tokens: int, runs: int) -> float:
    seconds_for(server, tokens)
    return tokens / statistics.median(seconds_for(server, tokens) for _ in range(runs))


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
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=10)
    arguments, flags = parser.parse_known_args()

    with launch(arguments.model, *flags) as server:
        print(f"alone: {tokens_per_second(server, arguments.tokens, arguments.runs):.1f} tokens/s")
        server.children("shardline_shard")[0].kill()
        print(f"from a kill to the next token: {seconds_for(server, 1):.1f} s")

    tables = {"busy": arguments.model} | {f"idle{index}": model for index, model in enumerate(arguments.idle)}
    with tempfile.TemporaryDirectory() as directory:
        path, port = Path(directory, "models.toml"), free_port()
        path.write_text("".join(f"[{name}]\nmodel-id = {json.dumps(model)}\n" for name, model in tables.items()))
        with start([*SERVE, "--models", path, "--port", port, *flags], port) as server:
            server.wait_until_ready()
            if server.metrics()["shardline_model_loaded"] != len(tables):
                raise SystemExit(f"A model did not load:\n{server.logs}")
            speed = tokens_per_second(server, arguments.tokens, arguments.runs)
            print(f"beside {len(arguments.idle)} idle models: {speed:.1f} tokens/s")
            print(f"all idle: {idle_cores(server, arguments.idle_seconds):.1%} of a core")


if __name__ == "__main__":
    main()
