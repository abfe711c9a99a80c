"""Hands a call's answers to the step loop: as they are, behind a shared prefix, or through a beam search."""

from collections.abc import Sequence
from itertools import groupby

from shardline_router.admission.validation import Validated
from shardline_router.backend.answer import AnswerWriter
from shardline_router.backend.beam_search import BeamSearch
from shardline_router.backend.dispatcher import Dispatcher
from shardline_router.backend.shared_prefix import PrefixWriter, shared_length
from shardline_router.backend.writer import Writer


def queue_answers(
    validated: Sequence[Validated], answers: Sequence[AnswerWriter], dispatcher: Dispatcher
) -> list[Writer]:
    """Return every writer that the dispatcher may hold for these answers, from now until the call ends."""
    if all(each.request.shares_prefix for each in validated):
        return _queue_behind_prefix(answers, dispatcher)
    writers: list[Writer] = []
    for index, group in groupby(answers, lambda answer: answer.position[0]):
        own = list(group)
        if validated[index].request.beams is None:
            dispatcher.add(own)
            writers += own
        else:
            search = BeamSearch(validated[index], own, dispatcher)
            search.start()
            writers += search.writers
    return writers


def _queue_behind_prefix(answers: Sequence[AnswerWriter], dispatcher: Dispatcher) -> list[Writer]:
    writers: list[Writer] = list(answers)
    length = shared_length([answer.sequence for answer in answers])
    if length:
        writers.insert(0, PrefixWriter(answers, length))
    dispatcher.add(writers)
    return writers
