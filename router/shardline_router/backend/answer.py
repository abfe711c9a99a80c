"""The output processor: detokenizes what the shards generate for one answer, and checks its stop conditions."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from shardline_common.prediction import PredictionCursor
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.parameters import choice_seed
from shardline_router.admission.validation import Validated
from shardline_router.backend.alternatives import Alternatives
from shardline_router.core.errors import GenerationFailed
from shardline_router.core.request import Finish, FinishReason, PredictionUsage, PromptToken, Timings, Token, Update
from shardline_router.scheduling.sequence import Sequence, new_call
from shardline_router.telemetry.metrics import RequestMetrics
from shardline_router.telemetry.tracing import CallSpan
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer

ABORTED = "the request was aborted through the training API"
_REASONS = {pb.FINISH_REASON_LENGTH: FinishReason.LENGTH, pb.FINISH_REASON_EOS_TOKEN: FinishReason.EOS_TOKEN}


@dataclass(frozen=True, slots=True, kw_only=True)
class CallContext:
    """What the answers of one call share. Times are on the monotonic clock."""

    tenant: str
    request_id: str
    weight_version: Callable[[], str]
    tokenizer: Tokenizer
    metrics: RequestMetrics
    deliver: Callable[[Update], None]
    fail: Callable[[GenerationFailed], None]
    arrived: float
    queued: float
    span: CallSpan | None
    call: int = field(default_factory=new_call)


class AnswerWriter:
    """Owns one answer's `Sequence`, and turns each `Generation` for it into an `Update` for the call's stream."""

    def __init__(
        self, validated: Validated, request_index: int, index: int, context: CallContext, prefill: list[PromptToken]
    ) -> None:
        """`index` is the answer's number in its request. They all share `prefill`, the prompt's logprobs.

        Only the first answer computes those.
        """
        self.sequence = Sequence(
            validated.admit,
            validated.salts,
            validated.token_ids,
            priority=validated.request.priority,
            tenant=context.tenant,
            call=context.call,
        )
        if validated.request.sampling.temperature:
            self.sequence.seed = choice_seed(validated.request.sampling, self.sequence.seed, index)
        self.context = context
        self._request = request = validated.request
        self.position = request_index, index
        self._special_ids = context.tokenizer.special_ids
        self._detokenizer = context.tokenizer.detokenizer(self.sequence.token_ids)
        stops = [stop for stop in request.stop if stop]
        self._reader = None
        self._stops = None
        if request.reader:  # A chat reply's parser looks for the stop strings itself.
            self._reader = request.reader(stops, request.keep_stop)
        elif stops:
            self._stops = StopStrings(stops, cut=request.cut_stop, keep=request.keep_stop)
        self._stop_ids = [array("I", run) for run in request.stop_token_ids if run]
        self._prediction = None
        if self.sequence.has_prediction:
            self._prediction = PredictionCursor(validated.admit.prediction)

        self._prefill = prefill
        if index:
            self.sequence.unscored = self.sequence.prompt_length
        elif request.prompt_logprobs:
            first = self.sequence.token_ids[0]
            self._prefill.append(PromptToken(first, context.tokenizer.token_text(first), None))
        self._routes = validated.routes
        if self._routes is not None:
            if index:
                self._routes = self._routes.branch(self.sequence.prompt_length - 1)
            self.sequence.unrouted = self._routes.start
        self._contents: list[str] = []
        """For each generated token, the text that it adds to the answer."""
        self.weight_versions: list[str] = []
        """For each generated token, if a beam search delivers them later than they were computed."""
        self._last_tokens: list[Token] = []
        self._speculated = self.grammar_wait_ns = 0
        self.started = self.first_token = self._last_token = 0.0

    @property
    def generated_tokens(self) -> int:
        return len(self._contents)

    def start(self, now: float) -> None:
        """Note an admission. Only the first counts: time lost to a preemption is inference time."""
        if not self.started:
            self.started = now
            self.context.metrics.prompt_tokens.inc(self.sequence.prompt_length + self.sequence.source_length)
            self.context.metrics.cached_tokens.inc(self.sequence.cached_tokens or 0)

    def advance(self, generation: pb.Generation, now: float) -> bool:
        """Deliver what a step generated, and say whether the answer is over. The scheduler has confirmed the step."""
        finish = generation.finish
        if finish == pb.FINISH_REASON_ERROR:
            self.context.fail(GenerationFailed(generation.error))
            return True
        self.grammar_wait_ns += generation.grammar_wait_ns
        if self._routes is not None and generation.HasField("routes"):
            self._routes.add(generation.routes)
        if not self._contents:
            self._add_prefill(generation)
        tokens, reason = self._tokens(generation, _REASONS.get(finish))
        if not tokens and not reason:
            return False
        if not reason and self._request.max_time is not None and now - self.started >= self._request.max_time:
            reason = FinishReason.LENGTH

        metrics = self.context.metrics
        proposed = generation.drafts_proposed
        if proposed:
            metrics.observe_drafts(proposed, generation.drafts_accepted)
        update = Update(*self.position, tokens)
        if self.first_token:
            metrics.between_tokens.observe(now - self._last_token)
        else:
            self.first_token = now
            metrics.first_token.observe(now - self.context.arrived)
            update.prefill = self._prefill
        self._last_token = now
        self._last_tokens = tokens
        if reason:
            update.finish = self._finish(reason, tokens, generation.vector, now)
        self.context.deliver(update)
        return reason is not None

    def abort(self) -> None:
        """End the answer now. The dispatcher has removed it."""
        if not self._request.keep_aborted:
            self.context.fail(GenerationFailed(ABORTED))
            return
        now = monotonic()
        self.started = self.started or now
        update = Update(*self.position, [])
        if not self.first_token:
            self.first_token = now
            update.prefill = self._prefill
        update.finish = self._finish(FinishReason.ABORT, self._last_tokens, b"", now)
        self.context.deliver(update)

    def _tokens(
        self, generation: pb.Generation, reason: FinishReason | None
    ) -> tuple[list[Token], FinishReason | None]:
        """The step's tokens up to the first that completes a stop, and the reason if the answer ends with them."""
        request, stops = self._request, self._stops
        # The scheduler has copied the ids out of the message already, and reading them there again is slower.
        ids = self.sequence.token_ids[self.sequence.prompt_length + len(self._contents) :]
        logprobs, accepted = generation.tokens.logprobs, generation.drafts_accepted
        weight_version = self.context.weight_version()
        tokens = []
        for index, token_id in enumerate(ids):
            special = token_id in self._special_ids
            text = self._detokenizer.add(token_id)
            final = reason is not None and index == len(ids) - 1
            shown = not (special and request.skip_special_tokens)
            is_eos = final and self._is_eos(token_id, reason)
            if is_eos and not request.keep_stop and (special or request.cut_stop):
                shown = False
            if stops:
                content = stops.add(text, shown=shown)
            elif shown:
                content = text
            else:
                content = ""
            token = Token(token_id, text, content, logprobs[index], special, index < accepted)
            if self.weight_versions:
                weight_version = self.weight_versions[len(self._contents)]
            token.weight_version = weight_version
            if request.top_n_tokens:
                token.alternatives = Alternatives(generation.top_tokens[index], self.context.tokenizer)
            if self._reader:
                if is_eos and not shown:  # The parser must not take the final EOS for one of its markers.
                    token.events = ()
                else:
                    token.events = self._reader.add(token_id, text, shown=shown)
            tokens.append(token)
            self._contents.append(content)
            if self._prediction:
                self._prediction.advance(token_id)
            if token.speculated:
                self._speculated += 1
            if self._found_stop() or (self._stop_ids and self._ends_with_stop_ids()):
                # TGI ranks the limit and EOS above a stop string, but a text that was cut must say why.
                if final and not request.cut_stop:
                    return tokens, reason
                return tokens, FinishReason.STOP_SEQUENCE
        return tokens, reason

    def _found_stop(self) -> str | None:
        if self._reader:
            return self._reader.stop
        return self._stops.match if self._stops else None

    def _is_eos(self, token_id: int, reason: FinishReason | None) -> bool:
        limits = self.sequence.admit.limits
        return reason == FinishReason.EOS_TOKEN or (not limits.ignore_eos and token_id in limits.eos_token_ids)

    def _ends_with_stop_ids(self) -> bool:
        generated = len(self._contents)
        token_ids, end = self.sequence.token_ids, self.sequence.prompt_length + generated
        return any(len(run) <= generated and token_ids[end - len(run) : end] == run for run in self._stop_ids)

    def _add_prefill(self, generation: pb.Generation) -> None:
        tokenizer, scored = self.context.tokenizer, generation.prefill_tokens
        ranks = scored.ranks or [0] * len(scored.ids)
        entries = zip(scored.ids, scored.logprobs, generation.prefill_top_tokens, ranks, strict=True)
        for token_id, logprob, top, rank in entries:
            alternatives = Alternatives(top, tokenizer) if top.ids else ()
            self._prefill.append(PromptToken(token_id, tokenizer.token_text(token_id), logprob, alternatives, rank))

    def _finish(self, reason: FinishReason, tokens: list[Token], vector: bytes, now: float) -> Finish:
        if tokens:
            self._flush_into(tokens[-1])
        stop = self._found_stop()
        if stop and self._reader:
            reason = FinishReason.STOP_SEQUENCE  # It may have been in text that was held back until the end.
        generated, arrived, queued = len(self._contents), self.context.arrived, self.context.queued
        timings = Timings(
            total=now - arrived,
            validation=queued - arrived,
            queue=self.started - queued,
            inference=now - self.started,
            first_token=self.first_token - arrived,
            per_token=(now - self.started) / max(generated, 1),
            grammar=self.grammar_wait_ns / 1e9,
        )
        self.context.metrics.observe_answer(generated, timings)
        prediction = None
        if self._prediction:
            prediction = PredictionUsage(self._prediction.accepted, self._prediction.rejected)
        if self._routes is not None:
            self._routes.end_at(self.sequence.prompt_length + generated - 1)
        return Finish(
            reason=reason,
            text="".join(self._contents),
            generated_tokens=generated,
            speculated_tokens=self._speculated,
            cached_tokens=self.sequence.cached_tokens or 0,
            seed=self.sequence.seed if self._request.sampling.temperature else None,
            timings=timings,
            stop=stop,
            prediction=prediction,
            vector=vector,
            routes=self._routes,
        )

    def _flush_into(self, last: Token) -> None:
        """Give the last token the text that was held back, and U+FFFD for a character that it leaves incomplete."""
        if self._stops and self._stops.found and self._request.cut_stop:
            return
        broken = self._detokenizer.flush()
        if not last.special:
            last.text += broken
        if self._stops:
            last.content += self._stops.flush()
        last.content += broken
        self._contents[-1] = last.content
        if self._reader:
            last.events = [*last.events, *self._reader.finish(broken)]
