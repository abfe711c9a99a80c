"""What 16-bit and int8 arithmetic cost against float32, through the server: `python -m benchmarks.perplexity`.

The text is the Python language reference that comes with the interpreter, in passages spread evenly over it.
"""

import argparse
import math
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm

from tests.server import launch

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE_CHARACTERS = 3000
TARGET = 0.01
PRECISIONS = {"float32": ["--dtype", "float32"], "as stored": [], "int8": ["--quantize", "int8"]}


def passages(text: str, count: int) -> list[str]:
    count = min(count, max(1, len(text) // PASSAGE_CHARACTERS))
    return [text[index * len(text) // count :][:PASSAGE_CHARACTERS] for index in range(count)]


def logprobs(model: str, texts: list[str], *flags: str) -> list[float]:
    """Return the logprob of every token but each passage's first."""
    with launch(model, *flags) as server:
        replies = [
            server.generate(text, max_new_tokens=1, decoder_input_details=True)
            for text in tqdm(texts, " ".join(flags) or "as stored", leave=False, disable=None)
        ]
    return [token["logprob"] for reply in replies for token in reply["details"]["prefill"][1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="a file to read instead")
    parser.add_argument("--passages", type=int, default=24, help=f"of {PASSAGE_CHARACTERS} characters each")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    texts = passages(text, options.passages)

    runs = {name: logprobs(options.model, texts, *flags) for name, flags in PRECISIONS.items()}
    exact, stored, int8 = runs.values()

    losses = [before - after for before, after in zip(stored, int8, strict=True)]
    rise, error = math.expm1(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))
    source = options.text or f"the language reference of Python {platform.python_version()}"
    print(f"{options.model} on {len(losses):,} tokens of {source}\n")
    print("| Precision | Perplexity | Mean distance of a logprob from float32's |\n|---|--:|--:|")
    for name, values in runs.items():
        distance = statistics.fmean(abs(value - wanted) for value, wanted in zip(values, exact, strict=True))
        print(f"| {name} | {math.exp(-statistics.fmean(values)):.4f} | {distance:.4f} |")
    print(f"\nint8 changes it by {rise:+.2%}, with a standard error of {error:.2%}.")
    if rise >= TARGET:
        raise SystemExit(f"Above the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
