"""Beam search over a real shard, against transformers' `generate`, and the rows that it computes."""

import asyncio
import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from shardline_router.core.request import Beams, Request
from tests.adapters import stock_adapted, tiny_adapter
from tests.checkpoints import EOS, copied_checkpoint, shared_checkpoint, stock_model
from tests.in_process import count_work, serve_checkpoint
from tests.speculators import add_prediction_head, nearby_model
from tests.test_offload import server
from tests.vision import encoded, markup, picture, stock_inputs, stock_processor, tiny_vision_checkpoint

TEXT, LENGTH = "The keeper sleeps, and the sea is calm.", 20


def search(model, path, text=TEXT, **settings):
    """The ids of transformers' best beams, each up to its first end token."""
    ids = Tokenizer.from_file(str(path / "tokenizer.json")).encode(text).ids
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    output = model.generate(**inputs, do_sample=False, return_dict_in_generate=True, output_scores=True, **settings)
    start = 1 if model.config.is_encoder_decoder else len(ids)
    lengths = (output.beam_indices >= 0).sum(dim=1).tolist()
    return [beam[start : start + length] for beam, length in zip(output.sequences.tolist(), lengths, strict=True)]


async def complete(wire, **fields):
    reply = await wire.post("/v1/completions", {"prompt": TEXT, "return_token_ids": True} | fields)
    assert reply.status == 200, reply.data
    return [choice["token_ids"] for choice in reply.json["choices"]]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "t5",
        "bart",
        "qwen3_5_text",
        "gemma3_text",
        *(
            pytest.param(family, marks=pytest.mark.long)
            for family in ("deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen4_exp_text", "gpt_neox", "jamba")
        ),
    ],
)
async def test_beams_are_those_of_transformers_and_each_computes_one_row(family, monkeypatch):
    path = shared_checkpoint(family)
    expected = search(stock_model(path), path, num_beams=4, num_return_sequences=3, max_new_tokens=LENGTH)
    work = count_work(monkeypatch)
    async with serve_checkpoint(path, prefix_caching=False) as wire:
        assert await complete(wire, use_beam_search=True, best_of=4, n=3, max_tokens=LENGTH) == expected
        await wire.service.drain()
        assert wire.service.load.cache_usage == 0

    has_source = family in ("t5", "bart")
    assert work.rows <= (1 if has_source else len(TEXT)) + 4 * (LENGTH - 1)
    assert work.encodings == has_source


async def test_length_penalties_and_early_stopping_rank_beams_as_transformers_does():
    path = shared_checkpoint("llama")
    model, ends = stock_model(path), list(range(10, 259, 12))  # Many tokens end a beam, so their lengths differ.
    found = set()
    async with serve_checkpoint(path) as wire:
        for penalty, early in [(0.0, False), (1.0, False), (2.0, True), (2.0, False), (2.0, "never"), (-1.0, "never")]:
            rules = {"length_penalty": penalty, "early_stopping": early}
            sizes = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": LENGTH}
            expected = search(model, path, eos_token_id=[EOS, *ends], **sizes, **rules)
            beams = await complete(wire, use_beam_search=True, n=3, max_tokens=LENGTH, stop_token_ids=ends, **rules)
            assert beams == expected, rules
            found.add(json.dumps(beams))
    assert len(found) >= 4, "the rules changed too little to be tested"


