"""How a checkpoint makes one vector of a text, as its config and sentence-transformers' files describe it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardline_common.model_files import read_config, read_json, read_json_value, read_optional_json, text_config
from shardline_common.process.errors import LaunchError

ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""With the switch that older files have for each."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooling:
    modes: tuple[str, ...]
    """Their results are laid end to end."""
    reranks: bool = False
    """The checkpoint's classifier then turns them into one score."""
    dense: tuple[Path, ...] = ()
    """The folders of the layers that follow."""
    normalize: bool = False
    generates: bool = False
    """The checkpoint has an output head too."""

    max_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True


def read_pooling(model_path: str) -> Pooling | None:
    """Return None for a checkpoint that only generates."""
    directory, whole = Path(model_path), read_config(model_path)
    config, architecture = text_config(whole), (whole.get("architectures") or [""])[0]
    generates = architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    is_encoder = config.get("model_type") in ENCODERS and not generates
    if generates and config.get("is_causal") is False:
        return None  # Its vectors come from attention that we would not compute.
    listed = read_modules(directory)
    fields = read_text_settings(directory)
    if architecture.endswith("ForSequenceClassification"):
        if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
            raise LaunchError(f"This model is a classifier with {labels} labels. Only rerankers, with one, are served.")
        return Pooling(modes=("cls" if is_encoder else "lasttoken",), reranks=True, **fields)
    if any(kind == "Pooling" for kind, _ in listed):
        return Pooling(generates=generates, **fields, **read_stages(listed))
    # sentence-transformers takes the mean of a bare encoder.
    return Pooling(modes=("mean",), **fields) if is_encoder else None


def read_modules(directory: Path) -> list[tuple[str, Path]]:
    """Return the class and the folder of each stage."""
    if not (file := directory / "modules.json").is_file():
        return []
    try:
        return [(entry["type"].rpartition(".")[2], directory / entry["path"]) for entry in read_json_value(file)]
    except (AttributeError, KeyError, TypeError) as error:
        raise LaunchError(f"{file} is not a list of modules, each with a type and a path.") from error


def read_stages(listed: list[tuple[str, Path]]) -> dict[str, Any]:
    kinds = [kind for kind, _ in listed if kind != "Dropout"]
    dense = tuple(folder for kind, folder in listed if kind == "Dense")
    normalize = kinds[-1] == "Normalize"
    if kinds != ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]:
        raise LaunchError(
            f"modules.json lists {', '.join(kinds)}. Only Transformer, Pooling, Dense and Normalize are served, "
            "in that order."
        )
    settings = read_json(dict(listed)["Pooling"] / "config.json")
    named = settings.get("pooling_mode") or [mode for mode, switch in MODES.items() if settings.get(switch)] or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise LaunchError(f"The pooling mode `{unknown[0]}` is not supported; these are: {', '.join(MODES)}.")
    pools_prompt = settings.get("include_prompt", True)
    return {"modes": modes, "dense": dense, "normalize": normalize, "pools_prompt": pools_prompt}


def read_text_settings(directory: Path) -> dict[str, Any]:
    own = read_optional_json(directory / "sentence_bert_config.json")
    general = read_optional_json(directory / "config_sentence_transformers.json")
    longest = own.get("max_seq_length") or read_optional_json(directory / "tokenizer_config.json").get(
        "model_max_length"
    )
    return {
        "max_length": int(longest) if longest else None,
        "lowercase": bool(own.get("do_lower_case")),
        "prompts": general.get("prompts") or {},
        "default_prompt": general.get("default_prompt_name"),
    }
