"""faster-whisper in a process of its own: `python -m benchmarks.speech.peer MODEL PRECISION WORKERS`.

Each line of its input has files, a language, and whether to batch. It answers with the seconds taken and the texts.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from shardline_common.process.cores import usable_cores
from shardline_common.speech import SAMPLE_RATE

# The same work as shardline's: greedy decoding, once, and no timestamps.
DECODING = {"beam_size": 1, "best_of": 1, "temperature": 0.0, "without_timestamps": True, "vad_filter": False}


def read_window(library: Any, model: Any, file: str) -> Any:
    """Return the samples, padded with silence as in Whisper's training, so that both sides encode the same spectrogram.

    Left alone, faster-whisper pads the spectrogram with zeros. Silence is not zero there, and the text changes.
    """
    samples = library.decode_audio(file)
    return np.pad(samples, (0, model.feature_extractor.n_samples - len(samples)))


def one_by_one(library: Any, model: Any, language: str | None, files: list[str]) -> list[str]:
    texts = []
    for file in files:
        samples = read_window(library, model, file)
        segments, _ = model.transcribe(samples, language=language, condition_on_previous_text=False, **DECODING)
        texts.append("".join(segment.text for segment in segments))
    return texts


def in_one_batch(library: Any, model: Any, language: str | None, files: list[str]) -> list[str]:
    """faster-whisper batches the clips of one recording, so the files are joined."""
    recordings = [read_window(library, model, file) for file in files]
    ends = np.cumsum([0, *map(len, recordings)]) / SAMPLE_RATE
    clips = [{"start": float(ends[index]), "end": float(ends[index + 1])} for index in range(len(files))]
    segments, _ = library.BatchedInferencePipeline(model).transcribe(
        np.concatenate(recordings), language=language, clip_timestamps=clips, batch_size=len(files), **DECODING
    )
    return [segment.text for segment in segments]


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # CTranslate2 would import it, and share its OpenMP.
    import faster_whisper

    path, precision, workers = sys.argv[1], sys.argv[2], int(sys.argv[3])
    threads = max(usable_cores() // workers, 1)
    model = faster_whisper.WhisperModel(path, "cpu", compute_type=precision, cpu_threads=threads, num_workers=workers)
    with ThreadPoolExecutor(workers) as pool:
        for line in sys.stdin:
            files, language, is_batched = json.loads(line)
            transcribe = partial(in_one_batch if is_batched else one_by_one, faster_whisper, model, language)
            size = -(-len(files) // workers)
            start = time.perf_counter()
            shares = list(pool.map(transcribe, [files[first : first + size] for first in range(0, len(files), size)]))
            seconds = time.perf_counter() - start
            print(json.dumps([seconds, [text.strip() for share in shares for text in share]]), flush=True)


if __name__ == "__main__":
    main()
