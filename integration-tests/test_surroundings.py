"""The real launcher under a parent that is no help."""

import fcntl
import signal
import subprocess

import psutil
import pytest

from tests.checkpoints import tiny_checkpoint
from tests.server import SERVE, free_port, start


@pytest.mark.long
def test_it_serves_and_stops_under_nohup_with_a_log_that_nobody_reads(tmp_path):
    model, port = tiny_checkpoint("llama", tmp_path), free_port()
    parent = ["env", "--ignore-signal=HUP,CHLD", "--block-signal=TERM"]
    flags = [f"--model-id {model}", f"--hostname 127.0.0.1 --port {port}", "--max-batch-total-tokens 1024"]
    with start([*parent, *SERVE, *flags], port, stdout=subprocess.PIPE) as server, server.process.stdout as unread:
        fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 4096)
        server.wait_until_ready()
        for process in (psutil.Process(server.process.pid), *server.children()):
            process.send_signal(signal.SIGHUP)

        for _ in range(60):
            assert server.generate("Once", max_new_tokens=1)["details"]["generated_tokens"] == 1
        assert server.is_healthy()
        server.process.terminate()

        assert server.process.wait(20) == 0
        assert len(unread.read()) <= 4096, "the pipe was never full"
