"""Each vision family behind the real router, against transformers in float32."""

import asyncio
import functools
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from shardline_common.settings import RouterSettings
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Request
from shardline_router.dialects.markup import split_markup
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from tests.harness import Shards
from tests.router.fakes import FakeShards
from tests.vision import encoded, markup, picture
from tests.vision_families import stock_inputs, stock_logprobs, tiny_family

FILES = [encoded(picture(0, (61, 37))), encoded(picture(1, (19, 90)), "JPEG"), encoded(picture(2, (33, 33)))]
TEXT = "Is this picture, {}, which I took on a Tuesday morning, like these two?\n{}{}"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda family: tiny_family(family, tmp_path_factory.mktemp(family)))


@asynccontextmanager
async def serving(path, ranks=1, rows=75, **settings):
    with Shards(path, ranks, max_batch_prefill_tokens=rows, max_total_tokens=512, **settings) as shards:
        own = RouterSettings(model_path=str(path), tokenizer_path=str(path / "tokenizer.json"), model_id="tiny")
        engine = SimpleNamespace(info=shards.info, step=shards.step, admits=[])
        async with Service(own, Tokenizer(own), FakeShards(engine)) as service:
            yield service


async def ask(service, text, files, **fields):
    prompt = split_markup(text.format(*map(markup, files)))
    (result,) = await service.generate([Request(prompt=prompt, max_new_tokens=5, ignore_eos=True, **fields)])
    return result


def content(result):
    return [(token.id, token.logprob) for token in result.answers[0].tokens]


def assert_like_stock(family, path, text, files, result):
    (answer,) = result.answers
    inputs, ids = stock_inputs(family, path, text, files), [token.id for token in answer.tokens]
    assert list(result.prompt.token_ids) == inputs["input_ids"][0].tolist()
    rows = stock_logprobs(path, inputs, ids)
    assert ids == rows[-len(ids) :].argmax(dim=1).tolist()
    tokens = [*answer.prefill[1:], *answer.tokens]
    expected = [float(row[token.id]) for token, row in zip(tokens, rows[-len(tokens) :], strict=True)]
    assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "gemma3", "mistral3"])
async def test_answers_about_pictures_are_those_of_transformers_however_they_are_computed(checkpoint, family, ranks):
    path = checkpoint(family)
    longer, others = TEXT + " Tell me all that you see.", [FILES[0], FILES[2], FILES[1]]
    async with serving(path, ranks) as service:
        scored, _ = await asyncio.gather(ask(service, TEXT, FILES, prompt_logprobs=True), ask(service, "Text", []))
        repeated, forked = await asyncio.gather(ask(service, TEXT, FILES), ask(service, TEXT, others))
        first, continued = await ask(service, longer, FILES), await ask(service, longer, FILES)

    assert_like_stock(family, path, TEXT, FILES, scored)
    assert_like_stock(family, path, TEXT, others, forked)
    assert_like_stock(family, path, longer, FILES, continued)
    assert content(repeated) == content(scored)
    assert content(continued) == content(first)
    assert repeated.answers[0].finish.cached_tokens > 0
    assert continued.answers[0].finish.cached_tokens >= len(scored.prompt.token_ids)


async def test_an_image_that_attends_both_ways_must_fit_in_a_step(checkpoint):
    async with serving(checkpoint("gemma3"), rows=12) as service:
        with pytest.raises(InvalidRequest, match=r"16 tokens of an image in one step.*--max-batch-prefill-tokens"):
            await ask(service, "{}", FILES[:1])
