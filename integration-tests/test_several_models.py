"""`--models` through the real launcher."""

import json
import shutil
from urllib.error import HTTPError

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.embedders import tiny_embedder
from tests.server import SERVE, free_port, launch, start

PARAMETERS = {"max_new_tokens": 24, "ignore_eos": True, "details": True}


def answer(server):
    reply = server.post("/generate?model=chat", {"inputs": "The tide", "parameters": PARAMETERS})
    return [(token["id"], token["logprob"]) for token in reply["details"]["tokens"]]


@pytest.mark.long
def test_models_take_turns_in_memory_with_the_bits_of_their_own_servers_and_fail_alone(tmp_path):
    chat = tiny_checkpoint("llama", tmp_path / "chat")
    tiny_embedder("bert", tmp_path / "embed")
    broken = shutil.copytree(chat, tmp_path / "broken")
    config = json.loads((chat / "config.json").read_text())
    (broken / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 9}))
    names = ("chat", "embed", "broken", "missing")
    (tmp_path / "models.toml").write_text("".join(f'[{name}]\nmodel-id = "{tmp_path / name}"\n' for name in names))
    with launch(chat, "--threads", 1) as alone:
        expected = answer(alone)

    port = free_port()
    flags = ("--models", tmp_path / "models.toml", "--max-loaded-models", 1, "--threads", 1, "--port", port)
    with start([*SERVE, *flags], port) as server:
        server.wait_until_ready()
        assert not server.children("shardline_shard")
        assert answer(server) == expected
        (first,) = server.children("shardline_shard")

        assert len(server.post("/embed", {"inputs": "The tide"})) == 1
        assert not first.is_running()
        for name, cause in (("missing", "missing"), ("broken", "layers")):
            with pytest.raises(HTTPError) as refusal:
                server.post("/generate", {"model": name, "inputs": "The tide"})
            assert refusal.value.code == 503 and cause in refusal.value.read().decode()

        assert answer(server) == expected
        assert len(server.children("shardline_shard")) == 1
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.logs
