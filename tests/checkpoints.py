"""Tiny random checkpoints, written by transformers, with an offline byte-level tokenizer."""

import atexit
import functools
import json
import shutil
import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<pad>", "</s>", "<s>"]
PAD, EOS, BOS = range(3)
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

# Three KV heads and an odd vocabulary do not divide over two ranks.
DECODER: dict[str, Any] = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1024,
}
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 12}
DELTA_NET = DECODER | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHORT_CONVOLUTION = DECODER | {"layer_types": ["conv", "full_attention"]}
RECURRENT: dict[str, dict[str, Any]] = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | FEW_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_next": DELTA_NET | FEW_EXPERTS | {"shared_expert_intermediate_size": 64, "mlp_only_layers": [0]},
    "lfm2": SHORT_CONVOLUTION | {"conv_bias": True, "block_multiple_of": 32},
    "lfm2_moe": SHORT_CONVOLUTION | FEW_EXPERTS | {"num_dense_layers": 1},
    "nemotron_h": DECODER
    | {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
    },
}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 1.5}
LATENT = DECODER | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
# With few heads, scores tie at zero, and transformers breaks ties in no fixed way.
INDEXER = {"index_n_heads": 24, "index_head_dim": 16}
SPARSE_LATENT = LATENT | ROUTED | INDEXER | {"index_topk": 12, "first_k_dense_replace": 1}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16}
QWEN4 = DELTA_NET | {
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "hc_count": 3,
    "hc_lowrank": 16,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "partial_rotary_factor": 0.5,
}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 99}
QWEN4_MOE = QWEN4 | FEW_EXPERTS | NGRAMS | {"shared_expert_intermediate_size": 64, "split_ngram_parts": 4}
NATIVE: dict[str, dict[str, Any]] = {
    **RECURRENT,
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 12},
    "qwen2": DECODER
    | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": DECODER | {"head_dim": 32},
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 8.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": DECODER | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 1024},
    "mixtral": DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": DECODER
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "gpt_oss": DECODER
    | {
        "head_dim": 16,
        "sliding_window": 12,
        "num_local_experts": 6,
        "swiglu_limit": 2.0,
        "rope_parameters": YARN | {"truncate": False},
    },
    "glm4_moe": DECODER | ROUTED | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": LATENT
    | ROUTED
    | {
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "deepseek_v32": SPARSE_LATENT | {"n_group": 4, "topk_group": 2, "rope_parameters": YARN | {"mscale_all_dim": 0.7}},
    "glm_moe_dsa": SPARSE_LATENT | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    "deepseek_v4": DECODER
    | ROUTED
    | INDEXER
    | {
        "num_hidden_layers": 3,
        "layer_types": ["heavily_compressed_attention", "sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["moe", "moe", "hash_moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 18},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_topk": 3,
        "sliding_window": 12,
        "swiglu_limit": 2.0,
        "rope_parameters": dict(YARN),
    },
    "qwen4_exp_text": QWEN4_MOE | {"output_gate_type": "sigmoid"},
    "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 3, "n_positions": 1024},
    "bloom": {"hidden_size": 96, "n_layer": 2, "n_head": 6},
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 128,
        "num_layers": 3,
        "num_decoder_layers": 2,
        "num_heads": 3,
        "relative_attention_num_buckets": 16,
        "relative_attention_max_distance": 24,
        "decoder_start_token_id": PAD,
    },
}
EVEN = DECODER | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = EVEN | {"num_experts": 4, "num_experts_per_tok": 2}
FALLBACK: dict[str, dict[str, Any]] = {
    "cohere": EVEN | {"logit_scale": 0.5},
    "cohere2": EVEN
    | {"logit_scale": 0.5, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma": EVEN | {"head_dim": 32},
    "glm4": EVEN | {"head_dim": 16},
    "gpt_bigcode": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "gpt_neox": EVEN | {"num_key_value_heads": None},
    "granite": EVEN | {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "olmo": EVEN | {"clip_qkv": 2.0},
    "olmo2": EVEN,
    "olmoe": EXPERTS,
    "opt": EVEN | {"ffn_dim": 128, "word_embed_proj_dim": 32},
    "persimmon": EVEN,
    "phi": EVEN,
    "qwen2_moe": EXPERTS
    | {
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "use_sliding_window": True,
        "sliding_window": 12,
    },
    "smollm3": EVEN | {"no_rope_layers": [1, 0]},
    "stablelm": EVEN,
    "starcoder2": EVEN | {"sliding_window": 12},
}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
HYBRID_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
HYBRIDS: dict[str, dict[str, Any]] = {
    "deepseek_v2": LATENT | ROUTED | {"first_k_dense_replace": 1},
    "falcon_h1": EVEN | MAMBA2 | {"mamba_d_ssm": 64},
    "granite_swa": EVEN | {"sliding_window": 12},
    "granitemoehybrid": EVEN | MAMBA2 | HYBRID_LAYERS | {"num_local_experts": 4, "shared_intermediate_size": 64},
    "kimi_linear": LATENT
    | HYBRID_LAYERS
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"linear_head_dim": 16, "linear_num_heads": 4},
    "llama4_text": EVEN
    | {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 4, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 32, "floor_scale": 8, "attn_scale": 0.5},
    "mamba2": {"hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16, "n_groups": 2}
    | {"state_size": 8, "chunk_size": 16},
    "mimo_v2_flash": EVEN | ROUTED | {"head_dim": 48, "v_head_dim": 16, "sliding_window": 12},
    "olmo_hybrid": EVEN | HYBRID_LAYERS | {"linear_key_head_dim": 16, "linear_value_head_dim": 24},
}
"""For the paged lane: recurrent layers, sinks, chunks, and keys and values of unequal widths."""
SEQ2SEQ = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
SEQ2SEQ |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "decoder_start_token_id": EOS}
STOCK: dict[str, dict[str, Any]] = {
    "bart": SEQ2SEQ,
    "falcon": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "alibi": True},
    "jamba": EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
    "mpt": {"d_model": 64, "n_heads": 4, "n_layers": 2, "max_seq_len": 256},
    "mt5": NATIVE["t5"],
}


