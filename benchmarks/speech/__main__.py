"""shardline over HTTP against faster-whisper as a library: `python -m benchmarks.speech`.

The two take turns on the same cores and the same clips, and both are told the language. The peer is first tried in each
of its settings, and then races in the fastest one for each workload. The first run installs it and converts the model.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.race.models import CACHE
from shardline_common.process.cores import usable_cores
from shardline_common.speech import SAMPLE_RATE
from shardline_launcher.prepare.download import Repository
from shardline_router.admission.recording import decode
from tests.server import launch

PEER = CACHE / "peers/faster-whisper"
PEER_PACKAGES = ["faster-whisper==1.2.1", "ctranslate2==4.8.5"]
PEER_LIBRARIES = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}}
PRECISIONS = {"float32": ["--dtype", "float32"], "int8": ["--quantize", "int8"]}
"""By CTranslate2's name, shardline's flags."""
TARGETS = {1: 1.2, 8: 2.0}
"""By the number of recordings at once."""
RECORDING = Path(__file__).with_name("recording.ogg")
"""Piper's voice en_US-ljspeech-medium, which was trained on the public-domain LJ Speech data, reads a short story."""
LANGUAGE = "en"

Side = Callable[[list[str]], tuple[float, list[str]]]
"""Transcribes files, and returns the seconds that it took and the texts."""


def write_clips(directory: Path, count: int, seconds: float) -> list[str]:
    """Write WAV files that begin at different places in the recording."""
    samples, length = decode(RECORDING.read_bytes(), 60), int(seconds * SAMPLE_RATE)
    files = []
    for start in np.linspace(0, len(samples) - length, count, dtype=int):
        files.append(str(directory / f"{start}.wav"))
        with wave.open(files[-1], "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes((samples[start : start + length].clip(-1, 1) * 32767).astype("<i2").tobytes())
    return files


def transcribe(url: str, files: list[str]) -> tuple[float, list[str]]:
    async def one(session: aiohttp.ClientSession, file: str) -> str:
        form = aiohttp.FormData({"language": LANGUAGE})
        form.add_field("file", Path(file).read_bytes(), filename="clip.wav")
        async with session.post("/v1/audio/transcriptions", data=form) as response:
            return str((await response.json())["text"])

    async def all_at_once() -> list[str]:
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            return await asyncio.gather(*(one(session, file) for file in files))

    start = time.perf_counter()
    texts = asyncio.run(all_at_once())
    return time.perf_counter() - start, texts


def peer_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(PEER / "packages"), *sys.path])}


def prepare_peer(model_id: str) -> Path:
    """Return the model in CTranslate2's format. The peer's other dependencies are among shardline's."""
    if not (PEER / "packages").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", PEER / "packages", *PEER_PACKAGES], check=True)
    converted = PEER / model_id.replace("/", "--")
    if not (converted / "tokenizer.json").exists():
        repository = Repository.open(model_id)
        repository.fetch_weights()
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", str(repository.path)]
        options = [
            "--output_dir",
            str(converted),
            "--force",
            "--copy_files",
            "preprocessor_config.json",
            "tokenizer.json",
        ]
        subprocess.run(converter + options, check=True, env=peer_environment())
    return converted


@contextmanager
def peer_settings(model: Path, precision: str) -> Iterator[dict[str, Side]]:
    """Yield the peer in each of its settings, by name."""

    def ask(process: subprocess.Popen[str], is_batched: bool, files: list[str]) -> tuple[float, list[str]]:
        assert process.stdin and process.stdout
        print(json.dumps([files, LANGUAGE, is_batched]), file=process.stdin, flush=True)
        seconds, texts = json.loads(process.stdout.readline())
        return seconds, texts

    sides: dict[str, Side] = {}
    with ExitStack() as processes:
        for library, workers in product(PEER_LIBRARIES, sorted({1, usable_cores()})):
            command = [sys.executable, "-m", "benchmarks.speech.peer", str(model), precision, str(workers)]
            environment = peer_environment() | PEER_LIBRARIES[library]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
            processes.enter_context(process)
            sides[f"{library}, workers: {workers}"] = partial(ask, process, False)
            sides[f"{library}, workers: {workers}, batched"] = partial(ask, process, True)
        yield sides


def race(ours: Side, settings: dict[str, Side], files: list[str], rounds: int) -> float:
    """Print a row of the table, and return its ratio."""
    trials = {name: side(files)[0] for name, side in settings.items()}
    print({name: round(seconds, 2) for name, seconds in trials.items()}, file=sys.stderr)
    fastest = min(trials, key=trials.__getitem__)
    ours(files)
    times = []
    for _ in range(rounds):
        (our_seconds, found), (their_seconds, expected) = ours(files), settings[fastest](files)
        times.append((our_seconds, their_seconds, their_seconds / our_seconds))
    our_seconds, their_seconds, ratio = map(statistics.median, zip(*times, strict=True))
    same = sum(one == other for one, other in zip(found, expected, strict=True))
    print(f"| {len(files)} | {our_seconds:.3f} | {their_seconds:.3f} | {ratio:.2f}x | {same} | {fastest} |")
    return float(ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `shardline serve`.")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--seconds", type=float, default=20, help="the length of each clip, up to 30")
    parser.add_argument("--recordings", type=int, nargs="+", default=list(TARGETS), help="how many at once")
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    missed = []
    with (
        tempfile.TemporaryDirectory() as directory,
        peer_settings(prepare_peer(options.model), options.precision) as settings,
        launch(options.model, *PRECISIONS[options.precision], *flags) as server,
    ):
        files = write_clips(Path(directory), max(options.recordings), options.seconds)
        for side in settings.values():
            side(files[:2])
        print("| Recordings | shardline, s | faster-whisper, s | Ratio | Equal texts | The peer's best settings |")
        print("|--:|--:|--:|--:|--:|---|")
        for count in options.recordings:
            ratio = race(partial(transcribe, server.url), settings, files[:count], options.rounds)
            if ratio < TARGETS.get(count, 0):
                missed.append(f"{TARGETS[count]}x with {count} at once")
    if missed:
        raise SystemExit(f"Below the target of {' and '.join(missed)}.")


if __name__ == "__main__":
    main()
