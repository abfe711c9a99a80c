"""transformers-bloom-inference, LightLLM, SageMaker and Vertex AI, over real HTTP and a fake shard."""

import json
import re
from statistics import fmean

import pytest

from tests.router.fakes import logprob_of
from tests.router.wire import SENTENCE, serve

ENDLESS = " la" * 400
CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
async def wire(tmp_path):
    async with serve(tmp_path) as wire:
        yield wire


@pytest.mark.parametrize(
    ("cap", "asked", "count", "warned"), [(None, None, 100, False), (None, 256, 256, False), (20, 256, 20, True)]
)
async def test_bloom_caps_only_if_the_operator_does_and_then_says_so(tmp_path, cap, asked, count, warned):
    async with serve(tmp_path, ENDLESS, allowed_max_new_tokens=cap) as wire:
        reply = (await wire.post("/generate/", {"text": ["Hello", " one"], "max_new_tokens": asked})).json

    assert reply["text"] == [" la" * count] * 2
    assert reply["num_generated_tokens"] == [count] * 2
    assert ("ALLOWED_MAX_NEW_TOKENS" in reply.get("warning", "")) == warned


async def test_bloom_fields_mean_what_they_do_in_transformers(wire):
    body = {"text": ["Hello there"], "temperature": 0.5, "min_length": 6, "remove_input_from_output": False}

    reply = (await wire.post("/generate/", body)).json
    assert reply["text"] == ["Hello there" + SENTENCE]
    assert re.fullmatch(r"\d+\.\d\d secs", reply["total_time_taken"])
    assert (wire.admitted.sampling.temperature, wire.admitted.limits.min_new_tokens) == (0, 4)

    await wire.post("/generate/", body | {"do_sample": True, "eos_token_id": 9, "no_repeat_ngram_size": 0})
    assert (wire.admitted.sampling.temperature, wire.admitted.sampling.top_k) == (0.5, 50)
    assert wire.admitted.limits.eos_token_ids == [9]


async def test_bloom_bans_repeats_and_forces_the_second_and_the_last_token(wire):
    body = {"no_repeat_ngram_size": 2, "forced_bos_token_id": 7, "forced_eos_token_id": 8, "max_new_tokens": 4}
    await wire.post("/generate/", body | {"text": ["Hello", "Hello there"]})
    unknown = await wire.post("/generate/", body | {"text": ["Hello"], "forced_bos_token_id": 10**6})

    constraints = [admit.constraint for admit in wire.shards.admits]
    assert [dict(each.forced_tokens) for each in constraints] == [{0: 7, 3: 8}, {3: 8}]
    assert [each.no_repeat_ngram_size for each in constraints] == [2, 2]
    assert unknown.status == 422 and "`forced_bos_token_id`" in unknown.json["message"]


async def test_bloom_scores_all_response_tokens_of_the_batch_as_one_mean(wire):
    responses = [" one two three", " world"]
    reply = await wire.post("/forward/", {"conditioning_text": ["Hello there", "Hello"], "response": responses})

    ids = wire.service.tokenizer.encode("".join(responses))
    assert reply.json["nll"] == pytest.approx(-fmean(map(logprob_of, ids)))


async def test_bloom_numbers_the_queries_of_each_route_failures_included(wire):
    tokenized = (await wire.post("/tokenize/", {"text": ["Hello there", "Hello"]})).json
    failures = [
        await wire.post("/generate/", {"text": ["Hello"], "num_beam_groups": 2}),
        await wire.post("/generate/", {"text": ["Hello"] * 1025}),
        await wire.post("/generate/", data=b"{"),
        await wire.post("/forward/", {"conditioning_text": ["Hello"], "response": []}),
    ]

    assert [len(ids) for ids in tokenized["token_ids"]] == [2, 1]
    assert tokenized["total_time_taken"].endswith(" msecs")
    assert [(each.status, each.json["query_id"]) for each in failures] == [(422, 0), (422, 1), (400, 2), (422, 0)]
    assert "`num_beam_groups` is not supported" in failures[0].json["message"]
    assert (await wire.get("/query_id/")).json == {
        "generate_query_id": 3,
        "tokenize_query_id": 1,
        "forward_query_id": 1,
    }


@pytest.mark.parametrize("path", ["/lightllm", "/lightllm/", "/lightllm/generate"])
async def test_lightllm_answers_in_its_own_shape(wire, path):
    reply = await wire.generate(path, temperature=0.5, frequency_penalty=1)

    assert reply.json == {
        "generated_text": [SENTENCE],
        "count_output_tokens": 6,
        "finish_reason": "stop",
        "prompt_tokens": 1,
    }
    assert (wire.admitted.sampling.temperature, wire.admitted.limits.max_new_tokens) == (0, 16)


async def test_lightllm_returns_all_answers_as_lists(wire):
    parameters = {"best_of": 2, "do_sample": True, "max_new_tokens": 3, "return_details": True}
    reply = (await wire.generate("/lightllm/generate", **parameters)).json

    assert reply["generated_text"] == [" the lighthouse"] * 2
    assert (reply["count_output_tokens"], reply["finish_reason"]) == ([3, 3], ["length", "length"])
    for tokens in reply["tokens"]:
        assert tokens[-1]["cumlogprob"] == pytest.approx(sum(token["logprob"] for token in tokens))


