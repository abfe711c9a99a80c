"""What each precision costs against float32, through the server: `python -m benchmarks.perplexity`.

The text is the Python language reference that comes with the interpreter, in passages spread evenly over it.
The GGUF files are the same model as llama.cpp converts and quantizes it, without an importance matrix.
"""

import argparse
import math
import platform
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm

from tests import llama_cpp
from tests.server import launch

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE_CHARACTERS = 3000
TARGET = 0.01
ON_LOAD = ("int8", "fp8", "int4")


def passages(text: str, count: int) -> list[str]:
    count = min(count, max(1, len(text) // PASSAGE_CHARACTERS))
    return [text[index * len(text) // count :][:PASSAGE_CHARACTERS] for index in range(count)]


def logprobs(model: str | Path, texts: list[str], *flags: str) -> list[float]:
    """Return the logprob of every token but each passage's first."""
    with launch(model, *flags) as server:
        replies = [
            server.generate(text, max_new_tokens=1, decoder_input_details=True)
            for text in tqdm(texts, " ".join([Path(model).name, *flags]), leave=False, disable=None)
        ]
    return [token["logprob"] for reply in replies for token in reply["details"]["prefill"][1:]]


def rise(before: list[float], after: list[float]) -> tuple[float, float]:
    """Return the relative change in perplexity, and its standard error."""
    losses = [old - new for old, new in zip(before, after, strict=True)]
    return math.expm1(statistics.fmean(losses)), statistics.stdev(losses) / math.sqrt(len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, help="a file to read instead")
    parser.add_argument("--passages", type=int, default=24, help=f"of {PASSAGE_CHARACTERS} characters each")
    parser.add_argument("--quantize", nargs="*", default=ON_LOAD, choices=ON_LOAD)
    parser.add_argument("--gguf", nargs="*", default=["Q4_K_M", "Q4_0"], help="types that llama-quantize knows")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))
    texts = passages(text, options.passages)

    runs = {
        "float32": logprobs(options.model, texts, "--dtype", "float32"),
        "as stored": logprobs(options.model, texts),
        "int8 KV cache": logprobs(options.model, texts, "--kv-cache-dtype", "int8"),
    }
    runs |= {kind: logprobs(options.model, texts, "--quantize", kind) for kind in options.quantize}
    runs |= {kind: logprobs(llama_cpp.quantized(options.model, kind), texts) for kind in options.gguf}

    source = options.text or f"the language reference of Python {platform.python_version()}"
    print(f"{options.model} on {len(runs['float32']):,} tokens of {source}\n")
    print(
        "| Precision | Perplexity | Against as stored | Mean distance of a logprob from float32's |\n|---|--:|--:|--:|"
    )
    for name, values in runs.items():
        change, error = rise(runs["as stored"], values)
        distance = statistics.fmean(abs(value - exact) for value, exact in zip(values, runs["float32"], strict=True))
        print(f"| {name} | {math.exp(-statistics.fmean(values)):.3f} | {change:+.2%} ± {error:.2%} | {distance:.4f} |")
    if "int8" in runs and rise(runs["as stored"], runs["int8"])[0] >= TARGET:
        raise SystemExit(f"int8 is above the target of {TARGET:.0%}.")


if __name__ == "__main__":
    main()
