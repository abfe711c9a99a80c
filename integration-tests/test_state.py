"""`--state-dir` on the real launcher."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.server import launch

pytestmark = pytest.mark.long


def test_a_conversation_survives_kill_9(tmp_path):
    model, state = tiny_checkpoint("llama", tmp_path / "model"), tmp_path / "state"
    flags = ("--state-dir", state, "--threads", 1)
    turn = {"max_output_tokens": 16, "temperature": 0}
    with launch(model, *flags) as server:
        first = server.post("/v1/responses", turn | {"input": "Tell me about lighthouses. " * 10})
        prompt_blocks = first["usage"]["input_tokens"] // 16
        server.wait_for(lambda: len(list((state / "prefixes").glob("*[0-9a-f]"))) >= prompt_blocks)
        follow_up = turn | {"input": "And then?", "previous_response_id": first["id"]}
        cold = server.post("/v1/responses", follow_up | {"cache_salt": "cold"})
        for process in (*server.children(), server.process):
            process.kill()

    with launch(model, *flags) as server:
        assert server.get(f"/v1/responses/{cold['id']}") == cold
        warm = server.post("/v1/responses", follow_up)
    assert warm["usage"]["input_tokens_details"]["cached_tokens"] >= 16 * (prompt_blocks - 1)
    assert warm["output"][0]["content"] == cold["output"][0]["content"]
