"""Decoding uploads, and their spectrograms."""

import io
import random
import socket
import wave

import numpy as np
import pytest
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from shardline_common.languages import NAMES, language_code
from shardline_router.admission.recording import decode
from shardline_router.admission.spectrogram import log_mel
from shardline_router.core.errors import InvalidRequest
from tests.speech import RATE, encoded, tones
from tests.vision import encoded as encoded_image
from tests.vision import picture

FORMATS = [("mp3", "libmp3lame"), ("ipod", "aac"), ("ogg", "libopus"), ("webm", "libopus"), ("flac", "flac")]


def wav(samples, rate):
    """Write `[samples, channels]` without FFmpeg."""
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        output.writeframes((samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def assert_same_sound(found, expected, tolerance):
    assert len(found) == pytest.approx(len(expected), abs=RATE / 20)
    length = min(len(found), len(expected))
    assert np.std(found[:length] - expected[:length]) < tolerance * np.std(expected)


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_each_format_decodes_to_the_sound_that_went_in(container, codec):
    stereo = np.stack([tones(1.5, rate=48_000)] * 2, axis=1)
    file = encoded(stereo, container, codec, 48_000, "stereo")
    assert_same_sound(decode(file, 10), tones(1.5), tolerance=0.2)
    with pytest.raises(InvalidRequest, match=r"longer than 1\.2 seconds"):
        decode(file, 1.2)


@pytest.mark.parametrize(("rate", "channels"), [(8_000, 1), (11_025, 3), (16_000, 17), (44_100, 2), (192_000, 2)])
def test_any_rate_is_resampled_and_all_channels_count_alike(rate, channels):
    samples = np.stack([tones(1, seed, rate) for seed in range(channels)], axis=1)
    expected = np.mean([tones(1, seed) for seed in range(channels)], axis=0)
    assert_same_sound(decode(wav(samples, rate), 10), expected, tolerance=0.06)


def test_joined_files_may_change_their_rate_and_channels():
    first = encoded(tones(1), "adts", "aac")
    second = encoded(np.stack([tones(1, rate=32_000)] * 2, axis=1), "adts", "aac", 32_000, "stereo")
    assert len(decode(first + second, 10)) == pytest.approx(2 * RATE, rel=0.15)


def test_a_tag_within_an_mp3_and_a_file_that_breaks_off_lose_little():
    mp3 = encoded(tones(2), "mp3", "libmp3lame")
    assert mp3.startswith(b"ID3")
    assert len(decode(mp3 + mp3, 10)) == pytest.approx(4 * RATE, rel=0.1)
    for file in (mp3, encoded(tones(2), "webm", "libopus"), encoded(tones(2), "flac", "flac"), encoded(tones(2))):
        assert RATE < len(decode(file[: len(file) * 4 // 5], 10)) < 2 * RATE


def test_a_small_file_of_many_hours_is_refused_without_decoding(monkeypatch):
    monkeypatch.delattr("shardline_router.admission.recording._read_samples")
    with pytest.raises(InvalidRequest, match="longer than 3600 seconds"):
        decode(wav(np.zeros((20_000, 1)), rate=1), 3600)


def test_what_is_no_sound_is_refused():
    files = {
        "is not audio": encoded_image(picture()),
        "without any sound": wav(np.zeros((0, 1)), RATE),
        "sample rate of 1 Hz": wav(np.zeros((5, 2)), 1),
        "sample rate of 20000003 Hz": wav(np.zeros((100, 1)), 20_000_003),
        "not finite": encoded(np.full(100, np.nan, np.float32)),
    }
    for message, file in files.items():
        with pytest.raises(InvalidRequest, match=message):
            decode(file, 10)


def test_a_playlist_opens_no_file_and_no_url(tmp_path, monkeypatch):
    (tmp_path / "private.mp3").write_bytes(encoded(tones(1), "mp3", "libmp3lame"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in ("private.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/private.mp3"):
            concat = f"ffconcat version 1.0\nfile {target}\n"
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (concat, hls):
                with pytest.raises(InvalidRequest, match="is not audio"):
                    decode(playlist.encode(), 10)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_damaged_file_is_decoded_or_refused():
    draw, refused = random.Random(0), 0
    files = [encoded(tones(0.3), *each) for each in [*FORMATS, ("wav", "pcm_s16le")]]
    for _ in range(100):
        file = bytearray(draw.choice(files))
        start = draw.randrange(draw.choice([64, len(file)]))
        file[start : start + draw.choice([4, len(file)])] = draw.choice([bytes(4), b"\xff" * 4, draw.randbytes(4)])
        try:
            assert np.isfinite(log_mel(decode(bytes(file), 10), 80, 100)).all()
        except InvalidRequest:
            refused += 1
    assert 10 < refused < 90


@pytest.mark.parametrize(("bins", "seconds"), [(80, 0.001), (128, 7.3), (80, 30), (80, 35.0137)])
def test_the_spectrogram_is_that_of_transformers(bins, seconds):
    samples = tones(seconds) + np.random.default_rng(0).normal(0, 0.01, round(seconds * RATE)).astype(np.float32)
    extract = transformers.WhisperFeatureExtractor(feature_size=bins)
    padding = "longest" if seconds > 30 else "max_length"
    (expected,) = extract(samples, sampling_rate=RATE, truncation=False, padding=padding).input_features
    np.testing.assert_allclose(log_mel(samples, bins, 3000), expected.T, atol=2e-4)


def test_the_languages_are_those_of_transformers():
    assert NAMES == LANGUAGES
    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE
    assert [language_code(each) for each in ("pt-BR", "<|de|>", "EN")] == ["pt", "de", "en"]
