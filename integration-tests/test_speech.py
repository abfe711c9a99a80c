"""Published Whisper checkpoints through the launcher, against transformers and with OpenAI's own package."""

import asyncio
from pathlib import Path

import pytest

from shardline_router.admission.recording import decode
from tests import clients
from tests.in_process import serve_checkpoint
from tests.server import launch
from tests.speech import RATE, StockWhisper, encoded, upload

pytestmark = pytest.mark.long

RECORDING = Path(__file__).parents[1] / "benchmarks/speech/recording.ogg"
TINY = "openai/whisper-tiny"


@pytest.mark.parametrize("model", [TINY, "openai/whisper-base"])
async def test_the_text_is_that_of_transformers(hub_model, model):
    path, samples = hub_model(model), decode(RECORDING.read_bytes(), 60)
    stock, start = StockWhisper(path), samples[: 6 * RATE]
    assert len(samples) > 30 * RATE
    async with serve_checkpoint(path) as wire:
        long, short = await asyncio.gather(
            upload(wire, RECORDING.read_bytes(), response_format="verbose_json"),
            upload(wire, encoded(start), language="en", prompt="A story."),
        )

    segments = stock.segments(samples, return_timestamps=True)
    duration = long.json["duration"]
    assert [each["text"] for each in long.json["segments"]] == [text for _, _, text in segments]
    assert [each["end"] for each in long.json["segments"]] == pytest.approx(
        [min(end, duration) for _, end, _ in segments]
    )
    assert long.json["language"] == "english"
    assert short.json["text"] == stock.text(start, language="en", prompt="A story.")
    assert "lighthouse" in short.json["text"]


def test_openai_reads_every_format_and_a_stream(hub_model, tmp_path):
    def ask(url, path):
        from pathlib import Path

        import openai

        audio = openai.OpenAI(base_url=f"{url}/v1", api_key="-").audio
        body = {"model": "whisper-1", "file": Path(path)}
        typed = {
            "json": audio.transcriptions.create(**body),
            "verbose": audio.transcriptions.create(
                **body, response_format="verbose_json", timestamp_granularities=["segment"], temperature=0
            ),
            "translation": audio.translations.create(**body, response_format="verbose_json"),
        }
        replies = {name: type(reply).model_validate(reply.to_dict()).to_dict() for name, reply in typed.items()}
        replies |= {name: audio.transcriptions.create(**body, response_format=name) for name in ("text", "srt", "vtt")}
        replies["events"] = [event.to_dict() for event in audio.transcriptions.create(**body, stream=True)]
        try:
            audio.transcriptions.create(model="whisper-1", file=("notes.mp3", b"These are no sounds."))
        except openai.BadRequestError as error:
            replies["refused"] = error.param
        return replies

    hub_model(TINY)
    file = tmp_path / "speech.m4a"
    file.write_bytes(encoded(decode(RECORDING.read_bytes(), 60)[: 4 * RATE], "ipod", "aac"))
    with launch(TINY) as server:
        replies = clients.run(ask, server.url, str(file))
        assert "WARN" not in server.logs and "/v1/audio/transcriptions -F file=@" in server.logs

    text, (*deltas, done) = replies["json"]["text"], replies["events"]
    assert "lighthouse" in text and "lighthouse" in replies["translation"]["text"]
    assert text == replies["text"].removesuffix("\n") == done["text"] == "".join(each["delta"] for each in deltas)
    first = replies["verbose"]["segments"][0]
    assert first["no_speech_prob"] < 0.5 and -1 < first["avg_logprob"] < 0
    assert replies["srt"].startswith("1\n00:00:00,000 --> ") and first["text"].strip() in replies["srt"]
    assert replies["vtt"].startswith("WEBVTT\n\n00:00:00.000 --> ")
    assert replies["refused"] == "file"
