"""A child's end of its socket to the launcher: it reports readiness or failure, and ends when the launcher does.

Without a launcher, as when a process is started by hand, there is no socket and failures are only logged.
"""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from shardline_common.process import inherited
from shardline_common.process.errors import LaunchError

DESCRIPTOR_VARIABLE = "SHARDLINE_LIFELINE"
_PR_SET_PDEATHSIG = 1

logger = logging.getLogger(__name__)


def exit_with_launcher() -> None:
    """End this process as soon as the launcher is gone or says so. Call it first, before any slow import."""
    inherited.normalize()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Even if the launcher's own parent ignored it.
    descriptor = _descriptor()
    if descriptor is None:
        return
    # A grandchild that inherited the socket would hide this process's death from the launcher.
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # The kernel's signal also reaches a process that is stopped, or stuck while it holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    threading.Thread(target=_exit_at_end_of_file, args=(descriptor,), name="lifeline", daemon=True).start()


def report_ready() -> None:
    """Tell the launcher that this process now accepts connections."""
    _send({"ready": True})


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Turn a LaunchError, or running out of memory, into the launcher's one message and exit status 1."""
    try:
        yield
    except LaunchError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Use a smaller or quantized model, or give the server more memory.")


def _fail(message: str) -> NoReturn:
    if not _send({"error": message}):
        logger.error("%s", message)
    raise SystemExit(1) from None


def _descriptor() -> int | None:
    value = os.environ.get(DESCRIPTOR_VARIABLE)
    return int(value) if value else None


def _send(message: dict[str, object]) -> bool:
    descriptor = _descriptor()
    if descriptor is None:
        return False
    try:
        with open(descriptor, "w", closefd=False) as stream:
            stream.write(json.dumps(message) + "\n")
    except OSError:
        return False
    return True


def _exit_at_end_of_file(descriptor: int) -> None:
    with suppress(OSError):
        os.read(descriptor, 1)  # The launcher never writes.
    os._exit(1)
