"""Fill-in-the-middle prompts. A tokenizer's special tokens tell which family's layout its model was trained on."""

from dataclasses import dataclass

from shardline_router.core.prompt import Part, Parts, PlainText
from shardline_router.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class InfillFormat:
    prefix: str
    suffix: str
    middle: str = ""
    ends: tuple[str, ...] = ()
    """Tokens that end the middle, and that the checkpoint may not list as EOS."""
    suffix_first: bool = False
    space: str = ""
    """Written between the prefix token and its text."""

    def prompt(self, before: str, after: str, *, allow_control_tokens: bool) -> Parts:
        """The prompt for the text between `before` and `after`. Source code that spells a control token stays text."""
        as_part = str if allow_control_tokens else PlainText
        prefix: list[Part] = [self.prefix + self.space, as_part(before)]
        suffix: list[Part] = [self.suffix, as_part(after)]
        if self.suffix_first:
            return Parts([*suffix, *prefix, self.middle])
        return Parts([*prefix, *suffix, self.middle])

    def end_token_ids(self, tokenizer: Tokenizer) -> list[int]:
        found = (tokenizer.token_id(token) for token in self.ends)
        return [token_id for token_id in found if token_id is not None]


FORMATS = {
    "Qwen Coder and CodeGemma": InfillFormat(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ends=("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    "StarCoder": InfillFormat(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ends=("<|endoftext|>", "<fim_pad>", "<file_sep>")
    ),
    "SantaCoder": InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<|endoftext|>", "<fim-pad>")),
    "DeepSeek Coder": InfillFormat(
        "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ends=("<｜end▁of▁sentence｜>",)
    ),
    "Code Llama": InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>", ends=("▁<EOT>",), space=" "),
    "Codestral": InfillFormat("[PREFIX]", "[SUFFIX]", suffix_first=True),
}


def infill_format(tokenizer: Tokenizer) -> InfillFormat | None:
    for candidate in FORMATS.values():
        tokens = filter(None, (candidate.prefix, candidate.suffix, candidate.middle))
        if all(tokenizer.token_id(token) is not None for token in tokens):
            return candidate
    return None
