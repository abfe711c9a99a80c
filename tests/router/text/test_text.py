"""Detokenizing and stop strings against the tokenizers library and plain string searches."""

import json
import random

import llguidance
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from shardline_common.process.errors import LaunchError
from shardline_common.settings import RouterSettings
from shardline_common.vocabulary import grammar_tokenizer
from shardline_router.core.errors import InvalidRequest
from shardline_router.text.stops import StopStrings
from shardline_router.text.tokenizer import Tokenizer
from tests.router.fakes import BOS, EOS, write_tokenizer

LETTERS = list("abcdefghijklmnopqrstuvwxyzTH.żół海")
TEXTS = ["The ferry leaves at the  pier.", "the żółw 海 the"]


def byte_fallback():
    """As Llama 2 and Mistral."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS[:26], "▁t", "▁th"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("▁t", "h")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(stages)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def metaspace():
    """As T5."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁the", "▁at", *LETTERS]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])
    return tokenizer


def word_piece():
    pieces = ["<unk>", "<s>", "</s>", "the", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return tokenizer


def load(directory, build=None):
    path = directory / "tokenizer.json"
    if build:
        built = build()
        built.add_special_tokens(["<unk>", "<s>", "</s>"])
        built.save(str(path))
    elif not path.exists():
        write_tokenizer(directory)
    settings = RouterSettings(model_path=str(directory), tokenizer_path=str(path))
    return Tokenizer(settings), tokenizers.Tokenizer.from_file(str(path))


@pytest.mark.parametrize("build", [None, byte_fallback, metaspace, word_piece])
def test_a_prompt_and_its_pieces_join_to_the_decoding_of_all_ids(tmp_path, build):
    tokenizer, library = load(tmp_path, build)
    for text in [*TEXTS, " the 龟 🐢\n\tx"]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == library.decode(ids)
        for cut in range(len(ids)):
            prompt = library.decode(ids[:cut])
            if "\ufffd" in prompt:
                continue
            detokenizer = tokenizer.detokenizer(ids[:cut])
            pieces = [detokenizer.add(each) for each in ids[cut:] if each not in tokenizer.special_ids]
            assert prompt + "".join(pieces) == library.decode(ids)
            assert "\ufffd" not in "".join(pieces)


def test_random_bytes_and_unknown_ids_decode_as_the_library_decodes_them(tmp_path):
    tokenizer, library = load(tmp_path)
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(tokenizer.size + 5), k=rng.randint(1, 12))
        assert tokenizer.decode(ids) == library.decode(ids)


@pytest.mark.parametrize("build", [None, byte_fallback, metaspace])
@pytest.mark.parametrize("padding", [0, 7, -1])
def test_a_grammar_forces_tokens_that_decode_to_its_text(tmp_path, build, padding):
    tokenizer, _ = load(tmp_path, build)
    size = tokenizer.size + padding
    matcher = llguidance.LLMatcher(grammar_tokenizer(str(tmp_path / "tokenizer.json"), size), 'start: "at the żółw"')
    detokenizer, text = tokenizer.detokenizer(tokenizer.encode("the")), ""
    while not matcher.is_accepting():
        token_id = matcher.compute_logit_bias().rindex(200)
        assert token_id < size and matcher.consume_token(token_id)
        text += detokenizer.add(token_id)
    assert text == "at the żółw"


@pytest.mark.parametrize("cut", [False, True])
def test_stop_strings_are_found_where_a_search_of_the_whole_text_finds_them(cut):
    rng = random.Random(1)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(1500):
        stops = [word(6) for _ in range(rng.randint(1, 3))]
        watcher, text, visible, shown = StopStrings(stops, cut=cut), "", [], ""
        for _ in range(8):
            piece, show = word(3), rng.random() < 0.8
            text += piece
            visible += [character * show for character in piece]
            shown += watcher.add(piece, shown=show)
            assert watcher.found == any(stop in text for stop in stops)
            if watcher.found:
                break
            doubtful = min(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in stops))
            assert shown == "".join(visible[: doubtful if cut else None])
        end = min(text.find(stop) for stop in stops if stop in text) if cut and watcher.found else None
        assert shown + watcher.flush() == "".join(visible[:end])


def test_truncation_keeps_the_end_and_the_added_special_tokens(tmp_path):
    write_tokenizer(tmp_path, add_bos=True)
    tokenizer, _ = load(tmp_path)
    assert tokenizer.encode(" one two three", truncate=3) == [BOS, *tokenizer.encode(" two three", False)]
    assert tokenizer.encode(" one two three", False, truncate=2) == tokenizer.encode(" two three", False)
    assert tokenizer.encode(" one two three", truncate=1) == tokenizer.encode(" three", False)
    tokenizer, _ = load(tmp_path, metaspace)
    assert tokenizer.encode("at at the", truncate=2) == tokenizer.encode("the")


def test_spans_are_byte_offsets_and_an_added_token_has_none(tmp_path):
    write_tokenizer(tmp_path, add_bos=True)
    tokenizer, _ = load(tmp_path)
    assert [span[1:] for span in tokenizer.spans("ż the")] == [(0, 0), (0, 2), (0, 2), (2, 6)]
    with pytest.raises(InvalidRequest, match="surrogate"):
        tokenizer.spans("a\ud800")


@pytest.mark.parametrize(
    ("configured", "expected"),
    [([7, 9], (7, 9, EOS)), ([EOS, 9], (EOS, 9)), (9, (EOS, 9)), (EOS, (EOS,)), (None, (EOS,))],
)
def test_eos_ids_come_from_the_generation_config_and_the_tokenizer(tmp_path, configured, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": configured}))
    assert load(tmp_path)[0].eos_token_ids == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json"])
def test_a_broken_file_is_named_at_launch(tmp_path, name):
    write_tokenizer(tmp_path)
    (tmp_path / name).write_text("{")
    with pytest.raises(LaunchError, match=name):
        load(tmp_path)