def write_tokenizer(directory: Path, *, append_eos: bool = False) -> None:
    """Write a tokenizer with the special tokens, then one token for each byte."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if append_eos:
        tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = dict(zip(["pad_token", "eos_token", "bos_token"], SPECIAL_TOKENS, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))


@torch.no_grad()
def randomize(model: transformers.PreTrainedModel, seed: int) -> None:
    """Replace the usual initial weights, under which attention is flat and every norm and bias is trivial."""
    generator = torch.Generator().manual_seed(seed)
    unscaled_attention = model.config.model_type in ("t5", "mt5")
    routing_biases = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            buffer.random_(model.config.n_routed_experts, generator=generator)
    for name, parameter in [*model.named_parameters(), *routing_biases]:
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # with the next: memories of ten to a thousand tokens
            parameter.copy_(torch.linspace(-4, 0, parameter.numel()).view_as(parameter))
        elif name.endswith("dt_bias"):
            parameter.copy_(0.3 * noise - 2.5)
        elif name.endswith("bias"):
            parameter.copy_(0.2 * noise)
        elif parameter.dim() == 1 and name.endswith("weight"):
            # A norm's gain starts at 1, however it is stored. Mixed signs keep a tied head from echoing its input.
            parameter.add_(noise.sign() * 0.8 + noise * 0.25 - 1)
        elif parameter.dim() <= 1:
            parameter.add_(0.1 * noise)
        else:
            gain = 0.4 if unscaled_attention and name.endswith(".q.weight") else 1.5
            parameter.copy_(noise * gain * parameter.shape[-1] ** -0.5)


def tiny_checkpoint(
    family: str, directory: Path, *, seed: int = 0, dtype: torch.dtype = torch.float32, **config: Any
) -> Path:
    """Write a model of the transformers model type `family` to `directory`. `config` overrides its settings."""
    tokens = {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    fields = tokens | (NATIVE | FALLBACK | HYBRIDS | STOCK).get(family, EVEN) | config
    settings = transformers.AutoConfig.for_model(family, **deepcopy(fields))  # It edits nested settings in place.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class(settings).from_config(settings)
    randomize(model, seed)
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(directory)
    write_tokenizer(directory, append_eos=settings.is_encoder_decoder)
    return directory


@functools.cache
def shared_checkpoint(family: str) -> Path:
    """Return a family's default tiny checkpoint, which is written once for all tests. They must not change it."""
    directory = Path(tempfile.mkdtemp(prefix=f"{family}-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return tiny_checkpoint(family, directory)


def copied_checkpoint(family: str, directory: Path) -> Path:
    """Return a copy of `shared_checkpoint` in `directory`, for a test that changes it."""
    shutil.copytree(shared_checkpoint(family), directory, dirs_exist_ok=True)
    return directory


def auto_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def stock_model(path: Path, attention: str | None = "eager", **overrides: Any) -> Any:
    """Load a checkpoint as transformers runs it, in float32. Only its eager attention applies soft caps."""
    config = transformers.AutoConfig.from_pretrained(path, **overrides)
    options = {"dtype": torch.float32, "attn_implementation": attention, "use_kernels": False}
    return auto_class(config).from_pretrained(path, config=config, **options)


def edit_config(path: Path, *removed: str, **changed: Any) -> Path:
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed} | changed))
    return path


def rewrite_as_pickles(path: Path, count: int = 1, **options: Any) -> None:
    """Replace model.safetensors by pytorch_model.bin, or by `count` shards and their index."""
    tensors = take_tensors(path)
    files = [f"pytorch_model-{index}.bin" for index in range(count)] if count > 1 else ["pytorch_model.bin"]
    places = {name: files[index % count] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensor for name, tensor in tensors.items() if places[name] == file}, path / file, **options)
    if count > 1:
        (path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_tensors(path: Path, edit: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]) -> None:
    save_file(edit(take_tensors(path)), path / "model.safetensors")


def take_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Read model.safetensors and remove it. Writing over it would change the models that have it mapped."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path / "model.safetensors").items()}
    (path / "model.safetensors").unlink()
    return tensors
