"""sentence-transformers' files for a GGUF model with a `pooling_type`, which makes it an embedder or a reranker."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import PoolingType

from shardline_common.gguf_files import CLASSIFIER
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.decoder import FULL, Settings, Tensors
from shardline_launcher.prepare.gguf.keys import Section

MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}
_PLACEHOLDER = re.compile(r"\{(query|document)\}")


def pooling_type(keys: Section) -> PoolingType:
    return PoolingType(keys.get("pooling_type", PoolingType.NONE))


def pooling_settings(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """Return what pooling adds to config.json."""
    pooling = pooling_type(keys)
    if config["model_type"] == "bert":
        if pooling == PoolingType.RANK and CLASSIFIER not in tensors:
            raise keys.refusal("pooling_type", f"a reranker needs the tensor `{CLASSIFIER}`")
        return {}
    if config.get("use_bidirectional_attention") and pooling in MODES:
        return {}
    if pooling == PoolingType.RANK:
        return _reranker_settings(keys, tensors, config)
    if config.get("use_bidirectional_attention"):
        raise LaunchError(f"{keys.path} is an embedding model, and has no `{keys.prefix}pooling_type`.")
    if keys.get("attention.causal", True):
        return {}
    if pooling == PoolingType.NONE:
        raise keys.refusal(
            "attention.causal",
            "a model that attends in both directions cannot generate text, and the file has no "
            f"`{keys.prefix}pooling_type` to make embeddings with",
        )
    if any(kind != FULL for kind in config.get("layer_types", ())):
        raise keys.refusal("attention.causal", "sliding and recurrent layers cannot attend in both directions")
    return {"is_causal": False}


def _reranker_settings(keys: Section, tensors: Tensors, config: Settings) -> Settings:
    """The score is the softmax of two labels. The shard makes one label of them, whose sigmoid is the same."""
    if config["model_type"] != "qwen3":
        raise keys.refusal("pooling_type", "rank pooling is served only for Qwen3 and for encoders")
    keys.expect("attention.causal", True, "since a reranker scores the last token")
    if len(keys["classifier.output_labels"]) != 2:
        raise keys.refusal("classifier.output_labels", "a reranker must have two labels, for yes and no")
    shape = (2, config["hidden_size"])
    if CLASSIFIER not in tensors or tensors[CLASSIFIER].shape != shape:
        raise keys.refusal("pooling_type", f"a reranker needs the tensor `{CLASSIFIER}`, of shape {list(shape)}")
    return {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}


def pooling_files(keys: Section, tensors: Tensors, config: Settings) -> dict[str, Any]:
    """Return the contents of sentence-transformers' files, by path. A classifier needs none."""
    pooling = pooling_type(keys)
    if pooling not in MODES or "architectures" in config:
        return {}
    modules = [_module(0, "Transformer", ""), _module(1, "Pooling", "1_Pooling")]
    files: dict[str, Any] = {
        "modules.json": modules,
        "1_Pooling/config.json": {"embedding_dimension": config["hidden_size"], "pooling_mode": MODES[pooling]},
    }
    for index in (2, 3):  # EmbeddingGemma's. Their weights stay in the GGUF file.
        matrix = tensors.get(f"dense_{index}.weight")
        if matrix is not None and len(matrix.shape) == 2:
            modules.append(_module(len(modules), "Dense", f"{index}_Dense"))
            files[f"{index}_Dense/config.json"] = _dense_config(keys, index, *matrix.shape)
    # The file does not say whether its checkpoint normalized. llama.cpp does so by default.
    modules.append(_module(len(modules), "Normalize", f"{len(modules)}_Normalize"))
    return files


def _dense_config(keys: Section, index: int, outputs: int, inputs: int) -> dict[str, Any]:
    keys.expect(f"dense_{index}_feat_in", inputs, f"the inputs of `dense_{index}`")
    keys.expect(f"dense_{index}_feat_out", outputs, f"the outputs of `dense_{index}`")
    return {"in_features": inputs, "out_features": outputs, "bias": False, "activation_function": "torch.nn.Identity"}


def _module(index: int, kind: str, path: str) -> dict[str, Any]:
    return {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}


def rerank_template(path: Path, templates: dict[str, str]) -> str:
    """Turn the file's prompt, a plain text with `{query}` and `{document}`, into a chat template for those roles."""
    pieces = _PLACEHOLDER.split(templates.get("rerank", ""))
    texts, roles = pieces[::2], pieces[1::2]
    if set(roles) != {"query", "document"}:
        raise LaunchError(
            f"{path} is a reranker, so it needs `tokenizer.chat_template.rerank` with "
            "{query} and {document} in it. Use a newer conversion, or the checkpoint that it was made from."
        )
    # The texts become string literals, so that nothing in them is taken for Jinja.
    literals = [json.dumps(text, ensure_ascii=False) for text in texts]
    expressions = [literals[0]]
    for role, literal in zip(roles, literals[1:], strict=True):
        expressions += [f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | join', literal]
    return "".join("{{ " + expression + " }}" for expression in expressions)
