"""`shardline download` against a small Hub on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.server import clean_environment

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
NEEDED = {
    "config.json": json.dumps({"model_type": "llama", "num_attention_heads": 4}),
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


class Hub(BaseHTTPRequestHandler):
    """Knows owner/open and, for the bearer of the token `granted`, owner/gated."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").removeprefix("api/models/").split("/", 4)
        _, name, verb, revision, file = [*parts, "", "", ""][:5]
        commit = COMMITS.get(revision or "main", revision)
        if name not in ("open", "gated"):
            self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
        elif verb == "tree":
            tree = [{"type": "file", "path": path, "size": len(FILES[path]), "oid": digest(path)} for path in FILES]
            self.reply(200, json.dumps(tree))
        elif verb != "resolve":
            siblings = [{"rfilename": path} for path in FILES]
            self.reply(200, json.dumps({"id": f"owner/{name}", "sha": commit, "siblings": siblings}))
        elif name == "gated" and self.headers["Authorization"] != "Bearer granted":
            self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        else:
            self.server.fetched.add(file)
            self.reply(200, FILES[file], {"X-Repo-Commit": commit, "ETag": f'"{digest(file)}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def digest(path):
    return hashlib.sha1(FILES[path].encode()).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    def run(*words, **variables):
        inherited = {name: value for name, value in clean_environment().items() if not name.startswith(("HF_", "HUG"))}
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "shardline_launcher", "download", *words]
        return subprocess.run(command, env=inherited | local | variables, capture_output=True, text=True)

    return run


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
