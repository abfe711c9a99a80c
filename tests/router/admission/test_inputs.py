"""What a call to embed or rerank may come to. tests/test_embeddings.py has the routes."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from shardline_common.pooling import Pooling
from shardline_router.admission.inputs import Inputs
from shardline_router.core.errors import InvalidRequest


def test_a_long_query_cannot_be_multiplied_by_many_texts():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    inputs = Inputs(Pooling(modes=("cls",), reranks=True), tokenizer, vocab_size=2, max_tokens=8192)

    assert [len(ids) for ids, _ in inputs.pairs("a " * 8000, ["b"] * 2, None)] == [8001, 8001]
    assert len(inputs.pairs("a " * 20, ["b"] * 2048, None)) == 2048
    with pytest.raises(InvalidRequest, match=r"at most 1048576\. Given: 8000 times 2048"):
        inputs.pairs("a " * 8000, ["b"] * 2048, None)
