"""The folders under `--state-dir`."""

from pathlib import Path

from shardline_common.process.errors import LaunchError

PREFIXES = "prefixes"
RESPONSES = "responses"


def private_folder(state_dir: str, name: str) -> Path:
    """Return a folder of the state directory that only its owner can enter, and create it if it is missing.

    A state directory that exists keeps its own mode, since it may be the root of a volume.
    """
    folder = Path(state_dir, name)
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise LaunchError(
            f"Cannot use {folder}: {error.strerror}. --state-dir must be a directory that this user can write to."
        ) from None
    return folder
