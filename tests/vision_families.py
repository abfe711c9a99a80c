"""Tiny random vision models of each family, and what transformers' own processors and models make of pictures."""

import ast
import copy
import functools
import io
import json
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.checkpoints import BOS, DECODER, EOS, PAD, QWEN4_MOE, VOCAB_SIZE, randomize, write_tokenizer

MARKS = ["<image>", "<start>", "<end>", "[IMG_BREAK]", "[IMG_END]"]
IMAGE, START, END = range(VOCAB_SIZE, VOCAB_SIZE + 3)
TEXT = DECODER | {"vocab_size": VOCAB_SIZE + len(MARKS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
EYE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING, FULL = "sliding_attention", "full_attention"


def qwen(text, vision, sections, **rope):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}
    eye = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 96}
    config = {"text_config": TEXT | text | {"rope_parameters": rope}, "vision_config": eye | vision | {"patch_size": 4}}
    config |= {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
    return config, "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2500}}


def gemma4(text, vision):
    text = TEXT | {"head_dim": 16, "global_head_dim": 32, "layer_types": [SLIDING, FULL], "sliding_window": 40} | text
    config = {"text_config": text, "vision_config": vision | {"patch_size": 2}}
    config |= {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END}
    return config, "Gemma4", {"patch_size": 2, "max_soft_tokens": 70}


QWEN3_EYE = {"num_position_embeddings": 16}
DEEP_EYE = QWEN3_EYE | {"deepstack_visual_indexes": [0, 1]}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA4_EYE = EYE | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
GEMMA4_BIG = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_SMALL = {"layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TEXT["vocab_size"]}

FAMILIES = {  # name: the model type, its config, the stem of its image processor's name, and that one's settings
    "qwen2.5-vl": ("qwen2_5_vl", *qwen({}, {"fullatt_block_indexes": [1], "window_size": 16}, [2, 3, 3])),
    "qwen3-vl": ("qwen3_vl", *qwen({"head_dim": 16}, DEEP_EYE, [4, 2, 2])),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        *qwen({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, DEEP_EYE, [3, 3, 2]),
    ),
    "qwen3.5": (
        "qwen3_5",
        *qwen(
            DELTA | {"head_dim": 32, "layer_types": ["linear_attention", FULL]},
            QWEN3_EYE,
            [3, 3, 2],
            partial_rotary_factor=0.5,
        ),
    ),
    "qwen4-moe": ("qwen4_moe", *qwen(QWEN4_MOE, QWEN3_EYE, [3, 3, 2], partial_rotary_factor=0.5)),
    "gemma3": (
        "gemma3",
        {
            "text_config": TEXT | {"head_dim": 16, "sliding_window": 12, "layer_types": [SLIDING, FULL]},
            "vision_config": EYE | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            **{"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        },
        "Gemma3",
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": ("gemma4", *gemma4(GEMMA4_BIG | {"hidden_size_per_layer_input": 0}, GEMMA4_EYE | {"standardize": True})),
    "gemma4-moe": ("gemma4", *gemma4(GEMMA4_BIG | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}, GEMMA4_EYE)),
    "gemma4-e": ("gemma4", *gemma4(GEMMA4_SMALL, GEMMA4_EYE | {"use_clipped_linears": True})),
    "gemma4-12b": (
        "gemma4_unified",
        *gemma4(GEMMA4_BIG | {"sliding_window": 70}, {"mm_embed_dim": 32, "output_proj_dims": 32}),
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": EYE | {"model_type": "pixtral", "head_dim": 16, "image_size": 48, "patch_size": 4},
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
        },
        "Pixtral",
        {"patch_size": 4, "size": {"longest_edge": 48}},
    ),
}


def write_settings(family, directory, **changed):
    """Write all but the weights, and return the config."""
    model_type, settings, stem, preprocessor = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    config.save_pretrained(directory)
    write_tokenizer(directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKS)
    tokenizer.save(str(directory / "tokenizer.json"))
    preprocessor = preprocessor | changed | {"image_processor_type": f"{stem}ImageProcessor"}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return config


def vary_buffers(tensors):
    """Gemma 4 stores numbers that are not parameters, and that start out without any effect."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith(("layer_scalar", "std_scale", "std_bias")):
            tensor.copy_(0.5 + torch.rand(tensor.shape, generator=generator))
        elif name.endswith(("put_min", "put_max")):
            tensor.fill_(2.0 if name.endswith("max") else -2.0)
    return tensors


def tiny_family(family, directory):
    config = write_settings(family, directory)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, 0)
    vary_buffers(model.state_dict())
    model.get_output_embeddings().weight.data[VOCAB_SIZE:] *= 0.01  # so that no answer holds a placeholder
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    return directory


@functools.cache
def method_of_processor(stem, name):
    """Without torchvision some processors cannot be built, and some not even imported. This method needs none of it."""
    folder = {"Qwen2VL": "qwen2_vl"}.get(stem, stem.lower())
    source = Path(transformers.__file__).parent / "models" / folder / f"processing_{folder}.py"
    (method,) = (node for node in ast.walk(ast.parse(source.read_text())) if getattr(node, "name", None) == name)
    names = {}
    exec(ast.unparse(method), names)
    return names[name]


def stock_inputs(family, path, text, files):
    """Return a model's arguments for `text`, which has `{}` for each file."""
    model_type, _, stem, _ = FAMILIES[family]
    images = getattr(transformers, f"{stem}ImageProcessorPil").from_pretrained(path)
    options = {"patch_size": 8} if stem == "Pixtral" else {}
    if model_type == "gemma4_unified":  # its own needs torchvision, and makes one patch of what Gemma 4 pools
        options = {"patch_size": images.patch_size * 3, "pooling_kernel_size": 1}
    inputs = dict(images([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt", **options))
    processor = SimpleNamespace(
        **{"image_processor": images, "image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"},
        **{"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]", "patch_size": 4},
        spatial_merge_size=2,
        full_image_sequence=f"\n\n<start>{'<image>' * 16}<end>\n\n",
    )
    write = method_of_processor(stem, "replace_image_token")
    around = "<start>{}<end>" if stem == "Qwen2VL" else "{}"  # which Qwen's chat template writes
    text = text.format(*(around.format(write(processor, inputs, index)) for index in range(len(files))))
    ids = torch.tensor([Tokenizer.from_file(str(path / "tokenizer.json")).encode(text).ids])
    return {name: value for name, value in inputs.items() if not name.startswith("num_")} | {"input_ids": ids}


@torch.no_grad()
def stock_logprobs(path, inputs, answer, model=None):
    """Return `[tokens, vocabulary]`, for every token of the prompt and the answer but the first."""
    model = model or transformers.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]], dtype=torch.long)], dim=1)
    kinds = {"gemma3": "token_type_ids", "mistral3": None}.get(model.config.model_type, "mm_token_type_ids")
    arguments = inputs | {"input_ids": ids} | ({kinds: (ids == IMAGE).int()} if kinds else {})
    return model(**arguments, use_cache=False).logits[0].log_softmax(dim=1)
