"""A window of audio as the shards take it."""

from shardline_common.modalities import AUDIO
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.request import AudioWindow


def add_audio(admit: pb.Admit, window: AudioWindow, source_length: int) -> None:
    """Give a message that is otherwise complete its source, and the rules for its transcript."""
    admit.media.add(modality=AUDIO, data=bytes(window.frames), source_length=source_length)
    constraint = admit.constraint
    constraint.language_ids.extend(window.language_ids)
    constraint.forced_tokens.update(dict(enumerate(window.after_language, start=1)))
    constraint.begin_index = window.transcript_start
    if window.first_timestamp_id is not None:
        rules = pb.Timestamps(
            first_control_id=admit.limits.eos_token_ids[0],
            first_id=window.first_timestamp_id,
            max_initial=window.max_initial_timestamp,
        )
        constraint.timestamps.CopyFrom(rules)
