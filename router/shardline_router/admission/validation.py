"""Turns a request into its `Admit` message: checks it, tokenizes it and applies the limits, off the event loop."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from shardline_common.modalities import AUDIO
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.audio import add_audio
from shardline_router.admission.beams import with_beams
from shardline_router.admission.defaults import CheckpointDefaults, generation_config
from shardline_router.admission.media import MediaLoader, MediaPrompt
from shardline_router.admission.parameters import check_parameters, check_token_ids, set_by, to_constraint, to_sampling
from shardline_router.admission.reasoning import to_reasoning_budget
from shardline_router.core.errors import InvalidRequest, Phrase, PromptTooLong
from shardline_router.core.limits import NO_ROUTES, Limits
from shardline_router.core.prompt import Parts
from shardline_router.core.request import Grammar, JsonSchema, Lark, Pooled, Prompt, Request
from shardline_router.core.routes import Routes
from shardline_router.core.workers import Workers
from shardline_router.grammar.checker import GrammarChecker
from shardline_router.grammar.lark import to_llguidance
from shardline_router.text.endings import CUT_MARGIN_TOKENS
from shardline_router.text.tokenizer import Tokenizer

# TGI checks no more of `max_new_tokens` than this against the context, and clients have come to rely on it.
CHECKED_NEW_TOKENS = 1024
SHORT_PROMPT = 16_384
"""A prompt of this many characters or ids is tokenized in a few milliseconds at most."""


@dataclass(frozen=True, slots=True)
class Validated:
    request: Request
    prompt: Prompt
    admit: pb.Admit
    """It has the seed of the first choice. All the choices share it, since it may hold large images."""
    token_ids: "array[int]"
    """Those of `admit`, in a form that the event loop can copy at once for each choice."""
    salts: dict[int, bytes]
    """Extra keys for the prefix cache's hashes (adapter, tenant, media), by the position from which each applies."""
    grammar_time: float = 0.0
    """Seconds that it waited for its grammar to be checked."""
    routes: Routes | None = None
    """Those of the first answer, if the request asks for routed experts."""

    def use_adapter(self, slot: int, digest: bytes) -> None:
        self.admit.adapter_slot = slot
        self.salt(digest)

    def salt(self, digest: bytes) -> None:
        """Share cached prefixes only with prompts that have the same digest."""
        self.salts[0] = digest + self.salts.get(0, b"")


