"""The service on a fake shard: what a call gets back, and what it leaves behind."""

import asyncio
import logging
from statistics import fmean

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline_common.tenants import Tenant
from shardline_router.chat.conversation import Conversation
from shardline_router.core.caller import Caller
from shardline_router.core.errors import GenerationFailed, InvalidRequest, Overloaded, Unavailable
from shardline_router.core.request import FinishReason, Request
from shardline_router.core.sampling import Sampling
from tests.router.fakes import EOS, fake_service, shards_of, write_tokenizer

SENTENCE = " the lighthouse keeper sleeps"
ENDLESS = Request(prompt="Hi", ignore_eos=True, max_new_tokens=900)
# With steps that take no time, ENDLESS could end while another request is being validated.
ONE_AT_A_TIME = {"info": {"max_step_grants": 1}, "step_seconds": 0.005}
speculation = pytest.mark.parametrize("info", [{}, {"max_drafts": 4}], ids=["plain", "speculating"])


async def answer(service, prompt="Note:", **fields):
    (result,) = await service.generate([Request(prompt=prompt, **fields)])
    return result.answers[0]


def write_adapter(directory):
    """Files that the router can find and tell apart. Only a real shard would read them."""
    directory.mkdir()
    (directory / "adapter_config.json").write_text("{}")
    (directory / "adapter_model.safetensors").write_text(directory.name)
    return directory


def series(service):
    lines = (line.rsplit(" ", 1) for line in service.metrics.render(Tenant()).decode().splitlines() if line[0] != "#")
    return {name: float(value) for name, value in lines}


@speculation
async def test_characters_split_across_tokens_arrive_whole(tmp_path, info):
    async with fake_service(tmp_path, " żółw 海龟 🐢", info=info) as service:
        got = await answer(service, top_n_tokens=2)
    texts = [token.text for token in got.tokens if not token.special]
    assert "".join(texts) == got.finish.text == " żółw 海龟 🐢" and "" in texts
    assert (got.tokens[-1].id, got.tokens[-1].text, got.finish.reason) == (EOS, "<|im_end|>", "eos_token")
    assert [token.alternatives[0].id for token in got.tokens] == [token.id for token in got.tokens]
    assert got.finish.speculated_tokens == sum(token.speculated for token in got.tokens)
    assert bool(got.finish.speculated_tokens) == bool(info)


@speculation
@pytest.mark.parametrize(
    ("fields", "text", "reason", "count"),
    [
        ({"stop": ["ghtho"]}, " the lighthouse", "stop_sequence", 3),
        ({"stop": ["se kee", ""]}, " the lighthouse keeper", "stop_sequence", 4),
        ({"stop": ["se kee"], "cut_stop": True}, " the lighthou", "stop_sequence", 4),
        ({"stop": ["Note"]}, SENTENCE, "eos_token", 6),
        ({"stop": ["sleeps!"], "cut_stop": True}, SENTENCE, "eos_token", 6),
        ({"stop": ["house!"], "cut_stop": True, "max_new_tokens": 3}, " the lighthouse", "length", 3),
        ({"stop": ["house"], "max_new_tokens": 3}, " the lighthouse", "length", 3),
        ({"stop": ["house"], "cut_stop": True, "max_new_tokens": 3}, " the light", "stop_sequence", 3),
        ({"stop": ["<|im_end|>"], "ignore_eos": True}, SENTENCE, "stop_sequence", 6),
        ({"skip_special_tokens": False}, SENTENCE, "eos_token", 6),
        ({"skip_special_tokens": False, "max_new_tokens": 6}, SENTENCE, "length", 6),
        ({"skip_special_tokens": False, "ignore_eos": True, "max_new_tokens": 6}, SENTENCE + "<|im_end|>", "length", 6),
        ({"max_time": 1e-9}, " the", "length", 1),
    ],
)
async def test_what_ends_an_answer(tmp_path, info, fields, text, reason, count):
    async with fake_service(tmp_path, SENTENCE, info=info) as service:
        got = await answer(service, **fields)
    assert (got.finish.text, got.finish.reason, got.finish.generated_tokens) == (text, reason, count)
    assert len(got.tokens) == count and "".join(token.content for token in got.tokens) == text


