"""Idefics3 in the engine, against transformers."""

import peft
import pytest
import torch
import transformers

from shardline_proto.v1 import generate_pb2 as pb
from tests.harness import Shards, request
from tests.vision import (
    encoded,
    image_prompt,
    markup,
    picture,
    stock_answer,
    stock_inputs,
    stock_processor,
    tiny_vision_checkpoint,
)

TEXT = "Is <image> like <image><image>? Say"
FILES = [encoded(picture(0)), encoded(picture(1, (20, 90)), "JPEG"), encoded(picture(2, (33, 33)).convert("P"), "GIF")]


def prompt_for(path):
    return image_prompt(path, TEXT.replace("<image>", "{}").format(*map(markup, FILES)))


@pytest.mark.parametrize(
    ("family", "preprocessor"), [("idefics3", {}), ("smolvlm", {"do_image_splitting": False, "do_normalize": False})]
)
def test_answers_about_several_images_are_those_of_transformers(family, preprocessor, tmp_path):
    path = tiny_vision_checkpoint(tmp_path, family=family, **preprocessor)
    prompt = prompt_for(path)
    prompt_ids, ids, logprobs = stock_answer(path, TEXT, FILES, 8)
    assert prompt.token_ids == prompt_ids

    for ranks, chunk in [(1, None), (2, 7)]:
        with Shards(path, ranks=ranks) as shards:
            _, answer = shards.generate([request([5, 6, 7]), request(prompt.token_ids, 8, images=prompt.images)], chunk)
        assert answer.ids == ids
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_an_adapter_of_the_text_model_applies_to_images_as_in_peft(tmp_path):
    path = tiny_vision_checkpoint(tmp_path / "model")
    config = peft.LoraConfig(target_modules=r".*text_model.*_proj", init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(path), config)
    adapted.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = adapted(**stock_inputs(stock_processor(path), TEXT, FILES)).logits[0, -1].log_softmax(0).max()
    prompt = prompt_for(path)

    with Shards(path, ranks=2, max_loaded_adapters=1) as shards:
        shards.load_adapter(1, tmp_path / "adapter")
        base, answer = shards.generate(
            [request(prompt.token_ids, 1, images=prompt.images, adapter_slot=slot) for slot in (0, 1)]
        )

    assert answer.logprobs[0] == pytest.approx(float(expected), abs=1e-3) != base.logprobs[0]


def test_an_image_that_does_not_fit_its_placeholders_fails_alone(tmp_path):
    path = tiny_vision_checkpoint(tmp_path)
    prompt = prompt_for(path)
    first = prompt.images[0]
    swapped = pb.Image(data=FILES[1], start=first.start, length=first.length)
    good = request(prompt.token_ids, images=prompt.images)

    with Shards(path) as shards:
        failed, together = shards.generate([request(prompt.token_ids, images=[swapped]), good])
        (alone,) = shards.generate([good])

    assert "placeholders" in failed.error
    assert together.content == alone.content
