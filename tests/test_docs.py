"""The docs' links and paths exist, and the examples in docs/extending.md work as written."""

import re
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

from shardline_common.settings import ShardSettings
from shardline_router.core import sampling
from shardline_shard.models import registry
from shardline_shard.sampling import processors
from shardline_shard.speculation import table
from tests import checkpoints
from tests.comparison import ask, assert_like_stock, random_prompts
from tests.harness import Shards
from tests.markdown import FENCE, ROOT, code_blocks

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TOP_FOLDERS = [
    "benchmarks",
    "common",
    "deploy",
    "docs",
    "examples",
    "integration-tests",
    "launcher",
    "proto",
    "router",
    "shard",
    "tests",
]


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", without_code) if "://" not in target]


def anchors(page):
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@pytest.fixture(scope="module")
def source_paths():
    paths = []
    for folder in TOP_FOLDERS:
        paths += [ROOT / folder, *(ROOT / folder).rglob("*")]
    return [path.as_posix() for path in paths]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page, source_paths):
    """A page may shorten a path to its last parts, as in `ops/interface.py`."""
    text = prose(page)
    files = re.findall(r"`([\w.-][\w./-]*\.(?:py|proto|cpp|h))`", text)
    folders = re.findall(r"`([\w-][\w./-]*)/`", text)
    modules = re.findall(r"python -m ((?:benchmarks|tests)\.[\w.]*\w)", page.read_text())
    created_by_reader = re.findall(r"(?:create|Save\s+it\s+as)\s+`([^`]+)`", text)

    def exists(path):
        return any(source.endswith(f"/{path}") for source in source_paths)

    missing = [path for path in files + folders if path not in created_by_reader and not exists(path)]
    for module in modules:
        path = module.replace(".", "/")
        if not exists(f"{path}.py") and not exists(f"{path}/__main__.py"):
            missing.append(module)
    assert missing == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= listed


def python_examples(heading):
    return [block.code for block in code_blocks("docs/extending.md", heading) if block.language == "python"]


def install_module(monkeypatch, name, code):
    module = ModuleType(name)
    exec(code, vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_worked_family_matches_transformers(monkeypatch, tmp_path, ranks):
    family_code, registry_line, config_line = python_examples("Add a family")
    ((model_type, location),) = eval(f"{{{registry_line}}}").items()
    config = eval(f"{{{config_line}}}", vars(checkpoints))[model_type]
    install_module(monkeypatch, f"shardline_shard.models.families.{location.split(':')[0]}", family_code)
    monkeypatch.setitem(registry.FAMILIES, model_type, location)
    path = checkpoints.tiny_checkpoint(model_type, tmp_path, **config)

    with Shards(path, ranks) as shards:
        assert shards.info.implementation == "native"
        assert_like_stock(shards, checkpoints.stock_model(path))


def test_the_worked_parameter_penalises_the_token_before_each_row():
    """The protocol has no such field until the reader adds it, so plain objects stand in for the sequence."""
    table_row, processor_code = python_examples("Add a sampling parameter")
    (parameter,) = eval(table_row, vars(sampling))
    scope = dict(vars(processors))
    exec(processor_code, scope)
    processor = scope["LastTokenPenalty"]()

    def sequence(penalty):
        return SimpleNamespace(
            tokens=[0, 2], admit=SimpleNamespace(sampling=SimpleNamespace(**{parameter.name: penalty}))
        )

    assert parameter.is_valid(1.5) and processor.admit(sequence(1.5))
    assert not processor.admit(sequence(parameter.off))
    logits = torch.zeros(3, 3)
    chunk = SimpleNamespace(sequence=sequence(1.5), drafts=[1])
    processor.apply(logits, [processors.ChunkRows(first_row=1, chunk=chunk)], None)
    assert logits.tolist() == [[0, 0, 0], [0, 0, -1.5], [0, -1.5, 0]]


def test_the_worked_speculator_drafts_and_changes_no_answer(monkeypatch, tmp_path):
    speculator_code, table_row, flag_line = python_examples("Add a kind of draft")
    repeat = install_module(monkeypatch, "shardline_shard.speculation.repeat", speculator_code)
    rows = eval(table_row, vars(table) | {"repeat": repeat})
    monkeypatch.setattr(table, "SPECULATORS", rows + table.SPECULATORS)
    monkeypatch.setattr(ShardSettings, flag_line.split(":")[0], True, raising=False)
    path = checkpoints.tiny_checkpoint("llama", tmp_path)
    prompts = random_prompts(9)
    one_token_repeats = {7: 100.0}

    with Shards(path) as plain, Shards(path, speculate=4) as drafting:
        assert drafting.info.speculator == "repeat"
        for logit_bias in ({}, one_token_repeats):
            (expected,) = ask(plain, prompts, 12, logit_bias=logit_bias)
            (answer,) = ask(drafting, prompts, 12, logit_bias=logit_bias)
            assert answer.content == expected.content
    assert answer.drafts_accepted > 0
