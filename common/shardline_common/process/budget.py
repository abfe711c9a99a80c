"""Limits for a process that works on a client's grammar. Going past one ends the process, and nothing else.

llguidance bounds the items and the lexer's fuel of one mask. It bounds neither the bytes that a grammar forces nor
the depth of its own recursion, it cannot be interrupted, and some of its calls hold the GIL.
"""

import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

GRAMMAR_BYTES = 512 << 20
GRAMMAR_STACK_BYTES = 8 << 20


def data_bytes(pid: int | str = "self") -> int:
    """The private memory that a process has mapped, or 0 if it is gone."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[5]) * resource.getpagesize()
    return 0


def processor_seconds(pid: int) -> float:
    """What a process has used so far, or 0 if it is gone."""
    with suppress(OSError):
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return 0


def limit_memory(extra_bytes: int) -> None:
    """Abort, without a core file, on growing by more than this. If the host runs short first, be the one to go."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        limit = data_bytes() + extra_bytes
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """End the process after this much processor time, so that a busy machine refuses no more than an idle one."""
    signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-6))  # 0 would be no limit
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_limited(function: Callable[[], None], stack_bytes: int) -> None:
    """Run `function` on a stack of this size and with the timer's signal fatal, whatever the process inherited."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(stack_bytes)
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
