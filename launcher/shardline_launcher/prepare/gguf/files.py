"""Which GGUF files a name means."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from shardline_common.process.errors import LaunchError

USUAL_TAG = "Q4_K_M"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TYPE = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|[A-Z]{2}FP4\w*)$", re.IGNORECASE)
# Files that are published beside models: vision towers, importance matrices, prediction heads and draft models.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
# Elsewhere in a name, these may mean a draft model, or a whole model that was published with one.
_PERHAPS_A_DRAFT = re.compile(r"(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def all_parts(file: str) -> list[str]:
    """A split model's files, in order, given any of them."""
    part = _PART.fullmatch(file)
    if part is None:
        return [file]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers] or [file]


def choose_files(source: str, files: Collection[str], tag: str | None) -> list[str]:
    """Return the files of the model that `tag` names, by its type or its file. Without one, the only or the usual."""
    firsts = sorted({all_parts(file)[0] for file in files if is_gguf(file)})
    models = [file for file in firsts if not _is_accessory(file)]
    if not models:
        raise LaunchError(f"{source} has no GGUF file of a model.")
    whole = _prefer_whole_models(models)
    if tag is None and len(whole) == 1:
        chosen = whole
    else:
        matching = _matching(models, tag or USUAL_TAG)
        chosen = _prefer_whole_models(matching)
    if tag and not chosen:
        raise LaunchError(f"{source} has no GGUF file for `{tag}`. {_offer(source, whole)}")
    if len(chosen) != 1:
        raise LaunchError(f"{source} has several GGUF files. {_offer(source, chosen or whole)}")
    parts = all_parts(chosen[0])
    for part in parts:
        if part not in files:
            raise LaunchError(f"{source} is incomplete: {part} is not there.")
    return parts


def choose_tower(model: str, files: Collection[str]) -> str | None:
    """Return the `mmproj` file that is published with a model. A tower runs in floats, whatever its file has."""
    return _choose_beside(model, files, "mmproj", ("F16", "BF16", "F32"))


def choose_head(model: str, files: Collection[str]) -> str | None:
    """Return the file with the model's prediction head, if that is published apart."""
    return _choose_beside(model, files, "^mtp-", (_tag_of(model).upper(), "Q8_0"))


def _choose_beside(model: str, files: Collection[str], mark: str, tags: tuple[str, ...]) -> str | None:
    """A folder may hold several models, so the file must have this model's name or none. `tags` are the best types."""
    owners = {}
    for file in filter(is_gguf, files):
        name, marks = re.subn(mark, "", PurePosixPath(file).name, flags=re.IGNORECASE)
        if marks and file != model:
            owners[file] = _model_name(name)
    own = _model_name(PurePosixPath(model).name)
    candidates = [file for file, owner in owners.items() if owner in (own, "", "model")]

    def rank(file: str) -> tuple[bool, int, str]:
        tag = _tag_of(re.sub(r"[-_.]mmproj(?=\.)", "", file)).upper()
        return owners[file] != own, tags.index(tag) if tag in tags else len(tags), file

    return min(candidates, key=rank, default=None)


def _model_name(file: str) -> str:
    """Return the letters and digits of a file's name, without its type and the number of its part."""
    return re.sub(r"[^a-z0-9]", "", _TYPE.sub("", _stem(file).rstrip("-_.")).lower())


def _stem(file: str) -> str:
    part = _PART.fullmatch(file)
    return part["stem"] if part else file[: -len(".gguf")]


def _prefer_whole_models(files: list[str]) -> list[str]:
    certain = [file for file in files if not _PERHAPS_A_DRAFT.search(PurePosixPath(file).name)]
    return certain or files


def _offer(source: str, files: list[str]) -> str:
    """List the files by their tags, or by their names if tags do not tell them apart."""
    choices = [_tag_of(file) for file in files]
    if len(set(choices)) < len(choices):
        choices = files
    return f"Choose one, as in {source}:{choices[0]}, from: {', '.join(choices)}."


def _matching(models: list[str], tag: str) -> list[str]:
    """The best kind of match wins, so that Q4_K_XL does not also mean UD-Q4_K_XL."""
    tag = all_parts(tag)[0].lower()
    return (
        [file for file in models if tag in (file.lower(), PurePosixPath(file).name.lower())]
        or [file for file in models if _tag_of(file).lower() == tag]
        or [file for file in models if re.search(rf"(^|[-_./]){re.escape(tag)}[-./]", file.lower())]
    )


def _tag_of(file: str) -> str:
    found = _TYPE.search(_stem(file))
    return found[0] if found else file


def _is_accessory(file: str) -> bool:
    return _NOT_A_MODEL.search(PurePosixPath(file).name) is not None
