"""How a checkpoint makes a vector or scores of a text or a pair, as sentence-transformers would run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardline_common.model_files import MODEL_CONFIG, read_config, read_optional_json, text_config
from shardline_common.pooling_keys import MODEL, POOLING_SWITCHES, TASK_OUTPUTS, typed_setting
from shardline_common.pooling_modules import MODULES_FILE, Module, read_modules, read_transformer
from shardline_common.process.errors import LaunchError

MODEL_FILE = "config_sentence_transformers.json"
ENCODERS = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")
BIDIRECTIONAL_DECODERS = ("gemma2", "gemma3_text", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe")
"""The decoders that can run without their causal mask."""
DENSE_ACTIVATIONS = ("GELU", "Identity", "ReLU", "SiLU", "Sigmoid", "Tanh")
"""Classes of `torch.nn`."""
VECTOR_LAYERS = ("Dense", "LayerNorm", "Normalize")
PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")
MESSAGE_FORMATS = ("flat", "structured")
TASKS = ("query", "document")
"""What `encode_query` and `encode_document` tell the model. A request names one as its `prompt_name`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Template:
    """Says that inputs go through the checkpoint's chat template, as messages."""

    formats: tuple[str, ...] = MESSAGE_FORMATS
    """The formats to try: a message's content is a string if `flat`, and a list of parts if `structured`."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    required: bool = True
    """If false, inputs are used as plain text when no template renders them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooling:
    modes: tuple[str, ...]
    """Pooling modes, whose results are concatenated."""
    classifier: bool = False
    """The checkpoint's classification head is applied to the pooled vector."""
    labels: tuple[str, ...] = ()
    """The name of each of that head's logits."""
    problem_type: str | None = None
    """As in transformers' config. It says which activation turns the logits into scores."""
    score_tokens: tuple[int, ...] = ()
    """Score with the LM head: the first token's logit, minus the second's if there is one."""
    layers: tuple[Module, ...] = ()
    """The modules applied after pooling, of the kinds in `VECTOR_LAYERS`."""
    normalize: bool = False
    """A last Normalize module, which is not among `layers` because a request may turn it off."""
    reranks: bool = False
    """The result is one score for a pair of texts."""
    generates: bool = False
    """The checkpoint writes text too."""
    bidirectional: bool = False
    """Each token attends to the whole input."""
    dimensions: int | None = None
    """The leading values that are kept, unless a request asks for another number."""

    max_length: int | None = None
    task_lengths: Mapping[str, int] = field(default_factory=dict)
    """Limits for the tasks `query` and `document`."""
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    template: Template | None = None
    token_types: bool = True
    """Whether the model is told which text of a pair each token belongs to."""
    padding_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""


def lacks_causal_mask(config: Mapping[str, Any]) -> bool:
    """Whether a decoder's config says that all tokens attend in both directions."""
    return config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all")


def read_pooling(model_path: str) -> Pooling | None:
    """Return None for a checkpoint that only generates. Raise LaunchError for anything that would not be obeyed."""
    directory, whole = Path(model_path), read_config(model_path)
    config, architecture = text_config(whole), (whole.get("architectures") or [""])[0]
    has_head = architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    is_encoder = config.get("model_type") in ENCODERS and not has_head
    is_classifier = architecture.endswith("ForSequenceClassification")
    is_unmasked = lacks_causal_mask(whole) and whole.get("model_type") in BIDIRECTIONAL_DECODERS
    if not (is_encoder or is_classifier or is_unmasked or (directory / MODULES_FILE).is_file()):
        return None
    if is_encoder and config.get("is_decoder"):
        raise LaunchError(f"{MODEL_CONFIG} sets `is_decoder`, and an encoder with a causal mask is not served.")

    modules = read_modules(directory)
    general = read_optional_json(directory / MODEL_FILE)
    MODEL.check(general, MODEL_FILE)
    # A classifier may still carry the modules of the embedder that it was trained from. CrossEncoder ignores those.
    has_stale_modules = is_classifier and general.get("model_type") != "CrossEncoder"
    if modules and not has_stale_modules:
        transformer = modules[0]
        pooling = _from_modules(transformer, modules[1:], config)
        template = read_template(transformer)
    else:
        # The defaults of sentence-transformers for a checkpoint that it did not save.
        transformer = read_transformer(directory)
        pooling = _from_classifier(config) if is_classifier else Pooling(modes=("mean",))
        template = None
        if not is_encoder and len(pooling.labels) <= 1:
            template = Template(required=False)
    _refuse_remote_code(whole, architecture, pooling)
    bidirectional = is_encoder or _is_bidirectional_decoder(whole, pooling)
    pooling = replace(pooling, template=template, bidirectional=bidirectional, generates=has_head and not bidirectional)
    return _with_text_settings(pooling, transformer, general)


