"""A small Hub on loopback."""

import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Hub(BaseHTTPRequestHandler):
    """Knows owner/open and, for the bearer of the token `granted`, owner/gated."""

    def do_GET(self):
        hub = self.server
        parts = urlsplit(self.path).path.strip("/").removeprefix("api/models/").split("/", 4)
        _, name, verb, revision, file = [*parts, "", "", ""][:5]
        commit = hub.branches.get(revision or "main", revision)
        if hub.busy[self.command, file] > 0:
            hub.busy[self.command, file] -= 1
            self.reply(429, "", {"Retry-After": 0})
        elif name not in ("open", "gated"):
            self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        elif commit not in hub.commits:
            self.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
        elif verb != "resolve":
            siblings = [{"rfilename": path} for path in hub.commits[commit]]
            self.reply(200, json.dumps({"id": f"owner/{name}", "sha": commit, "siblings": siblings}))
        elif file in hub.forbidden or (name == "gated" and self.headers["Authorization"] != "Bearer granted"):
            self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        else:
            content = hub.commits[commit][file]
            if self.command == "GET" or not content:
                hub.fetched.add(file)
            digest = hashlib.sha1(f"{file} {content}".encode()).hexdigest()
            self.reply(200, content, {"X-Repo-Commit": commit, "ETag": f'"{digest}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(branches, commits):
    """`commits` has the text or the bytes of each file. `busy` counts the 429s to give for a method and a file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.commits = branches, commits
        server.fetched, server.forbidden, server.busy = set(), set(), Counter()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def using_hub(monkeypatch, home, branches, commits):
    """Point this process's Hub client, which read its variables on import, at a small Hub and a cache in `home`."""
    from huggingface_hub import constants, hf_api

    with serving_hub(branches, commits) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server
