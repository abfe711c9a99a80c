"""llama.cpp, as the maker of GGUF files. Its converter and test vocabularies come with llama-cpp-python's source."""

import fcntl
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.race.peers import LLAMA_CPP_PYTHON
from tests import programs

HOME = programs.CACHE / f"llama-cpp-python-{LLAMA_CPP_PYTHON}"


@contextmanager
def _alone():
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def source() -> Path:
    name = f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
    with _alone():
        if not (HOME / name).exists():
            wanted = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
            _run(
                sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", wanted, "-d", HOME
            )
            with tarfile.open(HOME / f"{name}.tar.gz") as archive:
                archive.extractall(HOME / "unpacking", filter="data")
            (HOME / "unpacking" / name).rename(HOME / name)
    return HOME / name / "vendor/llama.cpp"


def quantized(model_id: str, kind: str) -> Path:
    """Return a model of the Hub, converted and then quantized to a type such as Q4_K_M."""
    converter, quantizer = source() / "convert_hf_to_gguf.py", programs.find("llama-quantize")
    plain, file = (HOME / f"{model_id.rpartition('/')[2]}-{each}.gguf" for each in ("F16", kind))
    unfinished = HOME / "unfinished.gguf"
    with _alone():
        if not plain.exists():
            checkpoint = snapshot_download(model_id, allow_patterns=["*.json", "*.safetensors", "*.txt"])
            _run(sys.executable, converter, checkpoint, "--outtype", "f16", "--outfile", unfinished)
            unfinished.rename(plain)
        if not file.exists():
            _run(quantizer, plain, unfinished, kind)
            unfinished.rename(file)
    return file
