"""The `rope_parameters` for a GGUF file's rotary keys and its table of frequency factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardline_common.gguf_files import LONG_TABLE, ROTARY_TABLE, SHORT_TABLE, GgufTensor
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.keys import Section

DEFAULT_BASE = 10_000.0
_NO_ROTATION = 1e29
"""The converter stops a pair of columns from rotating with a frequency factor above this."""


def rope_parameters(keys: Section, tensors: Mapping[str, GgufTensor], head_dim: int) -> dict[str, Any]:
    base = keys.get("rope.freq_base", DEFAULT_BASE)
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))
    if kind == "none" or not factor:
        kind, factor = "default", 1.0
    # These are read in any case, since they have no effect without YaRN.
    yarn = _yarn(keys, factor)

    if any(name in tensors for name in (ROTARY_TABLE, SHORT_TABLE, LONG_TABLE)):
        if kind == "yarn":
            raise keys.refusal("rope.scaling.type", "YaRN cannot be combined with a tensor of frequency factors")
        return {"rope_type": "longrope", "rope_theta": base} | _long_rope(keys, tensors, head_dim, factor)
    if kind == "yarn":
        return {"rope_type": "yarn", "rope_theta": base, "factor": factor} | yarn
    keys.expect("rope.scaling.attn_factor", 1.0, "since the file does not use YaRN")
    if kind == "linear":
        return {"rope_type": "linear", "rope_theta": base, "factor": factor}
    return {"rope_type": "default", "rope_theta": base}


def _long_rope(keys: Section, tensors: Mapping[str, GgufTensor], head_dim: int, factor: float) -> dict[str, Any]:
    """One factor for each pair of columns, as for Llama 3, is LongRoPE with the same table at every length."""
    rope: dict[str, Any] = {"attention_factor": keys.get("rope.scaling.attn_factor", 1.0)}
    tables = {"short_factor": ROTARY_TABLE, "long_factor": ROTARY_TABLE}
    if ROTARY_TABLE not in tensors:
        tables = {"short_factor": SHORT_TABLE, "long_factor": LONG_TABLE}
        rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
        head_dim = keys.get("rope.dimension_count", head_dim)
    for setting, name in tables.items():
        rope[setting] = [factor * each for each in _read_table(keys, tensors.get(name), name, head_dim // 2)]
    return rope


def _yarn(keys: Section, factor: float) -> dict[str, Any]:
    log_multiplier = keys.get("rope.scaling.yarn_log_multiplier", 0.0)
    yarn = {
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", keys["context_length"]),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", 1.0),
    }
    if log_multiplier:
        yarn |= {"mscale": 1.0, "mscale_all_dim": log_multiplier}
    # The file's attn_factor multiplies YaRN's own amplitude, where transformers' attention_factor replaces it.
    multiplier = keys.get("rope.scaling.attn_factor", 1.0)
    if multiplier != 1:
        growth = 0.1 * math.log(max(factor, 1))
        yarn["attention_factor"] = multiplier * (1 + growth) / (1 + log_multiplier * growth)
    return yarn


def _read_table(keys: Section, table: GgufTensor | None, name: str, pairs: int) -> list[float]:
    if table is not None and table.type == "F32" and table.shape == (pairs,):
        factors: list[float] = np.fromfile(table.path, np.float32, pairs, offset=table.offset).tolist()
        if all(0 < factor < math.inf for factor in factors):
            return factors
    raise LaunchError(f"`{name}` in {keys.path} must hold {pairs} positive numbers in F32.")


def as_proportional(keys: Section, rope: dict[str, Any]) -> dict[str, Any]:
    """Gemma 4 rotates only the first pairs of a head. Its table has 1 for those, and a huge factor for the rest."""
    factors = rope.get("short_factor", [])
    rotating = factors.count(1.0)
    if not rotating or any(factor < _NO_ROTATION for factor in factors[rotating:]):
        raise LaunchError(
            f"{keys.path} must have a tensor `{ROTARY_TABLE}` that only selects which columns rotate, and no "
            f"`{keys.prefix}rope.scaling.factor`."
        )
    share = rotating / len(factors)
    return {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": share}