async def test_the_bloom_route_applies_transformers_rules_to_beams():
    path = shared_checkpoint("t5")
    model, tokenizer = stock_model(path), Tokenizer.from_file(str(path / "tokenizer.json"))
    texts, ends = [TEXT, "ab ab"], {"eos_token_id": list(range(10, 259, 3)), "length_penalty": 0.0}
    cases = [
        {},
        {"no_repeat_ngram_size": 1},
        {"repetition_penalty": 1.6, "forced_bos_token_id": 70, "forced_eos_token_id": 71},
        ends,
        ends | {"min_length": 9},
    ]
    found = set()
    async with serve_checkpoint(path) as wire:
        for case in cases:
            rules = {"num_beams": 3, "max_new_tokens": 12} | case
            expected = [tokenizer.decode(search(model, path, text, **rules)[0]) for text in texts]
            assert (await wire.post("/generate/", {"text": texts} | rules)).json["text"] == expected, case
            found.add(tuple(expected))
        for fields, message in [({"do_sample": True}, "with sampling"), ({"num_beams": 999}, "--max-best-of")]:
            reply = await wire.post("/generate/", {"text": texts, "num_beams": 2} | fields)
            assert reply.status == 422 and message in reply.json["message"] and "`num_beams`" in reply.json["message"]
    assert len(found) == len(cases), "a rule changed nothing, so it was not tested"


@pytest.mark.parametrize("renormalize", [False, True])
async def test_a_checkpoints_own_beams_apply_to_greedy_requests(tmp_path, renormalize):
    path = copied_checkpoint("t5", tmp_path)
    model = stock_model(path)
    rules = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}
    rules |= {"min_length": 6, "max_length": LENGTH, "suppress_tokens": list(range(100, 200))}
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=0, eos_token_id=EOS, renormalize_logits=renormalize, **rules
    )
    model.generation_config.save_pretrained(path)
    expected = search(model, path)
    async with serve_checkpoint(path) as wire:
        assert await complete(wire) == await complete(wire, temperature=0) == expected
        greedy = await complete(wire, use_beam_search=False)
        assert greedy != expected
        assert await complete(wire, temperature=1, top_k=1) == greedy
        native = (await wire.generate(inputs=TEXT, details=True, max_new_tokens=LENGTH - 1)).json
        assert [[token["id"] for token in native["details"]["tokens"]]] == greedy


async def test_beams_combine_with_streams_stops_logprobs_and_grammars():
    path = shared_checkpoint("llama")
    letters = Tokenizer.from_file(str(path / "tokenizer.json")).encode("abcdefgh").ids
    body = {"prompt": TEXT, "use_beam_search": True, "n": 3, "max_tokens": 40, "allowed_token_ids": letters}
    async with serve_checkpoint(path) as wire:

        async def choices(route="/v1/completions", **fields):
            return (await wire.post(route, body | fields)).json["choices"]

        texts = [choice["text"] for choice in await choices()]
        data = (await wire.post("/v1/completions", body | {"stream": True})).data
        chunks = [json.loads(line[5:])["choices"][0] for line in data.splitlines() if line.startswith(b"data: {")]
        assert ["".join(chunk["text"] for chunk in chunks if chunk["index"] == index) for index in range(3)] == texts
        assert len(chunks) > 3, "what all beams agree on should be sent before the end"

        (best, *_) = await choices(echo=True, logprobs=2)
        scored = {"prompt": TEXT + texts[0], "echo": True, "logprobs": 0, "max_tokens": 0}
        (forced,) = (await wire.post("/v1/completions", scored)).json["choices"]
        assert best["logprobs"]["token_logprobs"] == pytest.approx(forced["logprobs"]["token_logprobs"], abs=1e-4)

        stop = texts[0][3:5]
        chat = {"route": "/v1/chat/completions", "messages": [{"role": "user", "content": TEXT}], "prompt": None}
        for fields in ({}, chat):
            stopped = await choices(stop=[stop, "a"], length_penalty=0, **fields)
            assert {choice["finish_reason"] for choice in stopped} == {"stop"}
            assert not any(
                "a" in (choice.get("text") or choice.get("message", {}).get("content", "")) for choice in stopped
            )

        options = ["north", "south", "east"]
        picked = await choices(allowed_token_ids=None, guided_choice=options)
        assert sorted(choice["text"] for choice in picked) == sorted(options)


