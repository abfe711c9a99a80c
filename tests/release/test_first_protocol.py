"""A client that knows only the first release's messages still drives a shard, as it is started without a launcher."""

from itertools import count
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

from shardline_common.settings import ShardSettings
from shardline_shard.server.service import GenerateService, make_server
from tests.checkpoints import PAD, stock_model, tiny_checkpoint
from tests.comparison import assert_greedy, random_prompts
from tests.harness import Shards

RELEASED = Path(__file__).with_name("generate-0.1.0.proto")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The released messages, in a pool of their own."""
    compiled = tmp_path_factory.mktemp("proto") / "descriptors"
    assert protoc.main(["protoc", f"-I{RELEASED.parent}", f"-o{compiled}", RELEASED.name]) == 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file[0])
    messages = message_factory.GetMessageClassesForFiles([RELEASED.name], pool)
    return SimpleNamespace(**{name.rpartition(".")[2]: message for name, message in messages.items()})


def drive(old, channel, prompt):
    serialize = old.InfoRequest.SerializeToString
    info = channel.unary_unary("/shardline.v1.Generate/Info", serialize, old.InfoResponse.FromString)(
        old.InfoRequest(protocol_version=1)
    )
    free = count(info.num_blocks - 1, -1)
    admit = old.Admit(request_id=1, token_ids=prompt, limits=old.Limits(max_new_tokens=6))
    if info.HasField("decoder_start_token_id"):
        admit.token_ids[:] = [info.decoder_start_token_id]
        admit.source_ids.extend(prompt)
        admit.source_blocks.extend(next(free) for _ in range(0, len(prompt), info.block_size))
    admit.prompt_length = len(admit.token_ids)
    blocks = [next(free) for _ in range(0, admit.prompt_length + 6, info.block_size)]

    outbox = SimpleQueue()
    step = channel.stream_stream(
        "/shardline.v1.Generate/Step", old.StepRequest.SerializeToString, old.StepResponse.FromString
    )
    replies = step(iter(outbox.get, None))
    outbox.put(
        old.StepRequest(
            admit=[admit], grants=[old.Grant(request_id=1, max_rows=admit.prompt_length, new_blocks=blocks)]
        )
    )
    for _ in range(5):
        outbox.put(old.StepRequest(grants=[old.Grant(request_id=1, max_rows=1)]))
    outbox.put(None)
    return [reply.generations[0].tokens for reply in replies]


@pytest.mark.parametrize(("family", "length"), [("llama", 40), ("gemma3_text", 40), ("t5", 600)])
def test_the_first_releases_stubs_get_a_token_in_every_step(old, tmp_path, family, length):
    path, (prompt,) = tiny_checkpoint(family, tmp_path, pad_token_id=PAD), random_prompts(length)
    with Shards(path, window_groups=ShardSettings.window_groups) as shards:
        server, port = make_server(GenerateService(shards.engines[0], shards.info), "127.0.0.1:0")
        server.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            steps = drive(old, channel, prompt)
        server.stop(grace=10).wait()
    assert [len(tokens.ids) for tokens in steps] == [1] * 6
    assert_greedy(stock_model(path), prompt, [tokens.ids[0] for tokens in steps], [t.logprobs[0] for t in steps])
