"""A tiny random Whisper, recordings in any format, and transformers' transcripts."""

import atexit
import functools
import io
import shutil
import tempfile
from pathlib import Path

import aiohttp
import av
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.checkpoints import randomize

RATE = 16_000
WINDOW_SECONDS = 2
LANGUAGES = ["<|en|>", "<|de|>", "<|fr|>"]
CONTROLS = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES, "<|translate|>", "<|transcribe|>"]
CONTROLS += ["<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]
TIMESTAMPS = [f"<|{index / 50:.2f}|>" for index in range(50 * WINDOW_SECONDS + 1)]
VOCABULARY = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *CONTROLS, *TIMESTAMPS]
IDS = {token: index for index, token in enumerate(VOCABULARY)}
EOS, START = IDS["<|endoftext|>"], IDS["<|startoftranscript|>"]


def tiny_whisper(directory, *, seed=0, multilingual=True, **generation):
    """Keywords go into its generation config."""
    ends = {"eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": EOS, "decoder_start_token_id": START}
    stack = {"layers": 2, "attention_heads": 3, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=len(VOCABULARY),
        d_model=48,
        max_source_positions=50 * WINDOW_SECONDS,
        max_target_positions=24,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stack.items()},
        **ends,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    randomize(model, seed)
    with torch.no_grad():
        for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
            convolution.weight *= convolution.in_channels**-0.5
        model.proj_out.weight[:EOS] *= 2  # or the timestamps together would always outweigh the text

    settings = {
        "max_length": 24,
        "is_multilingual": multilingual,
        "no_timestamps_token_id": IDS["<|notimestamps|>"],
        "prev_sot_token_id": IDS["<|startofprev|>"],
        "max_initial_timestamp_index": 10,
        # Only ASCII is written, so that any run of tokens is a text.
        "suppress_tokens": [index for index, token in enumerate(VOCABULARY) if not token.isascii() and token != "Ġ"],
        "begin_suppress_tokens": [IDS["Ġ"], EOS],
    }
    settings["suppress_tokens"] += [IDS[token] for token in CONTROLS[1:-1] if token not in LANGUAGES]
    if multilingual:
        settings["lang_to_id"] = {token: IDS[token] for token in LANGUAGES}
        settings["task_to_id"] = {task: IDS[f"<|{task}|>"] for task in ("transcribe", "translate")}
    model.generation_config = transformers.GenerationConfig(**(ends | settings | generation))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    transformers.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS).save_pretrained(directory)

    tokenizer = Tokenizer(models.BPE({token: IDS[token] for token in VOCABULARY[:EOS]}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(TIMESTAMPS)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@functools.cache
def shared_whisper():
    """Tests must not change it."""
    directory = Path(tempfile.mkdtemp(prefix="whisper-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return tiny_whisper(directory)


def tones(seconds, seed=0, rate=RATE):
    """Return a melody, as float32 samples. Its notes last a quarter of a second."""
    time = np.arange(round(seconds * rate)) / rate
    notes = np.random.default_rng(seed).uniform(200, 3000, int(4 * seconds) + 1)
    return (0.4 * np.sin(2 * np.pi * notes[(4 * time).astype(int)] * time)).astype(np.float32)


def encoded(samples, container="wav", codec="pcm_f32le", rate=RATE, layout="mono"):
    """Return a file of `samples`, which are `[samples]` or `[samples, channels]`."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


async def upload(wire, file, route="transcriptions", headers=None, **fields):
    form = aiohttp.FormData(default_to_multipart=True)
    if file is not None:
        form.add_field("file", file, filename="recording")
    for name, value in fields.items():
        form.add_field(name, str(value))
    return await wire.request("POST", f"/v1/audio/{route}", data=form, headers=headers)


class StockWhisper:
    def __init__(self, path):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(path, dtype=torch.float32)
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(path)
        self.tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        self.eos = self.model.generation_config.eos_token_id

    def features(self, samples):
        """A long recording is taken whole, and a short one is padded to a window."""
        padding = "longest" if len(samples) > self.extractor.n_samples else "max_length"
        inputs = self.extractor(samples, sampling_rate=RATE, truncation=False, padding=padding, return_tensors="pt")
        return inputs.input_features

    def segments(self, samples, prompt=None, **options):
        """Return the start, the end and the text of each segment."""
        if prompt:
            ids = self.tokenizer.encode(f"<|startofprev|> {prompt}", add_special_tokens=False).ids
            options["prompt_ids"] = torch.tensor(ids)
        output = self.model.generate(self.features(samples), return_segments=True, **options)
        return [
            (float(each["start"]), float(each["end"]), self._text(each["tokens"])) for each in output["segments"][0]
        ]

    def text(self, samples, **options):
        return "".join(text for _, _, text in self.segments(samples, **options)).lstrip()

    def _text(self, token_ids):
        return self.tokenizer.decode([token_id for token_id in token_ids.tolist() if token_id < self.eos])
