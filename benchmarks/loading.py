"""Loading takes time in proportion to the bytes, however many tensors hold them: `python -m benchmarks.loading`.

The checkpoint is laid out as a GPTQ Qwen3-30B-A3B, with four tensors for each matrix of each expert, but its matrices
are tiny, so that what is measured is the cost of a tensor.
"""

import json
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from shardline_common.settings import ShardSettings
from shardline_shard.models.registry import load_model
from shardline_shard.ops.cpu import CpuOps
from shardline_shard.parallel import Group

LAYERS, EXPERTS, WIDTH, GROUP = 48, 128, 64, 32
TARGET_SECONDS = 30
CONFIG = {
    **{"model_type": "qwen3_moe", "vocab_size": WIDTH, "hidden_size": WIDTH, "moe_intermediate_size": WIDTH},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": WIDTH, "tie_word_embeddings": True},
    **{"num_experts": EXPERTS, "num_experts_per_tok": 8, "max_position_embeddings": 128},
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True},
}


def packed(module: str) -> dict[str, torch.Tensor]:
    return {
        f"{module}.qweight": torch.randint(2**31, (WIDTH // 8, WIDTH), dtype=torch.int32),
        f"{module}.qzeros": torch.full((WIDTH // GROUP, WIDTH // 8), 0x77777777, dtype=torch.int32),
        f"{module}.scales": torch.full((WIDTH // GROUP, WIDTH), 0.01, dtype=torch.float16),
        f"{module}.g_idx": torch.arange(WIDTH, dtype=torch.int32) // GROUP,
    }


def write_checkpoint(directory: Path, layers: int) -> int:
    """Return the number of tensors, which are all in one file."""
    tensors = {"model.embed_tokens.weight": torch.randn(WIDTH, WIDTH), "model.norm.weight": torch.ones(WIDTH)}
    linears = [f"self_attn.{name}_proj" for name in "qkvo"]
    linears += [f"mlp.experts.{expert}.{name}_proj" for expert in range(EXPERTS) for name in ("gate", "up", "down")]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for norm in ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"):
            tensors[f"{layer}.{norm}.weight"] = torch.ones(WIDTH)
        tensors[f"{layer}.mlp.gate.weight"] = torch.randn(EXPERTS, WIDTH)
        for linear in linears:
            tensors |= packed(f"{layer}.{linear}")
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    return len(tensors)


def main() -> None:
    torch.set_num_threads(1)  # Threads that wait would add their spinning.
    ops = CpuOps(torch.bfloat16)
    print("| Tensors | Processor time |\n|--:|--:|")
    for layers in (LAYERS // 8, LAYERS):
        with tempfile.TemporaryDirectory() as directory:
            count = write_checkpoint(Path(directory), layers)
            start = time.process_time()
            load_model(ShardSettings(model_path=directory, tokenizer_path=""), ops, Group())
            seconds = time.process_time() - start
        print(f"| {count:,} | {seconds:.1f} s |", flush=True)
    if seconds > TARGET_SECONDS:
        raise SystemExit(f"Above the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
