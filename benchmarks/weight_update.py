"""A weight update from disk against a restart: `python -m benchmarks.weight_update`.

Both end with the first token from the new weights, and both read files that are in the page cache. The memory is the
most that the shard held during an update beyond what it held before, without the mapped files, which the system can
drop.
"""

import argparse
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

from shardline_launcher.prepare.download import MODEL_WEIGHTS, Repository
from tests.server import Server, launch

TARGET_SHARE = 1 / 3
TARGET_LAYERS = 2
MEGABYTE = 1e6


def write_checkpoints(model_id: str, directory: Path) -> tuple[list[Path], int]:
    """Return two checkpoints that differ in every tensor, and the bytes of one layer."""
    repository = Repository.open(model_id)
    repository.fetch_weights(MODEL_WEIGHTS)
    first, second = (shutil.copytree(repository.path, directory / name) for name in ("first", "second"))
    tensors = load_file(first / "model.safetensors")
    save_file({name: tensor * 1.01 for name, tensor in tensors.items()}, second / "model.safetensors")
    return [first, second], sum(tensor.nbytes for name, tensor in tensors.items() if ".layers.0." in name)


def first_token(server: Server) -> object:
    return server.generate("The capital of France is", max_new_tokens=1)["details"]["tokens"]


@contextmanager
def watching_memory(process: psutil.Process) -> Iterator[list[int]]:
    """Collect the process's private bytes, every few milliseconds."""
    samples: list[int] = []
    done = threading.Event()

    def sample() -> None:
        memory = process.memory_info()
        samples.append(memory.rss - memory.shared)

    def watch() -> None:
        while not done.wait(0.005):
            sample()

    sample()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    restarts, updates, extra_bytes = [], [], []
    with tempfile.TemporaryDirectory() as directory:
        checkpoints, layer_bytes = write_checkpoints(arguments.model_id, Path(directory))
        expected = None
        for round_number in range(arguments.rounds):
            served, other = checkpoints[round_number % 2], checkpoints[1 - round_number % 2]
            started = time.perf_counter()
            with launch(served, "--enable-training-api", *flags) as server:
                token = first_token(server)
                restarts.append(time.perf_counter() - started)
                if expected not in (None, token):
                    raise SystemExit("An updated server and a restarted one gave different answers.")
                with watching_memory(server.children("shardline_shard")[0]) as samples:
                    started = time.perf_counter()
                    server.post("/update_weights_from_disk", {"model_path": str(other)})
                    expected = first_token(server)
                    updates.append(time.perf_counter() - started)
                extra_bytes.append(max(samples) - samples[0])

    restart, update, extra = statistics.median(restarts), statistics.median(updates), max(extra_bytes)
    print("| Restart | Update | Share | Extra memory | One layer |\n|--:|--:|--:|--:|--:|")
    print(
        f"| {restart:.2f} s | {update:.2f} s | {update / restart:.0%} "
        f"| {extra / MEGABYTE:.0f} MB | {layer_bytes / MEGABYTE:.0f} MB |"
    )
    if update > TARGET_SHARE * restart or extra > TARGET_LAYERS * layer_bytes:
        raise SystemExit(f"Above the target of {TARGET_SHARE:.0%} of a restart, and {TARGET_LAYERS} layers.")


if __name__ == "__main__":
    main()
