"""The Ray Data example of docs/offline.md, on a Ray of its own."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import shardline
from tests.checkpoints import tiny_checkpoint
from tests.server import clean_environment

DOCS = Path(__file__).parents[1] / "docs/offline.md"
# With no accelerators to look for, Ray asks no cloud about them.
START = """import ray
ray.init("local", num_cpus=3, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=10**8)
"""


def local_only(home):
    """Ray reports nothing, and stays on loopback. Without a cluster's config it would ask which cloud it is in."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_two_actors_answer_every_row_as_one_llm_does(tmp_path):
    model = tiny_checkpoint("llama", tmp_path / "model")
    prompts = [f"Row {index}" for index in range(600)]
    rows = [{"prompt": prompt} for prompt in [*prompts, None]]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (example,) = re.findall(r"```python\n(import ray\n.*?)```", DOCS.read_text(), re.DOTALL)
    program = START + example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))

    with tempfile.TemporaryDirectory() as sockets:  # pytest's paths are too long for them.
        environment = clean_environment() | local_only(tmp_path) | {"RAY_TMPDIR": sockets}
        result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

    lines = [line for file in (tmp_path / "answers").iterdir() for line in file.read_bytes().splitlines()]
    found = {row["prompt"]: row for row in map(json.loads, lines)}
    with shardline.LLM(model, threads=1) as llm:
        expected = llm.generate(prompts, max_new_tokens=16)
    assert len(lines) == len(rows)
    assert [(found[prompt]["answer"], found[prompt]["error"]) for prompt in prompts] == [(x.text, "") for x in expected]
    assert "must be a text" in found[None]["error"]