async def test_lightllm_streams_in_its_own_shape(wire):
    reply = await wire.generate("/lightllm/generate_stream")

    assert reply.data.startswith(b"data:{")
    assert "".join(event["token"]["text"] for event in reply.events) == SENTENCE
    assert [event["token"]["count_output_tokens"] for event in reply.events] == [1, 2, 3, 4, 5, 6]
    endings = [(event["finished"], event["finish_reason"], event["generated_text"]) for event in reply.events]
    assert endings == [(False, None, None)] * 5 + [(True, "stop", None)]


async def test_lightllm_checks_min_new_tokens_against_the_room_that_is_left(tmp_path):
    async with serve(tmp_path, ENDLESS, max_total_tokens=50) as wire:
        fits = await wire.generate("/lightllm/generate", max_new_tokens=-1, min_new_tokens=49)
        too_many = await wire.generate("/lightllm/generate", max_new_tokens=-1, min_new_tokens=50)
        unequal = await wire.generate("/lightllm/generate", n=2, best_of=3)

    assert fits.json["count_output_tokens"] == 49
    assert (too_many.status, unequal.status, list(too_many.json)) == (417, 417, ["message"])
    assert "49" in too_many.json["message"]


async def test_lightllm_has_its_small_routes(wire):
    assert (await wire.post("/lightllm/tokens", {"text": "Hello there"})).json == {"ntokens": 2}
    assert (await wire.get("/lightllm/get_model_name")).json == {"model_name": "fake/model"}
    assert (await wire.get("/lightllm/healthz")).json == {"message": "Ok"}
    assert (await wire.get("/lightllm/readiness")).json == {"status": "ok"}
    assert (await wire.post("/lightllm/v1/chat/completions", CHAT)).json["object"] == "chat.completion"


async def test_the_models_sampling_defaults_count_for_all_but_tgi(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.25}))
    async with serve(tmp_path) as wire:
        await wire.generate("/lightllm/generate")
        await wire.post("/generate/", {"text": ["Hello"]})
        await wire.generate("/lightllm/generate", do_sample=False)
        await wire.generate()

        assert [admit.sampling.temperature for admit in wire.shards.admits] == [0.25, 0.25, 0, 0]


async def test_invocations_answers_as_the_route_whose_body_it_got(wire):
    native = await wire.post("/invocations", {"inputs": "Hello"})
    streamed = await wire.post("/invocations", {"inputs": "Hello", "stream": True})
    chat = await wire.post("/invocations", CHAT)
    completion = await wire.post("/invocations", {"prompt": "Hello"})
    bad_chat = await wire.post("/invocations", CHAT | {"n": 99})
    neither = await wire.post("/invocations", {"input": "Hello"})

    assert native.json[0]["generated_text"] == streamed.events[-1]["generated_text"] == "Hello" + SENTENCE
    assert chat.json["choices"][0]["message"]["content"].strip() == SENTENCE.strip()
    assert completion.json["choices"][0]["text"] == SENTENCE
    assert (bad_chat.status, bad_chat.json["error"]["type"]) == (400, "invalid_request_error")
    assert neither.status == 422
    assert "`inputs` or `messages` or `prompt`" in neither.json["error"]


async def test_a_failed_generation_is_a_500_on_vertex(tmp_path):
    def reply(prompt):
        raise ValueError("the mask took too long")

    async with serve(tmp_path, reply) as wire:
        failed = await wire.post("/vertex", {"instances": [{"inputs": "Hello"}]})

    assert failed.status == 500 and "the mask took too long" in failed.json["error"]


async def test_vertex_answers_more_instances_than_there_are_permits(tmp_path):
    instances = [{"inputs": "Hello", "parameters": {"max_new_tokens": 2}}] * 5
    async with serve(tmp_path, max_concurrent_requests=2) as wire:
        reply = await wire.post("/vertex", {"instances": instances})

    assert reply.status == 200 and len(reply.json["predictions"]) == 5


async def test_vertex_answers_each_instance_in_order_under_the_platforms_names(tmp_path):
    predict, health = "/v1/endpoints/7/deployedModels/8:predict", "/v1/endpoints/7/deployedModels/8"
    instances = [{"inputs": "Hello", "parameters": {"stop": ["house"]}}, CHAT | {"max_tokens": 1}]
    async with serve(tmp_path, vertex_predict_route=predict, vertex_health_route=health) as wire:
        replies = [await wire.post(path, {"instances": instances}) for path in ("/vertex", predict)]
        empty = await wire.post("/vertex", {"instances": []})
        one_bad = await wire.post("/vertex", {"instances": [*instances, {"inputs": ""}]})

        assert (await wire.get(health)).status == 200

    for reply in replies:
        assert [text.strip() for text in reply.json["predictions"]] == ["the lighthouse", "the"]
    assert (empty.status, one_bad.status) == (422, 422)
