"""A tiny random Idefics3 checkpoint, pictures for it, and transformers' answers about them."""

import asyncio
import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from shardline_common.settings import RouterSettings
from shardline_router.admission.images import ImageExpander, image_size
from shardline_router.admission.media import MediaLoader
from shardline_router.dialects.markup import split_markup
from shardline_router.text.tokenizer import Tokenizer as RouterTokenizer
from tests.checkpoints import BOS, DECODER, EOS, PAD, randomize, write_tokenizer

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def tiny_vision_checkpoint(directory, *, seed=0, family="idefics3", **preprocessor):
    """Write a model with tiles of 32 pixels and 4 tokens, in a grid of at most 2 by 2 unless `size` is given."""
    directory.mkdir(parents=True, exist_ok=True)
    write_tokenizer(directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    cells = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *cells])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = json.loads((directory / "tokenizer_config.json").read_text()) | {"chat_template": CHAT_TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))

    tokens = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    config = transformers.AutoConfig.for_model(
        family,
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        text_config=DECODER | tokens | {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size()},
        image_token_id=tokenizer.token_to_id("<image>"),
        pad_token_id=PAD,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, seed)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
    (directory / "preprocessor_config.json").write_text(json.dumps(sizes | colours | preprocessor))
    (directory / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return directory


def picture(seed=0, size=(60, 40)):
    """Return smooth patches of random colour."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def markup(file):
    return f"![](data:image/png;base64,{base64.b64encode(file).decode()})"


class MarkupImages(MediaLoader):
    async def prepare(self, text, *arguments):
        prompt = split_markup(text)
        return None if prompt is text else await super().prepare(prompt, *arguments)


def router_images(model_path, **settings):
    own = RouterSettings(model_path=str(model_path), tokenizer_path=str(model_path / "tokenizer.json"), **settings)
    tokenizer, decoder = RouterTokenizer(own), partial(image_size, max_pixels=own.max_image_pixels)
    expander = ImageExpander(own.model_path, tokenizer, asyncio.to_thread)
    return MarkupImages(own, tokenizer, asyncio.to_thread, decoder, expander)


def image_prompt(model_path, text):
    """Prepare text with `markup` as the router does. `.token_ids` and `.media` are for an Admit."""
    with ThreadPoolExecutor(1) as thread:  # the caller's may have an event loop
        return thread.submit(asyncio.run, router_images(model_path).prepare(text)).result()


def stock_processor(model_path):
    return transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(model_path),
        transformers.AutoTokenizer.from_pretrained(model_path),
        image_seq_len=json.loads((model_path / "processor_config.json").read_text())["image_seq_len"],
    )


def stock_inputs(processor, text, files):
    """Run transformers' processor on text that has `<image>` for each of the files."""
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    return processor(text=[text], images=[images], return_tensors="pt")


def stock_answer(model_path, text, files, max_new_tokens):
    """Return transformers' prompt ids, greedy ids and their logprobs, in float32."""
    inputs = stock_inputs(stock_processor(model_path), text, files)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_path, dtype=torch.float32)
    output = model.generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, -max_new_tokens:]
    logprobs = torch.cat(output.logits).log_softmax(dim=1).gather(1, ids[:, None])[:, 0]
    return inputs["input_ids"][0].tolist(), ids.tolist(), logprobs.tolist()
