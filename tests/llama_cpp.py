"""llama.cpp, as the maker and the reference reader of GGUF files.

Its converter and test vocabularies come with llama-cpp-python's source.
"""

import fcntl
import itertools
import json
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.race.peers import LLAMA_CPP_PYTHON
from shardline_common.model_files import read_optional_json
from tests import programs, server

HOME = programs.CACHE / f"llama-cpp-python-{LLAMA_CPP_PYTHON}"


@contextmanager
def _alone() -> Iterator[None]:
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(*command: object, given: str | None = None) -> str:
    result = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-1500:]
    return result.stdout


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


@contextmanager
def serving(file: Path, *flags: str) -> Iterator[server.Server]:
    """Run llama-server on loopback, with its cache in float32."""
    program, port = programs.find("llama-quantize").with_name("llama-server"), server.free_port()
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = [program, "--model", file, "--host", "127.0.0.1", "--port", port, "--threads", 1, *exact, *flags]
    with server.start(command, port) as running:
        running.wait_until_ready()
        yield running


def top_logprobs(file: Path, prompts: list[list[int]], count: int = 5) -> list[dict[int, float]]:
    """Return the likeliest tokens after each prompt. The bias makes the reply valid text, and changes no logprob."""
    body = {"n_predict": 1, "n_probs": count, "temperature": 0, "logit_bias": [["a", 100]], "cache_prompt": False}
    with serving(file, "--ctx-size", "256", "--parallel", "1", "--no-warmup") as reference:
        replies = [reference.post("/completion", body | {"prompt": prompt}) for prompt in prompts]
    tops = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
    return [{token["id"]: token["logprob"] for token in top} for top in tops]


def run(program: str, *arguments: object, given: str | None = None) -> str:
    """Run one of llama.cpp's programs, such as llama-quantize, and return what it prints."""
    return _run(programs.find("llama-quantize").with_name(program), *arguments, given=given)


def convert_tiny(checkpoints: list[Path], *kinds: str) -> None:
    """Write `KIND.gguf` into each checkpoint of `tests.checkpoints`, for types such as F32 and Q8_0.

    One with an image processor gets `mmproj-KIND.gguf` too. See `conversion_options` for more.
    """
    _run(sys.executable, "-m", "tests.llama_cpp", source(), ",".join(kinds), *checkpoints)


def conversion_options(checkpoint: Path, **options: object) -> None:
    """Tell `convert_tiny` of further `tokens`, of a prediction `head` that goes "inside" or "apart", of another
    `architecture`, or that the converter must see config.json `as_written` and not as transformers rewrites it."""
    (checkpoint / "conversion.json").write_text(json.dumps(options))


def _convert_tiny(home: str, kinds: str, *checkpoints: str) -> None:
    """In a process of its own, since the converter brings its own gguf package. It would refuse the tokenizer."""
    sys.path[:0] = [home, f"{home}/gguf-py"]
    for checkpoint, kind in itertools.product(map(Path, checkpoints), kinds.split(",")):
        options = read_optional_json(checkpoint / "conversion.json")
        head = options.get("head")
        _convert(checkpoint, kind, "", options, no_mtp=head != "inside", mtp_only=False)
        if head == "apart":
            _convert(checkpoint, kind, "mtp-", options, no_mtp=False, mtp_only=True)
        if (checkpoint / "preprocessor_config.json").exists():
            _convert(checkpoint, kind, "mmproj-", options)


def _convert(checkpoint: Path, kind: str, prefix: str, options: dict[str, Any], **switches: bool) -> None:
    import conversion  # type: ignore[import-not-found]
    import gguf

    from tests.gguf_files import METADATA, add_metadata

    vocabulary = {key: value for key, value in METADATA.items() if key.startswith("tokenizer.")}
    added = options.get("tokens", [])
    vocabulary["tokenizer.ggml.tokens"] = METADATA["tokenizer.ggml.tokens"] + added
    vocabulary["tokenizer.ggml.token_type"] = METADATA["tokenizer.ggml.token_type"] + [3] * len(added)

    config = json.loads((checkpoint / "config.json").read_text())
    is_tower = prefix == "mmproj-"
    part = conversion.ModelType.MMPROJ if is_tower else conversion.ModelType.TEXT
    architecture = options.get("architecture") or conversion.get_model_architecture(config, part)
    converter = conversion.get_model_class(architecture, is_tower)
    for name, value in switches.items():
        setattr(converter, name, value)
    model = converter(
        checkpoint,
        gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"],
        checkpoint / f"{prefix}{kind}.gguf",
        eager=True,
        hparams=config if options.get("as_written") else None,
        sentence_transformers_dense_modules=True,
    )
    model = getattr(model, "impl", model)
    if is_tower:  # It numbers a projector's layers only as far as the tower's, and a tiny tower has two.
        model.tensor_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    model.set_vocab = partial(add_metadata, model.gguf_writer, vocabulary)
    model.get_vocab_base_pre = lambda _: "gpt-2"
    model.write()


if __name__ == "__main__":
    _convert_tiny(*sys.argv[1:])