@speculation
async def test_stop_ids_match_generated_tokens_only(tmp_path, info):
    async with fake_service(tmp_path, " two one two three", info=info) as service:
        got = await answer(service, " one", stop_token_ids=[service.tokenizer.encode(" one two")])
    assert (got.finish.text, got.finish.reason) == (" two one two", FinishReason.STOP_SEQUENCE)


async def test_an_answer_cut_within_a_character_says_so(tmp_path):
    async with fake_service(tmp_path, "a🐢") as service:
        assert (await answer(service, max_new_tokens=3)).finish.text == "a\ufffd"


async def test_choices_share_their_prompt_and_have_seeds_that_repeat(tmp_path):
    request = Request(prompt=" one" * 65, n=4, sampling=Sampling(temperature=1, seed=-1), max_new_tokens=1)
    async with fake_service(tmp_path) as service:
        (first,) = await service.generate([request])
        assert shards_of(service).engine.rows_computed == 65 + 3
        told = [admit.sampling.seed for admit in shards_of(service).admits if admit.parent_id]
        (second,) = await service.generate([request])
        unseeded = {(await answer(service, sampling=Sampling(temperature=1))).finish.seed for _ in range(3)}
        assert (await answer(service, sampling=Sampling(seed=3))).finish.seed is None
    seeds = [each.finish.seed for each in first.answers]
    assert seeds[0] == 2**64 - 1 and len(set(seeds)) == 4 and len(unseeded) == 3
    assert [each.finish.seed for each in second.answers] == seeds == told
    assert [each.finish.cached_tokens for each in first.answers] == [0, 64, 64, 64]


async def test_best_of_keeps_the_best_mean_logprob(tmp_path):
    async with fake_service(tmp_path) as service:
        (result,) = await service.generate(
            [Request(prompt="Hi", n=2, best_of=7, sampling=Sampling(temperature=1, seed=1))]
        )
    means = [fmean(token.logprob for token in each.tokens) for each in [*result.answers, *result.discarded]]
    assert len(result.answers) == 2 and len(means) == 7
    assert means == sorted(means, reverse=True) and means[0] > means[-1]


@pytest.mark.parametrize("max_new_tokens", [0, 2])
async def test_prompt_logprobs_cover_a_chunked_prompt_that_is_also_cached(tmp_path, max_new_tokens):
    prompt = list(range(3, 103))
    async with fake_service(tmp_path, info={"max_step_rows": 16}) as service:
        await answer(service, prompt)
        got = await answer(service, prompt, prompt_logprobs=True, prompt_top_n_tokens=2, max_new_tokens=max_new_tokens)
    assert [token.id for token in got.prefill] == prompt and len(got.tokens) == max_new_tokens
    assert [token.logprob is None for token in got.prefill] == [True] + [False] * 99
    assert [len(token.alternatives) for token in got.prefill] == [0] + [2] * 99


@pytest.mark.parametrize(
    ("info", "source", "tokens"), [({}, [], [5, 6, 7, 8]), ({"decoder_start_token_id": 0}, [5, 6], [0, 7, 8])]
)
async def test_a_continuation_is_scored_in_the_decoder(tmp_path, info, source, tokens):
    async with fake_service(tmp_path, info=info) as service:
        got = await answer(service, [5, 6], continuation=[7, 8], max_new_tokens=0)
        (admit,) = shards_of(service).admits
    assert (admit.source_ids, admit.token_ids) == (source, tokens)
    assert [token.id for token in got.prefill] == [7, 8]


@pytest.mark.parametrize("info", [{}, {"decoder_start_token_id": 0}])
async def test_requests_at_the_limit_all_finish_in_a_cache_that_holds_one(tmp_path, info):
    info |= {"num_blocks": 8, "max_drafts": 3}
    async with fake_service(tmp_path, SENTENCE, info=info, steps_in_flight=2) as service:
        total = service.limits.max_total_tokens
        lengths = [1, 2, 17, total - 1]
        results = await service.generate([Request(prompt=[5] * length, ignore_eos=True) for length in lengths])
        assert series(service)["shardline_preemptions_total"] > 0
    assert [len(result.answers[0].tokens) for result in results] == [total - length for length in lengths]
    assert all(result.answers[0].finish.text.startswith(SENTENCE * 3) for result in results[:3])


