"""How byte-level tokenizers cut a text into words. A GGUF file has only a name for that, in `tokenizer.ggml.pre`."""

from collections.abc import Sequence
from typing import NamedTuple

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
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
)
_KIMI_UPPER, _KIMI_LOWER = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
_KIMI = (
    rf"\p{{Han}}+|{_LEAD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_ENDINGS}?|{_LEAD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_ENDINGS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
)
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"


class Splitting(NamedTuple):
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
        ("gpt-2 phi-2 olmo mpt roberta-bpe", Splitting([_GPT2])),
        ("smollm starcoder refact command-r minerva-7b", Splitting([r"\p{N}", _GPT2])),
        ("llama-bpe llama3 llama-v3 falcon3 pixtral lfm2", Splitting([_LLAMA3], whole_words=True, adds_bos=True)),
        ("dbrx smaug-bpe", Splitting([_LLAMA3])),
        ("qwen2 deepseek-r1-qwen megrez", Splitting([_QWEN2], composed=True)),
        ("glm4 glm5", Splitting([_LLAMA3], whole_words=True)),
        ("deepseek-v3 joyai-llm", Splitting(_DEEPSEEK3)),
        ("kimi-k2", Splitting([_KIMI])),
        ("bloom", Splitting([_BLOOM])),
        ("qwen35", Splitting([_QWEN35], composed=True)),
        ("tekken", Splitting([_TEKKEN], whole_words=True, adds_bos=True)),
        ("gpt-4o llama4", Splitting([_O200K], whole_words=True)),
    ]
    for name in names.split()
}
