"""What vLLM's clients add to OpenAI's bodies, and the logprobs of completions."""

import json

import pytest
import pytest_asyncio

from tests.router.fakes import EOS, logprob_of
from tests.router.wire import SENTENCE, serve

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "Hello world"}}
SCHEMA = {"type": "object", "properties": {"lamp": {"type": "boolean"}}}
both_routes = pytest.mark.parametrize("path", BODIES)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def wire(tmp_path_factory):
    async with serve(tmp_path_factory.mktemp("model")) as wire:
        yield wire


async def post(wire, path, **fields):
    reply = await wire.post(path, BODIES[path] | fields)
    assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, reply.data
    if not fields.get("stream"):
        return reply.json
    return [json.loads(event.removeprefix(b"data: ")) for event in reply.data.split(b"\n\n")[:-2]]


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


async def test_every_way_to_ask_for_a_constraint_gives_the_grammar_of_response_format(wire):
    gbnf, lark = 'root ::= "lamp"', 'start: "lamp"'
    forms = [
        ("json", SCHEMA, [{"guided_json": SCHEMA}, {"structured_outputs": {"json": json.dumps(SCHEMA)}}]),
        ("json", SCHEMA, [{"guided_json": SCHEMA, "response_format": {"type": "json_object"}}]),
        ("json", None, [{"structured_outputs": {"json_object": True}}, {"guided_grammar": "json"}]),
        ("regex", "la+", [{"guided_regex": "la+"}, {"structured_outputs": {"regex": "la+"}, "guided_regex": "la+"}]),
        ("choice", ["a", "b"], [{"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}]),
        ("lark", lark, [{"guided_grammar": lark}, {"structured_outputs": {"grammar": lark}}]),
    ]
    for path in BODIES:
        for kind, value, spellings in forms:
            await post(wire, path, response_format={"type": kind, "value": value})
            expected = wire.admitted.constraint.grammar
            for fields in spellings:
                await post(wire, path, **fields)
                assert wire.admitted.constraint.grammar == expected != "", fields
        await post(wire, path, structured_outputs={"grammar": gbnf})
        assert "lamp" in wire.admitted.constraint.grammar and "::=" not in wire.admitted.constraint.grammar


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_regex": "a", "guided_choice": ["b"]}, "not `guided_regex` and `guided_choice`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structural_tag` is not supported"),
        ({"stop_token_ids": [10**6]}, "`stop_token_ids` token ids must be"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"prompt_logprobs": 101}, "--max-top-n-tokens"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(wire, fields, message):
    reply = await wire.post(CHAT, BODIES[CHAT] | fields)

    assert reply.status == 400 and message in reply.json["error"]["message"]


@both_routes
async def test_a_stop_token_ends_the_answer_unshown_even_when_eos_is_ignored(wire, path):
    (keeper,) = wire.service.tokenizer.encode(" keeper")
    for ignore_eos, ends in ((False, [EOS, keeper]), (True, [keeper])):
        (choice,) = (await post(wire, path, stop_token_ids=[keeper], ignore_eos=ignore_eos))["choices"]

        assert (text_of(choice), choice["finish_reason"]) == (" the lighthouse", "stop")
        assert wire.admitted.limits.eos_token_ids == ends


@both_routes
async def test_token_ids_are_those_of_the_shard_also_when_text_is_held_back(wire, path):
    fields = {"return_token_ids": True, "stop": [" lighthouse door"], "n": 2}
    whole, chunks = await post(wire, path, **fields), await post(wire, path, stream=True, **fields)

    said = [*wire.service.tokenizer.encode(" the lighthouse keeper sleeps"), EOS]
    for index, choice in enumerate(whole["choices"]):
        own = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        holders = [whole, *own] if path == CHAT else [choice, *(chunk["choices"][0] for chunk in own)]
        assert choice["token_ids"] == [id for chunk in own for id in chunk["choices"][0].get("token_ids", ())] == said
        prompts = [holder.get("prompt_token_ids") for holder in holders]
        assert prompts[:2] == [wire.admitted.token_ids] * 2 and not any(prompts[2:])


@both_routes
async def test_prompt_logprobs_go_by_id_with_ranks(wire, path):
    reply = await post(wire, path, prompt_logprobs=2)

    first, *scored = (reply if path == CHAT else reply["choices"][0])["prompt_logprobs"]
    assert first is None
    for token_id, entry in zip(wire.admitted.token_ids[1:], scored, strict=True):
        text = wire.service.tokenizer.token_text(token_id)
        assert entry.pop(str(token_id)) == {"logprob": logprob_of(token_id), "rank": 1, "decoded_token": text}
        assert [other["rank"] for other in entry.values()] == [2]


@both_routes
async def test_min_p_reaches_the_shard(wire, path):
    await post(wire, path, min_p=0.25)
    assert wire.admitted.sampling.min_p == 0.25
    refused = await wire.post(path, BODIES[path] | {"min_p": 1.5})
    assert (refused.status, refused.json["error"]["param"]) == (400, "min_p")


@pytest.mark.parametrize(
    ("path", "fields", "raw"),
    [
        (CHAT, {"n": 2}, False),
        (CHAT, {"top_logprobs": 1}, True),
        (COMPLETIONS, {}, False),
        (COMPLETIONS, {"logprobs": 0}, True),
        (COMPLETIONS, {"best_of": 2}, True),
    ],
)
async def test_the_shard_keeps_raw_logits_only_where_they_are_shown_or_ranked_by(wire, path, fields, raw):
    await post(wire, path, **fields)
    assert wire.admitted.scoring.raw == raw


async def test_tokenize_gives_the_ids_that_a_conversation_is_run_with(wire):
    body = BODIES[CHAT] | {"model": "any", "tools": [{"type": "function", "function": {"name": "lamp"}}]}
    await post(wire, CHAT, **body)

    reply = (await wire.post("/tokenize", body | {"return_token_strs": True})).json

    assert (reply["tokens"], reply["count"]) == (wire.admitted.token_ids, len(wire.admitted.token_ids))
    assert "".join(reply["token_strs"]) == (await wire.post("/chat_tokenize", body)).json["templated_text"]
    assert reply["max_model_len"] == 2048


async def test_the_routes_answer_without_their_v1_and_minus_one_is_no_limit(wire):
    for path, body in BODIES.items():
        (choice,) = (await wire.post(path.removeprefix("/v1"), body | {"max_tokens": -1})).json["choices"]
        assert text_of(choice) == " the lighthouse keeper sleeps"
    assert (await wire.get("/models")).json == (await wire.get("/v1/models")).json


async def test_alternatives_that_are_part_of_a_character_go_by_their_bytes(tmp_path):
    async with serve(tmp_path, "😀") as wire:
        (choice,) = (await post(wire, COMPLETIONS, prompt="😀🙂😉", echo=True, logprobs=5))["choices"]

    tokens, tops = choice["logprobs"]["tokens"], choice["logprobs"]["top_logprobs"]
    assert "".join(tokens) == choice["text"] + "<|im_end|>" == "😀🙂😉😀<|im_end|>"
    assert [len(top) for top in tops[1:]] == [5] * 16
    assert [top[token] for token, top in zip(tokens[1:], tops[1:], strict=True)] == choice["logprobs"][
        "token_logprobs"
    ][1:]
    # The fake shard's alternatives are the next ids, and F0 is the first byte of each of these characters.
    assert list(tops[4])[1:] == [rf"bytes:\x{byte:x}" for byte in range(0xF1, 0xF5)]


@pytest.mark.parametrize(
    ("fields", "text", "offsets"),
    [
        ({}, "Hello there world", [0, 5, 5, 11, 17]),
        ({"skip_special_tokens": False}, "Hello<|im_start|> there world", [0, 5, 17, 23, 29]),
        ({"stop": "ere wo"}, "Hello th", [0, 5, 5, 8]),
        ({"stop": "lo<|im_start|> there!"}, "Hello there world", [0, 5, 5, 11, 17]),
    ],
)
async def test_offsets_lie_within_the_text_streamed_or_not(tmp_path, fields, text, offsets):
    async with serve(tmp_path, "Hello<|im_start|> there world") as wire:
        (choice,) = (await post(wire, COMPLETIONS, logprobs=0, **fields))["choices"]
        chunks = await post(wire, COMPLETIONS, logprobs=0, stream=True, **fields)

    assert (choice["text"], choice["logprobs"]["text_offset"]) == (text, offsets)
    assert [offset for chunk in chunks for offset in chunk["choices"][0]["logprobs"]["text_offset"]] == offsets


@both_routes
async def test_truncate_prompt_tokens_keeps_the_end_of_the_prompt(tmp_path, path):
    async with serve(tmp_path, max_total_tokens=40) as wire:
        await post(wire, path)
        whole = list(wire.admitted.token_ids)
        for fields in ({"truncate_prompt_tokens": 2}, {"truncate_prompt_tokens": -1, "max_tokens": 38}):
            reply = await post(wire, path, **fields)
            assert (wire.admitted.token_ids, reply["usage"]["prompt_tokens"]) == (whole[-2:], 2)
        refused = await wire.post(path, BODIES[path] | {"truncate_prompt_tokens": 41})
    assert (refused.status, refused.json["error"]["param"]) == (400, "truncate_prompt_tokens")


@both_routes
async def test_the_stop_string_or_token_can_be_kept(wire, path):
    kept = {"include_stop_str_in_output": True}
    (choice,) = (await post(wire, path, stop="se kee", **kept))["choices"]
    assert (text_of(choice), choice["finish_reason"]) == (" the lighthouse kee", "stop")

    chunks = [chunk["choices"][0] for chunk in await post(wire, path, stop="se kee", stream=True, **kept)]
    pieces = [chunk["delta"].get("content") or "" if path == CHAT else chunk["text"] for chunk in chunks]
    assert "".join(pieces) == " the lighthouse kee"

    tokenizer = wire.service.tokenizer
    first, second, *_ = tokenizer.encode(SENTENCE, add_special_tokens=False)
    (choice,) = (await post(wire, path, stop_token_ids=[second], **kept))["choices"]
    assert text_of(choice) == tokenizer.decode([first, second])
    assert text_of((await post(wire, path, **kept))["choices"][0]) == SENTENCE


@both_routes
async def test_a_bad_word_is_banned_with_and_without_a_space_before_it(wire, path):
    await post(wire, path, bad_words=["keeper", " keeper"])
    words = wire.admitted.constraint.bad_words
    assert sorted(wire.service.tokenizer.decode(word.ids) for word in words) == [" keeper", "keeper"]


@pytest.mark.parametrize(
    "fields",
    [
        {"logprob_token_ids": [5]},
        {"truncation_side": "right", "truncate_prompt_tokens": 1},
        {"bad_words": [""]},
    ],
)
async def test_a_field_that_cannot_be_obeyed_is_refused(wire, fields):
    reply = await wire.post(COMPLETIONS, BODIES[COMPLETIONS] | fields)
    assert (reply.status, reply.json["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"n": 65}, "--max-best-of"),
        ({"best_of": 65}, "--max-best-of"),
        ({"stop": list("abcdefghijklmnopq")}, "--max-stop-sequences"),
        ({"logprobs": 101}, "--max-top-n-tokens"),
        ({"prompt": [5] * 101}, "--max-input-tokens"),
        ({"truncate_prompt_tokens": 101}, "--max-input-tokens"),
        ({"max_tokens": 200}, "--max-total-tokens"),
    ],
)
async def test_a_limit_names_its_flag(tmp_path, fields, flag):
    async with serve(tmp_path, max_input_tokens=100, max_total_tokens=200) as wire:
        reply = await wire.post(COMPLETIONS, BODIES[COMPLETIONS] | fields)
    assert reply.status == 400 and flag in reply.json["error"]["message"]


async def test_a_batch_of_lm_eval_is_answered_under_the_default_flags(wire):
    body = {"prompt": [[5, 6, 7 + index] for index in range(64)], "echo": True, "logprobs": 1, "max_tokens": 1}
    assert len((await post(wire, COMPLETIONS, **body))["choices"]) == 64
