"""Prefixes outlive their shards, and change no bit: the real router over real engines, gRPC and files."""

import logging
import re
import shutil
import stat
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import pytest

from shardline_common.settings import RouterSettings
from shardline_common.tenants import Tenant
from shardline_router.backend import offload
from shardline_router.core.caller import Caller
from shardline_router.core.request import Request, Sampling
from shardline_router.dialects.markup import split_markup
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from tests.adapters import tiny_adapter
from tests.checkpoints import copied_checkpoint, shared_checkpoint, tiny_checkpoint
from tests.comparison import random_prompts
from tests.harness import cpu_ops, reference_ops
from tests.in_process import count_work, serve_checkpoint
from tests.speculators import add_prediction_head, nearby_model, record_drafts
from tests.test_streams import Ranks
from tests.vision import encoded, markup, picture, tiny_vision_checkpoint

PROMPT, OTHER = random_prompts(107, 107)
CACHED = 96


class Outcome(NamedTuple):
    cached: int
    tokens: list


@pytest.fixture(autouse=True)
def no_delay(monkeypatch):
    monkeypatch.setattr(offload, "KEEP_SECONDS", 0)


@asynccontextmanager
async def server(path, state, router=None, **settings):
    """Leaving the block is a clean stop."""
    paths = {"model_path": str(path), "tokenizer_path": str(path / "tokenizer.json")}
    own = RouterSettings(**paths, **router or {})
    async with AsyncExitStack() as exits:
        ranks = await Ranks().start(exits, path, state_dir=state and str(state), **settings)
        service = await exits.enter_async_context(Service(own, Tokenizer(own), ranks.shards))
        yield service
        await service.drain()
        await service.shards.finish()


async def ask(service, prompt=PROMPT, tenant="", new_tokens=8, **fields):
    sampling = Sampling(temperature=1.0, seed=7)
    request = Request(prompt=prompt, sampling=sampling, max_new_tokens=new_tokens, min_new_tokens=new_tokens, **fields)
    (result,) = await service.generate([request], Caller(tenant=Tenant(tenant)))
    (answer,) = result.answers
    return Outcome(answer.finish.cached_tokens, [(token.id, token.logprob) for token in answer.tokens])


def files_in(state):
    return sorted((state / "prefixes").iterdir(), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize(
    ("family", "ranks", "overlapped"),
    [
        ("gemma3_text", 2, False),
        ("qwen3_5_text", 1, True),
        pytest.param("deepseek_v3", 1, False, marks=pytest.mark.long),
        pytest.param("deepseek_v4", 1, False, marks=pytest.mark.long),
        pytest.param("qwen4_exp_text", 1, False, marks=pytest.mark.long),
        pytest.param("nemotron_h", 2, False, marks=pytest.mark.long),
        pytest.param("lfm2", 1, False, marks=pytest.mark.long),
    ],
)
async def test_a_conversation_goes_on_after_a_restart(tmp_path, monkeypatch, family, ranks, overlapped):
    monkeypatch.setattr("shardline_shard.server.service.has_queue", lambda device: overlapped)
    path, state = shared_checkpoint(family), tmp_path / "state"
    options = {"ranks": ranks, "speculate": 2, "router": {"steps_in_flight": 1 + overlapped}}
    async with server(path, state, **options) as service:
        first = await ask(service, new_tokens=30)
        next_turn = [*PROMPT, *(token for token, _ in first.tokens), *OTHER[:5]]
        cold = await ask(service, next_turn, cache_salt="cold")
    async with server(path, state, **options) as service:
        assert cold.cached == 0 and await ask(service, next_turn) == (128, cold.tokens)

    assert {stat.S_IMODE(file.stat().st_mode) for file in files_in(state)} == {0o600}
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (state, state / "prefixes")} == {0o700}


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("deepseek_v4", marks=pytest.mark.long)])
async def test_pipeline_stages_find_their_own_layers_after_a_restart(tmp_path, family):
    path, state = shared_checkpoint(family), tmp_path / "state"
    async with server(path, state, ranks=2, pipeline_parallel_size=2) as service:
        cold = await ask(service)
    async with server(path, state, ranks=2, pipeline_parallel_size=2) as service:
        assert await ask(service) == (CACHED, cold.tokens)
    async with server(path, state) as service:
        assert await ask(service) == (0, cold.tokens)


