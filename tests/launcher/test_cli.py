"""The commands as a shell sees them, up to the point where a model would load."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from shardline_common import flags, settings
from shardline_launcher.config.options import describe, show_default
from tests.server import clean_environment

FLAGS_PAGE = Path(__file__).parents[2] / "docs/flags.md"
START_OF_TABLES = "<!-- The rest is written by `python -m tests.launcher.test_cli`. -->\n"


def run(command, *words, **variables):
    program = Path(sys.executable).parent / command
    return subprocess.run([program, *words], env=clean_environment() | variables, capture_output=True, text=True)


def test_a_busy_port_is_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for result in (
            run("shardline", "serve", "--port", port, JSON_OUTPUT="true"),
            run("text-generation-launcher", "serve", "--json-output", PORT="80", SAGEMAKER_BIND_TO_PORT=port),
        ):
            record = json.loads(result.stdout)
            assert (result.returncode, result.stderr, record["level"]) == (1, "", "ERROR")
            assert f"Port {port} is already in use" in record["fields"]["message"]


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["--max-total-token", "9"], {}, "unrecognized"),
        (["--dtype", "int4"], {}, "expected one of auto"),
        ([], {"NUM_SHARD": "many"}, "NUM_SHARD"),
    ],
)
def test_what_cannot_be_parsed_exits_with_2(words, variables, message):
    result = run("text-generation-launcher", *words, **variables)

    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 2


def test_help_is_grouped_and_shows_no_secret():
    text = run("shardline", "serve", "--help", API_KEY="hunter2").stdout

    assert all(f"\n{title}:\n" in text for title, _ in settings.groups())
    assert "hunter2" not in text


def test_the_launcher_and_its_download_import_no_torch():
    code = "import sys, shardline_launcher.commands.cli, shardline_launcher.prepare.checks; print(*sys.modules)"

    assert not {"torch", "transformers"} & set(run("python", "-c", code).stdout.split())


def flags_page():
    lines = [FLAGS_PAGE.read_text().partition(START_OF_TABLES)[0] + START_OF_TABLES.rstrip()]
    for title, members in settings.groups():
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, flag in members.items():
            spellings = ", ".join(f"`{each}`" for each in (flags.spelling(name), flag.short) if each)
            default = "off" if flag.read is None else show_default(flag) and f"`{show_default(flag)}`"
            also = "".join(f" Also `{variable}`." for variable in flag.overriding_variables)
            lines.append(f"| {spellings} | {default} | {describe(flag)}{also} |")
    lines += [f"| `{name}` (a variable) | | {reason} |" for name, reason in settings.INERT_VARIABLES.items()]
    return "\n".join(lines) + "\n"


def test_the_page_of_flags_is_current():
    assert FLAGS_PAGE.read_text() == flags_page(), "run python -m tests.launcher.test_cli"


if __name__ == "__main__":
    FLAGS_PAGE.write_text(flags_page())
