"""Third-party clients, in an environment of their own because their pins clash with the server's and each other's.

def ask(url):
    import openai  # a function that is sent there can use nothing from around it
    return openai.OpenAI(base_url=f"{url}/v1", api_key="-").models.list().data[0].id

assert clients.run(ask, server.url) == "..."
"""

import atexit
import fcntl
import inspect
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
REQUIREMENTS = ROOT / "integration-tests" / "clients.txt"
HOME = ROOT / ".tools" / "clients"
NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}

# Answers calls on its standard input. What the clients print goes to standard error.
WORKER = """
import json, os, sys, traceback
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    source, filename, name, arguments = json.loads(line)
    try:
        scope = {"__name__": "__main__"}
        exec(compile(source, filename, "exec"), scope)
        reply = json.dumps({"value": scope[name](*arguments)})
    except BaseException:
        reply = json.dumps({"error": traceback.format_exc()})
    print(reply, file=replies, flush=True)
"""


def program(name: str) -> Path:
    """Return a program of the environment, such as `python`. The first use installs it."""
    HOME.parent.mkdir(exist_ok=True)
    installed = HOME / REQUIREMENTS.name
    with open(HOME.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
            subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
            pip = [HOME / "bin" / "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--requirement", REQUIREMENTS], check=True)
            installed.write_text(REQUIREMENTS.read_text())
    return HOME / "bin" / name


def environment() -> dict[str, str]:
    """Return the variables to run clients with: `HF_HUB_OFFLINE` would block calls to a local server too."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "PYTHONPATH")}
    return inherited | NO_CALLS_HOME | {"NO_PROXY": "127.0.0.1,localhost"}


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a self-contained function in the environment. Arguments and result travel as JSON.

    All calls share one interpreter, so each package is imported once.
    """
    lines, first = inspect.getsourcelines(function)
    source = "\n" * (first - 1) + textwrap.dedent("".join(lines))
    worker = _worker()
    try:
        call = [source, inspect.getsourcefile(function), function.__name__, arguments]
        print(json.dumps(call), file=worker.stdin, flush=True)
        reply = json.loads(worker.stdout.readline())
    except BaseException:
        # After a timeout, the next call would read this one's reply.
        worker.kill()
        _worker.cache_clear()
        raise
    if "error" in reply:
        raise AssertionError(f"the client failed:\n{reply['error']}")
    return reply["value"]


@cache
def _worker() -> subprocess.Popen[str]:
    command = [program("python"), "-I", "-c", WORKER]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment())
    atexit.register(worker.kill)
    return worker


if __name__ == "__main__":
    print(program("python"))
