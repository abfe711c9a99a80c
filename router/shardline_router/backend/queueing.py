"""Hands a call's answers to the step loop: behind the prefix that they share, or through a beam search."""

from collections.abc import Sequence
from itertools import groupby

from shardline_router.admission.validation import Validated
from shardline_router.backend.answer import AnswerWriter
from shardline_router.backend.beam_search import BeamSearch
from shardline_router.backend.dispatcher import Dispatcher
from shardline_router.backend.shared_prefix import PrefixWriter, share_source, shared_length
from shardline_router.backend.writer import Writer
from shardline_router.core.request import Request


def queue_answers(
    validated: Sequence[Validated], answers: Sequence[AnswerWriter], dispatcher: Dispatcher
) -> list[Writer]:
    """Return every writer that the dispatcher may hold for these answers, from now until the call ends."""
    if all(each.request.shares_prefix for each in validated):
        return _queue_behind_prefix(answers, shared_length([answer.sequence for answer in answers]), dispatcher)
    writers: list[Writer] = []
    for index, group in groupby(answers, lambda answer: answer.position[0]):
        own = list(group)
        if validated[index].request.beams is None:
            writers += _queue_samples(validated[index].request, own, dispatcher)
        else:
            search = BeamSearch(validated[index], own, dispatcher)
            search.start()
            writers += search.writers
    return writers


def _queue_samples(request: Request, samples: Sequence[AnswerWriter], dispatcher: Dispatcher) -> list[Writer]:
    """A parent computes their prompt, and each sample only its last token."""
    writers: list[Writer] = []
    if request.reports_on_prompt:  # The first computes the prompt itself, and the parent finds it in the prefix cache.
        writers, samples = [samples[0]], samples[1:]
        dispatcher.add(writers)
    length = 0
    if len(samples) > 1:
        length = shared_length([sample.sequence for sample in samples[:2]])  # They all have the same prompt.
    return writers + _queue_behind_prefix(samples, length, dispatcher)


def _queue_behind_prefix(answers: Sequence[AnswerWriter], length: int, dispatcher: Dispatcher) -> list[Writer]:
    writers: list[Writer] = list(answers)
    if length or (answers and share_source([answer.sequence for answer in answers])):
        writers.insert(0, PrefixWriter(answers, length))
    dispatcher.add(writers)
    return writers
