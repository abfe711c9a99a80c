"""TRL's GRPOTrainer takes a few steps on rollouts from the real server, as examples/grpo.py has it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_common.settings import DEFAULT_MODEL
from tests.server import launch

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
REQUIREMENTS = ROOT / "examples" / "requirements.txt"
PACKAGES = ROOT / ".tools" / "examples"
# One process for both runs, since imports take most of the time. The adapter needs the base weights, so it is first.
# The task's own reward is mostly zero at first, so these runs get one that is sure to change the weights.
TWO_RUNS = """
import sys, grpo
grpo.names_the_animal = lambda completions, **_: [float(index % 2) for index in range(len(completions))]
grpo.main([*sys.argv[1:], "--lora"])
grpo.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def environment():
    """TRL goes beside the development environment, whose torch and transformers it uses."""
    installed = PACKAGES / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([*pip, "--target", PACKAGES, "--requirement", REQUIREMENTS], check=True)
        installed.write_text(REQUIREMENTS.read_text())
    return os.environ | {"PYTHONPATH": f"{PACKAGES}:{REQUIREMENTS.parent}", "NO_PROXY": "127.0.0.1"}


def test_the_server_follows_the_trainer_with_an_adapter_and_with_full_weights(hub_model, environment):
    path = hub_model(DEFAULT_MODEL)
    with launch(path, "--enable-training-api", "--dtype", "float32", "--threads", 1) as server:
        flags = ["--url", server.url, "--model-id", path, "--steps=2", "--prompts=1"]
        run = subprocess.run([sys.executable, "-c", TWO_RUNS, *flags], env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        gaps = [float(gap) for gap in re.findall(r"^\d 0\.500 (\S+)$", run.stdout, re.MULTILINE)]
        assert len(gaps) == 4 and max(gaps) < 1e-3

        # The step has moved the logprobs by far more than that, so a server that had missed it would show a gap.
        def logprob():
            return server.generate("cat or lamp? The animal is a", max_new_tokens=1)["details"]["tokens"][0]["logprob"]

        trained = logprob()
        server.post("/update_weights_from_disk", {"model_path": str(path)})
        assert abs(logprob() - trained) > 1e-2
