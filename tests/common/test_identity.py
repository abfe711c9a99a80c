import hashlib
import shutil

import pytest

from shardline_common import identity
from shardline_common.identity import CheckpointIdentity, group_fingerprint
from shardline_common.process.errors import LaunchError


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


def test_contents_count_and_paths_do_not(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "README.md").write_text("new")
    assert CheckpointIdentity(moved).digest == CheckpointIdentity(folder).digest
    (moved / "model.safetensors").write_bytes(b"Weights")
    assert CheckpointIdentity(moved).digest != CheckpointIdentity(folder).digest


def test_nothing_is_hashed_before_a_digest_is_wanted(folder, monkeypatch):
    hashed = []
    monkeypatch.setattr(identity, "file_digest", lambda file: hashed.append(file.name) or "")
    opened = CheckpointIdentity(folder)
    assert hashed == []
    assert opened.digest == opened.digest
    assert sorted(hashed) == ["config.json", "model.safetensors"]


def test_a_hub_file_is_identified_by_its_name(folder, tmp_path):
    expected = CheckpointIdentity(folder).digest
    blob = tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.parent.mkdir()
    blob.write_bytes(b"never read")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(blob)
    assert CheckpointIdentity(folder).digest == expected


def test_a_file_that_was_rewritten_after_loading_is_not_taken_for_the_loaded_one(folder):
    opened = CheckpointIdentity(folder)
    (folder / "model.safetensors").write_bytes(b"later weights")
    with pytest.raises(LaunchError, match=r"model\.safetensors has changed"):
        _ = opened.digest


def test_nodes_that_agree_have_the_fingerprint_of_one():
    assert group_fingerprint(["a", "", "a", ""]) == group_fingerprint(["a"]) == "a"
    assert group_fingerprint(["a", "b"]) not in ("a", "b")
