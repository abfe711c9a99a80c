"""What is refused and in which words, and what the shard is told about the rest."""

import asyncio
import json
import math
import re

import llguidance
import pytest

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_common.vocabulary import grammar_tokenizer
from shardline_router.core.errors import InvalidRequest, PromptTooLong
from shardline_router.core.limits import Limits, derive_limits
from shardline_router.core.request import ANY_JSON_OBJECT, Choices, JsonSchema, Lark, Regex, Request
from shardline_router.core.sampling import Sampling
from shardline_router.grammar import checker as grammar
from shardline_router.grammar.lark import lark_expression
from tests.router.fakes import fake_info, fake_service, shards_of

REFUSALS = [
    ({"best_of": 65}, "`best_of` must be > 0 and <= 64. Given: 65"),
    ({"n": 0}, "`n` must be > 0 and <= 64. Given: 0"),
    ({"n": 10**9}, "`n` must be > 0 and <= 64"),
    ({"n": 3, "best_of": 2}, "`best_of` must be >= `n`"),
    ({"sampling": Sampling(temperature=-1)}, "`temperature` must be strictly positive"),
    ({"sampling": Sampling(temperature=math.nan)}, "`temperature` must be strictly positive"),
    ({"sampling": Sampling(repetition_penalty=0)}, "`repetition_penalty` must be strictly positive"),
    ({"sampling": Sampling(frequency_penalty=2.5)}, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
    ({"sampling": Sampling(presence_penalty=-3)}, "`presence_penalty` must be >= -2.0 and <= 2.0"),
    ({"sampling": Sampling(top_p=1.5)}, "`top_p` must be > 0.0 and < 1.0"),
    ({"sampling": Sampling(typical_p=0)}, "`typical_p` must be > 0.0 and < 1.0"),
    ({"sampling": Sampling(top_k=0)}, "`top_k` must be strictly positive"),
    ({"sampling": Sampling(logit_bias={9999: 1})}, "`logit_bias` token ids must be >= 0 and <"),
    ({"sampling": Sampling(logit_bias={5: 101})}, "`logit_bias` values must be >= -100 and <= 100. Given: 101"),
    ({"max_new_tokens": -2}, "`max_new_tokens` must be strictly positive"),
    ({"stop": ["x"] * 17}, "`stop` supports up to 16 stop sequences. Given: 17"),
    ({"top_n_tokens": 101}, "`top_n_tokens` must be >= 0 and <= 100. Given: 101"),
    ({"prompt": ""}, "`prompt` cannot be empty"),
    ({"prompt": []}, "`prompt` cannot be empty"),
    ({"prompt": [5, -1]}, "Given: -1"),
    ({"prompt": "a\udc00"}, "unpaired surrogate"),
    ({"allowed_token_ids": [2**70]}, "`allowed_token_ids` token ids must be"),
    ({"truncate": 1001}, "`truncate` must be strictly positive and less than 1000. Given: 1001"),
    ({"prompt": [5] * 1001}, "`prompt` must have less than 1000 tokens. Given: 1001"),
    ({"prompt": [5] * 999, "max_new_tokens": 502}, "must be <= 1500. Given: 999 `prompt` tokens and 502 `max_new"),
    ({"min_new_tokens": 1499}, "`min_new_tokens` must be <= `max_new_tokens`, which is 1498. Given: 1499"),
    ({"adapter_id": "aa"}, "aa"),
    ({"grammar": Regex("(ab")}, "unclosed group"),
    ({"grammar": JsonSchema({"type": "colour"})}, "grammar is not valid: .*colour"),
    ({"grammar": JsonSchema({"$ref": "#/nowhere"})}, "nowhere"),
    ({"grammar": JsonSchema("{oops")}, "the schema is not JSON"),
    ({"grammar": JsonSchema("[]")}, "must be an object"),
    ({"grammar": JsonSchema(False)}, "allows nothing"),
    ({"grammar": Choices([])}, "choices is empty"),
    ({"grammar": Lark("start: missing")}, "missing"),
    ({"grammar": Lark('start: "\ud800"')}, "grammar is not valid"),
    ({"grammar": Regex("a" * 300_000)}, "the limit is 262144"),
    ({"grammar": Lark("start: " + "(" * 50_000 + '"a"' + ")" * 50_000)}, "grammar is not valid"),
]


async def test_bad_requests_are_refused_by_name_and_nothing_of_their_call_is_queued(tmp_path):
    async with fake_service(tmp_path, max_input_tokens=1000, max_total_tokens=1500) as service:
        for fields, message in REFUSALS:
            with pytest.raises(InvalidRequest, match=message):
                await service.submit([Request(prompt="Hi"), Request(**{"prompt": "Hi"} | fields)])
        assert not shards_of(service).admits
        assert await service.generate([Request(prompt="Hi", grammar=Regex("a"))])


async def test_max_new_tokens_is_clamped_only_where_tgi_would_accept_it(tmp_path):
    async with fake_service(tmp_path) as service:
        requests = [Request(prompt=[5] * 1024, max_new_tokens=limit) for limit in (None, 1024, 10**12)]
        prompts = [result.prompt for result in await service.generate(requests)]
        with pytest.raises(PromptTooLong):
            await service.submit([Request(prompt=[5] * 1025, max_new_tokens=10**12)])
    assert [(p.max_new_tokens, p.clamped) for p in prompts] == [(1024, False), (1024, False), (1024, True)]


async def test_a_huge_prompt_is_refused_from_its_beginning_unless_it_is_to_be_truncated(tmp_path, monkeypatch):
    async with fake_service(tmp_path) as service:
        encode, lengths = service.tokenizer.encode, []
        monkeypatch.setattr(
            service.tokenizer, "encode", lambda t, *a, **k: lengths.append(len(t)) or encode(t, *a, **k)
        )
        with pytest.raises(PromptTooLong, match=r"must have less than 2047 tokens\. Given: more than"):
            await service.submit([Request(prompt="pebble " * 220_000)])
        assert sum(lengths) < 50_000
        (result,) = await service.generate([Request(prompt=" one" * 20_000 + " two", truncate=2)])
        assert result.prompt.token_ids == encode(" one two")


async def test_extreme_values_keep_their_meaning_in_32_bits(tmp_path):
    sampling = Sampling(temperature=1e-300, top_p=1e-300, top_k=2**40, repetition_penalty=1e300, watermark=True)
    async with fake_service(tmp_path) as service:
        await service.generate([Request(prompt="Hi", sampling=sampling)])
        sent = shards_of(service).admits[0].sampling
    assert 0 < sent.temperature < 1e-20 and 0 < sent.top_p < 1e-20 and 1e20 < sent.repetition_penalty < math.inf
    assert (sent.top_k, sent.typical_p, sent.watermark.gamma, sent.watermark.delta) == (0, 0, 0.5, 2)


TREE = {
    "$defs": {"n": {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"$ref": "#/$defs/n"}}}},
    "$ref": "#/$defs/n",
}
EMBEDDED = [lark_expression(inner) for inner in (Regex("[0-9]/"), Lark('start: x+\nx: "b"'), JsonSchema(TREE))]
LANGUAGES = [
    (Regex(r"a/b\d+\n"), ["a/b12\n"], ["a/b\n"]),
    (Regex(""), [""], ["a"]),
    (Choices(["yes", 'n"o\\', "🐢", ""]), ["yes", 'n"o\\', "🐢", ""], ["no", "yesyes"]),
    (ANY_JSON_OBJECT, ['{"a": [1, {}]}', '{\n  "a": 1\n}'], ["[]", "{" + "\n" * 30 + "}"]),
    (JsonSchema(True), ["3", "[]"], ["x"]),
    (JsonSchema(TREE), ['{"z":1,"a":{"a":{"z":2}}}'], ['{"a":{},"z":1}', '{"a":{"z":"x"}}']),
    (JsonSchema('{"enum": ["żółw"]}'), ['"żółw"'], ['"x"']),
    (Lark('start: "(" start ")" | "x"'), ["((x))"], ["((x)"]),
    (Lark("start: a b c\na: {}\nb: {}\nc: {}".format(*EMBEDDED)), ['1/bb{"a":{}}'], ["1/{}"]),
]


