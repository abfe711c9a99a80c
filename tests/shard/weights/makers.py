"""Checkpoints whose weights stand for what their formats' makers say."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_config, edit_tensors, tiny_checkpoint, write_tokenizer

FIXTURES = Path(__file__).parent / "quantized"
VARIANTS = sorted(file.stem for file in FIXTURES.glob("*.safetensors") if file.stem != "shared")


def assemble(variant, directory):
    """Write a variant's checkpoint, and return its prompt and the logprobs that its makers' weights give."""
    tensors, config = {}, {}
    for name in ("shared", variant):
        with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
            config |= json.loads(file.metadata()["config"])
        tensors |= load_file(FIXTURES / f"{name}.safetensors")
    prompt, expected = tensors.pop("prompt"), tensors.pop("expected")
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    write_tokenizer(directory)
    return prompt.tolist(), expected.tolist()


def gpt_oss_in_mxfp4(directory, **config):
    """Write a gpt-oss with random blocks to `directory`. Return a copy with the floats that OpenAI's code unpacks."""
    unpacked = tiny_checkpoint("gpt_oss", directory / "unpacked", **config)
    shutil.copytree(unpacked, directory, dirs_exist_ok=True)
    generator, packed, floats = torch.Generator().manual_seed(0), {}, {}
    for name, stack in load_file(unpacked / "model.safetensors").items():
        if name.endswith("_proj"):
            experts, inputs, outputs = stack.shape
            grid = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*grid, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, grid, dtype=torch.uint8, generator=generator)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    edit_tensors(unpacked, lambda tensors: tensors | floats)
    edit_tensors(directory, lambda tensors: {name: tensors[name] for name in tensors.keys() - floats} | packed)
    edit_config(directory, quantization_config={"quant_method": "mxfp4"})
    return unpacked