async def test_a_client_may_leave_between_a_reply_and_its_text(tmp_path):
    async with fake_service(tmp_path, SENTENCE, step_seconds=0.001, steps_in_flight=2) as service:
        shards = shards_of(service)
        send = shards.send
        with await service.submit([ENDLESS]) as leaving:
            await anext(leaving)

            async def leave_and_send(request):
                leaving.close()
                await send(request)

            shards.send = leave_and_send
            got = await answer(service, stop=["keeper"])
        await service.drain()
        assert not service.failure
        assert not shards.engine.sequences
    assert got.finish.text == " the lighthouse keeper"


async def test_adapters_take_turns_in_one_slot_and_share_no_prefix(tmp_path):
    adapters = {name: str(write_adapter(tmp_path / name)) for name in "ab"}
    async with fake_service(tmp_path, info={"adapter_slots": 1}, lora_adapters=adapters, steps_in_flight=2) as service:
        # The fake shard refuses to refill a slot while a sequence that it has not been told to forget uses it.
        calls = (answer(service, " one" * 40, adapter_id=name, stop=["Hello"]) for name in ("a", "b", None))
        answers = [*await asyncio.gather(*calls), await answer(service, " one" * 40, adapter_id="a")]
    assert [each.finish.cached_tokens for each in answers] == [0, 0, 0, 32]


async def test_leaving_frees_everything_whether_queued_or_running(tmp_path):
    async with fake_service(tmp_path, **ONE_AT_A_TIME, max_concurrent_requests=2) as service:
        for _ in range(50):
            with await service.submit([ENDLESS]) as running, await service.submit([ENDLESS]):
                await anext(running)
                with pytest.raises(Overloaded):
                    await service.submit([Request(prompt="")])
        values = series(service)
        await service.drain()
        assert not shards_of(service).engine.sequences
    for name in (
        "tgi_queue_size",
        "tgi_batch_current_size",
        "shardline_kv_blocks_used",
        "shardline_concurrent_requests",
    ):
        assert values[name] == 0
    assert values['tgi_request_failure{err="dropped"}'] == 100
    assert values['tgi_request_failure{err="overloaded"}'] == 50


async def test_a_call_with_more_answers_than_slots_is_served_when_alone(tmp_path):
    async with fake_service(tmp_path, max_concurrent_requests=2) as service:
        assert len(await service.generate([Request(prompt="Hi")] * 5)) == 5


async def test_a_request_that_fails_in_the_shard_fails_alone(tmp_path):
    def reply(prompt):
        if prompt == "bad":
            raise ValueError("the mask took too long")
        return SENTENCE

    async with fake_service(tmp_path, reply) as service:
        bad, good = await asyncio.gather(answer(service, "bad"), answer(service), return_exceptions=True)
        assert service.healthy
    assert str(bad) == "the mask took too long"
    assert good.finish.text == SENTENCE


@pytest.mark.parametrize(("fault", "message"), [("dead", "is gone"), ("hung", "not finished a step in 0.3 s")])
async def test_a_lost_shard_ends_running_and_queued_streams(tmp_path, fault, message):
    async with fake_service(tmp_path, **ONE_AT_A_TIME, step_timeout=0.3) as service:
        shards = shards_of(service)
        with await service.submit([ENDLESS]) as running, await service.submit([ENDLESS]) as queued:
            await anext(running)
            shards.kill() if fault == "dead" else shards.running.clear()
            for stream in (running, queued):
                with pytest.raises(GenerationFailed, match=message):
                    await stream.results()
        assert not service.healthy
        with pytest.raises(Unavailable):
            await answer(service)


async def test_a_drain_finishes_what_was_accepted_even_if_still_being_validated(tmp_path):
    async with fake_service(tmp_path, SENTENCE, info={"max_step_grants": 1}) as service:
        calls = [asyncio.create_task(answer(service)) for _ in range(3)]
        await asyncio.sleep(0)
        await service.drain()
        assert [call.result().finish.text for call in calls] == [SENTENCE] * 3
        assert not service.healthy and not service.failure
        with pytest.raises(Unavailable, match="shutting down"):
            await answer(service)


