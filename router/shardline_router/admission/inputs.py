"""Tokenizes the texts to embed, rerank or classify: framed as the model expects, and within its length limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline_common.pooling import TASKS, Pooling
from shardline_router.admission.framing import EncodedInput, Frame, Framing, InputSettings, Side, cut_texts
from shardline_router.core.errors import InvalidRequest, Phrase, PromptTooLong
from shardline_router.core.request import Pooled
from shardline_router.text.tokenizer import Tokenizer

MAX_INPUTS = 2048
"""In one call, as at OpenAI."""
MOST_QUERY_TOKENS = 512 * MAX_INPUTS
"""In all the pairs of one call. The size of a body bounds the texts, but not the copies of the query."""
CHARACTERS_PER_TOKEN = 64
"""No more of a text is read than this for each token that fits, so the work is bounded by the limit."""
TOO_LONG_ADVICE = "Send `truncate: true` to have it cut"
FOREIGN_IDS_ADVICE = (
    "They look like another tokenizer's, so send text instead. LangChain's OpenAIEmbeddings does that with "
    "`check_embedding_ctx_length=False`"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class InputOptions:
    """A call's options for tokenizing its texts."""

    truncate: Side | None = None
    """The side from which a long input is truncated. With None, such an input is refused."""
    max_tokens: int | None = None
    """A limit below the model's."""
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None
    """These two cut the end from a text of a pair, whatever `truncate` says."""
    prompt_name: str | None = None
    instruction: str | None = None
    """A prompt of the caller's own."""
    add_special_tokens: bool = True
    """If not, single texts get none from the tokenizer, and token ids need none."""


