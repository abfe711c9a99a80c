"""Texts that are to be embedded or scored, as requests that pool: tokenized together, and within the limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenizers import Encoding, Tokenizer

from shardline_common.pooling import Pooling
from shardline_router.core.errors import InvalidRequest, Phrase, PromptTooLong
from shardline_router.core.request import Pooled

Side = Literal["left", "right"]
Input = tuple[list[int], Pooled]

MAX_INPUTS = 2048
"""In one call, as at OpenAI."""
MOST_QUERY_TOKENS = 512 * MAX_INPUTS
"""In all the pairs of one call. The size of a body bounds the texts, but not the copies of the query."""
ADVICE = "Send `truncate: true` to have it cut"
CHARACTERS_PER_TOKEN = 64
"""No more of a text is read than this for each token that fits, so the work is bounded by the limit."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """Its methods block. `truncate` names the side that a long input loses; without it, such an input is refused."""

    pooling: Pooling
    tokenizer: Tokenizer
    vocab_size: int
    max_tokens: int

    def single(
        self, texts: Sequence[str | Sequence[int]], prompt_name: str | None, truncate: Side | None
    ) -> list[Input]:
        """Token ids are used as given."""
        _check_count(len(texts))
        prompt = self._prompt(prompt_name)
        if not all(texts):
            raise InvalidRequest(Phrase("{prompt} cannot be or hold an empty text or list"), "prompt")
        encodings = iter(self._encode([prompt + text for text in texts if isinstance(text, str)], truncate))
        room = self.max_tokens - self.tokenizer.num_special_tokens_to_add(False)
        pooled, inputs = Pooled(skip=self._skipped(prompt)), []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                ids = self.tokenizer.post_process(_cut(next(encodings), room, truncate)).ids
                inputs.append((self._checked(ids, index, pooled.skip), pooled))
            else:
                kept = {None: slice(None), "right": slice(self.max_tokens), "left": slice(-self.max_tokens, None)}
                inputs.append((self._checked(list(text[kept[truncate]]), index), Pooled()))
        return inputs

    def pairs(self, query: str, texts: Sequence[str], truncate: Side | None) -> list[Input]:
        """The longer of a pair is cut first."""
        _check_count(len(texts))
        if not query:
            raise InvalidRequest("`query` cannot be empty", "query")
        first, *seconds = self._encode([self._prompt(None) + query, *texts], truncate)
        room = self.max_tokens - self.tokenizer.num_special_tokens_to_add(True)
        length, first, inputs = len(first), _cut(first, room, truncate), []
        if len(first) > room:
            raise PromptTooLong(f"`query` must have at most {room} tokens. Given: {length}. {ADVICE}", "query")
        if len(first) * len(seconds) > MOST_QUERY_TOKENS:
            rule = "the tokens of `query`, counted once for each of {prompt}, must be at most {}. Given: {} times {}"
            raise InvalidRequest(Phrase(rule, MOST_QUERY_TOKENS, len(first), len(seconds)), "query")
        for index, second in enumerate(seconds):
            first_room = max(room - len(second), room // 2 if length <= len(second) else room - room // 2)
            own = _cut(Encoding.merge([first]), first_room, truncate)
            pair = self.tokenizer.post_process(own, _cut(second, room - len(own), truncate))
            inputs.append((self._checked(pair.ids, index), Pooled(token_types=pair.type_ids)))
        return inputs

    def _encode(self, texts: list[str], truncate: Side | None) -> list[Encoding]:
        most = CHARACTERS_PER_TOKEN * self.max_tokens
        if truncate is None and (longest := max(map(len, texts), default=0)) > most:
            rule = "{prompt} must have at most {} tokens. Given: {} characters. " + ADVICE
            raise PromptTooLong(Phrase(rule, self.max_tokens, longest), "prompt")
        texts = [text[-most:] if truncate == "left" else text[:most] for text in texts]
        if self.pooling.lowercase:
            texts = [text.lower() for text in texts]
        try:
            encodings: list[Encoding] = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise InvalidRequest(Phrase("{prompt} has an unpaired surrogate"), "prompt") from None
        return encodings

    def _prompt(self, name: str | None) -> str:
        prompts, name = self.pooling.prompts, name or self.pooling.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequest(f"`prompt_name` is {name[:100]!r}, and this model's are: {known}", "prompt_name")
        return "" if name is None else prompts[name]

    def _skipped(self, prompt: str) -> int:
        if self.pooling.pools_prompt or not prompt:
            return 0
        encoding = self.tokenizer.post_process(self._encode([prompt], "right")[0])
        return len(encoding) - int(encoding.special_tokens_mask[-1])

    def _checked(self, ids: list[int], index: int, skipped: int = 0) -> list[int]:
        if len(ids) > self.max_tokens:
            rule = "{prompt} must have at most {} tokens. Given: {} at index {}. " + ADVICE
            raise PromptTooLong(Phrase(rule, self.max_tokens, len(ids), index), "prompt")
        if len(ids) <= skipped:
            raise InvalidRequest(Phrase("{prompt} has no tokens at index {}", index), "prompt")
        if not 0 <= min(ids) <= max(ids) < self.vocab_size:
            rule = "{prompt} has token ids outside this model's 0 to {}, at index {}. Send text instead"
            raise InvalidRequest(Phrase(rule, self.vocab_size - 1, index), "prompt")
        return ids


def _cut(encoding: Encoding, room: int, side: Side | None) -> Encoding:
    if side is not None and len(encoding) > room:
        # What is cut stays on as overflow, and a pair gets every combination of that. A second cut replaces it.
        encoding.truncate(room + 1, direction=side)
        encoding.truncate(room, direction=side)
    return encoding


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise InvalidRequest(Phrase("{prompt} must have 1 to {} entries. Given: {}", MAX_INPUTS, count), "prompt")
