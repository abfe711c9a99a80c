"""Tokenizer files as checkpoints have them. The expected ids are those of transformers 4.51, which TGI 3.3 loads."""

import base64
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from shardline_common.settings import RouterSettings
from shardline_launcher.prepare.download import Repository
from shardline_launcher.prepare.tokenizer import find_tokenizer
from shardline_router.text.tokenizer import Tokenizer as RouterTokenizer

PIECES = ["<unk>", "<s>", "</s>", "a", "b", "<", ">", "t", "Ġ"]
BOS, EOS, A, B, OPEN, CLOSE, T, BLANK, FIRST_ADDED = range(1, 10)
TEXT, SPLIT = "a <t>b", [A, BLANK, OPEN, T, CLOSE, B]
WHOLE = [A, BLANK, FIRST_ADDED, B]
LLAMA, PLAIN = {"tokenizer_class": "LlamaTokenizerFast"}, {"tokenizer_class": "PreTrainedTokenizerFast"}


def listed(**flags):
    return {"added_tokens_decoder": {str(FIRST_ADDED): {"content": "<t>", "normalized": False, **flags}}}


# Whether tokenizer.json itself adds a BOS, the contents of tokenizer_config.json, other files, and the ids of TEXT.
CASES = {
    "listed": (False, PLAIN | listed(special=False), {}, WHOLE),
    "listed, eating blanks": (False, PLAIN | listed(special=True, lstrip=True), {}, [A, FIRST_ADDED, B]),
    "named": (False, PLAIN | {"pad_token": "<t>"}, {}, WHOLE),
    "additional": (False, PLAIN | {"additional_special_tokens": ["<t>"]}, {}, WHOLE),
    "in the old list": (False, PLAIN, {"added_tokens.json": {"<t>": FIRST_ADDED}}, WHOLE),
    "in the old map": (False, PLAIN, {"special_tokens_map.json": {"sep_token": {"content": "<t>"}}}, WHOLE),
    "as DeepSeek-R1-Distill": (False, LLAMA | {"add_bos_token": True}, {}, [BOS, *SPLIT]),
    "one BOS": (True, LLAMA | {"add_bos_token": True}, {}, [BOS, *SPLIT]),
    "the class's default": (False, LLAMA, {}, [BOS, *SPLIT]),
    "turned off": (True, LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}, [*SPLIT, EOS]),
    "a class that does not obey": (True, PLAIN | {"add_bos_token": False}, {}, [BOS, *SPLIT]),
}


def write(directory, adds_bos=False, config=None, others=None, encoding="utf-8", vocab_size=16):
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.post_processor = processors.ByteLevel()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    files = {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "config.json": {"model_type": "llama", "vocab_size": vocab_size},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", **(config or {})},
    }
    for name, content in (files | (others or {})).items():
        (directory / name).write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)


def load(directory):
    scratch = directory / "scratch"
    scratch.mkdir()
    path = find_tokenizer(Repository.open(str(directory)), scratch / "tokenizer.json", trust_remote_code=False)
    return RouterTokenizer(RouterSettings(model_path=str(directory), tokenizer_path=str(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(("adds_bos", "config", "others", "ids"), CASES.values(), ids=CASES)
def test_a_text_gets_the_ids_that_tgi_gave_it(tmp_path, adds_bos, config, others, ids, encoding):
    write(tmp_path, adds_bos, config, others, encoding)
    tokenizer = load(tmp_path)

    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.encode(TEXT, add_special_tokens=False) == [each for each in ids if each not in (BOS, EOS)]
    assert "<t>" in tokenizer.decode(ids, skip_special_tokens=False)


def test_what_transformers_5_saved_is_taken_as_it_is(tmp_path):
    write(tmp_path, config={"tokenizer_class": "LlamaTokenizer", "backend": "tokenizers"})

    assert load(tmp_path).encode(TEXT) == SPLIT
    assert not list((tmp_path / "scratch").iterdir())


def test_a_token_that_the_model_has_no_row_for_stays_text(tmp_path):
    write(tmp_path, config=PLAIN | {"pad_token": "<t>"}, vocab_size=len(PIECES))

    assert load(tmp_path).encode(TEXT) == SPLIT


@pytest.mark.parametrize("lists_its_tokens", [True, False])
def test_tekken_alone_is_a_tokenizer(tmp_path, lists_its_tokens):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab", b"past the size"]
    tekken = {
        "config": {"pattern": r" ?\w+|\W", "default_vocab_size": 30 + 258, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(data).decode()} for rank, data in enumerate(pieces)],
    }
    if lists_its_tokens:
        names = ["<unk>", "<s>", "</s>", "[INST]"]
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    (tmp_path / "tekken.json").write_text(json.dumps(tekken), encoding="utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": 1, "eos_token_id": 2}))
    tokenizer = load(tmp_path)

    assert tokenizer.encode("[INST]ab ab!") == [1, 3, 30 + 256, 30 + 257, 30 + ord("!")]
    assert (tokenizer.size, tokenizer.bos_token, tokenizer.eos_token_ids) == (288, "<s>", (2,))
    assert tokenizer.decode(tokenizer.encode("żółw ab")) == "żółw ab"