@dataclass(frozen=True, slots=True)
class InputEncoder:
    """The methods tokenize, so call them off the event loop."""

    pooling: Pooling
    tokenizer: Tokenizer
    framing: Framing
    vocab_size: int
    max_tokens: int

    def single(
        self, texts: Sequence[str | Sequence[int]], options: InputOptions, first_index: int = 0
    ) -> list[EncodedInput]:
        """Token ids get no prompt and no frame. A text may leave nothing to pool, as an empty one can.

        Errors number the texts from `first_index`.
        """
        check_count(len(texts))
        settings = self._settings(options)
        strings = [text for text in texts if isinstance(text, str)]
        framed = iter(self.framing.single(self._clipped(strings, settings), settings))
        frame = self.framing.special_frame() if settings.add_special_tokens else Frame([], [])
        inputs = []
        for index, text in enumerate(texts, first_index):
            if isinstance(text, str):
                each = next(framed)
            else:
                each = self._from_ids(list(text), index, frame, settings)
            self._check(each, index, settings)
            inputs.append(self._without_padding(each))
        return inputs

    def pairs(
        self, query: str, documents: Sequence[str], options: InputOptions, first_index: int = 0
    ) -> list[EncodedInput]:
        check_count(len(documents))
        if not query:
            raise InvalidRequest("`query` cannot be empty", "query")
        settings = self._settings(options)
        (query,) = self._clipped(self._shortened([query], options.max_query_tokens), settings)
        documents = self._clipped(self._shortened(documents, options.max_document_tokens), settings)
        self._check_query(query, len(documents), settings)
        inputs = [self._without_padding(each) for each in self.framing.pairs(query, documents, settings)]
        for index, each in enumerate(inputs, first_index):
            if not each.token_ids[each.pooled.skip :]:
                raise InvalidRequest(Phrase("{prompt} has no tokens at index {}", index), "prompt")
            self._check(each, index, settings)
        return inputs

    def _settings(self, options: InputOptions) -> InputSettings:
        max_tokens, variables = self.max_tokens, {}
        if options.prompt_name in TASKS:
            variables["task"] = options.prompt_name
            max_tokens = min(max_tokens, self.pooling.task_lengths.get(options.prompt_name, max_tokens))
        if options.max_tokens is not None:
            if options.max_tokens > self.max_tokens:
                rule = f"`truncate_prompt_tokens` must be at most {self.max_tokens}. Given: {options.max_tokens}"
                raise InvalidRequest(rule, "truncate_prompt_tokens")
            max_tokens = min(max_tokens, options.max_tokens)
        prompt = self._prompt(options.prompt_name)
        if options.instruction is not None:
            if self._shortened([options.instruction], max_tokens) != [options.instruction]:
                raise PromptTooLong(f"`instruction` must have at most {max_tokens} tokens", "instruction")
            prompt = variables["instruction"] = options.instruction
        return InputSettings(
            max_tokens=max_tokens,
            side=options.truncate,
            prompt=prompt,
            variables=variables,
            add_special_tokens=options.add_special_tokens,
        )

    def _prompt(self, name: str | None) -> str:
        prompts = self.pooling.prompts
        if not name:
            name = self.pooling.default_prompt
        if name is None:
            return ""
        if name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequest(f"`prompt_name` is {name[:100]!r}, and this model's are: {known}", "prompt_name")
        return prompts[name]

    def _clipped(self, texts: Sequence[str], settings: InputSettings) -> list[str]:
        """Keep of each text no more characters than could matter."""
        _check_unicode(texts)
        most = CHARACTERS_PER_TOKEN * settings.max_tokens
        longest = max(map(len, texts), default=0)
        if settings.side is None and longest > most:
            rule = "{prompt} must have at most {} tokens. Given: {} characters. " + TOO_LONG_ADVICE
            raise PromptTooLong(Phrase(rule, settings.max_tokens, longest), "prompt")
        if settings.side == "left":
            return [text[-most:] for text in texts]
        return [text[:most] for text in texts]

    def _shortened(self, texts: Sequence[str], max_tokens: int | None) -> Sequence[str]:
        if max_tokens is None:
            return texts
        _check_unicode(texts)
        return cut_texts(self.tokenizer, [text[: CHARACTERS_PER_TOKEN * max_tokens] for text in texts], max_tokens)

    def _check_query(self, query: str, copies: int, settings: InputSettings) -> None:
        """Every pair repeats the query and the prompt, so their length is checked before any pair is made."""
        length = len(self.tokenizer.encode(settings.prompt + query, add_special_tokens=False))
        if length > settings.max_tokens and settings.side is None:
            rule = f"`query` must have at most {settings.max_tokens} tokens. Given: {length}. {TOO_LONG_ADVICE}"
            raise PromptTooLong(rule, "query")
        if min(length, settings.max_tokens) * copies > MOST_QUERY_TOKENS:
            rule = "the tokens of `query`, counted once for each of {prompt}, must be at most {}. Given: {} times {}"
            raise InvalidRequest(Phrase(rule, MOST_QUERY_TOKENS, min(length, settings.max_tokens), copies), "query")

    def _from_ids(self, token_ids: list[int], index: int, frame: Frame, settings: InputSettings) -> EncodedInput:
        if not token_ids:
            raise InvalidRequest(Phrase("{prompt} has an empty list at index {}", index), "prompt")
        if not 0 <= min(token_ids) <= max(token_ids) < self.vocab_size:
            rule = "{prompt} has token ids outside this model's 0 to {}, at index {}. " + FOREIGN_IDS_ADVICE
            raise InvalidRequest(Phrase(rule, self.vocab_size - 1, index), "prompt")
        if not frame.encloses(token_ids):
            expected = ", ".join(map(str, [*frame.head, "...", *frame.tail]))
            rule = (
                "{prompt} has token ids at index {} that lack this model's special tokens, as in [{}]. "
                f"{FOREIGN_IDS_ADVICE}. To have ids used as they are, send `add_special_tokens: false`"
            )
            raise InvalidRequest(Phrase(rule, index, expected), "prompt")
        kept = frame.cut(token_ids, settings)
        return EncodedInput(kept, Pooled(), len(kept) < len(token_ids))

    def _without_padding(self, each: EncodedInput) -> EncodedInput:
        stop = len(each.token_ids)
        while stop > 1 and each.token_ids[stop - 1] == self.pooling.padding_id:
            stop -= 1
        pooled = replace(each.pooled, token_types=each.pooled.token_types[:stop])
        return EncodedInput(each.token_ids[:stop], pooled, each.truncated)

    def _check(self, each: EncodedInput, index: int, settings: InputSettings) -> None:
        if len(each.token_ids) > settings.max_tokens:
            rule = "{prompt} must have at most {} tokens. Given: {} at index {}. " + TOO_LONG_ADVICE
            raise PromptTooLong(Phrase(rule, settings.max_tokens, len(each.token_ids), index), "prompt")
        largest = max(each.token_ids, default=0)
        if largest >= self.vocab_size:
            rule = "{prompt} has the token {!r} at index {}, which the model has no embedding for"
            raise InvalidRequest(Phrase(rule, self.tokenizer.token_text(largest), index), "prompt")


def check_count(count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise InvalidRequest(Phrase("{prompt} must have 1 to {} entries. Given: {}", MAX_INPUTS, count), "prompt")


def _check_unicode(texts: Sequence[str]) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InvalidRequest("a text has an unpaired surrogate", "prompt") from None