async def test_the_grammar_sent_to_the_shard_has_the_language_that_was_asked_for(tmp_path):
    async with fake_service(tmp_path) as service:
        vocabulary = grammar_tokenizer(service.settings.tokenizer_path, service.tokenizer.size)
        for constraint, inside, outside in LANGUAGES:
            await service.generate([Request(prompt="Hi", grammar=constraint)])
            for text in inside + outside:
                matcher = llguidance.LLMatcher(
                    vocabulary, shards_of(service).admits[-1].constraint.grammar, log_level=0
                )
                accepted = matcher.consume_tokens(service.tokenizer.encode(text)) and matcher.is_accepting()
                assert accepted == (text in inside), (constraint, text)


async def test_keywords_that_cannot_be_enforced_are_named(tmp_path):
    properties = {
        "tags": {"type": "array", "uniqueItems": True},
        "file": {"type": "string", "format": "path"},
        "size": {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    }
    schema = JsonSchema({"type": "object", "properties": properties})
    wrapped = Lark(f'start: "x" call\ncall: %json {json.dumps(schema.schema | {"x-guidance": {"lenient": True}})}')
    async with fake_service(tmp_path) as service:
        results = await service.generate([Request(prompt="Hi", grammar=each) for each in (schema, wrapped)])
    assert [result.prompt.unenforced for result in results] == [["format", "oneOf", "uniqueItems"]] * 2


async def test_a_slow_grammar_is_stopped_while_streams_and_other_grammars_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.05)
    slow = Request(prompt="Hi", grammar=Regex("|".join(rf"\w{{{index}}}x{index}" for index in range(10_000))))
    async with fake_service(tmp_path) as service:
        refusal = asyncio.create_task(service.submit([slow]))
        await service.generate([Request(prompt="Hi")])
        assert not refusal.done()
        with pytest.raises(InvalidRequest, match=re.escape("takes more than 0.05 s")):
            await refusal
        assert await service.generate([Request(prompt="Hi", grammar=Regex("a"))])


async def test_grammars_can_be_turned_off(tmp_path):
    async with fake_service(tmp_path, disable_grammar_support=True) as service:
        with pytest.raises(InvalidRequest, match="grammar is not supported"):
            await service.submit([Request(prompt="Hi", grammar=Regex("a"))])


def limits_for(info, **settings):
    return derive_limits(RouterSettings(model_path="", tokenizer_path="", **settings), fake_info(**info))


def test_limits_default_to_the_least_of_the_cache_and_the_model():
    assert limits_for({}) == Limits(2047, 2048)
    assert limits_for({"num_blocks": 10}) == Limits(159, 160)


@pytest.mark.parametrize(
    ("info", "settings", "message"),
    [
        ({"num_blocks": 10}, {"max_total_tokens": 200}, "holds 160 tokens"),
        ({}, {"max_total_tokens": 3000}, "only 2048 positions"),
        ({}, {"max_input_tokens": 2048}, "must be less than the 2048"),
    ],
)
def test_limits_that_cannot_be_kept_stop_the_launch(info, settings, message):
    with pytest.raises(LaunchError, match=message):
        limits_for(info, **settings)
