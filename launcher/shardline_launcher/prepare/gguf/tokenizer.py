"""The tokenizer, the chat template and the generation settings in a GGUF file's metadata."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shardline_common.gguf_files import Metadata
from shardline_common.process.errors import LaunchError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
"""A file names one end token, where a model may have several. llama.cpp knows the others by their text too."""
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN2 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_SIGNS = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}"
_O200K = rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}"


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into words. A file has only a name for that."""

    patterns: Sequence[str]
    whole_words: bool = False
    """A word that is a token is taken as it is, whatever the merges say."""
    composed: bool = False
    """The text is put in Unicode's normal form C first."""
    adds_bos: bool = False
    """Unless the file says otherwise."""


SPLITTINGS = {
    name: splitting
    for names, splitting in [
        ("gpt-2 phi-2 olmo mpt", Splitting([_GPT2])),
        ("smollm starcoder refact command-r minerva-7b", Splitting([r"\p{N}", _GPT2])),
        ("llama-bpe llama3 llama-v3 falcon3 pixtral", Splitting([_LLAMA3], whole_words=True, adds_bos=True)),
        ("dbrx smaug-bpe", Splitting([_LLAMA3])),
        ("qwen2 deepseek-r1-qwen megrez", Splitting([_QWEN2], composed=True)),
        ("qwen35", Splitting([_QWEN35], composed=True)),
        ("tekken", Splitting([_TEKKEN], whole_words=True, adds_bos=True)),
        ("gpt-4o llama4", Splitting([_O200K], whole_words=True)),
    ]
    for name in names.split()
}


class GgufTokenizer:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata, self._kind = metadata, metadata["tokenizer.ggml.model"]
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise LaunchError(f"{metadata.path} has a tokenizer of the kind {self._kind}, which is not supported.")
        tokens: list[str] = metadata["tokenizer.ggml.tokens"]
        self._types = metadata.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
        # What only pads the vocabulary to the size of the embedding stands for no text.
        while tokens and self._types[len(tokens) - 1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):
            tokens.pop()
        self._tokens = tokens
        self._ids = {token: index for index, token in reversed(list(enumerate(tokens)))}

    def build(self) -> Tokenizer:
        tokenizer = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind in special, normalized=False)
                for token, kind in zip(self._tokens, self._types, strict=False)
                if kind in special or kind == TokenType.USER_DEFINED
            ]
        )
        if self._adds_bos() and (bos := self._named("bos")) is not None:
            pieces = {"single": ["bos", "$A"], "pair": ["bos", "$A", "bos", "$B"]}
            token = {"id": "bos", "ids": [self._ids[bos]], "tokens": [bos]}
            tokenizer.post_processor = processors.TemplateProcessing(**pieces, special_tokens=[token])
        return tokenizer

    def config(self) -> dict[str, Any]:
        """tokenizer_config.json"""
        config: dict[str, Any] = {name: self._named(key) for name, key in NAMED_TOKENS.items()}
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": self._adds_bos()}
        key = "tokenizer.chat_template"
        names = {name: f"{key}.{name}" for name in self._metadata.get(f"{key}s", ())} | {"default": key}
        templates = {name: self._metadata[key] for name, key in names.items() if key in self._metadata}
        if templates.keys() == {"default"}:
            config["chat_template"] = templates["default"]
        elif templates:
            config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
        return config

    def generation_config(self) -> dict[str, Any]:
        ends = [*map(self._named, ("eos", "eot", "eom")), *END_TOKENS]
        ids = dict.fromkeys(self._ids[token] for token in ends if token in self._ids)
        bos = self._named("bos")
        config = {"eos_token_id": list(ids), "bos_token_id": None if bos is None else self._ids[bos]}
        keys = {ours: f"general.sampling.{theirs}" for ours, theirs in SAMPLING_KEYS.items()}
        return config | {name: round(self._metadata[key], 6) for name, key in keys.items() if key in self._metadata}

    def _named(self, name: str) -> str | None:
        index = self._metadata.get(f"tokenizer.ggml.{name}_token_id", -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def _adds_bos(self) -> bool:
        usual = self._kind != "gpt2" or self._splitting().adds_bos
        return bool(self._metadata.get("tokenizer.ggml.add_bos_token", usual))

    def _splitting(self) -> Splitting:
        if (name := self._metadata.get("tokenizer.ggml.pre", "default")) not in SPLITTINGS:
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
        if "tokenizer.ggml.merges" in self._metadata:
            merges = self._listed_merges()
        else:
            merges = _implied_merges(self._ids, self._metadata["tokenizer.ggml.scores"], self._types)
        unknown = self._named("unknown")
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._metadata.get("tokenizer.ggml.add_space_prefix", self._kind == "llama"):
            encoding.insert(0, normalizers.Prepend(SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        merges = self._metadata["tokenizer.ggml.merges"]
        cuts = (merge.find(" ", 1) for merge in merges)
        return [(merge[:cut], merge[cut + 1 :]) for merge, cut in zip(merges, cuts, strict=True)]


def _implied_merges(ids: Mapping[str, int], scores: Sequence[float], types: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score."""
    ordinary = {token for token, index in ids.items() if types[index] == TokenType.NORMAL}
    merges = []
    for token in sorted(ordinary, key=lambda token: (-scores[ids[token]], ids[token])):
        halves = ((token[:cut], token[cut:]) for cut in range(len(token) - 1, 0, -1))
        merges += [(left, right) for left, right in halves if left in ids and right in ids]
    return merges
