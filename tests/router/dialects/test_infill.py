"""`suffix`: the prompt that each family's tokenizer gets."""

import pytest

from tests.router.fakes import write_tokenizer
from tests.router.wire import serve

BODY = {"prompt": "def f(", "suffix": "): pass"}


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("<|fim_prefix|> <|fim_suffix|> <|fim_middle|>", "<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>"),
        ("<fim_prefix> <fim_suffix> <fim_middle>", "<fim_prefix>def f(<fim_suffix>): pass<fim_middle>"),
        ("<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", "<｜fim▁begin｜>def f(<｜fim▁hole｜>): pass<｜fim▁end｜>"),
        ("▁<PRE> ▁<SUF> ▁<MID>", "▁<PRE> def f(▁<SUF>): pass▁<MID>"),
        ("[PREFIX] [SUFFIX]", "[SUFFIX]): pass[PREFIX]def f("),
    ],
    ids=["qwen", "starcoder", "deepseek", "code llama", "codestral"],
)
async def test_the_prompt_has_the_layout_of_the_tokenizers_family(tmp_path, tokens, expected):
    write_tokenizer(tmp_path, add_bos=True, added_tokens=tokens.split())
    async with serve(tmp_path, "x") as wire:
        assert (await wire.post("/v1/completions", BODY)).json["choices"][0]["text"] == "x"
        assert list(wire.admitted.token_ids) == wire.service.tokenizer.encode(expected)


async def test_code_stays_text_and_the_next_file_ends_the_middle(tmp_path):
    write_tokenizer(tmp_path, added_tokens=["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    async with serve(tmp_path, "x<|file_sep|>next.py") as wire:
        reply = await wire.post("/v1/completions", {"prompt": "", "suffix": "# <|fim_middle|>"})
        assert reply.json["choices"][0]["text"] == "x"
        assert list(wire.admitted.token_ids).count(wire.service.tokenizer.token_id("<|fim_middle|>")) == 1
        for fields in ({"echo": True}, {"prompt": [5, 6]}, {"truncate_prompt_tokens": 4}):
            reply = await wire.post("/v1/completions", BODY | fields)
            assert (reply.status, reply.json["error"]["param"]) == (400, "suffix")
