"""Which GGUF files a name means."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from shardline_common.process.errors import LaunchError

USUAL_TAG = "Q4_K_M"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_TYPE = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|[A-Z]{2}FP4\w*)$", re.IGNORECASE)
# Files that are published beside models: vision towers, importance matrices and prediction heads.
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^mtp-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def all_parts(file: str) -> list[str]:
    """A split model's files, in order, given any of them."""
    if (part := _PART.fullmatch(file)) is None:
        return [file]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers] or [file]


def choose_files(source: str, files: Collection[str], tag: str | None) -> list[str]:
    """Return the files of the model that `tag` names, by its type or its file. Without one, the only or the usual."""
    firsts = sorted({all_parts(file)[0] for file in files if is_gguf(file)})
    models = [file for file in firsts if not _is_accessory(file)]
    if not models:
        raise LaunchError(f"{source} has no GGUF file of a model.")
    chosen = models if tag is None and len(models) == 1 else _matching(models, tag or USUAL_TAG)
    if len(chosen) != 1:
        offered = chosen or models
        tags = [_tag_of(file) for file in offered]
        choices = tags if len(set(tags)) == len(tags) else offered
        problem = f"has no GGUF file for `{tag}`" if tag and not chosen else "has several GGUF files"
        raise LaunchError(f"{source} {problem}. Choose one, as in {source}:{choices[0]}, from: {', '.join(choices)}.")
    parts = all_parts(chosen[0])
    if missing := [part for part in parts if part not in files]:
        raise LaunchError(f"{source} is incomplete: {missing[0]} is not there.")
    return parts


def _matching(models: list[str], tag: str) -> list[str]:
    """The best kind of match wins, so that Q4_K_XL does not also mean UD-Q4_K_XL."""
    tag = all_parts(tag)[0].lower()
    return (
        [file for file in models if tag in (file.lower(), PurePosixPath(file).name.lower())]
        or [file for file in models if _tag_of(file).lower() == tag]
        or [file for file in models if re.search(rf"(^|[-_./]){re.escape(tag)}[-./]", file.lower())]
    )


def _tag_of(file: str) -> str:
    part = _PART.fullmatch(file)
    found = _TYPE.search(part["stem"] if part else file[: -len(".gguf")])
    return found[0] if found else file


def _is_accessory(file: str) -> bool:
    return _NOT_A_MODEL.search(PurePosixPath(file).name) is not None
