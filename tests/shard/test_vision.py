"""Idefics3 in the engine, against transformers."""

import pytest

from shardline_proto.v1 import generate_pb2 as pb
from tests.harness import Shards, request
from tests.vision import encoded, image_prompt, markup, picture, stock_answer, tiny_vision_checkpoint

TEXT = "Is <image> like <image><image>? Say"
FILES = [encoded(picture(0)), encoded(picture(1, (20, 90)), "JPEG"), encoded(picture(2, (33, 33)).convert("P"), "GIF")]


def prompt_for(path):
    return image_prompt(path, TEXT.replace("<image>", "{}").format(*map(markup, FILES)))


@pytest.mark.parametrize("preprocessor", [{}, {"do_image_splitting": False, "do_normalize": False}])
def test_answers_about_several_images_are_those_of_transformers(preprocessor, tmp_path):
    path = tiny_vision_checkpoint(tmp_path, **preprocessor)
    prompt = prompt_for(path)
    prompt_ids, ids, logprobs = stock_answer(path, TEXT, FILES, 8)
    assert prompt.token_ids == prompt_ids

    for ranks, chunk in [(1, None), (2, 7)]:
        with Shards(path, ranks=ranks) as shards:
            _, answer = shards.generate([request([5, 6, 7]), request(prompt.token_ids, 8, images=prompt.images)], chunk)
        assert answer.ids == ids
        assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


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
