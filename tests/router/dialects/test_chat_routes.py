"""What holds on chat completions, Responses and Messages alike."""

import json
import random

import pytest

from tests.router.chat.chat_families import FAMILIES
from tests.router.dialects.agent_turns import (
    ARGUMENTS,
    CALLS,
    CHAT,
    EVERYTHING,
    MESSAGES,
    RESPONSES,
    Agent,
    prompt_of,
    reasoner,
)
from tests.router.wire import serve

ROUTES = [CHAT, RESPONSES, MESSAGES]
THINK = {CHAT: {}, RESPONSES: {}, MESSAGES: {"thinking": {"type": "adaptive"}}}
CALL = json.dumps({"name": "lamp", "arguments": ARGUMENTS[0]})


async def test_a_conversation_is_the_same_prompt_on_every_route(tmp_path):
    prompts = []
    async with reasoner(tmp_path) as wire:
        for path in ROUTES:
            agent = Agent(path, "Be brief.", "Light?", **THINK[path])
            for _ in range(2):
                reply = await wire.post(path, agent.body)
                assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, reply.data
                tokens, _ = agent.hear(reply.json, "It is lit.")
            prompts.append(prompt_of(wire))
            assert tokens == len(wire.admitted.token_ids)

    assert prompts == [prompts[0]] * 3
    assert [prompts[0].count(text) for text in ("Be brief.", "One moment.", "küche", "It is lit.")] == [1, 1, 1, 2]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("plain", f"<tool_call>[{CALL}]</tool_call>"),
        pytest.param("qwen", CALLS, marks=pytest.mark.long),
        pytest.param("reasoning", EVERYTHING, marks=pytest.mark.long),
        pytest.param("mistral", f"[TOOL_CALLS][{CALL}]", marks=pytest.mark.long),
    ],
    ids=["generic", "qwen", "reasoning", "mistral"],
)
async def test_an_agents_tenth_turn_takes_95_percent_of_its_prompt_from_the_cache(tmp_path, path, family, reply):
    draw = random.Random(0)

    def digits(count):
        return "".join(draw.choices("0123456789", k=count))

    async with serve(FAMILIES[family].write(tmp_path), reply, info={"max_positions": 16_384}) as wire:
        agent = Agent(path, "Be brief.", digits(4500), **THINK[path])
        for _ in range(10):
            tokens, cached = agent.hear((await wire.post(path, agent.body)).json, digits(20))

    assert 5000 < tokens < 7500
    assert cached >= 0.95 * tokens


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_effort": "none"}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (MESSAGES, {}),
    ],
)
async def test_reasoning_is_turned_off_as_the_template_does_it(tmp_path, path, fields):
    async with reasoner(tmp_path, "Lit.") as wire:
        prompts = []
        for options in (fields, {"chat_template_kwargs": {"enable_thinking": False}} | THINK[path], THINK[path]):
            assert (await wire.post(path, Agent(path, "Be brief.", "Light?", **options).body)).status == 200
            prompts.append(prompt_of(wire))

    assert prompts[0] == prompts[1] != prompts[2]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_sampling_and_tenancy_reach_the_shard_as_from_chat_completions(tmp_path, path):
    fields = {"temperature": 0.5, "top_p": 0.75, "top_k": 9, "min_p": 0.25, "seed": 3, "cache_salt": "a"}
    async with reasoner(tmp_path) as wire:
        admits = []
        for route, salt in ((CHAT, "a"), (path, "b"), (path, "a")):
            body = Agent(route, "Be brief.", "Light?", **fields | {"cache_salt": salt}, **THINK[route]).body
            await wire.post(route, body)
            admits.append(wire.admitted)

    assert admits[0].sampling == admits[1].sampling and admits[0].constraint == admits[1].constraint
    assert [admit.cached_length > 0 for admit in admits] == [False, False, True]