@pytest.mark.long
async def test_searches_give_the_same_beams_in_a_cache_too_small_for_their_parents(monkeypatch):
    path = shared_checkpoint("llama")
    fields = {"use_beam_search": True, "n": 6, "max_tokens": LENGTH, "logprobs": 0}
    bodies = [{"prompt": TEXT[start:]} | fields for start in range(3)]

    async def run(**shard):
        work = count_work(monkeypatch)
        async with serve_checkpoint(path, shard=shard) as wire:
            replies = await asyncio.gather(*(wire.post("/v1/completions", body) for body in bodies))
            await wire.service.drain()
            assert wire.service.load.cache_usage == 0
        return [reply.json["choices"] for reply in replies], work.rows

    roomy, few_rows = await run()
    cramped, more_rows = await run(blocks=6)
    assert cramped == roomy and more_rows > few_rows


async def test_a_search_outlives_a_pause_and_frees_its_parents_when_the_client_leaves():
    request = Request(prompt=TEXT, beams=Beams(width=3), max_new_tokens=60, ignore_eos=True)
    async with serve_checkpoint(shared_checkpoint("llama")) as wire:
        service = wire.service
        (expected,) = await service.generate([request])
        with await service.submit([request]) as stream:
            tokens = [token for update in await anext(stream) for token in update.tokens]
            assert not stream.complete
            await service.dispatcher.pause()
            service.dispatcher.resume()
            tokens += [token async for updates in stream for update in updates for token in update.tokens]
        assert tokens == expected.answers[0].tokens

        with await service.submit([request]) as stream:
            await anext(stream)
            assert service.load.cache_usage > 0
        await service.drain()
        assert service.load.cache_usage == 0


@pytest.mark.long
async def test_beams_with_an_adapter_are_those_of_peft(tmp_path):
    path = shared_checkpoint("llama")
    adapter = tiny_adapter(path, tmp_path)
    expected = search(stock_adapted(path, adapter), path, num_beams=3, max_new_tokens=LENGTH)
    async with serve_checkpoint(path, {"max_loaded_adapters": 1}, lora_adapters={"tuned": str(adapter)}) as wire:
        fields = {"use_beam_search": True, "best_of": 3, "max_tokens": LENGTH}
        assert await complete(wire, model="tuned", **fields) == expected != await complete(wire, **fields)


async def test_beams_encode_an_image_once(tmp_path, monkeypatch):
    tiny_vision_checkpoint(tmp_path)
    file = encoded(picture())
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    inputs = stock_inputs(stock_processor(tmp_path), "<image>", [file])
    expected = model.generate(**inputs, num_beams=3, max_new_tokens=8)[:, inputs["input_ids"].shape[1] :].tolist()
    work = count_work(monkeypatch)
    async with serve_checkpoint(tmp_path) as wire:
        assert await complete(wire, prompt=markup(file), use_beam_search=True, best_of=3, max_tokens=8) == expected
    assert work.encodings == 1


@pytest.mark.long
@pytest.mark.parametrize("speculator", ["draft", "mtp"])
async def test_ranks_speculators_offloading_and_overlapped_steps_change_no_beam(tmp_path, speculator):
    if speculator == "draft":
        path = shared_checkpoint("gemma3_text")
        options = {"ranks": 2, "draft_model_path": str(nearby_model(path, tmp_path / "draft"))}
    else:
        path = add_prediction_head(copied_checkpoint("glm4_moe", tmp_path / "model"), like=1)
        options = {}
    expected = search(stock_model(path), path, num_beams=3, max_new_tokens=LENGTH)
    request = Request(prompt=TEXT, beams=Beams(width=3), max_new_tokens=LENGTH)
    for cached in (0, 32):
        async with server(path, tmp_path / "state", {"steps_in_flight": 2}, speculate=3, **options) as service:
            assert service.info.speculator == speculator
            (result,) = await service.generate([request])
        (answer,) = result.answers
        assert ([[token.id for token in answer.tokens]], answer.finish.cached_tokens) == (expected, cached)
