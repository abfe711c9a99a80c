"""The one request that every dialect is mapped onto, and what comes back for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal, Self

from shardline_router.core.events import Event, Reader
from shardline_router.core.prompt import Parts
from shardline_router.core.routes import Routes
from shardline_router.core.sampling import Sampling


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class JsonSchema:
    schema: Mapping[str, Any] | bool | str
    """The schema, or JSON text that holds it."""
    any_order: bool = False
    """Keys may come in any order, at every depth, and not only in the schema's."""


@dataclass(frozen=True, slots=True)
class Choices:
    options: Sequence[str]


@dataclass(frozen=True, slots=True)
class Lark:
    text: str
    unenforced: Sequence[str] = ()
    """Keywords that were dropped from the JSON schemas embedded in it."""
    assembled: bool = False
    """The router generated it from tool schemas, so it is several times as long as what the client sent."""


Grammar = Regex | JsonSchema | Choices | Lark
ANY_JSON_OBJECT = JsonSchema({"type": "object"})


@dataclass(frozen=True, slots=True)
class Merge:
    """Adapters that are served as one, by name and weight."""

    weights: tuple[tuple[str, float], ...]

    def __str__(self) -> str:
        return "+".join(f"{weight:g}*{name}" for name, weight in self.weights)


@dataclass(frozen=True, slots=True)
class ReasoningBudget:
    """After `tokens` tokens of reasoning, the model is forced to write `end`."""

    tokens: int
    start: str
    """The text that opens the reasoning. It counts only at the start of the answer, after any whitespace."""
    end: str
    opened: bool = False
    """The prompt has opened the reasoning already."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooled:
    """Asks for the prompt's embedding or score in place of generated text."""

    skip: int = 0
    """How many leading tokens are an instruction, which pooling leaves out."""
    token_types: Sequence[int] = ()
    """For a pair of texts: which of them each token belongs to."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Beams:
    """Beam search, as in transformers. Admission fills a field that is None from the checkpoint's generation config."""

    width: int | None = None
    """The checkpoint's applies only to a greedy request."""
    length_penalty: float | None = None
    """A finished beam's score is divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AudioWindow:
    """The source of a speech model's request, and the rules for its transcript."""

    frames: memoryview
    """Of a log-mel spectrogram, as the protocol's `Media` has them."""
    language_ids: Sequence[int] = ()
    """If not empty, the answer begins with the most likely of these."""
    after_language: Sequence[int] = ()
    """The control tokens that are forced between a detected language and the transcript."""
    first_timestamp_id: int | None = None
    """Set if the transcript is to have timestamps."""
    max_initial_timestamp: int | None = None

    @property
    def transcript_start(self) -> int:
        """How many tokens of the answer come before the transcript."""
        return 1 + len(self.after_language) if self.language_ids else 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One prompt, and the `n` answers wanted for it.

    Admission fills a length or a constraint that is None from the checkpoint's generation config.
    """

    prompt: str | Sequence[int] | Parts
    """Text in which special tokens count, token ids that are used as given, or parts."""
    add_special_tokens: bool = True
    truncate: int | None = None
    """Keep the last so many tokens of the prompt, added special tokens included."""
    continuation: Sequence[int] = ()
    """Tokens forced after the prompt (for an encoder-decoder model, in the decoder) and reported in `prefill`."""
    adapter_id: str | None = None
    merge: Merge | None = None
    """In place of `adapter_id`."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if they have the same salt."""
    priority: int = 0
    """Lower is admitted first and preempted last."""

    sampling: Sampling = field(default_factory=Sampling)
    grammar: Grammar | None = None
    grammar_prefix: str = ""
    """Text at the end of the prompt that begins the answer. The grammar goes on from there, if it allows that text."""
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    """The token sequences of these words are banned, with and without a leading space."""
    no_repeat_ngram_size: int | None = None
    """Bans every n-gram of this size that the prompt or the answer already has. 0 is off."""
    encoder_no_repeat_ngram_size: int | None = None
    """The same for n-grams of the prompt alone, which may be an encoder's input."""
    forced_bos_token_id: int | None = None
    """The second token of the sequence, as in transformers: so the first of an encoder-decoder model's answer."""
    forced_eos_token_id: int | None = None
    """The last token of an answer that reaches `max_new_tokens`."""
    reasoning_budget: ReasoningBudget | None = None
    prediction: str | Sequence[int] = ""
    """What the answer is expected to be, as text or ids. It supplies drafts, and cannot change the answer."""
    n: int = 1
    best_of: int | None = None
    """Generate this many candidates, at least `n`, and keep the `n` with the best mean logprob."""
    beams: Beams | None = None
    """The answers are the `n` best beams. Admission makes this None where the width turns out to be 1."""
    shares_prefix: bool = False
    """If all the requests of a call set this, the common beginning of their prompts is computed once."""

    max_new_tokens: int | None = None
    """None is the checkpoint's limit, or else the rest of the context. With 0 the prompt is only scored."""
    fill_context: bool = False
    """Without `max_new_tokens`, fill the context whatever the checkpoint's limit."""
    min_new_tokens: int | None = None
    max_time: float | None = None
    """Seconds from the first step, after which the next token ends the answer as `length`."""
    keep_aborted: bool = False
    """If a trainer aborts the request, its answers end with the tokens that they have. Otherwise it fails."""
    ignore_eos: bool = False
    eos_token_ids: Sequence[int] = ()
    """In place of the model's own."""
    extra_eos_token_ids: Sequence[int] = ()
    """End the answer as EOS does, whatever `ignore_eos` says."""
    stop: Sequence[str] = ()
    """Found anywhere in the generated text, that of special tokens included. Empty strings are dropped."""
    stop_token_ids: Sequence[Sequence[int]] = ()
    """Sequences of ids that end the answer as a stop string does. They stay in the text."""
    cut_stop: bool = False
    """End the text before a stop string, holding back what may begin one, rather than after the token that ends it."""
    keep_stop: bool = False
    """With `cut_stop`, end the text right after the stop string, and treat the EOS that ends it as any other token."""
    skip_special_tokens: bool = True
    """Leave special tokens out. The EOS that ends an answer is left out if special, or with `cut_stop`."""
    reader: Callable[[Sequence[str], bool], Reader] | None = None
    """Given the stop strings and `keep_stop`, makes an answer's parser, which yields `Token.events` and finds stops."""

    top_n_tokens: int = 0
    raw_logprobs: bool = False
    """Report generated tokens under the model's own distribution, not the processed one."""
    logits: bool = False
    """Report logits in place of logprobs, for the prompt too."""
    label_token_ids: Sequence[int] = ()
    """Allow only these tokens, and report all of them as alternatives, with the model's own logprobs."""
    prompt_logprobs: bool = False
    prompt_top_n_tokens: int = 0
    prompt_ranks: bool = False
    """With `prompt_logprobs`, fill in `PromptToken.rank`. That takes one more pass over the logits."""
    routes_from: int | None = None
    """Report the experts that each token is routed to, from this position of the prompt on."""
    pooled: Pooled | None = None
    """Set by `Embedder`, which has also checked the prompt's ids."""
    audio: AudioWindow | None = None
    """Set by `Transcriber`. The prompt is then the decoder's."""

    def with_logprobs_mode(self, mode: str) -> Self:
        """Report what `mode`, a value of --logprobs-mode, asks for."""
        return replace(self, raw_logprobs=mode.startswith("raw"), logits=mode.endswith("logits"))

    @property
    def candidates(self) -> int:
        """How many answers are generated, before `best_of` discards any."""
        return self.best_of or self.n

    @property
    def sequences(self) -> int:
        """How many sequences it runs at once, as far as it says itself."""
        if self.beams is not None and self.beams.width is not None:
            return self.beams.width
        return self.candidates

    @property
    def reports_on_prompt(self) -> bool:
        """Whether it asks for something that only computing the prompt gives. Its first answer does that for all."""
        return self.prompt_logprobs or bool(self.continuation) or self.routes_from is not None

    @property
    def listed_ids(self) -> int:
        """How many token ids its parameters send to the shards with each answer. A bad word counts its characters."""
        lists = (self.sampling.logit_bias, self.allowed_token_ids, self.eos_token_ids, self.extra_eos_token_ids)
        return sum(map(len, [*lists, *self.bad_words]))

    @property
    def is_constrained(self) -> bool:
        return self.grammar is not None or bool(self.allowed_token_ids)


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request's prompt and token limit after validation."""

    token_ids: Sequence[int]
    """After truncation, with image placeholders and without the continuation."""
    max_new_tokens: int
    clamped: bool
    """`max_new_tokens` is less than was asked for: the context or --max-reply-tokens has no more room."""
    unenforced: Sequence[str]
    """Keywords of the JSON schema that the grammar does not enforce."""
    lost_media: bool = False
    """A file could not be fetched or decoded, and a note stands in its place."""


