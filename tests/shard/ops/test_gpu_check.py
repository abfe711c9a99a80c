"""`make gpu-check` in the interpreter, where its figures mean nothing."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


def gpu_check(*flags):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--device", "cpu", "--skip-tests", *flags]
    return subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)


def test_a_later_part_is_compared_with_an_earlier_one():
    result = gpu_check("--parts", "dense", "baseline", "--layers", "1", "--batch", "1", "--seconds", "2000")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "dense: batch 1 reads" in result.stdout and "x that (target 3x)" in result.stdout


def test_parts_that_run_out_of_time_are_named():
    result = gpu_check("--parts", "products", "attention", "--seconds", "0.1")
    assert result.stdout.count("out of time while compiling") == 2
    assert result.returncode == 1 and "Failed: products, attention" in result.stderr


def test_the_whole_server_is_measured():
    result = gpu_check("--parts", "server", "--seconds", "2000")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"server: +8 +0 +\d", result.stdout), "8 clients, of which none failed"
