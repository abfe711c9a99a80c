"""`shardline download` against a small Hub on loopback."""

import json
import subprocess
import sys

import pytest

from tests.launcher.hub import serving_hub
from tests.server import clean_environment

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
NEEDED = {
    "config.json": json.dumps(
        {"model_type": "llama", "vocab_size": 8, "num_attention_heads": 4, "max_position_embeddings": 64}
    ),
    "tokenizer.json": "{}",
    "chat_template.jinja": "",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}),
    "one.safetensors": "1",
    "two.safetensors": "2",
}
UNNEEDED = [
    "README.md",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/config.json",
    "modeling.py",
    "vocab.json",
]
FILES = NEEDED | {name: name for name in UNNEEDED}


@pytest.fixture
def hub():
    with serving_hub(dict(COMMITS), dict.fromkeys(COMMITS.values(), FILES)) as server:
        yield server


@pytest.fixture
def download(hub, tmp_path):
    def run(*words, **variables):
        inherited = {name: value for name, value in clean_environment().items() if not name.startswith(("HF_", "HUG"))}
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "shardline_launcher", "download", *words]
        return subprocess.run(command, env=inherited | local | variables, capture_output=True, text=True)

    return run


@pytest.mark.long
def test_only_what_is_needed_is_fetched_once_and_then_works_without_the_hub(download, hub, tmp_path):
    flags = ("owner/open", "--revision", "v1", "--huggingface-hub-cache", tmp_path / "cache")
    first = download(*flags)
    assert first.returncode == 0, first.stdout
    assert "100%" in first.stderr, "no progress bar"
    assert hub.fetched == NEEDED.keys()
    snapshot = tmp_path / "cache/models--owner--open/snapshots" / COMMITS["v1"]
    assert {path.name: path.read_text() for path in snapshot.iterdir()} == NEEDED

    hub.fetched.clear()
    assert download(*flags).returncode == 0
    assert not hub.fetched
    hub.shutdown()
    hub.server_close()
    assert download(*flags, HF_HUB_OFFLINE="1").returncode == 0
    unreachable = download(*flags)
    assert unreachable.returncode == 0
    assert "Using the cached copy" in unreachable.stdout

    (snapshot / "two.safetensors").unlink()
    assert "incomplete" in download(*flags, HF_HUB_OFFLINE="1").stdout


def test_a_token_opens_a_gated_model_and_code_comes_only_when_trusted(download, hub):
    result = download("owner/gated", "--trust-remote-code", "--json-output", HUGGING_FACE_HUB_TOKEN="granted")

    assert (result.returncode, result.stderr) == (0, "")
    assert all(json.loads(line)["level"] == "INFO" for line in result.stdout.splitlines())
    assert hub.fetched == {*NEEDED, "modeling.py"}


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["owner/misspelt"], {}, "was not found on the Hub"),
        (["owner/gated"], {}, "is gated"),
        (["owner/open", "--revision", "v9"], {}, "no revision 'v9'"),
        (["owner/open"], {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
        (["not/a/hub id"], {}, "neither a directory nor a Hub id"),
        (["owner/open", "--num-shard", "5"], {}, "4 attention heads"),
        (["owner/open", "--max-total-tokens", "65"], {}, "only 64 positions"),
        (["owner/open", "--huggingface-hub-cache", "/dev/null/cache"], {}, "Cannot store"),
    ],
)
def test_a_refusal_is_one_line_and_costs_no_weights(download, hub, words, variables, message):
    result = download(*words, **variables)

    (line,) = [line for line in result.stdout.splitlines() if "ERROR" in line]
    assert result.returncode == 1
    assert message in line
    assert "Traceback" not in result.stdout + result.stderr
    assert "one.safetensors" not in hub.fetched
