"""The three chat routes and vLLM's fields, through the real launcher."""

import base64
import json
import re

import pytest

from tests.router.dialects.agent_turns import CHAT, MESSAGES, RESPONSES
from tests.server import launch
from tests.vision import encoded, picture, tiny_vision_checkpoint

MOOD = {"type": "object", "properties": {"mood": {"enum": ["good"]}}, "required": ["mood"]}


def answer(server, **fields):
    body = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 12} | fields
    return server.post(CHAT, body)["choices"][0]["message"]["content"]


def test_vllms_constraints_and_min_p_decide_the_answer(smollm):
    assert answer(smollm, guided_choice=["Nile", "Po"]) in ("Nile", "Po")
    assert answer(smollm, structured_outputs={"choice": ["Rhine"]}) == "Rhine"
    assert re.fullmatch(r"\d{3}", answer(smollm, guided_regex="[0-9]{3}"))
    assert json.loads(answer(smollm, guided_json=MOOD, temperature=0, max_tokens=40)) == {"mood": "good"}

    hot = {"temperature": 5, "seed": 1, "max_tokens": 5}
    assert answer(smollm, **hot, min_p=1) == answer(smollm, temperature=0, max_tokens=5) != answer(smollm, **hot)


@pytest.mark.long
def test_an_image_gets_the_same_answer_on_every_route(tmp_path):
    data = base64.b64encode(encoded(picture(0))).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "What is this?"}
    images = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    }

    def ask(server, path):
        messages = [{"role": "user", "content": [images[path], text]}]
        if path == RESPONSES:
            return server.post(path, {"input": messages, "max_output_tokens": 4, "temperature": 0})
        return server.post(path, {"messages": messages, "max_tokens": 4, "temperature": 0})

    with launch(tiny_vision_checkpoint(tmp_path)) as server:
        chat, response, message = (ask(server, path) for path in images)

    said = chat["choices"][0]["message"]["content"]
    assert said == response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    # Blocks are found again only if the image is the same.
    assert message["usage"]["input_tokens"] <= 16 < message["usage"]["cache_read_input_tokens"]
