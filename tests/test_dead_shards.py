"""Real ranks die under the real router, with each kind of request and beside a trainer's calls."""

import asyncio

import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.engine import Engine
from shardline_shard.offload.offloader import Offloader
from shardline_shard.server.control import Control
from tests.checkpoints import shared_checkpoint
from tests.router.dialects.test_moving_streams import events_of, id_of, resume
from tests.router.fakes import until
from tests.speculators import nearby_model
from tests.training.rig import PROMPT, fresh_bits, serve

SCHEMA = {"type": "object", "properties": {"room": {"enum": ["hall", "cellar"]}}, "required": ["room"]}
LAMP = {"name": "lamp", "parameters": SCHEMA | {"additionalProperties": False}}
QUESTION = [{"role": "user", "content": "Light"}]
SAMPLED = {"temperature": 1, "frequency_penalty": 1, "stream": True}
COMPLETION = {"prompt": PROMPT, "max_tokens": 12, "ignore_eos": True, "logprobs": 1, "stream": True}
STREAMS = {
    "calls": (
        "/v1/chat/completions",
        {"messages": QUESTION, "tools": [{"type": "function", "function": LAMP}], "tool_choice": "required"}
        | {"n": 2, "logprobs": True, "max_tokens": 100, "parallel_tool_calls": False, **SAMPLED},
    ),
    "stored": ("/v1/responses", {"input": QUESTION, "max_output_tokens": 16, "top_logprobs": 1, **SAMPLED}),
    "samples": ("/v1/completions", COMPLETION | {"n": 3, "echo": True, "stop": ["ea"], **SAMPLED}),
    "beams": ("/v1/completions", COMPLETION | {"n": 3, "use_beam_search": True, "temperature": 0}),
}
"""None has a seed."""


def kill_before(monkeypatch, rig, owner, method, is_due):
    """Stop the ranks' servers, as `kill -9` would, when `is_due` holds for the argument of a call to `method`."""
    original = getattr(owner, method)

    def deadly(self, argument):
        if is_due(argument):
            rig.launches[-1].kill()
        return original(self, argument)

    monkeypatch.setattr(owner, method, deadly)


@pytest.mark.parametrize("family", ["llama", pytest.param("nemotron_h", marks=pytest.mark.long)])
async def test_calls_samples_and_beams_go_on_to_the_tokens_that_they_would_have_had(tmp_path, monkeypatch, family):
    async with serve(shared_checkpoint(family), tmp_path, max_total_tokens=1024) as rig:
        scheduler = rig.service.load.scheduler
        moments = [
            lambda sequence: sequence.waiting_children,  # The common prompt of several samples.
            lambda sequence: sequence.keep and len(sequence.token_ids) > sequence.prompt_length + 5,  # A beam.
            lambda sequence: len(sequence.token_ids) > sequence.prompt_length + 30,  # The middle of a call.
        ]

        def is_due(_):
            return moments and any(map(moments[0], list(scheduler.running.values()))) and moments.pop(0)

        kill_before(monkeypatch, rig, Engine, "step", is_due)
        await rig.service.dispatcher.pause()
        replies = asyncio.gather(*(resume(rig, path, body) for path, body in STREAMS.values()))
        await until(lambda: len({writer.context.call for writer in rig.service.dispatcher.writers}) == len(STREAMS))
        rig.service.dispatcher.resume()
        disturbed = dict(zip(STREAMS, map(events_of, await replies), strict=True))
        assert len(rig.launches) == 4

        # An id carries the stream's seed, so resuming from the first event gives its undisturbed twin.
        for name, (path, body) in STREAMS.items():
            first, *rest = disturbed[name]
            assert events_of(await resume(rig, path, body, id_of(first))) == rest, name
        assert b'"arguments"' in b"".join(disturbed["calls"])


async def test_a_request_that_raises_in_the_engine_fails_alone(tmp_path, monkeypatch):
    step, deadly_prompt = Engine.step, [9, 9, 9]

    def failing(engine, message):
        if any(admit.token_ids == deadly_prompt for admit in message.admit):
            raise IndexError("index out of range")
        return step(engine, message)

    async with serve(shared_checkpoint("llama"), tmp_path) as rig:
        expected = await rig.bits(max_tokens=30)
        monkeypatch.setattr(Engine, "step", failing)
        await rig.service.dispatcher.pause()
        replies = asyncio.gather(rig.bits(max_tokens=30), rig.post("/v1/completions", {"prompt": deadly_prompt}))
        await until(lambda: len(rig.service.dispatcher.writers) == 2)
        rig.service.dispatcher.resume()
        innocent, failed = await replies
        retried = await rig.post("/v1/completions", {"prompt": deadly_prompt})

        assert innocent == expected == await rig.bits(max_tokens=30)
        assert b"killed the shards twice" in failed.data and retried.data == failed.data
        assert len(rig.launches) == 3


@pytest.mark.long
@pytest.mark.parametrize("method", ["answer", "load"])
async def test_a_death_while_a_prefix_is_loaded_from_disk(tmp_path, monkeypatch, method):
    async with serve(shared_checkpoint("llama"), tmp_path, state_dir=str(tmp_path / "state")) as rig:
        expected = await rig.bits()
        await rig.service.dispatcher.save_prefixes()
        await rig.post("/reset_prefix_cache")

        def is_due(message):
            is_load = method == "load" or message.action == pb.OFFLOAD_ACTION_FETCH
            return is_load and len(rig.launches) == 1

        kill_before(monkeypatch, rig, Offloader, method, is_due)

        assert await rig.bits() == expected and len(rig.launches) == 2


@pytest.mark.long
@pytest.mark.parametrize("action", ["copy_checkpoint", "prepare", "commit"])
async def test_a_death_during_a_weight_update_only_delays_it(tmp_path, monkeypatch, action):
    first = shared_checkpoint("llama")
    second = nearby_model(first, tmp_path / "second")
    async with serve(first, tmp_path) as rig:
        before = await rig.bits()
        kill_before(monkeypatch, rig, Control, "run", lambda each: each.HasField(action) and len(rig.launches) == 1)

        await rig.ok("/update_weights_from_disk", {"model_path": str(second)})

        assert len(rig.launches) == 2
        assert before != await rig.bits() == await fresh_bits(second, tmp_path)
