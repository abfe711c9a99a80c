"""The identity of a checkpoint: a hash of the contents of the files that determine its answers.

Names and paths do not count, so a folder may move and a Hub repository may get a new README.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from shardline_common.model_files import read_config, weight_files
from shardline_common.process.errors import LaunchError

# Not every file, since a trainer's folder also holds logs and results. `shardline batch` stores fingerprints that
# depend on this list, so a change to it stops old outputs from being resumed.
_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "*quant*_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*",
    "modules.json",
    "*sentence_*.json",
    "[0-9]*_*/config.json",
    "[0-9]*_*/*model.*",
)
_SHA256 = re.compile("[0-9a-f]{64}")


class CheckpointIdentity:
    """Identifies the checkpoint that a directory holds at the moment when this object is created.

    Creating it only stats the files, so it does not slow a start. They are hashed when a digest is first asked for.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self._versions = {file: _version(file) for file in _checkpoint_files(self.directory)}
        self._hashing: list[Future[str]] | None = None

    def start_hashing(self) -> None:
        """Hash the files on other threads, so that a digest is ready by the time that the weights are loaded."""
        if self._hashing is None:
            threads = ThreadPoolExecutor(thread_name_prefix="hash")
            self._hashing = [threads.submit(file_digest, file) for file in self._versions]
            threads.shutdown(wait=False)

    @cached_property
    def file_digests(self) -> list[str]:
        """Reads the weights, unless they are in the Hub's cache. Raises `LaunchError` if a file has changed."""
        self.start_hashing()
        assert self._hashing is not None
        digests = [hashing.result() for hashing in self._hashing]
        self.check_unchanged()
        return digests

    def stop_hashing(self) -> None:
        """Skip the files that are not begun, for which an exiting process would otherwise wait."""
        for hashing in self._hashing or ():
            hashing.cancel()

    @property
    def digest(self) -> str:
        return combined_digest(self.file_digests)

    def check_unchanged(self) -> None:
        for file, opened in self._versions.items():
            if _version(file) != opened:
                raise LaunchError(f"{file} has changed since the checkpoint was opened. Load the checkpoint again.")


def settings_files(directory: Path) -> list[Path]:
    """Return a checkpoint's configs, tokenizer and templates."""
    return matching_files(directory, _SETTINGS_FILES)


def matching_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    files: set[Path] = set()
    for pattern in patterns:
        files.update(file for file in directory.glob(pattern) if file.is_file())
    return sorted(files)


def file_digest(file: Path) -> str:
    """Return the SHA-256 of a file's contents."""
    stored = file.resolve()
    if stored.parent.name == "blobs" and _SHA256.fullmatch(stored.name):
        return stored.name  # The Hub's cache names a large file by this same digest.
    try:
        with stored.open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()
    except OSError as error:
        raise LaunchError(f"Cannot read {file}: {error.strerror}.") from None


def combined_digest(parts: object) -> str:
    """Return a short hash of any JSON value."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def group_fingerprint(ranks: Iterable[str]) -> str:
    """Combine the ranks' fingerprints. Nodes that agree have the fingerprint of one, however many they are."""
    distinct = sorted(set(ranks) - {""})
    if len(distinct) == 1:
        return distinct[0]
    return combined_digest(distinct)


@cache
def package_versions(*names: str) -> dict[str, str]:
    """Return the versions of those that are installed."""
    versions = {}
    for name in names:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _checkpoint_files(directory: Path) -> list[Path]:
    gguf_files = read_config(directory).get("gguf_files")
    if gguf_files:
        return [directory / name for name in gguf_files]  # The config and the tokenizer are derived from these.
    return [*weight_files(directory), *settings_files(directory)]


def _version(file: Path) -> tuple[int, int, int] | None:
    """Return a value that changes when the file is rewritten or replaced, or None if the file is missing."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
