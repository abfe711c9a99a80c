"""The bodies of TGI's routes, and their conversion to a `Request`."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_common.settings import TGI_MOST_ALTERNATIVES, TGI_MOST_ANSWERS, RouterSettings
from shardline_router.admission.parameters import check_alternatives, check_best_of
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.request import Merge, Request
from shardline_router.dialects.constraints import Constraints
from shardline_router.dialects.markup import read_markup
from shardline_router.dialects.sampling import TgiSampling
from shardline_router.http.body import Body, Integer, Integers, LogitBias, Number, Strings, Tenancy, refuse_unsupported
from shardline_router.http.call import Call

StopSequences = str | Annotated[list[str | Integers], Field(fail_fast=True)]
MOST_MERGED = 16


class MergedAdapters(Body):
    ids: Strings = Field(min_length=1, max_length=MOST_MERGED)
    weights: list[Number] = Field(default_factory=list, max_length=MOST_MERGED)
    """One for each id; 1 by default."""
    merge_strategy: Literal["linear"] = "linear"
    density: Number | None = None
    """Accepted, as is `majority_sign_method`. Only LoRAX's other strategies use them."""
    majority_sign_method: str | None = None

    def to_merge(self) -> Merge:
        """As in LoRAX, an adapter that is alone is served as it is, whatever its weight."""
        weights = self.weights or [1.0] * len(self.ids)
        if len(weights) != len(self.ids):
            counts = f"Given: {len(self.ids)} and {len(weights)}"
            raise InvalidRequest(f"`ids` and `weights` must have the same length. {counts}", "merged_adapters")
        if len(weights) == 1:
            weights = [1.0]
        return Merge(tuple(zip(self.ids, weights, strict=True)))


class CommonParameters(Constraints, Tenancy):
    """The parameters that TGI's routes and LightLLM's read in the same way."""

    stop: Strings = Field(default_factory=list)
    """The answer ends with the token that completes one of these."""
    stop_sequences: StopSequences = Field(default_factory=list)
    """As `stop`; an entry may also be a list of token ids."""
    stop_token_ids: Integers = Field(default_factory=list)
    """Each ends the answer as EOS does, also with `ignore_eos`."""
    ignore_eos: bool = False
    logit_bias: LogitBias = Field(default_factory=dict)
    """Added to the logits of the token ids that are its keys."""
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    print_eos_token: bool = False
    add_spaces_between_special_tokens: bool = True
    """Accepted. Tokens are decoded as the tokenizer decodes them."""
    return_details: bool = False
    """Add `tokens` at the top of the reply, as LightLLM does."""
    exponential_decay_length_penalty: tuple[Number, Number] | None = None
    """Not supported, unless its factor is 1."""

    def shared_fields(self, body: Tenancy) -> dict[str, Any]:
        """Return the fields of a `Request` that these parameters decide.

        `cache_salt` and `priority` at the top level of `body` win, since a gateway writes them there on every route.
        """
        if self.exponential_decay_length_penalty and self.exponential_decay_length_penalty[1] != 1:
            refuse_unsupported(self, {"exponential_decay_length_penalty": None})
        sequences = self.stop_sequences
        if isinstance(sequences, str):
            sequences = [sequences]
        stop_strings = [*self.stop, *(entry for entry in sequences if isinstance(entry, str))]
        return {
            "cache_salt": self.cache_salt if body.cache_salt is None else body.cache_salt,
            "priority": body.priority if "priority" in body.model_fields_set else self.priority,
            "extra_eos_token_ids": self.stop_token_ids,
            "add_special_tokens": self.add_special_tokens,
            "skip_special_tokens": self.skip_special_tokens,
            "allowed_token_ids": self.allowed_token_ids,
            "stop": list(dict.fromkeys(stop_strings)),
            "stop_token_ids": [entry for entry in sequences if isinstance(entry, list) and entry],
        }