@dataclass(slots=True)
class Alternative:
    id: int
    text: str
    """The id decoded alone."""
    logprob: float
    special: bool


@dataclass(slots=True)
class PromptToken:
    id: int
    text: str
    """The id decoded alone."""
    logprob: float | None
    """None for the first token of a sequence, and for no other."""
    alternatives: Sequence[Alternative] = ()
    rank: int = 0
    """How many tokens were at least as likely, itself included. 0 for the first token, and without `prompt_ranks`."""


@dataclass(slots=True)
class Token:
    """A generated token. `Tokenizer.token_bytes` has its bytes."""

    id: int
    text: str
    """What decoding in context adds, special tokens rendered. Empty while a character is incomplete."""
    content: str
    """What the token adds to the answer, after `skip_special_tokens` and `cut_stop`. These join to `Finish.text`."""
    logprob: float
    special: bool
    speculated: bool
    alternatives: Sequence[Alternative] = ()
    events: Sequence[Event] = ()
    """What the token adds to a chat turn's reply."""
    weight_version: str = ""
    """The version of the weights that made it or, for a request with an adapter, the adapter's."""


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"
    ABORT = "abort"


@dataclass(frozen=True, slots=True)
class Timings:
    """In seconds. `total` and `first_token` count from `Caller.arrived`; `per_token` is inference time per token."""

    total: float
    validation: float
    queue: float
    inference: float
    first_token: float
    per_token: float
    grammar: float = 0.0
    """The part of `inference` for which the sequence skipped steps, waiting for its grammar's mask."""


