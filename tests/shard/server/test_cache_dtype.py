"""`--kv-cache-dtype int8` in a whole shard."""

import pytest

from shardline_common.process.errors import LaunchError
from tests.checkpoints import tiny_checkpoint
from tests.harness import Shards, reference_ops, request


def test_int8_shrinks_the_cache_and_gives_the_same_bits_on_any_number_of_ranks(tmp_path):
    path, asked = tiny_checkpoint("llama", tmp_path), [request(list(range(3, 60)), 8)]
    with (
        Shards(path) as exact,
        Shards(path, kv_cache_dtype="int8") as one,
        Shards(path, ranks=2, kv_cache_dtype="int8") as two,
    ):
        assert one.info.pool_block_bytes[0] < exact.info.pool_block_bytes[0] / 3
        assert one.info.fingerprint != exact.info.fingerprint
        assert one.generate(asked)[0].content == two.generate(asked)[0].content


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("deepseek_v3", {"kv_cache_dtype": "int8"}, "latent or sparse attention"),
        ("deepseek_v4", {"kv_cache_dtype": "int8"}, "latent or sparse attention"),
        ("llama", {"kv_cache_dtype": "int8", "make_ops": reference_ops}, "choose one of auto, fp8_e4m3fn, fp8_e5m2"),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "choose one of auto, int8"),
    ],
)
def test_a_type_that_the_cache_cannot_have_is_refused(tmp_path, family, settings, message):
    with pytest.raises(LaunchError, match=message):
        Shards(tiny_checkpoint(family, tmp_path), **settings)