class Parameters(TgiSampling, CommonParameters):
    best_of: Integer | None = None
    """Sample this many answers and return the one with the best mean logprob."""
    n: Integer | None = None
    """Only 1. Use `best_of`, `/v1/completions` or `/lightllm/generate` for more answers."""

    max_new_tokens: Integer | None = None
    """Absent or -1 is all the room that the prompt leaves."""
    min_new_tokens: Integer | None = None
    """The checkpoint's generation config has the default of this and of the next two."""
    no_repeat_ngram_size: Integer | None = None
    """No n-gram of this size is written twice. 0 is off."""
    forced_bos_token_id: Integer | None = None
    """The first token of an encoder-decoder model's answer, such as the language of a translation."""
    ignore_eos_token: bool = False
    """LoRAX's name for `ignore_eos`."""
    truncate: Integer | None = None
    """Keep the last so many tokens of the prompt."""

    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    """Add the prompt's logprobs to `details`."""
    top_n_tokens: Integer = 0
    return_k_alternatives: Integer = 0
    """As `top_n_tokens`, but reported inside each token, as LoRAX does."""

    adapter_id: str | None = None
    adapter_source: Literal["hub", "local"] | None = None
    """Accepted. The server's flags decide where adapters are looked for."""
    merged_adapters: MergedAdapters | None = None
    """Several adapters as one, in place of `adapter_id`."""

    def to_merge(self) -> Merge | None:
        if self.merged_adapters is None:
            return None
        if self.adapter_id:
            raise InvalidRequest("give only one of `adapter_id` and `merged_adapters`", "merged_adapters")
        return self.merged_adapters.to_merge()

    def check_streamable(self) -> None:
        if self.best_of not in (None, 1):
            raise InvalidRequest("`best_of` != 1 is not supported when streaming tokens", "best_of")
        if self.decoder_input_details:
            raise InvalidRequest("`decoder_input_details` == true is not supported when streaming tokens")


class GenerateRequest(Tenancy):
    inputs: str = Field(examples=["The ferry leaves at"])
    # TGI samples when there are no parameters at all, and is greedy when they are empty.
    parameters: Parameters = Field(
        default_factory=lambda: Parameters(do_sample=True), examples=[{"max_new_tokens": 20}]
    )

    async def to_request(self, call: Call) -> Request:
        parameters = self.parameters
        refuse_unsupported(parameters, {"n": 1})
        _check_best_of(parameters, call.settings)
        for name in ("top_n_tokens", "return_k_alternatives"):
            check_alternatives(name, getattr(parameters, name), call.settings.most_alternatives(TGI_MOST_ALTERNATIVES))
        return Request(
            prompt=read_markup(call, self.inputs),
            truncate=parameters.truncate,
            adapter_id=parameters.adapter_id or None,
            merge=parameters.to_merge(),
            sampling=replace(parameters.to_sampling(), logit_bias=parameters.logit_bias),
            grammar=await parameters.to_grammar(call),
            best_of=parameters.best_of or None,
            max_new_tokens=new_token_limit(parameters.max_new_tokens),
            fill_context=True,
            min_new_tokens=parameters.min_new_tokens,
            no_repeat_ngram_size=parameters.no_repeat_ngram_size,
            forced_bos_token_id=parameters.forced_bos_token_id,
            ignore_eos=parameters.ignore_eos or parameters.ignore_eos_token,
            top_n_tokens=max(parameters.top_n_tokens, parameters.return_k_alternatives),
            prompt_logprobs=parameters.decoder_input_details,
            **parameters.shared_fields(self),
        )


class RootRequest(GenerateRequest):
    stream: bool = False


def new_token_limit(max_new_tokens: int | None) -> int | None:
    """Map LightLLM's -1 to no limit, and refuse 0, which would only score the prompt."""
    if max_new_tokens is None or max_new_tokens == -1:
        return None
    if max_new_tokens < 1:
        raise InvalidRequest("`max_new_tokens` must be strictly positive", "max_new_tokens")
    return max_new_tokens


def _check_best_of(parameters: Parameters, settings: RouterSettings) -> None:
    best_of = parameters.best_of or 1
    if best_of == 1:
        return
    check_best_of(best_of, settings.most_answers(TGI_MOST_ANSWERS))
    if not parameters.asks_to_sample():
        raise InvalidRequest("you must use sampling when `best_of` is > 1", "best_of")
    if parameters.seed is not None:
        raise InvalidRequest("`seed` must not be set when `best_of` > 1", "seed")
