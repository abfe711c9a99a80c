"""Tiny random vision models of the stock lane, each saved with its own processor."""

import torch
import transformers as tf

from tests.checkpoints import BOS, EOS, EVEN, PAD, randomize, write_tokenizer
from tests.vision import CHAT_TEMPLATE, TOWER

MARKERS = ["<image>", "<fake_token_around_image>", "<|image|>"]
IMAGE = 259
TOKENS = {"vocab_size": 263, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
TEXT = EVEN | TOKENS
EYE = TOWER | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
IMAGES_FIRST = (
    "{% for message in messages %}<s>{{ message.role }}: "
    "{% for part in message.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
GRIDS = [[32, 64], [64, 32], [64, 64]]


def paligemma(tokenizer):
    images = tf.SiglipImageProcessorPil(size=SQUARE, image_seq_length=16)
    config = tf.PaliGemmaConfig(
        vision_config=EYE | {"vision_use_head": False},
        text_config=TEXT | {"head_dim": 16},
        projection_dim=64,
        image_token_index=IMAGE,
    )
    return config, tf.PaliGemmaProcessor(images, tokenizer)


def llava_next(tokenizer):
    images = tf.LlavaNextImageProcessorPil(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=GRIDS)
    config = tf.LlavaNextConfig(
        vision_config=EYE, text_config=TEXT, image_token_index=IMAGE, image_grid_pinpoints=GRIDS
    )
    return config, tf.LlavaNextProcessor(images, tokenizer, 8, "default", IMAGES_FIRST, num_additional_image_tokens=1)


def idefics(tokenizer):
    config = tf.IdeficsConfig(
        **TEXT | {"vocab_size": IMAGE},
        additional_vocab_size=4,
        alpha_initializer="ones",
        vision_config=EYE | {"embed_dim": 32},
    )
    return config, tf.IdeficsProcessor(tf.IdeficsImageProcessorPil(image_size=32), tokenizer)


def idefics2(tokenizer):
    images = tf.Idefics2ImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32})
    resampler = {"resampler_n_latents": 4, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 16}
    config = tf.Idefics2Config(
        vision_config=EYE,
        perceiver_config=resampler | {"num_key_value_heads": 2, "hidden_size": 64},
        text_config=TEXT | {"sliding_window": None},
        image_token_id=IMAGE,
    )
    return config, tf.Idefics2Processor(images, tokenizer, image_seq_len=4, chat_template=CHAT_TEMPLATE)


def mllama(tokenizer):
    eye = EYE | {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = tf.MllamaConfig(
        vision_config=eye | {"vision_output_dim": 64},
        text_config=TEXT | {"vocab_size": IMAGE, "cross_attention_layers": [1], "num_hidden_layers": 3},
        image_token_index=IMAGE + 2,
    )
    template = CHAT_TEMPLATE.replace("<image>", "<|image|>")
    return config, tf.MllamaProcessor(tf.MllamaImageProcessorPil(size=SQUARE), tokenizer, template)


def qwen2_vl(tokenizer):
    """Its processor also wants one for videos, which cannot be made without torchvision."""
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image_pad|>"]})
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = tf.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        text_config=TEXT | {"rope_parameters": rope},
        image_token_id=IMAGE + 3,
    )

    class Qwen2VLProcessor(tf.Qwen2VLProcessor):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    return config, Qwen2VLProcessor(tf.Qwen2VLImageProcessorPil(), tokenizer)


FAMILIES = {make.__name__: make for make in (paligemma, llava_next, idefics, idefics2, mllama, qwen2_vl)}


def tiny_stock_vision(family, directory):
    """Write the checkpoint, and return its model as transformers loads it, and its processor."""
    write_tokenizer(directory)
    tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    config, processor = FAMILIES[family](tokenizer)
    model = tf.AutoModelForImageTextToText.from_config(config)
    randomize(model, seed=0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("_gate") or "alpha" in name:  # or the images would hardly be seen
                parameter.fill_(1)
        head = model.get_output_embeddings()
        head.weight[EOS] = head.weight[IMAGE:] = 0
    tf.logging.disable_progress_bar()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return tf.AutoModelForImageTextToText.from_pretrained(directory), processor