@dataclass(slots=True)
class Validator:
    settings: RouterSettings
    info: pb.InfoResponse
    limits: Limits
    tokenizer: Tokenizer
    workers: Workers
    grammars: GrammarChecker
    media: MediaLoader | None
    defaults: CheckpointDefaults = field(init=False)

    def __post_init__(self) -> None:
        self.defaults = CheckpointDefaults(generation_config(self.settings), self.info, self.tokenizer.eos_token_ids)

    async def validate(self, request: Request, held: ExitStack) -> Validated:
        """Raise InvalidRequest for a bad request. The caller sets the adapter, and closes `held` to free the media."""
        if request.pooled is None and request.audio is None:
            self.check_generates()
        check_parameters(request, self.settings, self.limits)
        prepared = None
        lost_media = False
        if isinstance(request.prompt, Parts) and request.prompt.links:
            if self.media is None:
                raise InvalidRequest(Phrase("this model takes no images, but {prompt} has one"), "prompt")
            prepared = await self.media.prepare(
                request.prompt, request.add_special_tokens, self.limits.max_input_tokens
            )
            held.callback(prepared.release)
            lost_media = len(prepared.media) < len(request.prompt.links)
            cut = self._cut_before_media(request, prepared.token_ids, prepared.media)
            request = replace(request, prompt=prepared.token_ids[cut:], truncate=None)

        if request.pooled is not None:
            validated = self._build_pooled(request, request.pooled)
        else:
            size = len(request.prompt) + len(request.continuation) + len(request.prediction) + request.listed_ids
            run = self.workers.for_size(size)
            validated = await run(self._build, request)
        if prepared:
            self._add_media(validated, prepared, cut)
        if lost_media:
            validated = replace(validated, prompt=replace(validated.prompt, lost_media=True))
        if request.cache_salt is not None:
            # BLAKE2's personalization ensures that no salt gives the digest of an adapter or an image.
            salt = request.cache_salt.encode(errors="surrogatepass")
            validated.salt(hashlib.blake2s(salt, person=b"tenant").digest())
        if request.grammar is not None:
            started = time.monotonic()
            validated.admit.constraint.grammar, unenforced = await self._compile(request.grammar)
            prompt = replace(validated.prompt, unenforced=unenforced)
            validated = replace(validated, prompt=prompt, grammar_time=time.monotonic() - started)
        return validated

    def check_generates(self) -> None:
        if self.info.pooler.only:
            raise InvalidRequest("this model generates no text: use /v1/embeddings or, for a reranker, /v1/rerank")
        if AUDIO in self.info.modalities:
            raise InvalidRequest("this model takes only recordings: use /v1/audio/transcriptions")

    async def _compile(self, grammar: Grammar) -> tuple[str, list[str]]:
        """Return the grammar as the shards take it, and the keywords that it does not enforce."""
        given_up = grammar.unenforced if isinstance(grammar, Lark) else ()
        if isinstance(grammar, JsonSchema):
            loosened = await self.grammars.loosen(grammar.schema, forgiving=False)
            grammar, given_up = replace(grammar, schema=loosened.schema), loosened.unenforced
        text = await self.workers.run_short(to_llguidance, grammar, self.settings.max_grammar_bytes)
        return text, sorted({*given_up, *await self.grammars.check(text)})

    def _add_media(self, validated: Validated, prepared: MediaPrompt, cut: int) -> None:
        for image, digest in zip(prepared.media, prepared.digests, strict=True):
            start = image.start - cut
            validated.admit.media.append(image)
            validated.admit.media[-1].start = start
            validated.salts[start] = validated.salts.get(start, b"") + digest  # Files may share a span.
            if self.media and self.media.attends_both_ways:
                if image.length > self.info.max_step_rows:
                    raise InvalidRequest(
                        f"this model reads the {image.length} tokens of an image in one step, and a step has at most "
                        f"{self.info.max_step_rows} (--max-batch-prefill-tokens)",
                        "prompt",
                    )
                validated.admit.spans.add(start=start, length=image.length)

    def _cut_before_media(self, request: Request, token_ids: Sequence[int], images: Sequence[pb.Media]) -> int:
        """How many leading tokens `truncate` drops. It may not drop any part of an image."""
        if request.truncate is None:
            return 0
        cut = max(len(token_ids) - request.truncate, 0)
        if images and cut > images[0].start:
            needed = len(token_ids) - images[0].start
            rule = "{truncate} must be at least {} to keep the images whole. Given: {}"
            raise InvalidRequest(Phrase(rule, needed, request.truncate), "truncate")
        return cut

    def _build_pooled(self, request: Request, pooled: Pooled) -> Validated:
        token_ids = Parts.of(request.prompt).token_ids
        pooling = pb.Pooling(skip=pooled.skip, token_types=pooled.token_types)
        admit = pb.Admit(token_ids=token_ids, prompt_length=len(token_ids), pooling=pooling)
        if self.info.pooler.whole_inputs:
            admit.spans.add(length=len(token_ids))
        prompt = Prompt(token_ids, max_new_tokens=0, clamped=False, unenforced=())
        return Validated(request, prompt, admit, array("I", token_ids), salts={})

    def _build(self, request: Request) -> Validated:
        info = self.info
        check_token_ids(request, info.vocab_size)
        prompt_ids = self._tokenize(request)
        length = len(prompt_ids) + len(request.continuation)
        prompt_is_source = info.HasField("decoder_start_token_id") and request.audio is None
        decoder_length = length
        if prompt_is_source:  # The prompt goes to the encoder, and the decoder begins with its start token.
            decoder_length = 1 + len(request.continuation)
        if labels := request.label_token_ids:
            request = replace(request, allowed_token_ids=labels, top_n_tokens=len(labels))
        request = self.defaults.fill(request, decoder_length, room=self.limits.max_total_tokens - length)
        request = with_beams(request, self.defaults.config, self.settings)
        max_new_tokens = self._fit_max_new_tokens(request, length)

        admit = pb.Admit(sampling=to_sampling(request.sampling, self.settings, info.vocab_size))
        if prompt_is_source:
            admit.source_ids.extend(prompt_ids)
            admit.token_ids.append(info.decoder_start_token_id)
        else:
            admit.token_ids.extend(prompt_ids)
        if request.prompt_logprobs or request.continuation:
            admit.scoring.prefill_from = 1 if request.prompt_logprobs else len(admit.token_ids)
            admit.scoring.prefill_top_n_tokens = request.prompt_top_n_tokens
            admit.scoring.prefill_ranks = request.prompt_ranks
        admit.token_ids.extend(request.continuation)
        admit.prompt_length = len(admit.token_ids)
        admit.scoring.top_n_tokens = request.top_n_tokens
        if request.beams or request.label_token_ids:
            # These logits are the model's own logprobs, less what the request bans or penalizes.
            admit.sampling.log_softmax = True
            admit.scoring.logits = not (request.beams and self.defaults.config.renormalize_logits)
        else:
            admit.scoring.raw = request.raw_logprobs
            admit.scoring.logits = request.logits
        if request.prediction:
            admit.prediction.extend(self._tokenize_prediction(request.prediction))

        admit.limits.CopyFrom(self._limits(request, max_new_tokens))
        admit.constraint.CopyFrom(
            to_constraint(request, self.tokenizer, info.vocab_size, decoder_length, max_new_tokens)
        )
        self.defaults.add_bans(admit.constraint, request, decoder_length)
        if request.audio is not None:
            add_audio(admit, request.audio, info.source_length)
        if request.reasoning_budget is not None:
            budget = to_reasoning_budget(request.reasoning_budget, self.tokenizer, max_new_tokens)
            admit.constraint.reasoning_budget.CopyFrom(budget)
        if request.is_constrained and not admit.limits.eos_token_ids:
            raise InvalidRequest("grammar is not supported: the model has no EOS token to end one with", "grammar")

        clamped = request.max_new_tokens is not None and request.max_new_tokens > max_new_tokens
        prompt = Prompt(prompt_ids, max_new_tokens, clamped, unenforced=())
        routes = self._routes(request, admit.prompt_length)
        return Validated(request, prompt, admit, array("I", admit.token_ids), salts={}, routes=routes)

    def _routes(self, request: Request, prompt_length: int) -> Routes | None:
        if request.routes_from is None:
            return None
        if not self.info.HasField("route_shape"):
            raise InvalidRequest(NO_ROUTES, "return_routed_experts")
        if not 0 <= request.routes_from <= prompt_length:
            name = "routed_experts_prompt_start"
            raise InvalidRequest(f"`{name}` must be >= 0 and <= {prompt_length}. Given: {request.routes_from}", name)
        return Routes(self.info.route_shape, request.routes_from)

    def _limits(self, request: Request, max_new_tokens: int) -> pb.Limits:
        eos = request.eos_token_ids
        if not eos:
            eos = [token_id for token_id in self.tokenizer.eos_token_ids if token_id < self.info.vocab_size]
        ignore_eos = request.ignore_eos
        if ignore_eos and request.extra_eos_token_ids:
            # The extra ids must still end the answer, so leave the model's own out and do not set the flag.
            eos, ignore_eos = [], False
        return pb.Limits(
            max_new_tokens=max_new_tokens,
            min_new_tokens=request.min_new_tokens,
            eos_token_ids=dict.fromkeys([*eos, *request.extra_eos_token_ids]),
            ignore_eos=ignore_eos,
        )

    def _tokenize(self, request: Request) -> Sequence[int]:
        prompt = Parts.of(request.prompt)
        if request.truncate is None:
            self._refuse_huge(prompt.text)
        token_ids = self.tokenizer.encode_parts(prompt, request.add_special_tokens, request.truncate)
        if not token_ids:
            raise InvalidRequest(Phrase("{prompt} cannot be empty"), "prompt")
        largest = max(token_ids)
        if largest >= self.info.vocab_size:
            text = self.tokenizer.token_text(largest)
            rule = "{prompt} has the token {!r}, which the model has no embedding for"
            raise InvalidRequest(Phrase(rule, text), "prompt")
        return token_ids

    def _tokenize_prediction(self, prediction: str | Sequence[int]) -> Sequence[int]:
        """A prediction must not fail its request, so what the model could not write is left out."""
        most = self.limits.max_total_tokens
        if not isinstance(prediction, str):
            return prediction[:most]
        token_ids = self.tokenizer.encode(prediction[: max(8 * most, SHORT_PROMPT)], add_special_tokens=False)
        vocab_size = self.info.vocab_size
        return [token_id for token_id in token_ids[:most] if token_id < vocab_size]

    def _refuse_huge(self, text: str) -> None:
        """Refuse a text whose beginning is already too long, so that the work is bounded by the limit."""
        most = self.limits.max_input_tokens
        length = max(8 * most, SHORT_PROMPT)
        while 4 * length < len(text):
            count = len(self.tokenizer.encode(text[:length], add_special_tokens=False)) - CUT_MARGIN_TOKENS
            if count > most:
                raise _too_long(most, f"more than {count}")
            length *= 2

    def _fit_max_new_tokens(self, request: Request, length: int) -> int:
        """The `max_new_tokens` to apply after a prompt of this length."""
        limits = self.limits
        room = max(limits.max_total_tokens - length, 0)
        asked = room if request.max_new_tokens is None else request.max_new_tokens
        if length + min(asked, CHECKED_NEW_TOKENS) > limits.max_total_tokens:
            rule = "{prompt} tokens + {max_new_tokens} must be <= {}. Given: {} {prompt} tokens and {} {max_new_tokens}"
            rule += set_by("--max-total-tokens")
            raise PromptTooLong(Phrase(rule, limits.max_total_tokens, length, asked), "prompt")
        if length > limits.max_input_tokens:
            raise _too_long(limits.max_input_tokens, length)
        applied = min(asked, room)
        if (request.min_new_tokens or 0) > applied:
            rule = "{min_new_tokens} must be <= {max_new_tokens}, which is {}. Given: {}"
            raise InvalidRequest(Phrase(rule, applied, request.min_new_tokens), "min_new_tokens")
        return applied


def _too_long(most: int, given: int | str) -> PromptTooLong:
    rule = "{prompt} must have less than {} tokens. Given: {}" + set_by("--max-input-tokens")
    return PromptTooLong(Phrase(rule, most, given), "prompt")
