"""Counts the decoders of the installed transformers that take each lane: `python -m benchmarks.lanes`.

Each model type is shrunk by the names of its settings, and saved with random weights. A wrapper is saved without a
processor, so only its text model counts. A type whose shrunken config transformers cannot run is reported as not built.
"""

import argparse
import dataclasses
import logging
import tempfile
import warnings
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardline_common.process.errors import LaunchError
from shardline_common.settings import ShardSettings
from shardline_shard.models.registry import choose_lane, load_model
from shardline_shard.parallel import Group
from tests.checkpoints import BOS, EOS, PAD, VOCAB_SIZE, randomize, write_tokenizer
from tests.comparison import assert_like_stock
from tests.harness import Shards, cpu_ops

DECODERS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
LAYERS = 4
MAX_PARAMETERS = 20_000_000
NAMES_BY_SIZE = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions",
    64: "hidden_size d_model n_embd embed_dim word_embed_proj_dim out_hidden_size lru_width",
    96: "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff n_inner "
    "dense_intermediate_size",
    128: "mamba_d_ssm",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank attention_chunk_size mamba_d_head mamba_head_dim",
    28: "sliding_window",
    16: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size rotary_dim "
    "hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_shared_experts depth n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
HEAD_COUNTS = (
    "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "mamba_n_heads mamba_num_heads linear_num_heads linear_num_key_heads linear_num_value_heads"
)
TINY = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
TINY |= dict.fromkeys(HEAD_COUNTS.split(), 4)
TOKENS = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
KEPT_IF_NONE = {"sliding_window", "q_lora_rank", "n_inner"}
PER_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types")
SETTINGS_BY_TYPE: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
}
"""For defaults that have no attention layer, or that the tiny sizes contradict."""


def tiny_settings(default: Any) -> dict[str, Any]:
    """Return the arguments of a small config of the same class, which has every kind of layer that `default` has."""
    settings: dict[str, Any] = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = tiny_settings(value) | {"model_type": value.model_type}
        elif name in PER_LAYER and value:
            settings[name] = list(islice(cycle(dict.fromkeys(value)), LAYERS))
        elif name in TOKENS:
            settings[name] = TOKENS[name]
        elif name in TINY and (isinstance(value, int) or (value is None and name not in KEPT_IF_NONE)):
            settings[name] = TINY[name]
    rope = vars(default).get("rope_parameters") or {}
    if "mrope_section" in rope or default.model_type.endswith(("vl_text", "v_text", "v_moe_text", "ocr_text")):
        pairs = int(TINY["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        settings["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return settings | SETTINGS_BY_TYPE.get(default.model_type, {})


def auto_class(model_type: str) -> Any:
    return transformers.AutoModelForImageTextToText if model_type in WRAPPERS else transformers.AutoModelForCausalLM


@torch.no_grad()
def build(model_type: str, path: Path) -> None:
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_settings(config_class()))
    if hasattr(config, "is_decoder"):  # BERT and its relatives
        config.is_decoder = True
    with torch.device("meta"):
        if auto_class(model_type).from_config(config).num_parameters() > MAX_PARAMETERS:
            raise ValueError("it is still large")
    model = auto_class(model_type).from_config(config).eval()
    randomize(model, seed=0)
    if not model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    model.save_pretrained(path)
    write_tokenizer(path)


def find_lane(path: Path, verify: bool) -> str:
    """Only a model that tries the paged lane is loaded, since only that can still change its lane."""
    settings = ShardSettings(model_path=str(path), tokenizer_path="", dtype="float32")
    lane = choose_lane(settings)
    if lane != "paged":
        return lane
    if not verify:
        return load_model(settings, cpu_ops(), Group()).spec.implementation
    with Shards(path) as shards:
        if shards.info.implementation == "paged":
            reference = auto_class(path.name).from_pretrained(path, attn_implementation="eager")
            assert_like_stock(shards, reference, lengths=(70, 1, 18))
        return str(shards.info.implementation)


def survey(model_type: str, folder: Path, verify: bool) -> tuple[str, str]:
    """Return the lane or another outcome, and the error if there was one."""
    path = folder / model_type
    try:
        if transformers.CONFIG_MAPPING[model_type]().is_encoder_decoder:
            return "not a decoder", ""
        if not (path / "tokenizer.json").exists():  # It is written last.
            build(model_type, path)
    except Exception as error:
        return "not built", repr(error)
    try:
        return find_lane(path, verify), ""
    except LaunchError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", repr(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(DECODERS | WRAPPERS), help="model types; all by default")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoints, for another run")
    parser.add_argument("--verify", action="store_true", help="compare the paged lane's answers with transformers'")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.basicConfig(format="    %(message)s")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in options.types:
            outcome, error = survey(model_type, options.folder or Path(scratch), options.verify)
            outcomes[outcome].append(model_type)
            print(f"{model_type}: {outcome} {' '.join(error.split())[:200]}", flush=True)
    print("\n| Outcome | Model types |\n|---|--:|")
    for outcome, types in sorted(outcomes.items()):
        print(f"| {outcome} | {len(types)} |")
    if "wrong" in outcomes:
        raise SystemExit(f"The paged lane differs from transformers for {', '.join(outcomes['wrong'])}.")


if __name__ == "__main__":
    main()
