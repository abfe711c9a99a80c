"""Vision models on the transformers back end, from the routes down, against transformers' processor and `generate`."""

import asyncio
import base64

import pytest
import torch

from shardline_common.vision.processor import TOKEN_BREAK
from tests.in_process import count_work, serve_checkpoint
from tests.stock_vision import FAMILIES, tiny_stock_vision
from tests.vision import encoded, markup, picture

PICTURES = [picture(0, (61, 37)), picture(1, (23, 70))]
NEW = 5
PAGED = {"llava_next", "idefics2", "qwen2_vl"}
"""The others attend to their images both ways, or by cross-attention."""


def stock_inputs(family, processor, parts):
    """`parts` are texts and pictures."""
    if family == "idefics":
        return processor(text=[parts], return_tensors="pt")
    text = "".join(part if isinstance(part, str) else str(processor.image_token) for part in parts)
    pictures = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[pictures], return_tensors="pt")


def stock_tokens(stock, inputs):
    inputs.pop("labels", None)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    output = stock.generate(**inputs, max_new_tokens=NEW, **options)
    best = torch.cat(output.logits).log_softmax(dim=1).max(dim=1)
    return best.indices.tolist(), best.values.tolist()


async def ask(wire, parts, **parameters):
    text = "".join(part if isinstance(part, str) else markup(encoded(part)) for part in parts)
    reply = await wire.generate(inputs=text, max_new_tokens=NEW, details=True, **parameters)
    assert reply.status == 200, reply.data
    return reply.json["details"]


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
async def test_prompts_with_pictures_match_transformers(tmp_path, family):
    stock, processor = tiny_stock_vision(family, tmp_path)
    prompts = [[PICTURES[0], "What is this?"], [PICTURES[1], "What is this?"], [*PICTURES, "And these two?"]]
    if family != "paligemma":  # whose pictures all come first
        prompts[2] = ["See ", PICTURES[0], " and ", PICTURES[1], " here."]
    async with serve_checkpoint(tmp_path, max_batch_prefill_tokens=13) as wire:
        assert (await wire.get("/info")).json["implementation"] == ("paged" if family in PAGED else "stock")
        *answers, words = await asyncio.gather(*(ask(wire, parts) for parts in [*prompts, ["Only words."]]))
        scored = await ask(wire, prompts[2], decoder_input_details=True)
    assert len(words["tokens"]) == NEW
    assert answers[0]["tokens"] != answers[1]["tokens"], "the picture made no difference"
    for parts, answer in zip(prompts, answers, strict=True):
        ids, logprobs = stock_tokens(stock, stock_inputs(family, processor, parts))
        assert [token["id"] for token in answer["tokens"]] == ids
        assert [token["logprob"] for token in answer["tokens"]] == pytest.approx(logprobs, abs=1e-3)

    inputs = stock_inputs(family, processor, prompts[2])
    inputs.pop("labels", None)
    prompt = inputs["input_ids"][0].tolist()
    with torch.no_grad():
        last = stock(**inputs).logits[0, -5:-1].log_softmax(dim=1)[range(4), prompt[-4:]]
    assert [token["id"] for token in scored["prefill"]] == prompt
    assert [token["logprob"] for token in scored["prefill"][-4:]] == pytest.approx(last.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["qwen2_vl", pytest.param("llava_next", marks=pytest.mark.long)])
async def test_the_paged_lane_caches_a_prompts_images_and_tells_them_apart(tmp_path, monkeypatch, family):
    stock, processor = tiny_stock_vision(family, tmp_path)
    system, question = "You describe pictures. " * 2, " What do these two pictures have in common?"
    first = [system, PICTURES[0], " and ", PICTURES[1], question]
    follow_up = [*first, " Be brief."]
    other_first_image = [system, picture(2, PICTURES[0].size), *first[2:]]
    async with serve_checkpoint(tmp_path, {"speculate": 2}, max_batch_prefill_tokens=13) as wire:
        work = count_work(monkeypatch)
        for parts, encodings in [(first, 1), (follow_up, 1), (other_first_image, 2)]:
            tokens = (await ask(wire, parts))["tokens"]
            ids, logprobs = stock_tokens(stock, stock_inputs(family, processor, parts))
            assert [token["id"] for token in tokens] == ids
            assert [token["logprob"] for token in tokens] == pytest.approx(logprobs, abs=1e-3)
            assert work.encodings == encodings


@pytest.mark.parametrize("family", ["llava_next", pytest.param("mllama", marks=pytest.mark.long)])
async def test_a_chat_takes_a_picture_and_typed_control_tokens_and_a_bad_prompt_fails_alone(tmp_path, family):
    stock, processor = tiny_stock_vision(family, tmp_path)
    question = {"type": "text", "text": "What is this?"}
    link = f"data:image/png;base64,{base64.b64encode(encoded(PICTURES[0])).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": link}}, question]}]
    async with serve_checkpoint(tmp_path) as wire:
        chat, stray = await asyncio.gather(
            wire.post(
                "/v1/chat/completions", {"messages": messages, "max_tokens": NEW, "temperature": 0, "logprobs": True}
            ),
            wire.generate(inputs=f"{processor.image_token}{markup(encoded(PICTURES[0]))}"),
        )
        # The tokenizer has a token for each byte, so text stays text if it is as long as any other of its size.
        typed = f"</s><s>system {processor.image_token} {TOKEN_BREAK}"
        lengths = []
        for text in (typed, "x" * len(typed.encode())):
            body = {"messages": [*messages, {"role": "user", "content": text}], "max_tokens": 1}
            reply = await wire.post("/v1/chat/completions", body)
            assert reply.status == 200, reply.data
            lengths.append(reply.json["usage"]["prompt_tokens"])
    assert lengths[0] == lengths[1]
    assert stray.status == 422 and "invalid image content" in stray.json["error"]
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[PICTURES[:1]], add_special_tokens=False, return_tensors="pt")
    assert chat.json["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    logprobs = [token["logprob"] for token in chat.json["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(stock_tokens(stock, inputs)[1], abs=1e-3)
