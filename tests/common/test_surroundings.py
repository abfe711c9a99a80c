"""Log readers that stall, and what a process inherits from its parent."""

import json
import logging
import os
import re
import subprocess
import sys

import pytest

from shardline_common.process import log_writer
from shardline_common.process.logs import TextFormatter


@pytest.mark.parametrize("blocking", [True, False])
def test_lines_for_a_stalled_reader_are_dropped_and_counted(monkeypatch, blocking):
    monkeypatch.setattr(log_writer, "BUFFER_BYTES", 10_000)
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    handler = log_writer.LogWriter(writing)
    handler.setFormatter(TextFormatter("router"))

    for number in range(500):  # eight times what a pipe holds
        handler.handle(logging.makeLogRecord({"msg": f"{number} {'x' * 1000}"}))

    kept, reported = [], 0
    with open(reading) as lines:
        while len(kept) + reported < 500:
            line = lines.readline()
            if notice := re.search(r"WARN router: Dropped (\d+) log lines", line):
                reported += int(notice[1])
            else:
                kept.append(int(re.search(r"router: (\d+) x{1000}$", line)[1]))
    assert kept == sorted(set(kept))
    assert reported == handler.dropped > 400
    os.close(writing)


def test_a_process_ends_although_nobody_reads_its_log():
    code = """
import logging, types
from shardline_common.process import logs
logs.configure(types.SimpleNamespace(json_output=True, log_level="info"), "router")
for _ in range(2000):
    logging.warning("x" * 1000)
raise SystemExit(7 if logs.dropped_lines() else 0)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 7


def test_limits_that_the_system_refuses_are_lowered_or_left_alone():
    """As on macOS, which has a ceiling of its own for descriptors, and may refuse any change to the stack."""
    child = """
import resource
from shardline_common.process import inherited
allowed = resource.setrlimit
allowed(resource.RLIMIT_NOFILE, (64, 1024))
def refusing(kind, limits):
    if kind == resource.RLIMIT_STACK or limits[0] > 300:
        raise ValueError("current limit exceeds maximum limit")
    allowed(kind, limits)
resource.setrlimit = refusing
inherited.normalize()
print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", child])) == 256


def test_an_inherited_ignore_stays_and_the_rest_is_put_right():
    parent = """
import os, resource, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))
resource.setrlimit(resource.RLIMIT_STACK, (2**19, resource.getrlimit(resource.RLIMIT_STACK)[1]))
os.close(0)
os.execv(sys.executable, [sys.executable, "-c", sys.argv[1]])
"""
    child = """
import json, os, signal, subprocess
from shardline_common.process import inherited
inherited.normalize()
shell = subprocess.run("ulimit -n; ulimit -s; readlink /proc/self/fd/0; exit 3", shell=True, stdout=subprocess.PIPE)
blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(json.dumps([[s.name for s in inherited.stop_signals()], blocked, shell.returncode, shell.stdout.decode()]))
"""
    result = json.loads(subprocess.check_output([sys.executable, "-c", parent, child]))

    assert result == [["SIGTERM", "SIGINT"], [], 3, "512\n8192\n/dev/null\n"]
