"""The choice of device and type, on hosts and for models where the obvious choice is wrong."""

import json

import pytest
import torch

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.ops import select

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


def settings(path="", **flags):
    return ShardSettings(model_path=str(path), tokenizer_path="", **flags)


@pytest.mark.parametrize(("build", "cause"), [(None, "built without CUDA"), ("13.0", "found version 12020")])
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(monkeypatch, caplog, build, cause):
    def refuse():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select.select_device(settings()).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert select.select_device(settings(device="cpu")).type == "cpu"
    assert not caplog.records

    assert select.select_device(settings()).type == "cpu"
    assert "SERVING ON THE CPU" in caplog.text and cause in caplog.text
    with pytest.raises(LaunchError, match=cause):
        select.select_device(settings(device="cuda"))


@pytest.mark.parametrize(
    "config", [{"model_type": "gemma2"}, {"model_type": "glm4"}, {"model_type": "gemma3", "text_config": {"a": 1}}]
)
def test_a_family_that_overflows_float16_gets_it_only_on_request(tmp_path, monkeypatch, caplog, config):
    def chosen(device, stored, has_bfloat16=True, **flags):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
        return select.select_dtype(settings(tmp_path, **flags), torch.device(device), stored)

    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert chosen("cpu", torch.float16) == chosen("cuda", torch.float16) == torch.float16
    assert chosen("cuda", torch.bfloat16, has_bfloat16=False) == chosen("cpu", None, dtype="float16") == torch.float16

    (tmp_path / "config.json").write_text(json.dumps(config))
    assert chosen("cpu", torch.float16) == chosen("cuda", torch.float16) == torch.bfloat16
    assert chosen("cuda", torch.bfloat16, has_bfloat16=False) == chosen("cpu", torch.float32) == torch.float32
    assert not caplog.records
    assert chosen("cuda", torch.bfloat16, dtype="float16") == torch.float16
    assert "overflow float16" in caplog.text
