"""The same GGUF file gives the same results here and in llama.cpp's server."""

import json
import urllib.error

import gguf
import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer, pre_tokenizers

from shardline_common.gguf_files import read_header
from shardline_launcher.prepare.gguf.directory import write_directory
from shardline_launcher.prepare.gguf.tokenizer import GgufTokenizer
from tests import llama_cpp
from tests.comparison import ask, random_prompts
from tests.gguf_files import METADATA, TOKENS, WIDTH, write_llama, write_mixtral, write_qwen3
from tests.harness import Shards
from tests.server import launch
from tests.shard.models.test_pooling import pool

pytestmark = pytest.mark.long

YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 32}
TABLE = {"rope_freqs": np.linspace(1, 8, 32)}
TEXTS = ["The ferry leaves at noon.", "Bees {document} dance", "ab"]
SMALL = ("--dtype", "float32", "--max-batch-total-tokens", 512)


@pytest.mark.parametrize(
    ("architecture", "scaling", "vectors"),
    [
        ("llama", YARN | {"yarn_attn_factor": 0.878}, None),
        ("llama", YARN | {"attn_factor": 0.8}, None),
        ("mistral3", YARN | {"yarn_log_multiplier": 0.5, "attn_factor": 1.2, "yarn_beta_fast": 2.0}, None),
        ("llama", {"type": "linear", "factor": 2.0, "attn_factor": 0.8}, TABLE),
        ("llama", {"type": "none", "factor": 4.0}, None),
    ],
)
def test_rotary_scaling(tmp_path, architecture, scaling, vectors):
    metadata = {f"llama.rope.scaling.{name}": value for name, value in scaling.items()}
    file = write_llama(tmp_path / "m.gguf", ["F32"], metadata, architecture=architecture, vectors=vectors)
    (prompt,) = random_prompts(60)
    (expected,) = llama_cpp.top_logprobs(file, [prompt])
    with Shards(write_directory([file], tmp_path / "prepared")) as shards:
        (answer,) = ask(shards, [prompt], 1, top_n=5)
    assert dict(answer.top[0]) == pytest.approx(expected, abs=2e-3)


def assert_close_to_llama_cpp(file):
    """llama.cpp rounds activations to 8 bits, which is most of the difference."""
    prompts = random_prompts(40, 7, 19)
    with Shards(write_directory([file], file.with_suffix(""))) as shards:
        answers = ask(shards, prompts, 1, top_n=10)
    for answer, expected in zip(answers, llama_cpp.top_logprobs(file, prompts, 3), strict=True):
        assert {token: dict(answer.top[0])[token] for token in expected} == pytest.approx(expected, abs=0.25)


def test_low_bit_types_as_llama_cpp_quantizes_them(tmp_path):
    kinds = {"attn_q": "IQ4_NL", "attn_k": "IQ4_XS", "ffn_gate_exps": "Q3_K", "ffn_up_exps": "Q2_K"}
    chosen = [part for name, kind in kinds.items() for part in ("--tensor-type", f"{name}={kind}")]
    plain, file = write_mixtral(tmp_path / "plain.gguf", ["F32"]), tmp_path / "m.gguf"
    llama_cpp.run("llama-quantize", *chosen, plain, file, "Q2_K", 1)

    tensors = read_header(file)[1]
    assert {name: tensors[f"blk.0.{name}.weight"].type for name in kinds} == kinds
    assert_close_to_llama_cpp(file)


def test_low_bit_types_with_grids(tmp_path):
    """The blocks are random, since the quantizer takes many seconds to prepare its search of a grid."""
    kinds = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    assert_close_to_llama_cpp(write_mixtral(tmp_path / "m.gguf", kinds))


