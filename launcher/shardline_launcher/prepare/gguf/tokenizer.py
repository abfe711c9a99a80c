"""The tokenizer, the chat templates and the special token ids in a GGUF file's metadata.

transformers' own GGUF tokenizers are not used: they give other ids than llama.cpp for Llama's and StarCoder's
vocabularies among others, and they split as GPT-2 does where they do not know `tokenizer.ggml.pre`.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shardline_common.gguf_files import Metadata
from shardline_common.process.errors import LaunchError
from shardline_launcher.prepare.gguf.keys import FLAG, INTEGER, NUMBER, TEXT, Section, list_of
from shardline_launcher.prepare.gguf.splitting import SPLITTINGS, Splitting

logger = logging.getLogger(__name__)

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
END_NAMES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
"""llama.cpp ends generation at each token that the file names so."""
END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("[EOT]", "[EOS]", "<end_of_utterance>"),
)
"""A file names one end token, where a model may have several. llama.cpp knows the others by their text too."""
DEFAULT_IDS = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
    "bert": {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
}
"""The kinds of tokenizer, each with llama.cpp's defaults for a file that does not name these tokens."""
NO_TOKEN = (-1, 0xFFFF_FFFF)

USED = {
    "model": TEXT,
    "pre": TEXT,
    "tokens": list_of(TEXT),
    "token_type": list_of(INTEGER),
    "scores": list_of(NUMBER),
    "merges": list_of(TEXT),
    "add_bos_token": FLAG,
    "add_eos_token": FLAG,
    "add_space_prefix": FLAG,
    "add_sep_token": FLAG,
    "remove_extra_whitespaces": FLAG,
    "precompiled_charsmap": list_of(INTEGER),
    "normalizer.lowercase": FLAG,
    "normalizer.strip_accents": FLAG,
    "suppress_tokens": list_of(INTEGER),
    **{f"{name}_token_id": INTEGER for name in (*NAMED_TOKENS.values(), *END_NAMES, "cls", "seperator")},
}
"""Keys under `tokenizer.ggml.`. Some apply to only one kind of tokenizer."""

HARMLESS = {
    name: reason
    for reason, names in {
        "the matrix of token types gives their number": "token_type_count",
        "no token is masked": "mask_token_id",
        "it is used only to build prompts for llama.cpp's /infill": (
            "fim_pre_token_id fim_suf_token_id fim_mid_token_id prefix_token_id suffix_token_id middle_token_id"
        ),
    }.items()
    for name in names.split()
}

_MARKER = re.compile(r"<\|.+>|<.+\|>|<(start|end)_of_turn>")
"""The markers of turns, channels and tool calls. They are special tokens in their checkpoints, but a converter may
store them as USER_DEFINED so that llama.cpp prints them."""


class GgufTokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._keys = keys = Section(metadata, "tokenizer.ggml.", USED)
        self._kind = keys["model"]
        if self._kind not in DEFAULT_IDS:
            raise LaunchError(f"{metadata.path} has a tokenizer of the kind {self._kind}, which is not supported.")
        tokens: list[str] = keys["tokens"]
        self._size = len(tokens)
        self._types = [TokenType.NORMAL] * len(tokens)
        if "token_type" in keys:
            self._types = self._per_token("token_type")
        # Tokens that only pad the vocabulary to the size of the embedding stand for no text.
        while tokens and self._types[len(tokens) - 1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):
            tokens.pop()
        if self._kind == "bert":
            tokens = list(map(_word_piece, tokens, self._types))
        self._tokens = tokens
        self._ids = {token: index for index, token in reversed(list(enumerate(tokens)))}

    def check(self, vocab_size: int) -> None:
        """Refuse more tokens than the model has. Other programs add keys here, so an unknown one is only a warning."""
        if len(self._tokens) > vocab_size:
            raise LaunchError(
                f"{self._metadata.path} has {len(self._tokens)} tokens in `tokenizer.ggml.tokens`, but embeddings for "
                f"only {vocab_size}."
            )
        for name in self._keys.unread():
            if name not in USED and name not in HARMLESS:
                logger.warning("Ignoring the unknown key `%s%s` in %s.", self._keys.prefix, name, self._keys.path.name)

    def find(self, token: str) -> int | None:
        return self._ids.get(token)

    def build(self) -> Tokenizer:
        builders = {"gpt2": self._byte_level, "bert": self._word_pieces, "t5": self._unigram}
        tokenizer = builders.get(self._kind, self._sentencepiece)()
        tokenizer.add_tokens(self._added_tokens())
        first = self._framing("cls" if "cls_token_id" in self._keys else "bos", self._adds_bos())
        if self._kind == "bert":
            last = self._framing("seperator", True)
            second = ["$B:1", *(f"{name}:1" for name in last)]
        else:
            last = self._framing("eos", self._adds_eos())
            # RoBERTa has a second end token between two texts.
            second = [*(last if self._keys.get("add_sep_token") else first), "$B", *last]
        if first or last:
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[*first, "$A", *last],
                pair=[*first, "$A", *last, *second],
                special_tokens=[*first.values(), *last.values()],
            )
        return tokenizer

    def config(self) -> dict[str, Any]:
        """Return tokenizer_config.json."""
        config: dict[str, Any] = {name: self._named(key) for name, key in NAMED_TOKENS.items()}
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["add_bos_token"] = self._adds_bos()
        config["add_eos_token"] = self._adds_eos()
        templates = self.chat_templates()
        if templates.keys() == {"default"}:
            config["chat_template"] = templates["default"]
        elif templates:
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        return config

    def chat_templates(self) -> dict[str, str]:
        """Return them by name. As in llama.cpp, the list of names in `tokenizer.chat_templates` is not needed."""
        keys = {"default": "tokenizer.chat_template"}
        for key in self._metadata:
            if key.startswith("tokenizer.chat_template."):
                keys[key.removeprefix("tokenizer.chat_template.")] = key
        section = Section(self._metadata, "", dict.fromkeys(keys.values(), TEXT))
        return {name: section[key] for name, key in keys.items() if key in section}

    def generation_config(self) -> dict[str, Any]:
        """Return the token ids that belong in generation_config.json."""
        ends = [*map(self._named, END_NAMES), *END_TOKENS]
        if "<|return|>" not in self._ids:  # It ends Phi's turn, but only one of gpt-oss's messages.
            ends.append("<|end|>")
        end_ids = dict.fromkeys(self._ids[token] for token in ends if token in self._ids)
        config = {"eos_token_id": list(end_ids), "bos_token_id": self._named_id("bos")}
        # An id outside the vocabulary cannot be written anyway.
        suppressed = [index for index in self._keys.get("suppress_tokens", ()) if 0 <= index < self._size]
        if suppressed:
            return config | {"suppress_tokens": suppressed}
        return config

    def _per_token(self, name: str) -> list[Any]:
        values: list[Any] = self._keys[name]
        if len(values) < self._size:
            raise self._keys.refusal(name, f"it must have an entry for each of the {self._size} tokens")
        return values

    def _named_id(self, name: str) -> int | None:
        key = f"{name}_token_id"
        defaults = DEFAULT_IDS[self._kind]
        index: int = self._keys.get(key, defaults.get(name, -1))
        if key in self._keys and index not in NO_TOKEN and not 0 <= index < self._size:
            raise self._keys.refusal(key, f"the vocabulary has only {self._size} tokens")
        return index if 0 <= index < len(self._tokens) else None

    def _named(self, name: str) -> str | None:
        index = self._named_id(name)
        return None if index is None else self._tokens[index]

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's markers swallow the whitespace after them. Files do not record that, so llama.cpp goes by the name.
        is_phi3 = re.search("phi-?3", str(self._metadata.get("general.name")).lower()) is not None
        added = []
        for token, kind in zip(self._tokens, self._types, strict=False):
            strips = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN):
                added.append(AddedToken(token, special=True, normalized=False, rstrip=strips))
            elif kind == TokenType.USER_DEFINED:
                is_marker = token in END_TOKENS or _MARKER.fullmatch(token) is not None
                added.append(AddedToken(token, special=is_marker, normalized=False, rstrip=strips))
        return added

    def _framing(self, name: str, wanted: bool) -> dict[str, dict[str, Any]]:
        """Return the post-processor's entry for the BOS or EOS token, by its name; or nothing if none is added."""
        index = self._named_id(name)
        if not wanted or index is None:
            return {}
        return {name: {"id": name, "ids": [index], "tokens": [self._tokens[index]]}}

    def _adds_bos(self) -> bool:
        # Early conversions of Gemma 4 say false, but the model needs it. llama.cpp overrides them too.
        if self._kind in ("gemma4", "bert"):
            return True
        default = self._kind == "llama" or (self._kind == "gpt2" and self._splitting().adds_bos)
        return bool(self._keys.get("add_bos_token", default))

    def _adds_eos(self) -> bool:
        return bool(self._keys.get("add_eos_token", self._kind == "t5"))

    def _splitting(self) -> Splitting:
        name = self._keys.get("pre", "default")
        if name not in SPLITTINGS:
            raise LaunchError(
                f"{self._metadata.path} splits text as `{name}` (tokenizer.ggml.pre), which is not supported; these "
                f"are: {', '.join(SPLITTINGS)}. Use a newer conversion, or the checkpoint that it was made from."
            )
        return SPLITTINGS[name]

    def _byte_level(self) -> Tokenizer:
        splitting = self._splitting()
        tokenizer = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=splitting.whole_words))
        if splitting.composed:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        if "merges" in self._keys:
            merges = self._listed_merges()
        else:
            merges = _implied_merges(self._ids, self._per_token("scores"), self._types)
        unknown = self._named("unknown")
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", self._kind == "llama"):
            encoding.insert(0, normalizers.Prepend(SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer

    def _unigram(self) -> Tokenizer:
        keys = self._keys
        pieces = list(zip(self._tokens, self._per_token("scores"), strict=False))
        tokenizer = Tokenizer(models.Unigram(pieces, self._named_id("unknown")))
        encoding: list[normalizers.Normalizer] = []
        if keys.get("precompiled_charsmap"):
            encoding.append(normalizers.Precompiled(bytes(byte & 255 for byte in keys["precompiled_charsmap"])))
        if keys.get("remove_extra_whitespaces"):
            encoding += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        tokenizer.normalizer = normalizers.Sequence(encoding)
        scheme = "always" if keys.get("add_space_prefix") else "never"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
        return tokenizer

    def _word_pieces(self) -> Tokenizer:
        tokenizer = Tokenizer(models.WordPiece(self._ids, unk_token=self._named("unknown")))
        lowercase = self._keys.get("normalizer.lowercase", True)
        strips_accents = self._keys.get("normalizer.strip_accents", lowercase)
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strips_accents)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        """A merge is two tokens with a space between them. The first token may itself be a space."""
        pairs = []
        for merge in self._keys["merges"]:
            cut = merge.find(" ", 1)
            pairs.append((merge[:cut], merge[cut + 1 :]))
        return pairs


def _word_piece(token: str, kind: int) -> str:
    """The converter marks the pieces that begin a word, where WordPiece marks those that continue one."""
    if token.startswith(SPACE):
        return token[1:]
    is_marker = kind == TokenType.CONTROL or (len(token) > 2 and token[0] + token[-1] == "[]")
    return token if is_marker else f"##{token}"


def _implied_merges(ids: Mapping[str, int], scores: Sequence[float], types: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    ordinary = {token for token, index in ids.items() if types[index] == TokenType.NORMAL}
    merges = []
    for token in sorted(ordinary, key=lambda token: (-scores[ids[token]], ids[token])):
        halves = ((token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1))
        merges += [(left, right) for left, right in halves if left in ids and right in ids]
    return merges