def _from_modules(transformer: Module, later: Sequence[Module], config: Mapping[str, Any]) -> Pooling:
    later = [module for module in later if module.kind != "Dropout"]
    kinds = [module.kind for module in later]
    task = transformer.get("transformer_task", str, "feature-extraction")
    _check_outputs(transformer, task)
    if task == "feature-extraction" and kinds[:1] == ["Pooling"] and set(kinds[1:]) <= set(VECTOR_LAYERS):
        return _from_pooling_module(later[0], later[1:])
    if task == "sequence-classification" and not later:
        return _from_classifier(config)
    if task in ("text-generation", "any-to-any") and kinds == ["LogitScore"]:
        return _from_logit_score(later[0], config)
    raise LaunchError(
        f"{MODULES_FILE} lists {', '.join(['Transformer', *kinds])}, for the task {task}. Served are: "
        f"feature-extraction with Pooling and then any of {', '.join(VECTOR_LAYERS)}; sequence-classification alone; "
        "and text-generation with LogitScore."
    )


def _check_outputs(transformer: Module, task: str) -> None:
    model_output, module_output = TASK_OUTPUTS[task]
    modalities = transformer.get("modality_config", dict, {"text": {}})
    read = [modalities[name] for name in ("text", "message") if modalities.get(name) is not None]
    if not read:
        raise LaunchError(f"`modality_config` in {transformer.file} has no entry for text.")
    stated = [("method_output_name", entry.get("method_output_name", model_output), model_output) for entry in read]
    stated.append(("module_output_name", transformer.get("module_output_name", str, module_output), module_output))
    for key, value, served in stated:
        if value != served:
            raise LaunchError(
                f"{transformer.file} sets `{key}` to {value!r}, and for {task} only {served!r} is served."
            )


def _from_classifier(config: Mapping[str, Any]) -> Pooling:
    labels = _labels(config)
    problem_type = config.get("problem_type")
    if problem_type not in (None, *PROBLEM_TYPES):
        served = ", ".join(PROBLEM_TYPES)
        raise LaunchError(f"`problem_type` in {MODEL_CONFIG} is {problem_type!r}, and must be one of: {served}.")
    # Before version 6, sentence-transformers kept the activation in the model's own config.
    older = (config.get("sentence_transformers") or {}).get("activation_fn")
    MODEL.check({"activation_fn": older or config.get("sbert_ce_default_activation_function")}, MODEL_CONFIG)
    pooling = Pooling(
        modes=("cls",), classifier=True, labels=labels, problem_type=problem_type, reranks=len(labels) == 1
    )
    if config.get("model_type") in ENCODERS:
        return pooling
    return replace(pooling, modes=("lasttoken",), padding_id=config.get("pad_token_id"))


def _labels(config: Mapping[str, Any]) -> tuple[str, ...]:
    """transformers leaves `id2label` out of a config that has its two default labels."""
    names = config.get("id2label")
    if not names:
        return tuple(f"LABEL_{index}" for index in range(config.get("num_labels", 2)))
    indices = [str(index) for index in range(len(names))]
    if set(names) != set(indices):
        raise LaunchError(f"`id2label` in {MODEL_CONFIG} must number its labels from 0 to {len(names) - 1}.")
    return tuple(str(names[index]) for index in indices)


