"""Divides the decoding sequences among the steps in flight, so that every pipeline stage has a step to work on."""

from shardline_router.scheduling.sequence import Sequence


def micro_batch(running: list[Sequence], steps_in_flight: int) -> list[Sequence]:
    """Return the sequences that may get rows in the next step, in their order.

    A decoding sequence needs the token of its last step, so it waits until that has been through all stages. A prompt
    does not wait: its chunks follow each other through the stages.
    """
    decoding = [sequence for sequence in running if _is_decoding(sequence)]
    share = -(-len(decoding) // steps_in_flight)
    answered = [sequence for sequence in decoding if sequence.horizon == sequence.computed]
    deferred = set(decoding).difference(answered[:share])
    return [sequence for sequence in running if sequence not in deferred]


def _is_decoding(sequence: Sequence) -> bool:
    return not sequence.encoding and sequence.rows_left <= 1 and sequence.computed >= sequence.spans_end