@dataclass(frozen=True, slots=True)
class PredictionUsage:
    """How many of a prediction's tokens appeared in the answer, and how many did not."""

    accepted: int
    rejected: int


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    text: str
    generated_tokens: int
    speculated_tokens: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    seed: int | None
    """The seed that was used; None when greedy."""
    timings: Timings
    stop: str | None = None
    """The stop string that ended the answer."""
    prediction: PredictionUsage | None = None
    vector: bytes = b""
    """The result of a pooling request, as little-endian float32."""
    routes: Routes | None = None
    """For `Request.routes_from`. The answer's last token has none, since it is never computed."""


@dataclass(slots=True)
class Update:
    """What one step added to one answer."""

    request: int
    """The position of the request in the call."""
    choice: int
    """From 0, below the request's `best_of` or else its `n`."""
    tokens: Sequence[Token]
    """Empty only in the one update of a request with `max_new_tokens` 0, and in the last of an aborted one."""
    prefill: Sequence[PromptToken] = ()
    """All the prompt tokens that were asked for, in an answer's first update."""
    finish: Finish | None = None
    """Comes with the last token."""


@dataclass(frozen=True, slots=True)
class Answer:
    """All the updates of one choice."""

    tokens: Sequence[Token]
    prefill: Sequence[PromptToken]
    finish: Finish


@dataclass(frozen=True, slots=True)
class Result:
    """All the answers to one request."""

    prompt: Prompt
    answers: Sequence[Answer]
    """`n` of them: best first if `best_of` is above `n`, else in the order of their choices."""
    discarded: Sequence[Answer]
    """The other `best_of` candidates, best first."""
