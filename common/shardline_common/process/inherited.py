"""What a process inherits from whoever started it: signals, limits and standard streams."""

import os
import resource
import signal
import threading
from contextlib import suppress

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Linux's default. Under `ulimit -s unlimited`, glibc gives new threads a quarter of it.
_STACK_BYTES = 8 * 2**20
_MOST_DESCRIPTORS = 2**20


def normalize() -> None:
    """Make this process, and those that it starts, behave alike under any parent. Call it on the main thread."""
    _open_standard_streams()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, every child seems to have exited with 0.
    _set_soft_limit(resource.RLIMIT_NOFILE, _MOST_DESCRIPTORS)
    _set_soft_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    threading.stack_size(_STACK_BYTES)  # glibc read the limit when the process began.


def stop_signals() -> list[signal.Signals]:
    """The signals to stop for. One that the parent ignored, as `nohup` does with SIGHUP, stays ignored."""
    return [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]


def _open_standard_streams() -> None:
    """A closed one would pass its number to the next socket, and what is printed would go there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _set_soft_limit(kind: int, wanted: int) -> None:
    """macOS refuses some values that are within the hard limit, so lower ones are tried in turn."""
    soft, hard = resource.getrlimit(kind)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    while True:
        with suppress(OSError, ValueError):
            resource.setrlimit(kind, (wanted, hard))
            return
        wanted //= 2
        if soft == resource.RLIM_INFINITY or wanted <= soft:
            return
