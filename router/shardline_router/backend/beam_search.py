"""Beam search above the engine. In each round, every beam is a sequence that asks for one token and its alternatives.

A beam is admitted as a preempted answer would be, with all its tokens, so the shards apply every constraint and
penalty as usual. Its parent is the beam that it extends, so it computes one row. Tokens go to the request's
`AnswerWriter`s once all beams agree on them.
"""

from collections.abc import Iterator
from collections.abc import Sequence as Listed

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.validation import Validated
from shardline_router.backend.answer import ABORTED, AnswerWriter
from shardline_router.backend.beams import Beam, BeamSet, Candidate, Choice
from shardline_router.backend.dispatcher import Dispatcher
from shardline_router.core.errors import GenerationFailed
from shardline_router.scheduling.sequence import Sequence

MOST_EOS_ALTERNATIVES = 64
"""A beam gets an extra alternative for each EOS token, up to this many."""


class BeamWriter:
    """Owns the sequence of one beam at a time."""

    def __init__(self, search: "BeamSearch", answer: AnswerWriter) -> None:
        self._search = search
        self.context = answer.context
        self.sequence = answer.sequence  # A placeholder, which is never queued.
        self.alternatives: pb.Tokens | None = None
        """For the beam's next token, once its sequence has finished."""

    @property
    def generated_tokens(self) -> int:
        return sum(answer.generated_tokens for answer in self._search.answers)

    def start(self, now: float) -> None:
        for answer in self._search.answers:
            if not answer.started:
                answer.sequence.cached_tokens = self.sequence.cached_tokens
                answer.start(now)

    def advance(self, generation: pb.Generation, now: float) -> bool:
        if generation.finish == pb.FINISH_REASON_ERROR:
            self.context.fail(GenerationFailed(generation.error))
            return True
        if generation.prefill_tokens.ids:
            scored = pb.Generation(
                prefill_tokens=generation.prefill_tokens, prefill_top_tokens=generation.prefill_top_tokens
            )
            self._search.answers[0].advance(scored, now)
        if not generation.finish:
            return False
        self.alternatives = generation.top_tokens[0] if generation.top_tokens else pb.Tokens()
        self._search.beam_done(now)
        return True

    def abort(self) -> None:
        self.context.fail(GenerationFailed(ABORTED))


