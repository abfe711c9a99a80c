"""Fills the parameters that a request leaves out from the checkpoint's generation config."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardline_common.generation_config import GenerationConfig, read_generation_config
from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.errors import InvalidRequest, Phrase
from shardline_router.core.request import Request
from shardline_router.core.sampling import FILTERS, NAMES, Sampling


def generation_config(settings: RouterSettings) -> GenerationConfig:
    """The config's warnings are dropped here, since the launcher has already logged them."""
    if settings.ignore_generation_config:
        return GenerationConfig()
    config, _ = read_generation_config(settings.model_path)
    return config


def _sampling_defaults(config: GenerationConfig) -> dict[str, Any]:
    """The config's values for the table's parameters, as `Sampling` spells them."""
    defaults = config.model_dump(include=set(NAMES), exclude_none=True)
    if config.do_sample:
        defaults.setdefault("temperature", 1.0)
    if config.top_k is not None and config.top_k <= 0:
        defaults["top_k"] = None
    if config.top_p == 0:  # It means greedy, which the temperature expresses.
        defaults["top_p"] = 1.0
    return defaults


class CheckpointDefaults:
    def __init__(self, config: GenerationConfig, info: pb.InfoResponse, eos_token_ids: Iterable[int]) -> None:
        self.config = config
        self._sampling_defaults = _sampling_defaults(config)
        self._is_encoder_decoder = info.HasField("decoder_start_token_id")

        # Ignore tokens outside the vocabulary. As in transformers, EOS is never banned as a bad word.
        vocabulary = range(info.vocab_size)
        self._suppressed = {token for token in config.suppress_tokens if token in vocabulary}
        self._begin_suppressed = [token for token in config.begin_suppress_tokens if token in vocabulary]
        ends = {(token,) for token in eos_token_ids}
        words = [word for word in config.bad_words_ids if word not in ends]
        words += [word for word, bias in config.sequence_bias if bias == -math.inf]
        self._bad_words = [
            pb.BadWord(ids=word, spans_prompt=True) for word in words if all(token in vocabulary for token in word)
        ]
        self._biases = {
            word[0]: bias for word, bias in config.sequence_bias if bias > -math.inf and word[0] in vocabulary
        }

    def fill(self, request: Request, decoder_length: int, room: int) -> Request:
        """`decoder_length` counts the tokens before the answer, without an encoder's. `room` is left after them."""
        self._check_suppressed(request)
        config = self.config
        max_new_tokens = self._max_new_tokens(request, decoder_length, room)
        request = replace(request, sampling=self._sampling(request.sampling), max_new_tokens=max_new_tokens)

        defaults: dict[str, Any] = {"max_time": config.max_time}
        # These could take the answer outside its grammar or `allowed_token_ids`, so the request's constraint wins.
        if not request.is_constrained:
            least = config.min_new_tokens
            if least is None:
                least = config.min_length - decoder_length
            most = room if max_new_tokens is None else min(max_new_tokens, room)
            defaults["min_new_tokens"] = max(min(least, most), 0)
            defaults["no_repeat_ngram_size"] = config.no_repeat_ngram_size
            defaults["encoder_no_repeat_ngram_size"] = config.encoder_no_repeat_ngram_size
            defaults["forced_bos_token_id"] = config.forced_bos_token_id
            if config.forced_eos_token_id and not request.ignore_eos:
                defaults["forced_eos_token_id"] = config.forced_eos_token_id[0]
        if not request.ignore_eos:
            request = replace(request, stop=[*request.stop, *config.stop_strings])
        return replace(request, **{name: value for name, value in defaults.items() if getattr(request, name) is None})

    def add_bans(self, constraint: pb.Constraint, request: Request, decoder_length: int) -> None:
        """Add the checkpoint's suppressed tokens and bad words, which no request can lift. Call it after `fill`."""
        constraint.suppressed_token_ids.extend(self._suppressed)
        constraint.bad_words.extend(self._bad_words)
        if self._begin_suppressed and not request.is_constrained:
            constraint.begin_suppressed_token_ids.extend(self._begin_suppressed)
            if request.forced_bos_token_id is not None and decoder_length == 1:
                constraint.begin_index = 1

    def _sampling(self, sampling: Sampling) -> Sampling:
        defaults = dict(self._sampling_defaults)
        prefers_greedy = self.config.do_sample is False or self.config.top_p == 0
        # A client that sets a filter means to sample, whatever the checkpoint prefers.
        sets_filter = not sampling.left_out.issuperset(FILTERS)
        if prefers_greedy and not sets_filter:
            defaults["temperature"] = 0.0
        filled = replace(sampling, **{name: value for name, value in defaults.items() if name in sampling.left_out})
        if self._biases:
            filled = replace(filled, logit_bias={**self._biases, **sampling.logit_bias})
        return filled

    def _max_new_tokens(self, request: Request, decoder_length: int, room: int) -> int | None:
        if request.max_new_tokens is not None or request.fill_context:
            return request.max_new_tokens
        suggested = self.config.max_new_tokens
        if not suggested and self._is_encoder_decoder:
            suggested = self.config.max_length - decoder_length
        if not 0 < suggested < room or suggested < (request.min_new_tokens or 0):
            return None
        return suggested

    def _check_suppressed(self, request: Request) -> None:
        """Refuse a request that allows or forces only tokens that the checkpoint suppresses."""
        required = {
            "allowed_token_ids": request.allowed_token_ids,
            "forced_bos_token_id": [request.forced_bos_token_id],
            "forced_eos_token_id": [request.forced_eos_token_id],
        }
        for param, token_ids in required.items():
            if token_ids and self._suppressed.issuperset(token_ids):
                rule = "{" + param + "} leaves only tokens that the checkpoint suppresses (--ignore-generation-config)"
                raise InvalidRequest(Phrase(rule), param)
