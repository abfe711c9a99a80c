"""Where the adapter that a request names is kept."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from shardline_common.identity import combined_digest, file_digest, matching_files
from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_router.core.errors import InvalidRequest

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")
HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})(@(?P<revision>\w[\w.-]{0,95}))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Found:
    name: str
    parts: Sequence[tuple[Path, float]]
    """Directories and their weights: one, or those to merge."""
    digest: bytes
    contents: str
    """A hash of the files' contents and the parts' weights. Unlike `digest`, it is the same on every machine."""
    label: str = ""
    """The version that a trainer gave it."""

    @property
    def version(self) -> str:
        return self.label or f"{self.name}@{self.contents[:8]}"

    @classmethod
    def of(cls, name: str, parts: Sequence[tuple[Path, float]]) -> Self:
        digest = fingerprint(parts)
        try:
            contents = _hash_contents(tuple(parts), digest)
        except LaunchError:
            # The load reports a file that stays unreadable. If it succeeds, no other adapter may share its prefixes.
            contents = digest.hex()
        return cls(name, parts, digest, contents)


@lru_cache(maxsize=4096)
def _hash_contents(parts: Sequence[tuple[Path, float]], digest: bytes) -> str:
    """`digest` is only the cache's key, so that the files are read again when they change."""
    hashed = []
    for path, weight in parts:
        files = matching_files(path, (CONFIG, *WEIGHTS, *TEMPLATE_FILES))
        hashed.append([weight, *map(file_digest, files)])
    return combined_digest(hashed)


def fingerprint(parts: Sequence[tuple[Path, float]]) -> bytes:
    """Return a digest that changes whenever one of the adapters' files does, without reading them."""
    marks = []
    for file in (path / name for path, _ in parts for name in (CONFIG, *WEIGHTS, *TEMPLATE_FILES)):
        try:
            status = file.stat()
        except OSError:
            continue
        marks.append((file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(repr((parts, marks)).encode()).digest()


class AdapterSources:
    """Looks at what a trainer has loaded, `--lora-adapters`, `--lora-adapter-dir`, and the Hub if that is allowed."""

    def __init__(self, settings: RouterSettings) -> None:
        self.registered: dict[str, Found] = {}
        """A trainer's adapters, as their files were when it loaded them. It may be writing the next version there."""
        self.listed = {name: Path(path).resolve() for name, path in settings.lora_adapters.items()}
        self._root = Path(settings.lora_adapter_dir).resolve() if settings.lora_adapter_dir else None
        self._hub = settings.allow_hub_adapters
        self._model_id = settings.model_id
        self._model_names = settings.model_names
        self._downloaded: dict[str, Path] = {}
        self.any = bool(self.listed or self._root or self._hub or settings.enable_training_api)

    def names(self) -> list[str]:
        """Return the listed adapters, then those at the top of the directory."""
        found = sorted(config.parent.name for config in self._root.glob(f"*/{CONFIG}")) if self._root else []
        return list(dict.fromkeys([*self.registered, *self.listed, *filter(self._local, found)]))

    def knows(self, name: str) -> bool:
        return name in self.registered or self._local(name) is not None or self._on_hub(name) is not None

    def find(self, name: str) -> Found | None:
        """Return an adapter that is on disk."""
        if registered := self.registered.get(name):
            return registered
        path = self._local(name) or self._downloaded.get(name)
        return None if path is None else Found.of(name, [(path, 1.0)])

    def download(self, name: str) -> Found:
        """Return an adapter that is not on disk yet, or refuse its name."""
        if (match := self._on_hub(name)) is None:
            raise self.unknown(name)
        from huggingface_hub import hf_hub_download  # slow to import, and seldom needed
        from huggingface_hub.errors import EntryNotFoundError

        try:
            config = Path(hf_hub_download(match["repository"], CONFIG, revision=match["revision"]))
            # The directory is named after its commit, so all files come from the same one.
            hf_hub_download(match["repository"], WEIGHTS[0], revision=config.parent.name)
            for file in TEMPLATE_FILES:
                with suppress(EntryNotFoundError):
                    hf_hub_download(match["repository"], file, revision=config.parent.name)
        except Exception as error:  # from the Hub, its HTTP client or the disk
            reason = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
            raise InvalidRequest(f"adapter {name!r} could not be downloaded: {reason}", "adapter_id") from error
        self._downloaded[name] = config.parent
        return Found.of(name, [(config.parent, 1.0)])

    def find_new(self, name: str, directory: str, version: str | None, replaces: bool) -> Found:
        """Return an adapter that a trainer wants to add under this name."""
        if name in self._model_names:
            raise InvalidRequest(f"{name!r} is the name of the base model; give the adapter another", "lora_name")
        if not replaces and (name in self.registered or self._local(name)):
            raise InvalidRequest(f"adapter {name!r} is loaded already; `load_inplace` replaces it", "lora_name")
        if not os.path.isfile(os.path.join(directory, CONFIG)):
            raise InvalidRequest(f"{directory[:200]!r} is not a directory on the server with an {CONFIG}", "lora_path")
        return replace(Found.of(name, [(Path(directory).resolve(), 1.0)]), label=version or "")

    def unknown(self, name: str) -> InvalidRequest:
        """The error names no other adapter, and is the same for one that exists and is another tenant's."""
        advice = "/v1/models lists those that you may use"
        if not self.any:
            advice = "adapters come from --lora-adapters, --lora-adapter-dir and --allow-hub-adapters"
        return InvalidRequest(f"adapter {name[:200]!r} is not known; {advice}", "adapter_id")

    def _local(self, name: str) -> Path | None:
        if name in self.listed:
            return self.listed[name]
        if self._root is None or len(name) > 1024 or os.path.isabs(name) or ".." in Path(name).parts:
            return None
        try:
            path = (self._root / name).resolve()  # follows links, which may lead outside too
            return path if path.is_relative_to(self._root) and (path / CONFIG).is_file() else None
        except (OSError, ValueError, RuntimeError):  # too long, a null byte, or a loop of links
            return None

    def _on_hub(self, name: str) -> re.Match[str] | None:
        return HUB_NAME.fullmatch(name) if self._hub and name != self._model_id else None