@pytest.mark.parametrize("name", ["bloom", "deepseek-v3", "glm4", "lfm2"])
def test_a_text_is_split_into_words_as_by_llama_cpp(tmp_path, name):
    """The merges were learned without any splitting, so each boundary between words changes the tokens."""
    text = (llama_cpp.source() / "models/ggml-vocab-gpt-2.gguf.inp").read_text().replace("__ggml_vocab_test__", "")
    learner = ByteLevelBPETokenizer()
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    learner.train_from_iterator([text], 900, min_frequency=1, show_progress=False, special_tokens=TOKENS[:3])
    learned = json.loads(learner.to_str())["model"]
    vocabulary = {
        "pre": name,
        "tokens": sorted(learned["vocab"], key=learned["vocab"].get),
        "token_type": None,
        "merges": [" ".join(pair) for pair in learned["merges"]],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    file = write_llama(tmp_path / "m.gguf", metadata=metadata)

    expected = llama_cpp.run("llama-tokenize", "-m", file, "--stdin", "--ids", "--no-escape", given=text)
    assert GgufTokenizer(read_header(file)[0]).build().encode(text).ids == json.loads(expected.splitlines()[-1])


@pytest.mark.parametrize(("pooling", "causal"), [("MEAN", True), ("MEAN", False), ("CLS", False)])
def test_pooling(tmp_path, pooling, causal):
    metadata = {"llama.pooling_type": int(gguf.PoolingType[pooling]), "llama.attention.causal": causal}
    file = write_llama(tmp_path / "m.gguf", ["F32"], metadata)
    prompts = random_prompts(37, 5)
    with llama_cpp.serving(file, "--embeddings") as reference:
        expected = reference.post("/v1/embeddings", {"input": prompts})["data"]
    with Shards(write_directory([file], tmp_path / "prepared")) as shards:
        for vector, entry in zip(pool(shards, prompts), expected, strict=True):
            np.testing.assert_allclose(vector / np.linalg.norm(vector), entry["embedding"], atol=1e-4)


def test_an_embedder_like_qwen3s_pools_the_eos_that_it_adds(tmp_path):
    metadata = {"llama.pooling_type": int(gguf.PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    file = write_qwen3(tmp_path / "m.gguf", metadata=metadata, matrices={"output": None})
    with llama_cpp.serving(file, "--embeddings") as reference:
        expected = reference.post("/v1/embeddings", {"input": TEXTS})
    with launch(file, *SMALL) as server:
        found = server.post("/v1/embeddings", {"input": TEXTS})
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.generate("ab", max_new_tokens=1)
        assert b"embed" in refusal.value.read()

    assert found["usage"]["prompt_tokens"] == expected["usage"]["prompt_tokens"]
    for ours, theirs in zip(found["data"], expected["data"], strict=True):
        np.testing.assert_allclose(ours["embedding"], theirs["embedding"], atol=1e-4)


def test_a_reranker_like_qwen3s_scores_pairs_in_its_prompt(tmp_path):
    metadata = {
        "llama.pooling_type": int(gguf.PoolingType.RANK),
        "llama.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": '<s>Say "yes" {{ or }} \\no.\nQuery: {query}\nText: {document}</s>\n\n',
    }
    file = write_qwen3(tmp_path / "m.gguf", metadata=metadata, matrices={"output": None, "cls.output": (2, WIDTH)})
    with llama_cpp.serving(file, "--reranking") as reference:
        expected = reference.post("/v1/rerank", {"query": "When?", "documents": TEXTS})["results"]
    with launch(file, *SMALL) as server:
        found = server.post("/rerank", {"query": "When?", "texts": TEXTS})

    scores = {result["index"]: result["relevance_score"] for result in expected}
    assert max(scores.values()) - min(scores.values()) > 0.01
    assert {result["index"]: result["score"] for result in found} == pytest.approx(scores, abs=1e-3)


def test_a_chat_has_the_files_sampling_and_bans_and_a_typed_marker_stays_text(tmp_path):
    marker, size = "<|tool_response>", 260
    metadata = {
        "tokenizer.ggml.tokens": [*METADATA["tokenizer.ggml.tokens"], marker],
        "tokenizer.ggml.token_type": [*METADATA["tokenizer.ggml.token_type"], int(gguf.TokenType.USER_DEFINED)],
        "general.sampling.top_k": 1,
        "llama.vocab_size": size,
    }
    matrices = {"token_embd": (size, WIDTH), "output": (size, WIDTH)}
    plain = write_llama(tmp_path / "plain.gguf", ["F32"], metadata, matrices)
    tokenizer = Tokenizer.from_file(str(write_directory([plain], tmp_path / "plain") / "tokenizer.json"))
    letters = [tokenizer.token_to_id(letter) for letter in "cdefghijkl"]
    banned = [token_id for token_id in range(size) if token_id not in letters]
    with llama_cpp.serving(plain) as reference:
        prompt = [2, *(tokenizer.token_to_id(character) for character in marker)]
        body = {"prompt": prompt, "n_predict": 12, "logit_bias": [[token_id, False] for token_id in banned]}
        expected = reference.post("/completion", body | {"temperature": 0})["content"]

    file = write_llama(tmp_path / "m.gguf", ["F32"], metadata | {"tokenizer.ggml.suppress_tokens": banned}, matrices)
    with launch(file, *SMALL) as server:
        found = server.post(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": marker}], "max_tokens": 12}
        )

    assert found["usage"]["prompt_tokens"] == len(prompt)
    assert found["choices"][0]["message"]["content"] == expected
