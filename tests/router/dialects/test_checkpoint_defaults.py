"""What each route takes from the checkpoint's generation config, and how a request overrides it."""

import json
from dataclasses import replace

import pytest

from shardline.parameters import base_request
from tests.router.wire import serve

MESSAGES = [{"role": "user", "content": "Hello"}]
V1 = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9},
}
OTHERS = {
    "/generate": {"inputs": "Hello"},
    "/generate/": {"text": ["Hello"]},
    "/lightllm/generate": {"inputs": "Hello"},
}
RECOMMENDED = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}


def serving(directory, config, **options):
    (directory / "generation_config.json").write_text(json.dumps(config))
    return serve(directory, **options)


async def admitted(wire, path, **fields):
    reply = await wire.post(path, (V1 | OTHERS)[path] | fields)
    assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, reply.data
    return wire.admitted


def chosen(admit):
    return {name: getattr(admit.sampling, name) for name in RECOMMENDED}


async def test_v1_fills_absent_sampling_fields_and_generate_does_not(tmp_path):
    async with serving(tmp_path, RECOMMENDED | {"max_new_tokens": 9}) as wire:
        for path in V1:
            admit = await admitted(wire, path, top_p=None)
            assert (chosen(admit), admit.limits.max_new_tokens) == (RECOMMENDED, 9)
            admit = await admitted(wire, path, temperature=1, top_k=0, repetition_penalty=1)
            assert chosen(admit) == RECOMMENDED | {"temperature": 1, "top_k": 0, "repetition_penalty": 0}
            assert (await admitted(wire, path, top_p=0)).sampling.temperature == 0
        assert (await admitted(wire, "/v1/completions", max_tokens=-1)).limits.max_new_tokens > 2000
        assert (await admitted(wire, "/v1/completions", min_tokens=12)).limits.max_new_tokens > 2000

        native = await admitted(wire, "/generate")
        assert chosen(native) == dict.fromkeys(RECOMMENDED, 0) | {"temperature": 1}
        assert native.limits.max_new_tokens > 2000


async def test_a_greedy_checkpoint_is_sampled_only_on_request(tmp_path):
    async with serving(tmp_path, {"do_sample": False, "temperature": 0.5}) as wire:
        admits = [await admitted(wire, "/v1/completions", **each) for each in ({}, {"top_p": 0.5}, {"temperature": 2})]
    assert [admit.sampling.temperature for admit in admits] == [0, 0.5, 2]


@pytest.mark.parametrize(
    ("config", "parameters", "expected"),
    [
        (RECOMMENDED, {"seed": 1}, (0.5, 20)),
        (RECOMMENDED, {"temperature": 2}, (2, 0)),
        (RECOMMENDED, {"do_sample": False}, (0, 0)),
        ({"do_sample": True}, {}, (1, 0)),
        ({}, {}, (0, 0)),
    ],
)
async def test_python_takes_the_checkpoints_sampling_whole_or_not_at_all(tmp_path, config, parameters, expected):
    async with serving(tmp_path, config) as wire:
        await wire.service.generate([replace(base_request(parameters, wire.service.settings), prompt="Hello")])
        assert (wire.admitted.sampling.temperature, wire.admitted.sampling.top_k) == expected


async def test_tokens_are_suppressed_on_every_route(tmp_path):
    async with serving(tmp_path, {"suppress_tokens": [7, 10**6, -1], "bad_words_ids": [[8, 9]]}) as wire:
        for path in V1 | OTHERS:
            constraint = (await admitted(wire, path)).constraint
            assert (constraint.suppressed_token_ids, constraint.bad_words[0].ids) == ([7], [8, 9])
        refused = await wire.generate(allowed_token_ids=[7])
    assert refused.status == 422 and "the checkpoint suppresses" in refused.json["error"]


async def test_constraints_yield_to_the_request_and_to_a_grammar(tmp_path):
    config = {"min_new_tokens": 6, "no_repeat_ngram_size": 3, "forced_eos_token_id": 7, "suppress_tokens": [8]}
    cases = [
        ({}, (6, 3, {19: 7})),
        ({"max_tokens": 4}, (4, 3, {3: 7})),
        ({"min_tokens": 0, "no_repeat_ngram_size": 0, "ignore_eos": True}, (0, 0, {})),
        ({"guided_regex": "a+"}, (0, 0, {})),
    ]
    async with serving(tmp_path, config) as wire:
        for fields, expected in cases:
            admit = await admitted(wire, "/v1/completions", **{"max_tokens": 20} | fields)
            constraint = admit.constraint
            found = admit.limits.min_new_tokens, constraint.no_repeat_ngram_size, dict(constraint.forced_tokens)
            assert (found, constraint.suppressed_token_ids) == (expected, [8])


async def test_the_forced_end_moves_with_a_limit_that_the_reply_lowers(tmp_path):
    async with serving(tmp_path, {"forced_eos_token_id": 7}, max_reply_tokens=1500) as wire:
        assert dict((await admitted(wire, "/v1/completions")).constraint.forced_tokens) == {1499: 7}


async def test_stop_strings_join_those_of_the_request(tmp_path):
    async with serving(tmp_path, {"stop_strings": " keeper"}) as wire:
        reply = await wire.post("/v1/completions", {"prompt": "Hello", "stop": "sleeps"})
    assert reply.json["choices"][0]["text"] == " the lighthouse"


async def test_the_flag_sets_the_config_aside(tmp_path):
    config = RECOMMENDED | {"do_sample": True, "suppress_tokens": [7], "guidance_scale": 2}
    async with serving(tmp_path, config, ignore_generation_config=True) as wire:
        for path in V1 | OTHERS:
            admit = await admitted(wire, path)
            assert (admit.sampling.top_k, admit.constraint.ByteSize()) == (0, 0)
