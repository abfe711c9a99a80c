"""An answer's speed with predictions of it, against reading it as a prompt: `python -m benchmarks.prediction`."""

import argparse
import random
import statistics
import time
from typing import Any

from benchmarks.race.models import HUB_IDS, model_path
from tests.server import Server, launch

TARGET = 0.7
"""Of a prompt's speed. A replay also computes logits and samples for every token, which a prompt does not."""
EDIT_INTERVAL = 64
AS_PROMPT, REPLAY = "Read as a prompt", "With itself as the prediction"


def complete(server: Server, body: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Return the choice and the seconds that it took. The salt keeps the prefix cache out of it."""
    started = time.perf_counter()
    reply = server.post("/v1/completions", body | {"cache_salt": str(started), "return_token_ids": True})
    return reply["choices"][0], time.perf_counter() - started


def measure(server: Server, tokens: int, seed: int) -> dict[str, float]:
    """Return the tokens per second of one sampled answer, by what the request knew of it."""
    body = {"prompt": "Once upon a time", "max_tokens": tokens, "ignore_eos": True, "temperature": 1.0, "seed": seed}
    original, plain_seconds = complete(server, body)
    answer = original["token_ids"]
    _, prompt_seconds = complete(server, {"prompt": original["prompt_token_ids"] + answer, "max_tokens": 1})
    seconds = {AS_PROMPT: prompt_seconds, "Generated without a prediction": plain_seconds}

    edited = [token for index, token in enumerate(answer, start=1) if index % EDIT_INTERVAL]
    predictions = {
        REPLAY: answer,
        f"With a prediction that lacks every {EDIT_INTERVAL}th token": edited,
        "With its own tokens, shuffled, as the prediction": random.Random(seed).sample(answer, len(answer)),
    }
    for name, prediction in predictions.items():
        choice, seconds[name] = complete(server, body | {"prediction": {"content": prediction}})
        if choice != original:
            raise SystemExit(f"The answer changed. {name}: {choice}")
    return {name: tokens / each for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=HUB_IDS, default="360m")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="after --, more flags for the server")
    options = parser.parse_args()
    with launch(model_path(options.model), *options.flags) as server:
        measure(server, tokens=16, seed=0)  # a warm-up
        rounds = [measure(server, options.tokens, seed) for seed in range(options.rounds)]

    rates = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    print(f"| An answer of {options.tokens} tokens | Tokens/s | Share of a prompt's speed |\n|---|--:|--:|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.1f} | {rate / rates[AS_PROMPT]:.0%} |")
    if rates[REPLAY] < TARGET * rates[AS_PROMPT]:
        raise SystemExit(f"The replay is below the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
