"""The sdist, and the wheel that pip builds from it, installed away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from shardline_shard.ops.cpu.build import library_name, targets
from tests.checkpoints import tiny_checkpoint
from tests.server import free_port, start

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_wheel_built_from_the_sdist_serves_on_the_tuned_kernels(tmp_path, monkeypatch):
    # Every instruction set is still compiled, in far less time. Other tests run the optimized builds.
    monkeypatch.setenv("SHARDLINE_CXXFLAGS", "-Og")
    # Installing an sdist is building this wheel, so one build covers both.
    leftovers = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=leftovers)
    expected = {str(path.relative_to(source)).split("/", 1)[1] for path in source.glob("*/shardline*/**/*.*")}
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=source)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    expected |= {f"shardline_shard/ops/cpu/{library_name(name)}" for name in targets()}
    assert expected <= set(zipfile.ZipFile(wheel).namelist())

    # The dependencies are borrowed. A path in a .pth file is not searched for further .pth files, so the
    # editable install of the checkout stays out of sight.
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import shardline_shard as s; print(s.__file__)", cwd=tmp_path).startswith(str(packages))
    assert run(python, "-c", "import shardline as s; print(s.__file__)", cwd=tmp_path).startswith(str(packages))

    port = free_port()
    model = tiny_checkpoint("llama", tmp_path / "model")
    flags = ["--model-id", model, "--hostname", "127.0.0.1", "--port", port, "--device", "cpu"]
    with start([environment / "bin/text-generation-launcher", *flags], port, cwd=tmp_path) as server:
        server.wait_until_ready()
        assert server.get("/info")["backend"] == "cpu"
        assert server.generate("Hello", max_new_tokens=4, ignore_eos=True)["details"]["generated_tokens"] == 4
        assert server.open("/playground").status == 200
