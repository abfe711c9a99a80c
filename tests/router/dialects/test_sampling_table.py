"""Every row of the table of sampling parameters works in every dialect. A new row needs no new test here."""

from dataclasses import replace

import pytest

from shardline.parameters import base_request
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.caller import Caller
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.sampling import NAMES, PARAMETERS, ParameterKind, Sampling, SamplingKeywords
from tests.router.wire import serve

MESSAGES = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": lambda fields: {"prompt": "Hi", "max_tokens": 1, **fields},
    "/v1/chat/completions": lambda fields: {"messages": MESSAGES, "max_tokens": 1, **fields},
    "/v1/responses": lambda fields: {"input": "Hi", "max_output_tokens": 1, **fields},
    "/v1/messages": lambda fields: {"messages": MESSAGES, "max_tokens": 1, **fields},
    "/generate": lambda fields: {"inputs": "Hi", "parameters": {"max_new_tokens": 1, **fields}},
    "/lightllm/generate": lambda fields: {"inputs": "Hi", "parameters": {"do_sample": True, **fields}},
    "/api/chat": lambda fields: {"messages": MESSAGES, "stream": False, "options": {"num_predict": 1, **fields}},
    "/generate/": lambda fields: {"text": "Hi", "max_new_tokens": 1, "do_sample": True, **fields},
}
SCHEMAS = (
    "CompletionRequest",
    "ChatRequest",
    "ResponseRequest",
    "MessagesRequest",
    "Parameters",
    "LightParameters",
    "BloomGenerateRequest",
    "OllamaOptions",
)


def candidates(parameter):
    """Values that a 32-bit float holds exactly."""
    values = [3, 100, -5] if parameter.value_type is int else [0.25, 1.5, 100.0, -5.0]
    return [value for value in values if value != parameter.off]


VALID = {row.name: next(filter(row.is_valid, candidates(row))) for row in PARAMETERS}
INVALID = {row.name: value for row in PARAMETERS for value in candidates(row) if not row.is_valid(value)}


async def call_from_python(wire, **keywords):
    request = replace(base_request({"max_new_tokens": 1, **keywords}, wire.service.settings), prompt="Hi")
    await wire.service.generate([request], Caller(route="LLM.generate"))


def test_the_table_agrees_with_the_types_that_carry_its_values():
    assert SamplingKeywords.__annotations__.keys() == NAMES
    assert Sampling().enabled() == {}
    for row in PARAMETERS:
        assert type(getattr(pb.Sampling(), row.name)) is row.value_type


async def test_every_parameter_reaches_the_shard_from_every_dialect(tmp_path):
    async with serve(tmp_path) as wire:
        for name, value in VALID.items():
            for path, body in BODIES.items():
                reply = await wire.post(path, body({name: value}))
                assert reply.status == 200 and "x-ignored-parameters" not in reply.headers, (path, name, reply.data)
                assert getattr(wire.admitted.sampling, name) == value, (path, name)
            await call_from_python(wire, **{name: value})
            assert getattr(wire.admitted.sampling, name) == value, name


async def test_a_value_out_of_range_is_refused_by_name_in_every_dialect(tmp_path):
    async with serve(tmp_path) as wire:
        for name, value in INVALID.items():
            for path, body in BODIES.items():
                reply = await wire.post(path, body({name: value}))
                message = reply.data.decode().replace("repeat_penalty", "repetition_penalty")  # Ollama's name
                assert 400 <= reply.status < 500 and f"`{name}`" in message, (path, name, message)
            with pytest.raises(InvalidRequest, match=name):
                await call_from_python(wire, **{name: value})
        assert not wire.shards.admits


async def test_on_generate_a_filter_turns_sampling_on_unless_it_is_off_and_a_penalty_does_not(tmp_path):
    async with serve(tmp_path) as wire:
        for row in PARAMETERS:
            await wire.generate(max_new_tokens=1, **{row.name: VALID[row.name]})
            assert bool(wire.admitted.sampling.temperature) == (row.kind is not ParameterKind.PENALTY), row.name
            await wire.generate(max_new_tokens=1, **{row.name: row.off})
            assert wire.admitted.sampling == pb.Sampling(relative_frequency=True), row.name


async def test_every_parameter_is_documented_in_every_dialect_and_logged(tmp_path, caplog):
    async with serve(tmp_path) as wire:
        schemas = (await wire.get("/openapi.json")).json["components"]["schemas"]
        with caplog.at_level("INFO"):
            await call_from_python(wire, **VALID)
    [logged] = [record.parameters.split() for record in caplog.records if record.message == "Success"]
    for row in PARAMETERS:
        assert f"{row.name}={VALID[row.name]}" in logged
        for schema in SCHEMAS:
            assert schemas[schema]["properties"][row.name]["description"].startswith(row.description)


async def test_of_several_bad_values_the_one_that_tgi_checks_first_is_named(tmp_path):
    order = ["temperature", "repetition_penalty", "frequency_penalty", "top_p", "typical_p", "top_k"]
    async with serve(tmp_path) as wire:
        for first, name in enumerate(order):
            reply = await wire.generate(**dict.fromkeys(order[first:], -5))
            assert f"`{name}` must be" in reply.json["error"]


async def test_lightllm_and_bloom_take_from_the_checkpoint_only_the_defaults_that_their_servers_have(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"min_p": 0.25, "typical_p": 0.5, "presence_penalty": 1}')
    async with serve(tmp_path) as wire:
        for path, expected in {"/lightllm/generate": (0, 0, 1), "/generate/": (0, 0.5, 0)}.items():
            await wire.post(path, BODIES[path]({}))
            sampling = wire.admitted.sampling
            assert (sampling.min_p, sampling.typical_p, sampling.presence_penalty) == expected
