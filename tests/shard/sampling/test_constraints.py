"""Grammars and token lists in the engine: what they allow, how they end, and that they fail alone."""

import json

import jsonschema
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from shardline_common.vocabulary import grammar_tokenizer
from shardline_proto.v1 import generate_pb2 as pb
from tests.checkpoints import EOS, tiny_checkpoint
from tests.harness import Shards, request

PROMPT = [40, 41, 42, 43]
regex = LLMatcher.grammar_from_regex


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


@pytest.fixture(scope="module")
def shards(checkpoint):
    with Shards(checkpoint, speculate=4) as shards:
        yield shards


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.5, "typical_p": 0.5, "top_k": 3}])
@pytest.mark.parametrize("other", [{}, {"min_new_tokens": 30}, {"ignore_eos": True}, {"raw": True}])
@pytest.mark.parametrize("eos", [[EOS], [0, EOS]])
def test_a_complete_grammar_ends_with_a_certain_eos(shards, tokenizer, sampling, other, eos):
    asked = request(PROMPT, 40, eos=eos, top_n=3, grammar=regex("żó(la){5}"), **sampling, **other)
    (answer,) = shards.generate([asked])

    assert tokenizer.decode(answer.ids) == "żólalalalala"
    assert answer.drafts_accepted > 0
    assert (answer.ids[-1], answer.logprobs[-1], answer.top[-1]) == (eos[0], 0, [(eos[0], 0)])
    assert answer.finish == pb.FINISH_REASON_EOS_TOKEN


def test_a_constraint_that_allows_nothing_ends_cleanly(shards, tokenizer):
    a = tokenizer.token_to_id("a")
    clash, only_eos, no_eos = shards.generate(
        [
            request(PROMPT, eos=[EOS], grammar=regex("ab"), allowed_token_ids=[a], temperature=1.0),
            request(PROMPT, eos=[EOS], allowed_token_ids=[EOS], min_new_tokens=3),
            request(PROMPT, grammar=regex("a")),
        ]
    )
    assert (clash.ids, only_eos.ids, no_eos.ids) == ([a, EOS], [EOS], [a])
    assert {clash.finish, only_eos.finish, no_eos.finish} == {pb.FINISH_REASON_EOS_TOKEN}


def test_an_open_grammar_may_end_only_where_it_is_satisfied(shards, tokenizer):
    settings = {"eos": [EOS], "grammar": regex("(abc)+"), "logit_bias": {EOS: 50.0}}
    soon, later, never = shards.generate(
        [
            request(PROMPT, 20, **settings),
            request(PROMPT, 20, min_new_tokens=4, **settings),
            request(PROMPT, 20, ignore_eos=True, **settings),
        ]
    )
    assert [tokenizer.decode(a.ids) for a in (soon, later, never)] == ["abc", "abcabc", "abc" * 6 + "ab"]


@pytest.mark.parametrize("grammar", ["", regex("a+")])
def test_a_list_of_tokens_allows_eos_only_if_it_names_it(shards, tokenizer, grammar):
    a = tokenizer.token_to_id("a")
    settings = {"eos": [EOS], "grammar": grammar, "logit_bias": {EOS: 50.0}, "min_new_tokens": 1}
    named, left_out = shards.generate(
        [request(PROMPT, 4, allowed_token_ids=ids, **settings) for ids in ([a, EOS], [a])]
    )
    assert (named.ids, left_out.ids) == ([a, EOS], [a] * 4)


def test_the_limit_is_the_reason_when_a_grammar_ends_at_it(shards, tokenizer):
    a = tokenizer.token_to_id("a")
    answers = shards.generate([request(PROMPT, limit, eos=[EOS], grammar=regex("aa")) for limit in (2, 3, 4)])
    assert [answer.ids for answer in answers] == [[a, a], [a, a, EOS], [a, a, EOS]]
    assert [answer.finish for answer in answers] == [pb.FINISH_REASON_LENGTH] * 2 + [pb.FINISH_REASON_EOS_TOKEN]


def test_a_rejected_draft_that_would_end_the_grammar_changes_nothing(checkpoint, shards, tokenizer):
    x, y, a, b = map(tokenizer.token_to_id, "xyab")
    own_eos = grammar_tokenizer(str(checkpoint / "tokenizer.json"), shards.info.vocab_size).eos_token
    # The prompt suggests a and then the end, where the bias chooses b.
    prompt = [b, x, y, a, own_eos, x, x, b]
    grammar = 'start: "x" "y" ("a" | "b" "c" "d")'
    for chunk in (None, 3, 4):
        (answer,) = shards.generate([request(prompt, eos=[EOS], grammar=grammar, logit_bias={b: 50.0})], chunk)
        assert (tokenizer.decode(answer.ids), answer.finish) == ("xybcd", pb.FINISH_REASON_EOS_TOKEN)


def test_drafts_that_break_a_schema_change_nothing(checkpoint, shards, tokenizer):
    properties = {"n": {"enum": [1, 2, 3]}, "tag": {"enum": ["a", "b"]}}
    schema = {"type": "object", "properties": properties, "required": ["n", "tag"], "additionalProperties": False}
    options = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
    grammar = LLMatcher.grammar_from_json_schema(schema, options)
    prompt = tokenizer.encode('{"n": 12, "tag": "x"}' * 5).ids
    requests = [
        request(prompt, 30, eos=[EOS], grammar=grammar * (seed < 8), temperature=seed % 2, seed=seed)
        for seed in range(12)
    ]

    answers = shards.generate(requests)

    with Shards(checkpoint) as plain:
        assert [a.content for a in answers] == [a.content for a in plain.generate(requests)]
    for answer in answers[:8]:
        assert answer.drafts_accepted > 0
        jsonschema.validate(json.loads(tokenizer.decode(answer.ids)), schema)


def test_a_grammar_that_does_not_compile_fails_alone(shards):
    failed, other = shards.generate([request(PROMPT, grammar=regex("(ab")), request(PROMPT)])
    assert (failed.finish, failed.ids) == (pb.FINISH_REASON_ERROR, [])
    assert "grammar" in failed.error
    assert other.content == shards.generate([request(PROMPT)])[0].content


@pytest.mark.parametrize(("prefix", "rest"), [("ab", "cd"), ("", "abcd"), ("ax", "abcd")])
def test_a_grammar_goes_on_from_its_prefix_if_it_allows_all_of_it(shards, tokenizer, prefix, rest):
    (answer,) = shards.generate([request(PROMPT, eos=[EOS], grammar=regex("abcd"), grammar_prefix=prefix)])
    assert tokenizer.decode(answer.ids) == rest


def test_a_vocabulary_may_fill_the_last_word_of_a_mask(tmp_path, tokenizer):
    with Shards(tiny_checkpoint("llama", tmp_path, vocab_size=288)) as shards:
        (answer,) = shards.generate([request(PROMPT, eos=[EOS], grammar=regex("ab[cd]"))])
    assert tokenizer.decode(answer.ids) in ("abc", "abd")
