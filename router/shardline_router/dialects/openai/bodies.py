"""The fields that OpenAI's routes share and those of completions, with TGI's, LoRAX's and vLLM's extensions."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from shardline_router.dialects.constraints import Guidance
from shardline_router.dialects.sampling import OpenAiSampling
from shardline_router.http.body import Body, Integer, Integers, LogitBias, Number, Strings, Tenancy

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Prompts = (
    str | Annotated[list[str], Field(fail_fast=True)] | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
)


def _count_of(value: object) -> object:
    if isinstance(value, bool):
        return 1 if value else None
    return value


AlternativeCount = Annotated[
    Annotated[Integer, Field(ge=0)] | None, BeforeValidator(_count_of, json_schema_input_type=int | bool | None)
]
"""How many alternatives to report with each logprob. `true` is 1, as in vLLM, and `false` reports no logprobs."""


class StreamOptions(Body):
    include_usage: bool = False
    """End the stream with a chunk that has `usage` and no choices."""
    continuous_usage_stats: bool = False
    """Put the usage so far in every chunk."""


class PredictedText(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | Annotated[list[PredictedText], Field(fail_fast=True)] | TokenIds
    """Text, parts of text, or token ids as `return_token_ids` reports them."""

    def text_or_ids(self) -> str | list[int]:
        if isinstance(self.content, str):
            return self.content
        text = "".join(part.text for part in self.content if isinstance(part, PredictedText))
        return text or [part for part in self.content if isinstance(part, int)]


class GenerationBody(OpenAiSampling, Guidance, Tenancy):
    """What chat and completions share."""

    model: str | None = None
    """The model's name or an adapter's. /v1/models lists them."""
    max_completion_tokens: Integer | None = None
    """Wins over `max_tokens`. With neither, the checkpoint's limit holds if it has one. -1 is the whole context."""
    max_tokens: Integer | None = Field(None, examples=[20])
    min_tokens: Annotated[Integer, Field(ge=0)] | None = None
    stop: Strings = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    """Keep the stop string, or the stop token, at the end of the text."""
    stop_token_ids: Integers = Field(default_factory=list)
    """Each ends the answer as EOS does, also with `ignore_eos`."""
    ignore_eos: bool = Field(False, validation_alias=AliasChoices("ignore_eos", "ignore_eos_token"))
    n: Integer = 1
    best_of: Integer | None = None
    """Generate this many candidates and return the `n` with the best mean logprob."""
    prediction: Prediction | None = None
    """What most of the answer is expected to be. It can make the answer faster, and cannot change it."""

    logit_bias: LogitBias | list[Any] | None = None
    """Token ids and what to add to their logits, from -100 to 100. A list, as TGI takes, is ignored."""
    bad_words: Strings = Field(default_factory=list)
    """The token sequences of these words are banned."""
    no_repeat_ngram_size: Integer | None = None
    """No n-gram of this size is written twice. 0 is off."""
    forced_bos_token_id: Integer | None = None
    """The first token of an encoder-decoder model's answer, such as the language of a translation."""

    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    """Keep the last so many tokens of the prompt. -1 keeps as many as fit beside `max_tokens`."""
    truncation_side: Literal["left", "right"] = "left"
    """Only `left`."""
    skip_special_tokens: bool = True

    prompt_logprobs: AlternativeCount = None
    """Report each prompt token's logprob, with this many alternatives, as vLLM does. Not in a stream."""
    return_token_ids: bool = False
    """Report the ids of the prompt and of each answer, as vLLM does."""
    return_tokens_as_token_ids: bool = False
    """In `logprobs`, name each token `token_id:N` in place of its text."""
    return_routed_experts: bool | None = None
    """Report the experts that each token was routed to. --enable-return-routed-experts makes this the default."""
    routed_experts_prompt_start: Integer = 0
    """Leave out the experts of this many leading tokens, which can then come from the prefix cache."""

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    use_beam_search: bool | None = None
    """Search with `best_of` or else `n` beams, and return the best `n`. False turns the checkpoint's own beams off."""
    length_penalty: Number | None = None
    """A finished beam's summed logprob is divided by its length to this power. By default the checkpoint's, or 1."""
    early_stopping: bool | Literal["never"] | None = None
    """When beam search ends, as in transformers."""

    logprob_token_ids: Any = None
    """Refused unless it is off, as are the next four."""
    logits_processors: Any = None
    prompt_embeds: Any = None
    repetition_detection: Any = None
    watermarking: bool | None = None

    user: Any = None
    """Bookkeeping, without effect, as are the fields after it."""
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @property
    @abstractmethod
    def wants_logprobs(self) -> bool: ...


class CompletionRequest(GenerationBody):
    prompt: Prompts = Field(examples=["The ferry leaves at"])
    """One prompt or several, as text or as token ids. Ids are used as given."""
    echo: bool = False
    """Put the prompt before the text, and in `logprobs`."""
    logprobs: AlternativeCount = None
    """Report each token's logprob, with this many alternatives."""
    add_special_tokens: bool = True
    suffix: str | None = None
    """The text after the answer, for a model that can fill in the middle."""

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None
