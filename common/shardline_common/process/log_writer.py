"""A log handler that never waits for its reader. Lines that a stalled reader leaves no room for are counted."""

import logging
import os
import select
import threading
from collections import deque

BUFFER_BYTES = 2**20
_FLUSH_SECONDS = 1.0


class LogWriter(logging.Handler):
    """Writes on a thread of its own, and to the descriptor itself: Python's streams are flushed, and hang, at exit."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.dropped = 0
        self._reported = 0
        self._descriptor = descriptor
        self._lines: deque[bytes] = deque()
        self._buffered = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:
            self.handleError(record)
            return
        with self._changed:
            if self._buffered >= BUFFER_BYTES:
                self.dropped += 1
            else:
                self._append(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, _FLUSH_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _append(self, line: bytes) -> None:
        self._lines.append(line)
        self._buffered += len(line)
        self._changed.notify_all()

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            # A line at a time, so that those of the processes that share the pipe do not mix.
            written = self._write(line)
            with self._changed:
                self._buffered -= len(self._lines.popleft())
                if not written:
                    self.dropped += 1
                elif not self._lines and self.dropped > self._reported:
                    self._report_dropped()
                self._changed.notify_all()

    def _report_dropped(self) -> None:
        message = f"Dropped {self.dropped - self._reported} log lines that standard output did not take."
        self._reported = self.dropped
        self._append(self._encode(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)))

    def _write(self, data: bytes) -> bool:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Whoever shares the pipe may have made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:  # The reader is gone, or the disk is full.
                return False
        return True
