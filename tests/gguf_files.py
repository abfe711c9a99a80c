"""Small GGUF files, written with the gguf package."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers import pre_tokenizers

TOKENS = ["<pad>", "</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
WIDTH = 256
"""One block of the types with the widest blocks."""
METADATA = {
    "llama.context_length": 128,
    "llama.block_count": 1,
    "llama.vocab_size": len(TOKENS),
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": 2 * WIDTH,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.dimension_count": 64,
    "llama.rope.freq_base": 500.0,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*TOKENS[:-1], "ab"],
    "tokenizer.ggml.token_type": [int(gguf.TokenType.CONTROL)] * 3 + [int(gguf.TokenType.NORMAL)] * 256,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.ggml.bos_token_id": 2,
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
}
MATRICES = {
    "token_embd": (len(TOKENS), WIDTH),
    "output": (len(TOKENS), WIDTH),
    "blk.0.attn_q": (WIDTH, WIDTH),
    "blk.0.attn_k": (WIDTH // 2, WIDTH),
    "blk.0.attn_v": (WIDTH // 2, WIDTH),
    "blk.0.attn_output": (WIDTH, WIDTH),
    "blk.0.ffn_gate": (2 * WIDTH, WIDTH),
    "blk.0.ffn_up": (2 * WIDTH, WIDTH),
    "blk.0.ffn_down": (WIDTH, 2 * WIDTH),
}
NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")


def random_blocks(name: str, shape: tuple[int, ...], seed: int = 0) -> Any:
    """Return a matrix's bytes. They are random, so they use every bit, and kept if they stand for likely weights."""
    kind, generator = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(0, 256, (4096, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    likely = blocks[(largest > 0.03) & (largest < 0.3)]
    return generator.choice(likely, int(np.prod(shape)) // weights).reshape(*shape[:-1], -1)


def add_metadata(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        if type(value) is int and value >= 0:  # llama.cpp reads sizes and ids as unsigned.
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_llama(
    path: Path,
    kinds: Sequence[str] = ("Q8_0",),
    metadata: dict[str, Any] | None = None,
    matrices: dict[str, Any] | None = None,
    architecture: str = "llama",
    vectors: dict[str, Any] | None = None,
    **options: Any,
) -> Path:
    """The matrices take `kinds` in turn. An entry of None in `metadata` or `matrices` leaves that one out.

    `vectors` has the values of further tensors in F32. The keys under `llama.` move to the architecture's section.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    metadata = METADATA | (metadata or {})
    add_metadata(writer, {key.replace("llama.", f"{architecture}."): value for key, value in metadata.items()})
    for index, (name, shape) in enumerate((MATRICES | (matrices or {})).items()):
        if shape is not None:
            kind = kinds[index % len(kinds)]
            blocks = random_blocks(kind, shape, index)
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    for index, name in enumerate(NORMS):
        writer.add_tensor(f"{name}.weight", np.random.default_rng(index).normal(0, 1, WIDTH).astype(np.float32))
    for name, values in (vectors or {}).items():
        writer.add_tensor(f"{name}.weight", np.asarray(values, np.float32))
    _write(writer)
    return path


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewritten(
    source: Path, target: Path, change: Callable[[str, Any], Any] | None = None, metadata: dict[str, Any] | None = None
) -> Path:
    """Copy a file of floats. `change` maps a tensor's name and data to a name, data, and a quantized type or None."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")) and key not in (metadata or {}):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    add_metadata(writer, metadata or {})
    for tensor in reader.tensors:
        name, data, kind = change(tensor.name, tensor.data) if change else (tensor.name, tensor.data, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    _write(writer)
    return target


def write_mixtral(path: Path, kinds: Sequence[str]) -> Path:
    dense = [f"blk.0.ffn_{name}" for name in ("gate", "up", "down")]
    stacks = {f"{name}_exps": (3, *MATRICES[name]) for name in dense}
    router = {"blk.0.ffn_gate_inp": np.random.default_rng(0).normal(0, 0.1, (3, WIDTH))}
    metadata = {"llama.expert_count": 3, "llama.expert_used_count": 2}
    return write_llama(path, kinds, metadata, dict.fromkeys(dense) | stacks, vectors=router)


def write_qwen3(path: Path, kinds: Sequence[str] = ("F32",), **changes: Any) -> Path:
    head_norms = {f"blk.0.attn_{name}_norm": np.linspace(0.5, 1.5, 64) for name in "qk"}
    return write_llama(path, kinds, architecture="qwen3", vectors=head_norms, **changes)
