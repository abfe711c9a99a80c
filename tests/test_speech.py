"""Whisper through the real router and the real shard, against transformers."""

import asyncio
import json
import re
import shutil

import pytest
import torch

from shardline_common.generation_config import read_generation_config
from shardline_common.process.errors import LaunchError
from shardline_common.speech import read_speech_config
from tests.in_process import serve_checkpoint
from tests.router.fakes import until
from tests.router.wire import serve
from tests.speech import IDS, START, StockWhisper, encoded, shared_whisper, tiny_whisper, tones, upload

SHORT, LONG = tones(1.3), tones(3.5, seed=1)


@pytest.fixture(scope="module")
def stock():
    return StockWhisper(shared_whisper())


def assert_segments(reply, expected):
    duration = reply["duration"]
    expected = [(min(start, duration), min(end, duration), text) for start, end, text in expected if text.strip()]
    assert [segment["text"] for segment in reply["segments"]] == [text for _, _, text in expected]
    assert [segment["start"] for segment in reply["segments"]] == pytest.approx([start for start, _, _ in expected])
    assert [segment["end"] for segment in reply["segments"]] == pytest.approx([end for _, end, _ in expected])


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("transcriptions", {}),
        ("translations", {"prompt": "Names"}),
    ],
)
async def test_a_long_recording_has_the_segments_of_transformers(stock, route, fields):
    task = "translate" if route == "translations" else "transcribe"
    expected = stock.segments(LONG, task=task, return_timestamps=True, **fields)
    async with serve_checkpoint(shared_whisper()) as wire:
        verbose = (await upload(wire, encoded(LONG), route, response_format="verbose_json", **fields)).json
        *deltas, done = (await upload(wire, encoded(LONG), route, stream=True, **fields)).events

    assert_segments(verbose, expected)
    seeks = {segment["seek"] for segment in verbose["segments"]}
    assert len(seeks) > 1
    text = "".join(text for _, _, text in expected).lstrip()
    assert verbose["usage"] == {"type": "duration", "seconds": 4}
    assert text == verbose["text"] == done["text"] == "".join(delta["delta"] for delta in deltas)
    assert len(deltas) >= len(seeks) and done["type"] == "transcript.text.done"


async def test_the_language_and_no_speech_are_those_of_the_first_logits(stock):
    recordings = [tones(0.3, seed) for seed in range(2)]
    async with serve_checkpoint(shared_whisper(), max_top_n_tokens=len(IDS)) as wire:
        for samples in recordings:
            with torch.no_grad():
                logits = stock.model(stock.features(samples), decoder_input_ids=torch.tensor([[START]])).logits[0, 0]
            names = {"english": "<|en|>", "german": "<|de|>", "french": "<|fr|>"}
            language = max(names, key=lambda name: logits[IDS[names[name]]])
            no_speech = float(logits.softmax(dim=0)[IDS["<|nospeech|>"]])
            for fields in ({}, {"language": language.title()}, {"temperature": 2}):
                reply = (await upload(wire, encoded(samples), response_format="verbose_json", **fields)).json
                assert reply["language"] == language
                if "temperature" not in fields:
                    assert reply["segments"][0]["no_speech_prob"] == pytest.approx(no_speech, rel=1e-2)


@pytest.mark.parametrize(
    ("generation", "options"),
    [
        ({"multilingual": False}, {}),
        ({"num_beams": 3, "max_new_tokens": 6}, {"task": "transcribe"}),
        ({"language": "german", "repetition_penalty": 1.5, "max_new_tokens": 9}, {"task": "transcribe"}),
    ],
)
async def test_a_short_recording_follows_the_generation_config(tmp_path, generation, options):
    stock = StockWhisper(tiny_whisper(tmp_path, **generation))
    # A trained model writes no timestamps when it is asked for none, but this one must be kept from it.
    config = stock.model.generation_config
    config.suppress_tokens += list(range(IDS["<|0.00|>"], len(IDS)))
    config.save_pretrained(tmp_path)
    async with serve_checkpoint(tmp_path) as wire:
        reply = await upload(wire, encoded(SHORT), response_format="text", model="whisper-1")
        translation = await upload(wire, encoded(SHORT), "translations")

    assert reply.data.decode() == stock.text(SHORT, **options) + "\n"
    assert len(reply.data) > 5
    assert translation.status == (200 if generation.get("multilingual", True) else 400)
    assert read_generation_config(tmp_path)[1] == []


