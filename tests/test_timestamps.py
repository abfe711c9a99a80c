"""The shard's rules for timestamps and the router's segments, against transformers on random logits."""

import random

import pytest
import torch
import transformers

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.text.segments import closed_length, cut_segments
from shardline_shard.sampling.constraint import to_mask
from shardline_shard.sampling.transcript import REMOVED, next_choices, place_timestamps

EOS, FIRST, VOCABULARY = 20, 25, 76
WINDOW = VOCABULARY - FIRST - 1


def random_transcript(seed):
    """Sample under both sets of rules, which must remove the same tokens."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    latest = draw.choice([None, 0, 3])
    config = transformers.GenerationConfig(
        eos_token_id=EOS, no_timestamps_token_id=FIRST - 1, max_initial_timestamp_index=latest
    )
    stock = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    rules = pb.Timestamps(first_control_id=EOS, first_id=FIRST, max_initial=latest)
    suppressed = draw.sample(range(EOS), 8)
    allowed = torch.from_numpy(~to_mask(suppressed, VOCABULARY))
    transcript = []
    for _ in range(draw.randrange(1, 16)):
        logits = 2 * torch.randn(VOCABULARY, generator=generator)
        logits[FIRST:] -= torch.arange(WINDOW + 1) / 12 - 1
        masked = logits.index_fill(0, torch.tensor(suppressed), -torch.inf)
        (expected,) = stock(torch.tensor([[0, *transcript]]), masked[None])
        place_timestamps(logits, next_choices(transcript, rules, VOCABULARY), FIRST, allowed)
        logits[suppressed] = REMOVED
        assert torch.equal(logits, expected.clamp(min=REMOVED))
        token = int(logits.argmax())
        if token == EOS:
            break
        transcript.append(token)
    return transcript


def test_rules_and_segments_are_those_of_transformers():
    endings = set()
    for seed in range(150):
        transcript = random_transcript(seed)
        expected, frames = transformers.WhisperForConditionalGeneration._retrieve_segment(
            seek_sequence=torch.tensor(transcript),
            seek_outputs=[None],
            time_offset=[0.0],
            timestamp_begin=FIRST,
            seek_num_frames=[2 * WINDOW],
            time_precision=1.0,
            time_precision_features=0.5,
            input_stride=2,
            prev_idx=0,
            idx=0,
            return_token_timestamps=False,
            decoder_input_ids=torch.zeros(1, 1),
        )
        cuts, advance = cut_segments(transcript, FIRST, WINDOW)

        assert 2 * advance == frames
        for cut, segment in zip(cuts, expected, strict=True):
            assert (cut.start, cut.end) == pytest.approx((float(segment["start"]), float(segment["end"])))
            assert [t for t in transcript[cut.tokens] if t < FIRST] == [
                t for t in segment["tokens"].tolist() if t < FIRST
            ]
        # What a stream has sent is never taken back.
        assert closed_length(transcript, FIRST) <= cuts[-1].tokens.stop
        endings.add((len(cuts) > 1, advance == WINDOW))
    assert len(endings) == 4
