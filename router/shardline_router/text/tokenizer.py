"""Text to token ids and back, without transformers, which would bring torch with it."""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from shardline_common.model_files import read_optional_json, text_config
from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_common.vocabulary import Vocabulary
from shardline_router.core.errors import InvalidRequest
from shardline_router.core.prompt import Parts, PlainText, TokenIds
from shardline_router.text.controls import Controls, Span
from shardline_router.text.detokenizer import Detokenizer, Spellings
from shardline_router.text.endings import CUT_MARGIN_TOKENS, endings


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, settings: RouterSettings) -> None:
        try:
            vocabulary = Vocabulary(settings.tokenizer_path)
        except Exception as error:  # tokenizers raises nothing more specific
            raise LaunchError(f"Cannot read the tokenizer {settings.tokenizer_path}: {error}") from error
        self.backend = vocabulary.tokenizer
        self.size: int = self.backend.get_vocab_size()

        directory = Path(settings.model_path)
        config_path = Path(settings.tokenizer_config_path or directory / "tokenizer_config.json")
        self.config = read_optional_json(directory / "special_tokens_map.json") | read_optional_json(config_path)
        model = text_config(read_optional_json(directory / "config.json"))
        generation = read_optional_json(directory / "generation_config.json")

        self.bos_token = self._named_token("bos", model)
        self.eos_token = self._named_token("eos", model)
        self.eos_token_ids = self._eos_token_ids(generation.get("eos_token_id", model.get("eos_token_id")))
        named = (_content(self.config.get(f"{name}_token")) for name in ("bos", "eos", "unk", "pad"))
        named_ids = (self.token_id(token) for token in named if token)
        self.special_ids = vocabulary.special_ids | {token_id for token_id in named_ids if token_id is not None}
        self._spellings = Spellings(vocabulary, self.special_ids)
        self._controls = Controls(self.backend, self.special_ids)

    def encode(self, text: str, add_special_tokens: bool = True, truncate: int | None = None) -> list[int]:
        """`truncate` keeps that many ids: the special tokens that were added, and the end of the text."""
        _check_unicode(text)
        for ending in endings(text, truncate or len(text)):
            # Only the batch calls release the GIL.
            (encoding,) = self.backend.encode_batch_fast([ending], add_special_tokens=add_special_tokens)
            if truncate and len(encoding) >= truncate + CUT_MARGIN_TOKENS:
                break
        ids: list[int] = encoding.ids
        if truncate is None or len(ids) <= truncate:
            return ids
        leading_special = len(list(takewhile(bool, encoding.special_tokens_mask)))
        if leading_special >= truncate:
            return ids[-truncate:]
        text_tokens = truncate - leading_special
        return ids[:leading_special] + ids[-text_tokens:]

    def encode_parts(self, prompt: Parts, add_special_tokens: bool = True, truncate: int | None = None) -> list[int]:
        """Images must have become placeholders. Special tokens are added only to a text that begins the prompt."""
        token_ids: list[int] = []
        runs = groupby(prompt.parts, lambda part: isinstance(part, TokenIds))
        for index, (is_ids, parts) in enumerate(runs):
            run = Parts(list(parts))
            with_special = add_special_tokens and index == 0
            if is_ids:
                token_ids += run.token_ids
            elif any(isinstance(part, PlainText) for part in run.parts):
                token_ids += [token_id for token_id, _, _ in self._spans(run, with_special)]
            else:
                token_ids += self.encode(run.text, with_special, truncate)
        return token_ids[-truncate:] if truncate else token_ids

    def spans(self, prompt: str | Parts, add_special_tokens: bool = True) -> Iterable[Span]:
        """Each token's id, and the start and stop of the characters it came from, in UTF-8 bytes."""
        prompt = Parts.of(prompt)
        spans, text = self._spans(prompt, add_special_tokens), prompt.text
        if text.isascii():
            return spans
        # In UTF-8, every byte begins a character unless its first bits are 10.
        data = np.frombuffer(text.encode() + b"\0", np.uint8)
        offsets = np.flatnonzero(data & 0xC0 != 0x80).data
        return ((token_id, offsets[start], offsets[stop]) for token_id, start, stop in spans)

    def _spans(self, prompt: Parts, add_special_tokens: bool) -> Iterable[Span]:
        text = prompt.text
        _check_unicode(text)
        (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        if any(isinstance(part, PlainText) for part in prompt.parts):
            typed = self._controls.find_typed(prompt, encoding)
            if typed:
                return self._controls.spans(text, typed, add_special_tokens)
        # One call for each token, since `encoding.offsets` would hold the GIL for the whole of a long text.
        return ((id_, *(encoding.token_to_chars(index) or (0, 0))) for index, id_ in enumerate(encoding.ids))

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            ids = (token_id for token_id in ids if token_id not in self.special_ids)
        return "".join(self.pieces(list(ids)))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each id adds to the text of those before it, special tokens rendered."""
        detokenizer = self.detokenizer(())
        pieces = [detokenizer.add(token_id) for token_id in ids]
        if pieces:
            pieces[-1] += detokenizer.flush()
        return pieces

    def detokenizer(self, context: Sequence[int]) -> Detokenizer:
        """For the tokens that follow `context`."""
        return Detokenizer(self._spellings, at_start=all(token_id in self.special_ids for token_id in context))

    def token_text(self, token_id: int) -> str:
        """The id decoded alone."""
        return self._spellings[token_id].alone

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds within a text; possibly part of a character."""
        return self._spellings[token_id].data

    def token_id(self, token: str) -> int | None:
        """The id of an entry of the vocabulary, such as `</s>`."""
        token_id: int | None = self.backend.token_to_id(token)
        return token_id

    def _named_token(self, name: str, model: dict[str, Any]) -> str | None:
        token = _content(self.config.get(f"{name}_token"))
        token_id = model.get(f"{name}_token_id")
        if f"{name}_token" not in self.config and isinstance(token_id, int) and token_id >= 0:
            token = self.backend.id_to_token(token_id)
        return token

    def _eos_token_ids(self, configured: list[int] | int | None) -> tuple[int, ...]:
        """The tokenizer's end token counts too: fine-tuning often changes it and leaves the configs as they were."""
        own = self.token_id(self.eos_token) if self.eos_token else None
        if isinstance(configured, list):
            ids = [*configured, own]
        else:
            ids = [own, configured]
        return tuple(dict.fromkeys(token_id for token_id in ids if token_id is not None))


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the text has an unpaired surrogate at character {error.start}") from None


def _content(token: dict[str, str] | str | None) -> str | None:
    return token.get("content") if isinstance(token, dict) else token
