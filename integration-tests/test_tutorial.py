"""The code blocks of the README and the tutorial run against real servers, and print what the pages say.

A block that cannot run as written has an HTML comment before it. Any other new block is run.
"""

import json
import os
import re
import shlex
import subprocess

import pytest
import yaml

from shardline_common.settings import DEFAULT_MODEL
from tests import clients, programs
from tests.markdown import ROOT, code_blocks
from tests.server import launch

pytestmark = pytest.mark.long

TUTORIAL = "docs/tutorial.md"


class Terminal:
    """A reader's shell in a clone. Exported variables last from one block to the next."""

    def __init__(self, directory, server):
        self.directory, self.server = directory, server
        self.variables = clients.environment()
        (directory / "deploy").symlink_to(ROOT / "deploy")
        (directory / ".venv").symlink_to(clients.program("python").parents[1])

    def run(self, block):
        code = block.code.replace("localhost:3000", f"localhost:{self.server.port}")
        if block.language == "python":
            (self.directory / "example.py").write_text(code)
            code = ".venv/bin/python example.py\n"
        command = ["bash", "-e", "-c", f"{code}env -0 > variables"]
        printed = subprocess.check_output(command, cwd=self.directory, env=self.variables, text=True)
        exported = (self.directory / "variables").read_text().rstrip("\0").split("\0")
        self.variables = dict(entry.split("=", 1) for entry in exported)
        return printed

    def follow(self, blocks):
        """Run the commands, and compare what each prints with the output block after it, if there is one."""
        printed = None
        for block in blocks:
            if block.language == "json":
                assert shortened(json.loads(printed), json.loads(block.code)) == json.loads(block.code)
            elif block.language == "text":
                assert printed == block.code
            elif block.note is None:
                printed = self.run(block)


def shortened(reply, shown):
    """Keep only the fields of the reply that the page shows."""
    if isinstance(shown, dict):
        return {key: shortened(reply[key], value) for key, value in shown.items()}
    if isinstance(shown, list):
        return [shortened(item, shown_item) for item, shown_item in zip(reply, shown, strict=True)]
    return reply


def test_the_readme_gets_two_answers(smollm, tmp_path):
    start, requests, _ = code_blocks("README.md")
    assert start.code == "make serve\n"

    printed = Terminal(tmp_path, smollm).run(requests)

    chat, end = json.JSONDecoder().raw_decode(printed)
    assert chat["choices"][0]["message"]["content"]
    assert json.loads(printed[end:])["generated_text"]


def test_the_tutorial_prints_what_it_says(smollm, tmp_path):
    blocks = code_blocks(TUTORIAL)
    first_start, second_start = [index for index, block in enumerate(blocks) if block.code.startswith("make serve")]
    assert blocks[first_start].code == "make serve\n"
    (ready_line,) = re.findall(r"log\s+says\s+`([^`]+)`", (ROOT / TUTORIAL).read_text())
    assert ready_line.replace("3000", str(smollm.port)) in smollm.logs

    terminal = Terminal(tmp_path, smollm)
    terminal.follow(blocks[:second_start])

    (arguments,) = re.findall(r'ARGS="(.*)"', blocks[second_start].code)
    arguments = arguments.replace("0.0.0.0", "127.0.0.1").replace("keys.toml", str(tmp_path / "keys.toml"))
    terminal.variables["PATH"] += os.pathsep + str(programs.find("helm").parent)
    with launch(DEFAULT_MODEL, "--threads", 1, *shlex.split(arguments)) as terminal.server:
        terminal.follow(blocks[second_start:])

    manifests = {manifest["kind"]: manifest for manifest in yaml.safe_load_all((tmp_path / "chat.yaml").read_text())}
    assert "chat-keys" in json.dumps(manifests["Deployment"])


def test_the_tutorial_starts_its_agent_with_the_tested_settings():
    """test_coding_agents.py runs the blocks of agents.md with the real program."""
    (tutorial_block,) = code_blocks(TUTORIAL, "4. Connect a coding agent")
    agent_blocks = code_blocks("docs/agents.md", "Coding agents")
    usual, short = [block.code for block in agent_blocks if "CLAUDE_CODE" in block.code]
    assert tutorial_block.code == usual.removesuffix("claude\n") + short
