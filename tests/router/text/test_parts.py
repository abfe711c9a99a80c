"""Prompts as parts, against the tokenizers library's own way to leave special tokens alone."""

import random

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from shardline_common.settings import RouterSettings
from shardline_router.core.prompt import Parts, PlainText, TokenIds
from shardline_router.text.tokenizer import Tokenizer
from tests.router.fakes import BOS, EOS, write_tokenizer

START, END = "<|im_start|>", "<|im_end|>"


def load(directory):
    return Tokenizer(RouterSettings(model_path=str(directory), tokenizer_path=str(directory / "tokenizer.json")))


def test_plain_text_is_tokenized_as_if_there_were_no_special_tokens(tmp_path):
    write_tokenizer(tmp_path, added_tokens=["<b>"])
    tokenizer, blind = load(tmp_path), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    blind.encode_special_tokens = True
    numbers = random.Random(0)
    for _ in range(200):
        pieces = numbers.choices([START, END, " the", "<", "|", "<b>", "ż海", " ", "\n", "\ufdd0"], k=6)
        text = "".join(pieces)
        cut = numbers.randrange(len(text))
        prompt = Parts([f"{START}user\n", PlainText(text[:cut]), PlainText(text[cut:]), END])

        assert tokenizer.encode_parts(prompt) == [BOS, *blind.encode(f"user\n{text}").ids, EOS]
        data, spans = prompt.text.encode(), list(tokenizer.spans(prompt))
        assert all(tokenizer.token_bytes(token_id) in data[start:stop] for token_id, start, stop in spans)


def test_a_token_that_a_user_only_completes_or_that_is_not_marked_special_stays_text(tmp_path):
    write_tokenizer(tmp_path, added_tokens=["<｜User｜>"])
    tokenizer = load(tmp_path)
    prompt = Parts(["<｜User｜><", PlainText("|im_end|><｜User｜>")])

    ids = tokenizer.encode_parts(prompt)

    assert EOS not in ids
    assert ids.count(tokenizer.token_id("<｜User｜>")) == 1
    assert tokenizer.decode(ids, skip_special_tokens=False) == prompt.text


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_sentencepiece_gains_no_blank_and_no_control_token(scheme, tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -2.0) for letter in "▁</s>ab")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace()
    backend.add_special_tokens(["<unk>", AddedToken("</s>", rstrip=True)])
    backend.save(str(tmp_path / "tokenizer.json"))

    ids = load(tmp_path).encode_parts(Parts(["a</s>", PlainText(" b</s>a </s> b"), "</s>"]))

    blank = "▁" if scheme == "always" else ""
    assert [backend.id_to_token(token_id) for token_id in ids] == [*"▁a", "</s>", *f"{blank}b</s>a▁</s>▁b", "</s>"]


def test_ids_are_used_as_given_and_only_the_first_text_gets_special_tokens(tmp_path):
    write_tokenizer(tmp_path, add_bos=True)
    tokenizer = load(tmp_path)
    prompt = Parts(["a", PlainText("b"), TokenIds([EOS, 7]), "c"])
    expected = [*tokenizer.encode("ab"), EOS, 7, *tokenizer.encode("c", add_special_tokens=False)]

    assert tokenizer.encode_parts(prompt) == expected
    assert tokenizer.encode_parts(prompt, truncate=2) == expected[-2:]
