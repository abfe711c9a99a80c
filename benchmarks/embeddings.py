"""Embedding throughput over HTTP, against sentence-transformers in this process: `python -m benchmarks.embeddings`.

The two take turns on the same cores and the same texts. Each has batches of 32, and tokenizes for itself.
"""

import argparse
import base64
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from tests.server import Server, launch

BATCH = 32
CALLS_IN_FLIGHT = 2
TARGET = 1.5
WORKLOADS = {"Queries": (range(4, 17), 1024), "Passages": (range(40, 161), 192)}
"""The words in a text, and the number of texts."""
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()

Vectors = NDArray[np.float32]


def draw_texts(lengths: range, count: int, seed: int) -> list[str]:
    generator = random.Random(seed)
    starts = generator.choices(range(len(WORDS) - lengths.stop), k=count)
    return [" ".join(WORDS[start : start + generator.choice(lengths)]) for start in starts]


def embed(server: Server, texts: list[str]) -> Vectors:
    def call(start: int) -> bytes:
        body = {"input": texts[start : start + BATCH], "encoding_format": "base64", "truncate": True}
        return b"".join(base64.b64decode(entry["embedding"]) for entry in server.post("/v1/embeddings", body)["data"])

    with ThreadPoolExecutor(CALLS_IN_FLIGHT) as pool:
        joined = b"".join(pool.map(call, range(0, len(texts), BATCH)))
    return np.frombuffer(joined, "<f4").reshape(len(texts), -1)


def timed(function: Callable[[list[str]], Vectors], texts: list[str]) -> tuple[float, Vectors]:
    """Return texts per second, and the vectors."""
    start = time.perf_counter()
    vectors = function(texts)
    return len(texts) / (time.perf_counter() - start), vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `shardline serve`.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    peer, ratios = SentenceTransformer(options.model, device="cpu"), []
    with launch(options.model, *flags) as server:
        sides = partial(embed, server), partial(peer.encode, batch_size=BATCH)
        for side in sides:
            side(draw_texts(range(4, 161), BATCH, seed=-1))
        print("| Texts | shardline, texts/s | sentence-transformers | Ratio | Largest difference |")
        print("|---|--:|--:|--:|--:|")
        for name, (lengths, count) in WORKLOADS.items():
            rates, difference = [], 0.0
            for seed in range(options.rounds):
                (ours, found), (theirs, expected) = (timed(side, draw_texts(lengths, count, seed)) for side in sides)
                rates.append((ours, theirs, ours / theirs))
                difference = max(difference, float(np.abs(found - expected).max()))
            ours, theirs, ratio = map(statistics.median, zip(*rates, strict=True))
            ratios.append(ratio)
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ratio:.2f}x | {difference:.0e} |")
    if min(ratios) < TARGET:
        raise SystemExit(f"Below the target of {TARGET}x.")


if __name__ == "__main__":
    main()