async def test_subtitles_have_the_segments():
    async with serve_checkpoint(shared_whisper()) as wire:
        verbose, srt, vtt = [
            await upload(wire, encoded(tones(0.5)), response_format=name) for name in ("verbose_json", "srt", "vtt")
        ]
    times = [(segment["start"], segment["end"]) for segment in verbose.json["segments"]]
    srt_cues = re.findall(r"(\d+)\n00:00:(\d\d),(\d{3}) --> 00:00:(\d\d),(\d{3})\n.+\n\n", srt.data.decode())
    vtt_cues = re.findall(r"\n00:00:(\d\d\.\d{3}) --> 00:00:(\d\d\.\d{3})\n[^<>\n]+\n", vtt.data.decode())

    assert times and [int(cue[0]) for cue in srt_cues] == list(range(1, len(times) + 1))
    assert [(float(f"{a}.{b}"), float(f"{c}.{d}")) for _, a, b, c, d in srt_cues] == times
    assert [(float(start), float(end)) for start, end in vtt_cues] == times
    assert vtt.data.startswith(b"WEBVTT\n\n")


async def test_a_reply_is_the_same_alone_and_in_a_crowd():
    calls = [
        (encoded(tones(seconds, seed)), {"response_format": "verbose_json", "temperature": seed % 2, "seed": seed})
        for seed, seconds in enumerate([0.3, 0.6, 0.9])
    ]
    async with serve_checkpoint(shared_whisper()) as wire:
        alone = [await upload(wire, file, **fields) for file, fields in calls]
        together = await asyncio.gather(*(upload(wire, file, **fields) for file, fields in calls))
    assert all(reply.json["segments"] for reply in alone)
    assert [reply.data for reply in together] == [reply.data for reply in alone]


@pytest.mark.long
async def test_a_sampled_stream_can_move():
    async with serve_checkpoint(shared_whisper()) as wire:

        async def stream(samples, last_id):
            return await upload(wire, encoded(samples), headers={"Last-Event-ID": last_id}, stream=True, temperature=1)

        two_windows = tones(2.1)
        first, rest = (await stream(two_windows, "0")).data.split(b"\n\n", 1)
        last_id = re.match(r"id: (.*)", first.decode())[1]
        assert rest and (await stream(two_windows, last_id)).data == rest
        assert (await stream(SHORT, last_id)).status == 409


async def test_a_recording_that_was_accepted_outlasts_a_drain():
    async with serve_checkpoint(shared_whisper(), max_concurrent_requests=1) as wire:
        submit = wire.service.submit

        async def submit_and_drain(*arguments, **options):
            stream = await submit(*arguments, **options)
            wire.service.draining = True
            return stream

        wire.service.submit = submit_and_drain
        assert (await upload(wire, encoded(LONG))).status == 200
        assert (await upload(wire, encoded(LONG))).status == 503


@pytest.mark.long
async def test_a_client_that_leaves_takes_its_recording_with_it():
    async with serve_checkpoint(shared_whisper()) as wire:
        service = wire.service
        call = asyncio.create_task(upload(wire, encoded(tones(100), codec="pcm_s16le"), stream=True))
        await until(lambda: service.load.scheduler.running)
        assert service.transcriber.budget.used > 0
        call.cancel()
        await until(lambda: service.transcriber.budget.used == 0 and service.load.cache_usage == 0)