async def test_only_the_same_weights_on_the_same_layout_find_a_prefix(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    path, state = shared_checkpoint("llama"), tmp_path / "state"
    moved = copied_checkpoint("llama", tmp_path / "moved")
    for model, options, cached in [
        (path, {}, 0),
        (nearby_model(path, tmp_path / "trained"), {}, 0),
        (path, {"ranks": 2}, 0),
        (path, {"make_ops": reference_ops}, 0),
        (path, {"make_ops": reference_ops}, CACHED),
        (moved, {"make_ops": cpu_ops, "blocks": 64}, CACHED),
    ]:
        async with server(model, state, **options) as service:
            outcome, cold = await ask(service), await ask(service, cache_salt=uuid.uuid4().hex)
        assert outcome.cached == cached
        assert [token for token, _ in outcome.tokens] == [token for token, _ in cold.tokens]
    assert re.search(r"0\.0 MiB of prefixes for this model, and 0\.[1-9] MiB for other weights", caplog.text)


async def test_tenants_salts_and_adapters_stay_apart(tmp_path):
    path, state = shared_checkpoint("llama"), tmp_path / "state"
    first, second = (str(tiny_adapter(path, tmp_path / str(seed), seed=seed)) for seed in (1, 2))
    copy = str(shutil.copytree(first, tmp_path / "copy"))
    async with server(path, state, {"lora_adapters": {"a": first}}, max_loaded_adapters=2) as service:
        stored = [await ask(service, **own) for own in ({"tenant": "x"}, {"cache_salt": "x"}, {"adapter_id": "a"})]

    # Other weights have the adapter's name and slot, and its own have moved.
    async with server(path, state, {"lora_adapters": {"a": second, "b": copy}}, max_loaded_adapters=2) as service:
        for other in ({}, {"tenant": "y"}, {"cache_salt": "y"}, {"adapter_id": "a"}):
            assert (await ask(service, **other)).cached == 0
        found = [await ask(service, **own) for own in ({"tenant": "x"}, {"cache_salt": "x"}, {"adapter_id": "b"})]
    assert found == [(CACHED, each.tokens) for each in stored]


@pytest.mark.long
async def test_images_stay_apart(tmp_path):
    path, state = tiny_vision_checkpoint(tmp_path / "model"), tmp_path / "state"
    prompt, other = (split_markup(markup(encoded(picture(seed))) + "What is this? " * 5) for seed in (1, 2))
    async with server(path, state) as service:
        stored = await ask(service, prompt)
    async with server(path, state) as service:
        assert (await ask(service, other)).cached == 0
        found = await ask(service, prompt)
    assert found.cached >= 64 and found.tokens == stored.tokens


async def test_damage_on_one_rank_is_a_miss_from_there_on_and_heals(tmp_path, caplog):
    path, state = shared_checkpoint("llama"), tmp_path / "state"
    async with server(path, state, ranks=2) as service:
        cold = await ask(service, new_tokens=1)
    file = files_in(state)[5]
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    async with server(path, state, ranks=2) as service:
        damaged = await ask(service, new_tokens=1)
    async with server(path, state, ranks=2) as service:
        assert await ask(service, new_tokens=1) == (CACHED, cold.tokens)
    assert damaged.cached < CACHED and damaged.tokens == cold.tokens and "is damaged" in caplog.text


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_what_memory_evicts_comes_back(tmp_path, tier):
    state, host_bytes = (tmp_path, None) if tier == "disk" else (None, 2**20)
    async with server(shared_checkpoint("llama"), state, blocks=9, max_host_cache_bytes=host_bytes) as service:
        cold = await ask(service)
        await ask(service, OTHER)
        assert await ask(service) == (CACHED, cold.tokens)
        metrics = service.metrics.render(Tenant())
    assert b"shardline_kv_blocks_loaded_total 5.0" in metrics


async def test_a_folder_without_room_fails_no_request(tmp_path, caplog):
    async with server(shared_checkpoint("llama"), tmp_path, blocks=9, max_disk_cache_bytes=100) as service:
        cold = await ask(service)
        await ask(service, OTHER)
        assert (await ask(service)).tokens == cold.tokens
    assert not files_in(tmp_path) and "no room for prefixes" in caplog.text


async def test_new_shards_find_what_dead_ones_had_written(tmp_path):
    path = shared_checkpoint("llama")
    async with AsyncExitStack() as exits:
        first, second = [await Ranks().start(exits, path, state_dir=str(tmp_path)) for _ in range(2)]
        settings = RouterSettings(model_path=str(path), tokenizer_path=str(path / "tokenizer.json"))
        service = await exits.enter_async_context(Service(settings, Tokenizer(settings), first.shards))
        cold = await ask(service)
        await service.dispatcher.save_prefixes()
        await service.dispatcher.pause()
        first.engines[0].offloader.store.flush()
        first.servers[0].stop(None)
        await service.use_shards(second.shards)
        service.dispatcher.resume()
        assert await ask(service) == (CACHED, cold.tokens)


async def test_a_beam_search_starts_from_a_loaded_prefix(tmp_path, monkeypatch):
    body = {"prompt": PROMPT, "use_beam_search": True, "n": 3, "max_tokens": 12, "return_token_ids": True}
    work = count_work(monkeypatch)
    beams = []
    for _ in range(2):
        work.rows = 0
        async with serve_checkpoint(shared_checkpoint("qwen3_5_text"), {"state_dir": str(tmp_path)}) as wire:
            beams.append((await wire.post("/v1/completions", body)).json["choices"])
            await wire.service.drain()
            await wire.service.shards.finish()
    assert beams[0] == beams[1] and work.rows <= len(PROMPT) - CACHED + 3 * 11


async def test_a_prediction_head_drafts_the_same_from_loaded_blocks(tmp_path, monkeypatch):
    path = add_prediction_head(copied_checkpoint("glm4_moe", tmp_path / "model"), like=1)
    recorded, drafted, outcomes = record_drafts(monkeypatch), [], []
    for _ in range(2):
        async with server(path, tmp_path / "state", speculate=3) as service:
            outcomes.append(await ask(service))
        drafted.append(recorded.copy())
        recorded.clear()
    assert outcomes[1] == (CACHED, outcomes[0].tokens)
    assert drafted[0] and drafted[0] == drafted[1]


@pytest.mark.long
async def test_a_draft_models_group_is_on_rank_0_alone(tmp_path):
    path = shared_checkpoint("gemma3_text")
    options = {"ranks": 2, "speculate": 3, "draft_model_path": str(nearby_model(path, tmp_path / "draft"))}
    async with server(path, tmp_path / "state", **options) as service:
        cold = await ask(service, new_tokens=40)
    async with server(path, tmp_path / "state", **options) as service:
        assert service.info.speculator == "draft"
        assert await ask(service, new_tokens=40) == (CACHED, cold.tokens)


@pytest.mark.long
async def test_an_encoder_decoder_model_offloads_nothing(tmp_path):
    async with server(tiny_checkpoint("t5", tmp_path / "model"), tmp_path / "state") as service:
        assert (await ask(service)).tokens and not service.info.HasField("offload")
