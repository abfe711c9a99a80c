"""Checkpoints on disk: a local directory as it is, or the files of a Hub repository that serving needs."""

import glob
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import constants, errors

from shardline_common.model_files import read_json
from shardline_common.process.errors import LaunchError

logger = logging.getLogger(__name__)

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
# Best first. Repositories often hold the same weights in several formats.
MODEL_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
MEDUSA_WEIGHTS = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_HUB_TIMEOUT = 10.0


@dataclass
class Repository:
    """A checkpoint whose small files are on disk. Weights come later, so that a refusal costs no download."""

    name: str
    path: Path
    files: Collection[str]
    revision: str | None = None
    sha: str | None = None
    pipeline_tag: str | None = None
    online: bool = False

    @classmethod
    def open(cls, name: str, revision: str | None = None, *, code: bool = False, config: str = MODEL_CONFIG) -> Self:
        """Find a directory or a Hub id that holds `config`. Without the Hub, what the cache has is used."""
        local = Path(name).expanduser()
        if local.is_dir():
            repository = cls(name, local.absolute(), _list(local))
        elif name.startswith(("/", ".", "~")) or local.exists():
            raise LaunchError(f"{name} is not a directory. Give a checkpoint's directory or a Hub id.")
        else:
            repository = cls._open_hub(name, revision, config)
        if config not in repository.files:
            raise LaunchError(f"{name} has no {config}. {_explain_layout(repository.files, config)}")
        repository._fetch(small_files(repository.files, code), progress=False)
        return repository

    @classmethod
    def _open_hub(cls, name: str, revision: str | None, config: str) -> Self:
        try:
            with _explaining(name, revision):
                info = hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT)
        except LaunchError as error:
            cached = _find_cached(name, revision, config)
            if cached is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                logger.warning("Using the cached copy of %s. %s", name, error)
            return cls(name, cached, _list(cached), revision, cached.name)
        path = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", str(info.sha))
        files = {sibling.rfilename for sibling in info.siblings or ()}
        return cls(name, path.absolute(), files, revision, info.sha, info.pipeline_tag, online=True)

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.path / file)

    def fetch_weights(self, formats: Collection[str]) -> list[Path]:
        """Download the weights in the first of `formats` that the repository has, and return their files."""
        entry = next((file for file in formats if file in self.files), None)
        if entry is None:
            advice = (
                "" if self.online or not self.sha else " The cached copy may be incomplete: run `shardline download`."
            )
            raise LaunchError(f"{self.name} has no weights: expected one of {', '.join(formats)}.{advice}")
        files = (
            sorted(set(self.read_json(entry).get("weight_map", {}).values())) if entry.endswith(".json") else [entry]
        )
        if missing := [file for file in files if file not in self.files]:
            raise LaunchError(f"{self.name} is incomplete: {entry} names {missing[0]}, which is not in {self.path}.")
        self._fetch(files, progress=True)
        return [self.path / file for file in files]

    def _fetch(self, files: Collection[str], progress: bool) -> None:
        if not self.online:
            return
        # A complete cache is not written to, so it can be mounted read-only.
        if all(_find_cached(self.name, self.revision, file) == self.path for file in files):
            return
        if progress:
            logger.info("Downloading %s", self.name, extra={"files": len(files)})
        with _explaining(self.name, self.revision):
            patterns = [glob.escape(file) for file in files]
            path = hub.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)
        if Path(path).name != self.sha:
            raise LaunchError(f"{self.name} changed on the Hub during the download. Start again, or pin --revision.")


def small_files(files: Collection[str], code: bool) -> list[str]:
    """Choose configuration, templates and one form of the tokenizer."""
    suffixes = {".json", ".jinja", *([".py"] if code else [])}
    unneeded = {"trainer_state.json", "tf_model.h5.index.json", "flax_model.msgpack.index.json"}
    if "tokenizer.json" in files:
        unneeded.add("vocab.json")
    else:
        suffixes |= {".model", ".spm", ".txt", ".tiktoken"}
    return sorted(
        str(path)
        for path in map(PurePosixPath, files)
        if str(path.parent) in (".", "additional_chat_templates")
        and path.suffix in suffixes
        and path.name not in unneeded
    )


def _list(directory: Path) -> set[str]:
    try:
        return {path.name for path in directory.iterdir() if path.is_file()}
    except OSError as error:
        raise LaunchError(f"Cannot read {directory}: {error.strerror}.") from None


def _find_cached(name: str, revision: str | None, file: str) -> Path | None:
    """The cached snapshot that holds `file`."""
    try:
        path = hub.try_to_load_from_cache(name, file, revision=revision)
    except errors.HFValidationError:
        return None
    return Path(path).absolute().parents[file.count("/")] if isinstance(path, str) else None


def _explain_layout(files: Collection[str], config: str) -> str:
    if config == ADAPTER_CONFIG:
        return "It is not a LoRA adapter in PEFT's layout."
    if ADAPTER_CONFIG in files:
        return "It is an adapter: give its base model as --model-id, and the adapter in --lora-adapters."
    if any(file.endswith(".gguf") for file in files):
        return "GGUF files are not supported: use the checkpoint they were made from."
    return "It is not a checkpoint in the layout of transformers."


@contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    """Turn the Hub client's exceptions into messages that say what to do."""
    try:
        yield
    except errors.HFValidationError:
        raise LaunchError(f"{name!r} is neither a directory nor a Hub id of the form owner/name.") from None
    except errors.GatedRepoError:
        raise LaunchError(
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, and set HF_TOKEN to your token."
        ) from None
    except errors.RevisionNotFoundError:
        raise LaunchError(f"{name} has no revision {revision!r}. Check --revision.") from None
    except errors.OfflineModeIsEnabled:
        wanted = f"{name}@{revision}" if revision else name
        raise LaunchError(
            f"{wanted} is not in the cache at {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE forbids downloading it."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise LaunchError(
                f"{name} is not a directory, and was not found on the Hub (status {status}). "
                "Check the spelling; a private or gated model needs HF_TOKEN."
            ) from None
        raise LaunchError(f"The Hub answered {status} for {name}. Try again later.") from None
    except Exception as error:  # The client's transport has exceptions of its own, which vary with its version.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise LaunchError(
                f"Cannot store {name} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Choose another place with --huggingface-hub-cache."
            ) from None
        raise LaunchError(f"Cannot download {name} from {constants.ENDPOINT}: {error}") from None