class BeamSearch:
    def __init__(self, validated: Validated, answers: Listed[AnswerWriter], dispatcher: Dispatcher) -> None:
        """The answers' own sequences are never queued."""
        request, admit = validated.request, validated.admit
        assert request.beams is not None
        self.answers = answers
        self._validated = validated
        self._dispatcher = dispatcher
        self._beams = BeamSet(request.beams, admit.limits.max_new_tokens)
        self._eos = frozenset(() if admit.limits.ignore_eos else admit.limits.eos_token_ids)
        self._stops = [stop for stop in request.stop if stop]
        self._delivered = 0
        """How many tokens the answers have been given."""

        width = self._beams.width
        self.writers = [BeamWriter(self, answers[0]) for _ in range(2 * width)]
        """One half runs a round, while the other keeps the round before as its parents."""
        self._current, self._previous = self.writers[:width], self.writers[width:]

    def start(self) -> None:
        width = self._beams.width
        admit = pb.Admit()
        admit.CopyFrom(self._validated.admit)
        # Enough that a full width of beams runs on, even if all the tokens that end one are among the best.
        needed = width + max(width, min(len(self._eos), MOST_EOS_ALTERNATIVES))
        admit.scoring.top_n_tokens = max(needed, admit.scoring.top_n_tokens)
        self._queue_round(admit, parents=[None])

    def beam_done(self, now: float) -> None:
        """Begin the next round or end the search, once every beam of this round has its alternatives."""
        writers = self._current[: len(self._beams.running)]
        if any(writer.alternatives is None for writer in writers):
            return
        self._dispatcher.remove(self._previous)
        for answer in self.answers:
            answer.weight_versions.append(answer.context.weight_version())
        is_last = len(self._beams.running[0].choices) + 1 == self._validated.prompt.max_new_tokens
        max_time = self._validated.request.max_time
        if max_time is not None and now - self.answers[0].started >= max_time:
            is_last = True
        parents = self._beams.advance(self._candidates(writers), lambda beam: is_last or self._ends(beam))
        if not self._beams.running:
            self._dispatcher.remove(self._current)
            self._finish(now)
            return

        certain = self._beams.certain_length(self._delivered)
        if certain > self._delivered:
            for answer in self.answers:
                self._deliver(answer, self._beams.running[0].choices[self._delivered : certain], now)
            self._delivered = certain
        admit = pb.Admit()
        admit.CopyFrom(writers[0].sequence.admit)  # It has the adapter's present slot.
        admit.scoring.ClearField("prefill_from")
        self._current, self._previous = self._previous, self._current
        self._queue_round(admit, [writers[index].sequence for index in parents])

    def _queue_round(self, admit: pb.Admit, parents: Listed[Sequence | None]) -> None:
        first, running = self.answers[0].sequence, self._beams.running
        admit.limits.max_new_tokens = len(running[0].choices) + 1
        for writer, beam, parent in zip(self._current, running, parents, strict=False):
            sequence = Sequence(admit, first.salts, self._validated.token_ids, first.priority, first.tenant, first.call)
            sequence.token_ids.extend(beam.token_ids)
            sequence.parent = parent
            sequence.keep = True
            writer.sequence = sequence
            writer.alternatives = None
        self._dispatcher.add(self._current[: len(running)])

    def _candidates(self, writers: Listed[BeamWriter]) -> Iterator[Candidate]:
        reported = self._validated.request.top_n_tokens
        for index, (beam, writer) in enumerate(zip(self._beams.running, writers, strict=True)):
            top = writer.alternatives
            assert top is not None
            alternatives = pb.Tokens(ids=top.ids[:reported], logprobs=top.logprobs[:reported])
            is_forced = len(beam.choices) in self._validated.admit.constraint.forced_tokens
            for token_id, logprob in zip(top.ids, top.logprobs, strict=True):
                score = beam.score if is_forced else beam.score + logprob  # As in transformers, a forced token is free.
                yield Candidate(score, index, Choice(token_id, logprob, alternatives))

    def _ends(self, beam: Beam) -> bool:
        return beam.choices[-1].id in self._eos or (bool(self._stops) and self._has_stop(beam))

    def _has_stop(self, beam: Beam) -> bool:
        request, tokenizer = self._validated.request, self.answers[0].context.tokenizer
        stops = [stop.encode(errors="surrogatepass") for stop in self._stops]
        last_choices = beam.choices[-max(map(len, stops)) :]  # A token has at least one byte.
        ending = b"".join(tokenizer.token_bytes(choice.id) for choice in last_choices)
        if not any(stop in ending for stop in stops):
            return False
        if request.reader is None:
            return True
        # In a chat, a stop string within reasoning or a tool call has no effect.
        reader = request.reader(self._stops, request.keep_stop)
        detokenizer = tokenizer.detokenizer(self._validated.token_ids)
        for token_id in beam.token_ids:
            is_skipped = request.skip_special_tokens and token_id in tokenizer.special_ids
            reader.add(token_id, detokenizer.add(token_id), shown=not is_skipped)
        return reader.stop is not None

    def _finish(self, now: float) -> None:
        if not self._beams.finished:
            self.answers[0].context.fail(GenerationFailed("the constraints leave no token for any beam"))
            return
        for answer, beam in zip(self.answers, self._beams.answers(len(self.answers)), strict=True):
            # The answer's writer finds a stop string itself. As on the shards, the limit ranks above EOS.
            finish = pb.FINISH_REASON_LENGTH
            if beam.choices[-1].id in self._eos and len(beam.choices) < self._validated.prompt.max_new_tokens:
                finish = pb.FINISH_REASON_EOS_TOKEN
            self._deliver(answer, beam.choices[self._delivered :], now, finish)

    @staticmethod
    def _deliver(
        answer: AnswerWriter, choices: Listed[Choice], now: float, finish: pb.FinishReason = pb.FINISH_REASON_UNFINISHED
    ) -> None:
        """Give tokens to an answer, as if its own sequence had generated them."""
        tokens = pb.Tokens(ids=[choice.id for choice in choices], logprobs=[choice.logprob for choice in choices])
        answer.sequence.token_ids.extend(tokens.ids)
        alternatives = [choice.alternatives for choice in choices]
        answer.advance(pb.Generation(tokens=tokens, top_tokens=alternatives, finish=finish), now)
