"""A model with images takes photographs by default, and no more text than any other."""

import asyncio
import base64
import gzip
import json

import pytest

from shardline_router.admission import media as media_module
from shardline_router.http import body_limit
from tests.router.chat.chat_families import VISION
from tests.router.wire import serve
from tests.vision import encoded, picture, tiny_vision_checkpoint


def photo(size):
    """A small JPEG with a tail, as a phone's has for its depth map or its motion."""
    return base64.b64encode(encoded(picture(), "JPEG").ljust(size, b"\x01")).decode()


def link(data):
    return f"data:image/jpeg;base64,{data}"


def chat(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1, **fields}


def image_part(data):
    return {"type": "image_url", "image_url": {"url": link(data)}}


PHOTO = photo(2_100_000)
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": PHOTO}}
INPUT_IMAGE = {"type": "input_image", "image_url": link(PHOTO)}
RESPONSE = {"input": [{"role": "user", "content": [INPUT_IMAGE]}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tiny_vision_checkpoint(tmp_path_factory.mktemp("vision"))
    (path / "chat_template.jinja").write_text(VISION)
    return path


def serve_images(model, **settings):
    return serve(model, "a", info={"modalities": ["image"]}, **settings)


async def test_an_earlier_picture_that_does_not_load_is_named_as_ignored(model):
    async def ignored(data):
        earlier = [{"role": "user", "content": [image_part(data)]}, {"role": "assistant", "content": "A boat."}]
        body = {"messages": [*earlier, {"role": "user", "content": "Whose?"}], "max_tokens": 1}
        reply = await wire.post("/v1/chat/completions", body)
        assert reply.status == 200
        return reply.headers.get("x-ignored-parameters")

    async with serve_images(model) as wire:
        assert (await ignored(photo(0)), await ignored(photo(0)[:40])) == (None, "image")


async def test_a_photo_is_taken_on_every_route(model):
    markup = f"![]({link(PHOTO)})"
    requests = [
        ("/v1/chat/completions", chat(image_part(PHOTO))),
        ("/v1/chat/completions", chat({"type": "image_url", "image_url": link(PHOTO)})),
        ("/v1/messages", chat(BLOCK)),
        ("/v1/responses", RESPONSE),
        ("/v1/completions", {"prompt": [markup]}),
        ("/generate", {"inputs": markup}),
        ("/vertex", {"instances": [{"inputs": markup}]}),
        ("/api/chat", {"messages": [{"role": "user", "images": [PHOTO]}]}),
        ("/api/generate", {"images": [PHOTO]}),
        ("/v1/systemone", {"state": "", "images": [PHOTO], "questions": {"a": {"type": "noul", "instructions": "?"}}}),
        ("/v1/decisions", {"input": "", "questions": [{"type": "predicate", "instructions": [INPUT_IMAGE]}]}),
    ]
    async with serve_images(model) as wire:
        for path, body in requests:
            reply = await wire.post(path, body)

            assert reply.status == 200, (path, reply.data)
            assert [len(image.data) for image in wire.admitted.media] == [2_100_000]
        assert (await wire.post("/tokenize", {"prompt": markup})).json["count"] < 100


async def test_three_photos_of_five_megabytes_fit_in_one_chat(model):
    async with serve_images(model) as wire:
        reply = await wire.post("/v1/chat/completions", chat(*[image_part(photo(5_000_000))] * 3))

        assert (reply.status, len(wire.admitted.media)) == (200, 3)


async def test_only_the_first_beam_carries_the_photo_to_the_shards(model):
    body = chat(image_part(PHOTO), use_beam_search=True, n=3, max_tokens=3, ignore_eos=True)
    async with serve_images(model) as wire:
        assert (await wire.post("/v1/chat/completions", body)).status == 200

        assert [len(admit.media[0].data) for admit in wire.shards.admits] == [2_100_000] + [0] * 6


async def test_a_stored_conversation_keeps_its_photo(model):
    async with serve_images(model) as wire:
        first = await wire.post("/v1/responses", RESPONSE)
        reply = await wire.post("/v1/responses", {"input": "And?", "previous_response_id": first.json["id"]})

        assert (reply.status, len(wire.admitted.media)) == (200, 1)


async def test_only_images_may_exceed_the_limit_on_text(model):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"const": image_part(PHOTO)}}}
    requests = [
        ("/generate", {"inputs": "word " * 500_000}),
        ("/generate", {"inputs": f"![]({link(PHOTO)}"}),
        ("/tokenize", {"inputs": PHOTO}),
        ("/v1/completions", {"prompt": [1] * 1_100_000}),
        ("/v1/chat/completions", chat(image_part(PHOTO), {"type": "text", "text": f"![]({link(PHOTO)})"})),
        ("/v1/chat/completions", chat({"type": "text", "text": "Hi"}, tools=[tool])),
    ]
    async with serve_images(model) as wire:
        for path, body in requests:
            reply = await wire.post(path, body)

            assert (reply.status, b"without its images" in reply.data) == (413, True), path


async def test_a_given_limit_counts_every_byte(model):
    async with serve_images(model, payload_limit=2_500_000) as wire:
        assert (await wire.post("/v1/chat/completions", chat(image_part(PHOTO)))).status == 413


async def test_on_a_text_model_only_a_conversation_has_room_for_pictures(model):
    later = [{"role": "assistant", "content": "I see."}, {"role": "user", "content": "Go on."}]
    requests = {
        "/v1/chat/completions": {"messages": chat(image_part(PHOTO))["messages"] + later},
        "/v1/messages": {"messages": chat(BLOCK)["messages"] + later, "max_tokens": 1},
        "/v1/responses": {"input": RESPONSE["input"] + later},
    }
    async with serve(model) as wire:
        for path, body in requests.items():
            reply = await wire.post(path, body)
            assert (reply.status, reply.headers["x-ignored-parameters"]) == (200, "image"), path
        assert (await wire.generate(inputs=f"![]({link(PHOTO)})")).status == 413


async def test_images_have_a_limit_too(model, monkeypatch):
    monkeypatch.setattr(body_limit, "DEFAULT_BYTES_WITH_IMAGES", 5_000_000)
    data = json.dumps(chat(image_part(PHOTO), image_part(PHOTO))).encode()

    async with serve_images(model) as wire:
        for body, encoding in ((data, "identity"), (gzip.compress(data), "gzip")):
            reply = await wire.post("/v1/chat/completions", data=body, headers={"Content-Encoding": encoding})

            assert (reply.status, b"5000000 bytes" in reply.data) == (413, True)


async def test_large_bodies_share_a_budget_and_give_it_back(model, monkeypatch):
    # Room for one body and its file, and then for another file, but not for another body.
    monkeypatch.setattr(media_module, "MAX_HELD_BYTES", 7_200_000)
    body = chat(image_part(PHOTO))

    async with serve_images(model, max_image_fetch_size=1) as wire:
        wire.shards.running.clear()
        first = asyncio.create_task(wire.post("/v1/chat/completions", body))
        while wire.service.media.budget.used < len(PHOTO) + 2_100_000:
            await asyncio.sleep(0.005)
        assert (await wire.post("/v1/chat/completions", body)).status == 429
        wire.shards.running.set()

        assert (await first).status == 200
        assert (await wire.post("/v1/chat/completions", body)).status == 200