async def test_one_log_line_for_each_call_without_its_text(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "shardline_router")
    async with fake_service(tmp_path, "private answer") as service:
        request = Request(
            prompt="private prompt", stop=["private stop"], n=2, sampling=Sampling(temperature=0.5, seed=0)
        )
        await service.generate([request], Caller(route="/generate", request_id="r1"))
    (record,) = caplog.records
    assert (record.message, record.request_id, record.parameters) == ("Success", "r1", "temperature=0.5 n=2")
    assert "private" not in str(vars(record))


TGI_COUNTERS = ["request_count", "request_success", "request_failure", "batch_concat"]
TGI_COUNTERS += [f"batch_inference_{name}" for name in ("count", "success", "failure")]
TGI_GAUGES = ["queue_size", "batch_current_size", "batch_current_max_tokens"]
TGI_HISTOGRAMS = [
    f"request_{name}duration" for name in ("", "validation_", "queue_", "inference_", "mean_time_per_token_")
]
TGI_HISTOGRAMS += [
    f"request_{name}" for name in ("input_length", "generated_tokens", "max_new_tokens", "skipped_tokens")
]
TGI_HISTOGRAMS += [f"batch_{name}_duration" for name in ("inference", "forward", "decode", "filter", "concat")]
TGI_HISTOGRAMS += ["batch_next_size"]


async def test_every_series_of_tgi_is_there_from_the_first_scrape_under_its_exact_name(tmp_path):
    async with fake_service(tmp_path) as service:
        text, values = service.metrics.render(Tenant()).decode(), series(service)
    names = {name.split("{")[0] for name in values}
    for kind, suffix, group in (
        ("counter", "", TGI_COUNTERS),
        ("gauge", "", TGI_GAUGES),
        ("histogram", "_bucket", TGI_HISTOGRAMS),
    ):
        for name in group:
            assert f"# TYPE tgi_{name} {kind}\n" in text and f"tgi_{name}{suffix}" in names
    assert not any(value for name, value in values.items() if name.startswith("tgi_"))
    assert all(family.samples for family in text_string_to_metric_families(text))


async def test_the_series_count_what_happened(tmp_path):
    async with fake_service(tmp_path, SENTENCE, info={"max_drafts": 2}) as service:
        answers = [await answer(service, " one" * 40) for _ in range(2)]
        values = series(service)
    expected = {
        "tgi_request_count": 2,
        "tgi_request_success": 2,
        "tgi_request_input_length_sum": 80,
        "tgi_request_generated_tokens_sum": 12,
        'tgi_batch_inference_success{method="prefill"}': 2,
        'tgi_batch_inference_success{method="decode"}': 4,
        "shardline_generated_tokens_total": 12,
        "shardline_prefix_cache_queried_tokens_total": 80,
        "shardline_prefix_cache_hit_tokens_total": 32,
        "shardline_draft_tokens_proposed_total": 8,
        "shardline_draft_tokens_accepted_total": sum(each.finish.speculated_tokens for each in answers),
        "shardline_time_to_first_token_seconds_count": 2,
        "shardline_time_between_tokens_seconds_count": 4,
        'tgi_request_skipped_tokens_bucket{le="1.0"}': 0,
        'tgi_request_skipped_tokens_bucket{le="2.0"}': 4,
        'tgi_request_skipped_tokens_bucket{le="+Inf"}': 4,
        "tgi_request_skipped_tokens_sum": 8,
    }
    assert {name: values[name] for name in expected} == expected


async def test_a_chat_sent_to_an_embedder_is_told_which_routes_to_use(tmp_path):
    write_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    conversation = Conversation(messages=[{"role": "user", "content": "Hi"}])
    async with fake_service(tmp_path, info={"pooler": {"width": 4, "only": True}}) as service:
        with pytest.raises(InvalidRequest, match="use /v1/embeddings"):
            await service.chat_request(conversation, Request(prompt=""), service.offload, Tenant())
