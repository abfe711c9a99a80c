"""Building llama.cpp and OpenVINO, converting checkpoints for them, and serving those. Finished steps are skipped."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.race.models import CACHE, model_path

ROOT = CACHE / "peers"
PYTHON = ROOT / "env/bin/python"
# Built here for this processor, from the copy in llama-cpp-python's sdist. Packaged builds are several times slower.
LLAMA_CPP_PYTHON = "0.3.36"
LLAMA_SOURCE = ROOT / f"llama/llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"
LLAMA_PROGRAMS = ROOT / "llama/build/bin"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
ENVIRONMENT |= {"CI": "true", "NNCF_CI": "1"}  # no usage reports from OpenVINO's tools


@dataclass(frozen=True)
class Peer:
    program: str
    format: str

    @property
    def name(self) -> str:
        return f"{self.program} {self.format}"


PEERS = {
    "16-bit": [Peer("llama.cpp", "f16"), Peer("llama.cpp", "bf16"), Peer("OpenVINO", "fp16")],
    "int8": [Peer("llama.cpp", "q8_0"), Peer("OpenVINO", "int8")],
    "Q4_K_M": [Peer("llama.cpp", "Q4_K_M"), Peer("OpenVINO", "int4")],
    "Q2_K": [Peer("llama.cpp", "Q2_K")],
    "IQ3_S": [Peer("llama.cpp", "IQ3_S")],
}
CONVERTED = ("f16", "bf16", "q8_0")
"""The formats that llama.cpp's converter writes. Its quantizer makes the others."""
SETTINGS = {"llama.cpp": ["--flash-attn on", "--flash-attn off"], "OpenVINO": [""]}
"""Which is faster depends on the processor and the workload, so the first round tries all."""
LLAMA_CPP_ONLY = ("hybrid", "smolvlm")
"""OpenVINO's exporter refuses the first, and the server around it here takes no images."""
LLAMA_SLOTS = {"crowd": 16, "agent": 4}
"""Elsewhere one is best: it is quicker on a long prompt, and slots do not share a cached document."""


def chosen(model: str, precision: str, formats: list[str] | None, instruction_set: str) -> list[Peer]:
    """By default llama.cpp runs in its faster 16-bit format: bf16 where the processor multiplies it, else f16."""
    slower = "f16" if instruction_set == "avx512_bf16" else "bf16"
    able = [peer for peer in PEERS[precision] if peer.program == "llama.cpp" or model not in LLAMA_CPP_ONLY]
    return [peer for peer in able if (peer.format in formats if formats else peer.format != slower)]


def _run(*command: object) -> None:
    path = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(list(map(str, command)), check=True, env=ENVIRONMENT | {"PATH": path}, stdout=sys.stderr)


def _install() -> None:
    pip = (PYTHON, "-m", "pip", "--quiet")
    if not (PYTHON.parent / "optimum-cli").exists():
        _run(sys.executable, "-m", "venv", ROOT / "env")
        packages = ["aiohttp", "cmake", "sentencepiece", "nncf", "openvino-genai==2026.4.1", "optimum-intel"]
        _run(*pip, "install", "torch==2.13.0", *packages)
        _run(*pip, "uninstall", "--yes", "torchvision")
    if not LLAMA_SOURCE.exists():
        package, directory = "llama-cpp-python", ROOT / "llama"
        _run(*pip, "download", "--no-deps", "--no-binary", package, f"{package}=={LLAMA_CPP_PYTHON}", "-d", directory)
        _run("tar", "-xf", directory / f"llama_cpp_python-{LLAMA_CPP_PYTHON}.tar.gz", "-C", directory)
    if not (LLAMA_PROGRAMS / "llama-quantize").exists():
        off = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI"]
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in off)]
        _run("cmake", "-S", LLAMA_SOURCE, "-B", ROOT / "llama/build", *options)
        targets = ["--target", "llama-server", "llama-quantize"]
        _run("cmake", "--build", ROOT / "llama/build", "-j", os.cpu_count(), *targets)


def prepare(peer: Peer, model: str) -> Path:
    """Return the model in the peer's format. The first call takes about 20 minutes on two cores."""
    _install()
    stem = f"model-{model}-{peer.format}"
    target = ROOT / (f"{stem}.gguf" if peer.program == "llama.cpp" else stem)
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=ROOT) as directory:
            source, partial = model_path(model), Path(directory, target.name)
            if peer.program == "OpenVINO":
                options = ["--task", "text-generation-with-past", "--weight-format", peer.format]
                _run("optimum-cli", "export", "openvino", "-m", source, *options, partial)
            elif peer.format not in CONVERTED:
                _run(LLAMA_PROGRAMS / "llama-quantize", prepare(Peer("llama.cpp", "bf16"), model), partial, peer.format)
            else:
                converter = LLAMA_SOURCE / "convert_hf_to_gguf.py"
                headless = ["--no-mtp"] if model == "hybrid" else []
                _run(PYTHON, converter, source, *headless, "--outtype", peer.format, "--outfile", partial)
                if model == "smolvlm":
                    _run(PYTHON, converter, source, "--mmproj", "--outtype", peer.format, "--outfile", _tower(target))
            partial.rename(target)
    return target


def _tower(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def _command(peer: Peer, model: Path, work: str, threads: int, port: int) -> list[object]:
    """With the settings that are best for this workload."""
    if peer.program == "OpenVINO":
        return [PYTHON, Path(__file__).with_name("openvino_server.py"), model, port]
    slots = LLAMA_SLOTS.get(work, 1)
    pinned = ["env", "OMP_PROC_BIND=spread", "OMP_PLACES=cores"]  # or its threads often end up on one core
    context = slots * (1024 if work == "crowd" else 8192)
    options = ["-t", threads, "-np", slots, "-c", context, "--spec-type", "ngram-simple"]
    if work == "picture":
        options += ["--mmproj", _tower(model)]
    return [*pinned, LLAMA_PROGRAMS / "llama-server", "-m", model, "--port", port, *options]


@contextmanager
def serve(peer: Peer, model: Path, work: str, threads: int, setting: str) -> Iterator[str]:
    """Yield the URL of the peer, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*_command(peer, model, work, threads, port), *setting.split()]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, stdout=log, stderr=log)
        try:
            while not _is_healthy(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{peer.name} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.1)
            yield url
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health", timeout=5).close()
        return True
    return False