def _from_logit_score(module: Module, config: Mapping[str, Any]) -> Pooling:
    tokens = [module.require("true_token_id", int)]
    false_token = module.get("false_token_id", int)
    if false_token is not None:
        tokens.append(false_token)
    for token in tokens:
        if token < 0 or token >= config.get("vocab_size", token + 1):
            raise LaunchError(f"{module.file} names the token {token}, which the model does not have.")
    return Pooling(modes=("lasttoken",), score_tokens=tuple(tokens), reranks=True)


def _from_pooling_module(module: Module, layers: Sequence[Module]) -> Pooling:
    switched_on = [mode for mode, switch in POOLING_SWITCHES.items() if module.get(switch, bool)]
    named = module.settings.get("pooling_mode") or switched_on or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    for mode in modes:
        if not isinstance(mode, str) or mode not in POOLING_SWITCHES:
            raise LaunchError(f"The pooling mode `{mode}` is not supported; these are: {', '.join(POOLING_SWITCHES)}.")
    width = module.get("embedding_dimension", int) or module.get("word_embedding_dimension", int)
    if width is not None:
        width *= len(modes)
    _check_layers(layers, width)
    normalize = bool(layers) and layers[-1].kind == "Normalize"
    if normalize:
        layers = layers[:-1]
    return Pooling(
        modes=modes,
        layers=tuple(layers),
        normalize=normalize,
        reranks=any(map(_gives_scores, layers)),
        pools_prompt=module.get("include_prompt", bool, True),
    )


def _gives_scores(layer: Module) -> bool:
    return layer.settings.get("module_output_name") == "scores"


def layer_widths(layer: Module) -> tuple[int, int]:
    """Return how many values a Dense or LayerNorm module takes, and how many it gives."""
    if layer.kind == "LayerNorm":
        return layer.require("dimension", int), layer.require("dimension", int)
    return layer.require("in_features", int), layer.require("out_features", int)


def dense_activation(layer: Module) -> str:
    """Return one of `DENSE_ACTIVATIONS`."""
    path: str = layer.get("activation_function", str, "torch.nn.Tanh")
    name = path.rpartition(".")[2]
    if not path.startswith("torch.") or name not in DENSE_ACTIVATIONS:
        served = ", ".join(DENSE_ACTIVATIONS)
        raise LaunchError(f"The activation `{path}` in {layer.file} is not supported; these of torch are: {served}.")
    return name


def _check_layers(layers: Sequence[Module], width: int | None) -> None:
    """`width` is that of the pooled vector, if the files state it."""
    for layer in layers:
        if layer.kind == "Normalize":
            continue
        inputs, outputs = layer_widths(layer)
        if width is not None and inputs != width:
            raise LaunchError(f"The layer in {layer.file} takes {inputs} values, and gets {width}.")
        if layer.kind == "Dense":
            dense_activation(layer)
        if _gives_scores(layer) and (outputs != 1 or layer is not layers[-1]):
            raise LaunchError(f"The layer in {layer.file} gives scores. It must be the last, and give one.")
        width = outputs


def _refuse_remote_code(whole: Mapping[str, Any], architecture: str, pooling: Pooling) -> None:
    """Remote code often removes the causal mask or adds a layer, and the config does not show it."""
    loaded_as = "AutoModel"
    if pooling.classifier:
        loaded_as = "AutoModelForSequenceClassification"
    elif pooling.score_tokens:
        loaded_as = "AutoModelForCausalLM"
    own_class = (whole.get("auto_map") or {}).get(loaded_as)
    if own_class:
        raise LaunchError(
            f"`auto_map` in {MODEL_CONFIG} says that this model's results come from its own code, {own_class}, which "
            "is not run for embeddings or reranking. If that code only repeats transformers', remove `auto_map`."
        )
    if "colbert" in architecture.lower():
        raise LaunchError(f"{architecture} makes a vector for each token. Only one vector for a text is served.")


