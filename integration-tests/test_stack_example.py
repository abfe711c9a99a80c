"""The example of five models on one port, run as its docstring says."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from tests import clients
from tests.server import SERVE, free_port, start

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[1] / "examples/stack"


def test_a_spoken_question_is_transcribed_classified_looked_up_and_answered(hub_model):
    for model in tomllib.loads((EXAMPLE / "models.toml").read_text()).values():
        hub_model(model["model-id"])
    port = free_port()
    with start([*SERVE, "--models", EXAMPLE / "models.toml", "--port", port], port) as server:
        server.wait_until_ready()
        command = [clients.program("python"), EXAMPLE / "ask.py", EXAMPLE / "question.ogg", "--url", server.url]
        run = subprocess.run(command, env=clients.environment(), capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    said = dict(line.split(": ", 1) for line in run.stdout.splitlines()[:4])
    assert "when does the last ferry leave" in said["Heard"].lower()
    assert said["Mood"] == "POSITIVE"
    assert said["Note"].startswith("The last ferry back")
    assert "six" in said["Answer"] or "6" in said["Answer"]