async def test_a_prompt_stays_text_and_is_cut_to_half_the_context():
    async with serve_checkpoint(shared_whisper()) as wire:
        prompts, submit = [], wire.service.submit

        async def spy(requests, *arguments, **options):
            prompts.append(requests[0].prompt)
            return await submit(requests, *arguments, **options)

        wire.service.submit = spy
        await upload(wire, encoded(SHORT), language="en", prompt="x" * 5000 + "<|0.00|>")

    controls = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    assert prompts == [[IDS[token] for token in ["<|startofprev|>", *"xxx<|0.00|>", *controls]]]


async def test_a_bad_request_is_refused_by_name():
    file = encoded(SHORT)
    cases = [
        (None, {}, "`file` is required"),
        (b"", {}, "`file` is empty"),
        (b"Dear all," * 500, {}, "`file` is not audio"),
        (encoded(tones(10.5)), {"stream": True}, "longer than 10 seconds (the server's --max-audio-seconds"),
        (file, {"language": "ja"}, "`language` must be one of this model's: de, en, fr"),
        (file, {"response_format": "diarized_json"}, "`response_format` should be"),
        (file, {"temperature": "warm"}, "`temperature` should be"),
        (file, {"response_format": "verbose_json", "timestamp_granularities[]": "word"}, "not `word`"),
        (file, {"timestamp_granularities[]": "segment"}, "needs the `response_format` verbose_json"),
        (file, {"response_format": "srt", "stream": True}, "`stream` needs"),
        (file, {"cache_salt": "s" * 2000, "stream": True}, "`cache_salt`"),
    ]
    async with serve_checkpoint(shared_whisper(), max_audio_seconds=10) as wire:
        for data, fields, message in cases:
            reply = await upload(wire, data, **fields)
            assert reply.status == 400 and message in reply.json["error"]["message"], reply.data
        for path, body in {"/generate": {"inputs": "Hi"}, "/v1/completions": {"prompt": "Hi"}}.items():
            assert b"use /v1/audio/transcriptions" in (await wire.post(path, body)).data
        served = await upload(wire, file, language="", chunking_strategy="auto")
        assert (served.status, served.headers["x-ignored-parameters"]) == (200, "chunking_strategy")
        assert wire.service.transcriber.budget.used == 0


async def test_a_body_that_is_no_form_or_too_large_is_refused(tmp_path):
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\n%s\r\n'
    async with serve(tmp_path) as wire:
        assert (await wire.post(path, {"file": "speech.wav"})).status == 415
        for data in (b"", part % b"cut short", part % b"\xff" + b"--b--\r\n", part % b"a" * 200 + b"--b--\r\n"):
            reply = await wire.request("POST", path, data=data, headers=form)
            assert reply.status == 400 and b"`file` is required" not in reply.data
        assert (await upload(wire, b"RIFF", prompt="a" * 2_100_000)).status == 413
        assert b"this model takes no recordings" in (await upload(wire, bytes(2_100_000))).data


async def test_a_form_has_one_file_of_any_name(tmp_path):
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    part = '--b\r\nContent-Disposition: form-data; name="file"; filename="café.wav"\r\n\r\nRIFF\r\n'
    cases = [(part.encode("cp1252"), b"this model takes no recordings"), (2 * part.encode(), b"more than one `file`")]
    async with serve(tmp_path) as wire:
        for data, message in cases:
            assert message in (await wire.request("POST", path, data=data + b"--b--\r\n", headers=form)).data


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation_config.json", "condition_on_prev_tokens", True),
        ("generation_config.json", "logprob_threshold", 0.0),
        ("generation_config.json", "language", "klingon"),
        ("generation_config.json", "lang_to_id", {"<|en|>": 5000}),
        ("generation_config.json", "no_timestamps_token_id", None),
        ("preprocessor_config.json", "hop_length", 200),
        ("preprocessor_config.json", "dither", 0.1),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(tmp_path, file, key, value):
    shutil.copytree(shared_whisper(), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | {key: value}))
    with pytest.raises(LaunchError, match=f"`{key}`") as refusal:
        read_speech_config(tmp_path, ignore_generation_config=False)
    if "--ignore-generation-config" in str(refusal.value):
        read_speech_config(tmp_path, ignore_generation_config=True)