def _is_bidirectional_decoder(whole: Mapping[str, Any], pooling: Pooling) -> bool:
    if not lacks_causal_mask(text_config(whole)) and not lacks_causal_mask(whole):
        return False
    model_type = whole.get("model_type")
    if model_type not in BIDIRECTIONAL_DECODERS:
        raise LaunchError(
            f"This {model_type} model attends in both directions, which is served for encoders and for these "
            f"decoders: {', '.join(BIDIRECTIONAL_DECODERS)}."
        )
    if whole.get("is_causal") is not False and model_type != "gemma3_text":
        raise LaunchError(
            f"{MODEL_CONFIG} sets `use_bidirectional_attention`, by which transformers does not unmask {model_type}. "
            'If the model was trained without a causal mask, set `"is_causal": false`.'
        )
    if pooling.classifier or pooling.score_tokens:
        raise LaunchError("A decoder that attends in both directions is served only with a Pooling module.")
    return True


def read_template(transformer: Module) -> Template | None:
    modalities = transformer.get("modality_config", dict, {})
    message = modalities.get("message")
    if message is None:
        return None
    others = sorted(modalities.keys() - {"text", "message"})
    if others:
        raise LaunchError(
            f"`modality_config` in {transformer.file} sends messages through a processor for {', '.join(others)}. "
            "Only a tokenizer's template is served."
        )
    if transformer.get("do_lower_case", bool):
        raise LaunchError(f"{transformer.file} sets `do_lower_case`, which is not served together with a template.")
    formats = (message["format"],) if message.get("format") else MESSAGE_FORMATS
    return Template(formats=formats, variables=_processing(transformer, "chat_template"))


def _processing(transformer: Module, section: str) -> Mapping[str, Any]:
    return transformer.get("processing_kwargs", dict, {}).get(section) or {}


def _with_text_settings(pooling: Pooling, transformer: Module, general: Mapping[str, Any]) -> Pooling:
    tokenizer = read_optional_json(transformer.folder / "tokenizer_config.json")
    given_prompts = typed_setting(general, "prompts", dict, MODEL_FILE, {})
    prompts = {name: typed_setting(given_prompts, name, str, MODEL_FILE, "") for name in given_prompts}
    default_prompt = typed_setting(general, "default_prompt_name", str, MODEL_FILE)
    if default_prompt is not None and default_prompt not in prompts:
        raise LaunchError(f"`default_prompt_name` in {MODEL_FILE} is {default_prompt!r}, which is not among `prompts`.")
    task_lengths = {task: _count(transformer.settings, f"{task}_length", transformer.file) for task in TASKS}
    return replace(
        pooling,
        dimensions=_count(general, "truncate_dim", MODEL_FILE),
        max_length=_max_length(transformer, tokenizer, has_template=pooling.template is not None),
        task_lengths={task: length for task, length in task_lengths.items() if length},
        lowercase=transformer.get("do_lower_case", bool, False),
        prompts=prompts,
        default_prompt=default_prompt,
        token_types="token_type_ids" in tokenizer.get("model_input_names", ["token_type_ids"]),
    )


def _max_length(transformer: Module, tokenizer: Mapping[str, Any], has_template: bool) -> int | None:
    """The first of these that is set wins, as in sentence-transformers."""
    sections = ("chat_template", "text", "common") if has_template else ("common", "text")
    places = [(_processing(transformer, section), "max_length") for section in sections]
    places += [(transformer.get(name, dict, {}), "model_max_length") for name in ("tokenizer_args", "processor_kwargs")]
    places.append((transformer.settings, "max_seq_length"))
    for settings, key in places:
        length = _count(settings, key, transformer.file)
        if length is not None:
            return length
    longest = tokenizer.get("model_max_length")  # a huge float, where there is no limit
    if isinstance(longest, int | float) and longest >= 1:
        return int(longest)
    return None


def _count(settings: Mapping[str, Any], key: str, file: str) -> int | None:
    count: int | None = typed_setting(settings, key, int, file)
    if count is not None and count < 1:
        raise LaunchError(f"`{key}` in {file} must be at least 1. Given: {count}.")
    return count
