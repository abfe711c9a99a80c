"""From a model's name to a checkpoint, also where the name means GGUF files."""

import math
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.download import MODEL_WEIGHTS, Repository, is_complete
from shardline_launcher.prepare.gguf.files import all_parts, choose_files, choose_head, choose_tower, is_gguf

HEADER_SIZES = (1 << 20, 16 << 20, 128 << 20)
"""How much of a file to ask for, in turn, until that holds its header."""


@dataclass
class GgufRepository(Repository):
    """`path` has the small files that the metadata implies, and links to where the weights are or will be."""

    origin: Repository = field(kw_only=True)
    parts: list[str] = field(kw_only=True)

    def weights(self, formats: Collection[str] = MODEL_WEIGHTS) -> list[str]:
        return self.parts

    def missing(self, files: Collection[str]) -> list[str]:
        return self.origin.missing(files)

    def count_bytes(self, files: Collection[str]) -> int:
        return self.origin.count_bytes(files)

    def fetch(self, files: Collection[str]) -> None:
        self.origin.fetch(files)

    def remember(self) -> None:
        self.origin.remember()

    def with_headers(self, directory: Path) -> Path:
        """Return a copy of `path` in which each file that is still on the Hub is a sparse file with its header."""
        shutil.copytree(self.path, directory, symlinks=True)
        for part in self.missing(self.parts):
            (directory / Path(part).name).unlink()
            _fetch_header(self.origin, part, directory)
        return directory


def open_model(name: str, revision: str | None, made: Path, *, code: bool, online: bool) -> Repository:
    """`name` is a directory or a Hub id, either of them with `:TAG` for a GGUF model in it, or a GGUF file.

    The small files of a GGUF model are written afresh into the directory `made`.
    """
    local = Path(name).expanduser()
    if is_gguf(name) and not local.is_dir() and (local.exists() or ":" not in name):
        return _open_file(name, local, made)
    source, colon, tag = name.rpartition(":")
    if not colon or local.exists():
        source, tag = name, ""

    def holds_gguf(snapshot: Path) -> bool:
        with suppress(LaunchError):
            return bool(choose_files(source, _gguf_files(snapshot), tag or None))
        return False

    def holds_model(snapshot: Path) -> bool:
        return is_complete(snapshot) or holds_gguf(snapshot)

    origin = Repository.find(source, revision, holds_gguf if tag else holds_model, code=code, online=online)
    # A repository of GGUF files may have the config.json of the model that they were made from.
    if not tag and any(file.endswith((".safetensors", ".bin")) for file in origin.files):
        return origin.with_config()
    files = {*filter(is_gguf, origin.files), *_gguf_files(origin.path)}
    if not tag and not files:
        return origin.with_config()
    return _lay_out(name, origin, choose_files(source, files, tag or None), files, made)


def _open_file(name: str, file: Path, made: Path) -> Repository:
    if not file.is_file():
        raise LaunchError(f"{name} is not a file. For one on the Hub, write owner/name:{file.name}.")
    parts, folder = all_parts(file.name), file.absolute().parent
    origin = Repository(name, folder, parts)
    missing = origin.missing(parts)
    if missing:
        raise LaunchError(f"{name} is one of {len(parts)} parts, and {missing[0]} is not beside it.")
    return _lay_out(name, origin, parts, [path.name for path in folder.glob("*") if path.is_file()], made)


def _gguf_files(directory: Path) -> list[str]:
    """Large models have a folder for each type."""
    paths = (path for pattern in ("*", "*/*") for path in directory.glob(pattern))
    return [str(path.relative_to(directory)) for path in paths if is_gguf(path.name) and path.is_file()]


def _lay_out(name: str, origin: Repository, parts: list[str], others: Collection[str], made: Path) -> Repository:
    """`others` are the files among which the model's tower and prediction head may be."""
    from shardline_launcher.prepare.gguf.directory import write_directory  # The gguf package is slow to import.

    shutil.rmtree(made, ignore_errors=True)
    beside = choose_tower(parts[0], others), choose_head(parts[0], others)
    wanted = [*parts, *filter(None, beside)]
    missing = origin.missing(wanted)
    headers = made / "headers"
    readable = {
        file: _fetch_header(origin, file, headers) if file in missing else origin.path / file for file in wanted
    }
    targets = {path: origin.path / file for file, path in readable.items()}
    tower, head = (None if file is None else readable[file] for file in beside)
    try:
        write_directory([readable[part] for part in parts], made, targets, tower, head)
    except LaunchError as error:
        raise LaunchError(str(error).replace(f"{headers}/", f"{origin.name}:")) from None
    finally:
        shutil.rmtree(headers, ignore_errors=True)
    parts = [file for file in wanted if (made / Path(file).name).is_symlink()]
    written = [path.name for path in made.iterdir()]
    return GgufRepository(name, made, written, origin.sha, origin.pipeline_tag, origin=origin, parts=parts)


def _fetch_header(origin: Repository, part: str, directory: Path) -> Path:
    """Return a sparse copy of a file on the Hub with all that its config is made from, so that a refusal is quick."""
    from shardline_common.gguf_files import ROTARY_TABLES, read_header

    remote = origin.remote
    assert remote is not None
    commit = str(origin.sha)
    copy = directory / Path(part).name
    size = origin.count_bytes([part])

    def fill(start: int, stop: int) -> None:
        with copy.open("r+b") as file:
            file.seek(start)
            file.write(remote.read(commit, part, start, min(stop, size)))

    directory.mkdir(parents=True, exist_ok=True)
    with copy.open("wb") as file:
        file.truncate(size)
    start = 0
    for stop in HEADER_SIZES:
        if start < size:
            fill(start, stop)
            start = stop
        try:
            tensors = read_header(copy)[1]
        except LaunchError:
            continue  # If more does not help, the reason is given when the copy is read.
        if min((tensor.offset for tensor in tensors.values()), default=math.inf) <= stop:
            for table in (tensors[name] for name in ROTARY_TABLES if name in tensors):
                fill(table.offset, table.offset + table.nbytes)
            break
    return copy
