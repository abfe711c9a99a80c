"""The whole server with its default flags, under `shardline bench`: the start-up check, the plan and the router too."""

import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu_check.forms import PLAIN
from benchmarks.gpu_check.timing import Run
from benchmarks.gpu_check.weights import all_layers, configure, count_layers
from tests.server import launch


def write_llama(run: Run, directory: Path) -> None:
    configure("llama", run.sizes, count_layers("llama", run)).save_pretrained(directory)
    tensors = {name: tensor.clone() for name, tensor in all_layers("llama", run, PLAIN).items()}
    save_file(tensors, directory / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(run.sizes.vocabulary)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))


def server(run: Run) -> Iterator[str]:
    if run.rehearsal and run.device_type == "cpu":  # There is nothing to compile.
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a part that runs out of time stops its server
    sizes = run.sizes
    # To this tokenizer all of the bench's words are the same, so its prompts would be found in the cache.
    flags = ["--device", run.device_type, "--prefix-caching", "false"]
    if run.rehearsal:  # The other parts are on the card too.
        flags += ["--max-batch-total-tokens", "32768"]
    with tempfile.TemporaryDirectory() as directory:
        write_llama(run, Path(directory))
        started = time.monotonic()
        with launch(directory, *flags) as running:
            yield f"ready in {time.monotonic() - started:.0f} s"
            if run.rehearsal:
                return
            command = [sys.executable, "-m", "shardline_launcher", "bench", running.url, "--requests", "2"]
            command += ["--concurrency", f"1,{sizes.batch},{4 * sizes.batch}"]
            command += ["--input-tokens", str(sizes.prompt), "--output-tokens", str(2 * sizes.tokens)]
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stdout + result.stderr)
    yield from result.stdout.splitlines()
