"""Limits for a process that works on a client's grammar. Passing one ends that process and nothing else.

llguidance bounds the Earley items and the lexer's fuel for one mask. It bounds neither the bytes that a grammar forces
nor the depth of its own recursion, it cannot be interrupted, and some of its calls hold the GIL.
"""

import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

GRAMMAR_BYTES = 512 << 20
GRAMMAR_STACK_BYTES = 8 << 20
LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV)
"""What a process dies of when it passes its limit on CPU time (the first), memory or stack."""


def data_bytes(pid: int | None = None) -> int:
    """The private memory that a process has mapped, or 0 if it is gone. macOS only tells how much is resident."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(getattr(memory, "data", memory.rss))
    return 0


def cpu_seconds(pid: int) -> float:
    """The CPU time that a process has used so far, or 0 if it is gone."""
    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return 0


def limit_memory(extra_bytes: int) -> None:
    """Abort, without a core file, on growing by more than this. Also ask the OOM killer to pick this process first."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        limit = data_bytes() + extra_bytes
        if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """End the process after this much CPU time. Wall time would make a busy machine refuse more than an idle one."""
    signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-6))  # 0 would be no limit
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def run_with_stack(function: Callable[[], None], stack_bytes: int) -> None:
    """Run `function` on a stack of this size, and with `limit_time`'s signal fatal, whatever the process inherited."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(stack_bytes)
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
