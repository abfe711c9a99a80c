"""Encoders stay within their room, and a request that cannot fit fails alone."""

import threading

import pytest
import torch

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.models.vision import encoder
from tests.checkpoints import shared_checkpoint
from tests.harness import Shards, reference_ops, request
from tests.vision import encoded, image_prompt, markup, picture, tiny_vision_checkpoint

GIB = 2**30


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_vision_checkpoint(tmp_path_factory.mktemp("vision"))


def with_images(checkpoint, count=1, **fields):
    prompt = image_prompt(checkpoint, "See " + markup(encoded(picture(0))) * count)
    return request(prompt.token_ids, 3, media=prompt.media, **fields)


def image_bytes(shards, admit):
    return sum(file.length for file in admit.media) * shards.engines[0].runner.model.spec.width * 4


def limit(shards, **rooms):
    for engine in shards.engines:
        vars(engine.encoders).update(rooms)


def watch(monkeypatch, shards, measure):
    """Return a list that gets `measure()` after each step."""
    seen, step = [], shards.step
    monkeypatch.setattr(shards, "step", lambda message: (step(message), seen.append(measure()))[0])
    return seen


@pytest.mark.parametrize("ranks", [1, 2])
def test_requests_wait_for_room_for_their_embeddings_and_one_that_never_fits_fails(checkpoint, monkeypatch, ranks):
    small, large = with_images(checkpoint), with_images(checkpoint, 3)
    with Shards(checkpoint, ranks, make_ops=reference_ops) as shards:
        (alone,) = shards.generate([small], chunk=16)
        limit(shards, output_room=2 * image_bytes(shards, small))
        sequences = shards.engines[-1]._sequences
        holding = watch(monkeypatch, shards, lambda: sum(each.embeddings is not None for each in sequences.values()))

        failed, *answers = shards.generate([large, *[small] * 5], chunk=16)

    assert "send fewer or smaller images" in failed.error
    assert [answer.ids for answer in answers] == [alone.ids] * 5
    assert max(holding) == 2


def test_sources_wait_for_room_and_the_longest_still_runs(monkeypatch):
    asked = [request([0], 3, source_ids=range(5, 25 + extra)) for extra in range(3)]
    with Shards(shared_checkpoint("t5"), make_ops=reference_ops) as shards:
        expected = shards.generate(asked)
        limit(shards, output_room=1)
        answers = shards.generate(asked)
    assert [answer.ids for answer in answers] == [answer.ids for answer in expected]
    assert [answer.generations[0].encoding for answer in answers] == [False, True, True]


@pytest.mark.parametrize(("room", "at_once"), [(0.9, 0), (1.5, 1), (2, 2)])
def test_a_tower_takes_as_many_images_as_fit_in_its_room(checkpoint, monkeypatch, room, at_once):
    monkeypatch.setattr(encoder, "HOST_SLICE_FLOPS", 1e6)
    admits = [with_images(checkpoint, request_id=number) for number in range(3)]
    with Shards(checkpoint, make_ops=reference_ops) as shards:
        monkeypatch.setattr(shards.engines[0].runner.model.tower, "working_bytes", lambda size: GIB // 1024)
        limit(shards, tower_room=room * GIB / 1024)
        message, waiting, errors, most = pb.StepRequest(admit=admits), {0, 1, 2}, [], 0
        while waiting:
            message.encoder_rows = 2
            for number in waiting:
                message.grants.add(request_id=number, max_rows=1, new_blocks=[pb.Blocks(ids=[number])])
            for generation in shards.step(message).generations:
                errors += [generation.error] if generation.error else []
                if not generation.encoding:
                    waiting.remove(generation.request_id)
            most = max(most, sum(thread.name == "encoder" for thread in threading.enumerate()))
            message = pb.StepRequest()
    assert most == at_once
    assert ["send a smaller one" in error for error in errors] == ([] if at_once else [True] * 3)


def test_an_allocation_that_fails_on_one_rank_fails_the_request_on_all(checkpoint, monkeypatch):
    def out_of_memory(pixels):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with Shards(checkpoint, 2, make_ops=reference_ops) as shards:
        with monkeypatch.context() as patch:
            patch.setattr(shards.engines[1].runner.model.tower, "embed", out_of_memory)
            failed, text = shards.generate([with_images(checkpoint), request([5, 6], 3)])
        (later,) = shards.generate([with_images(checkpoint)])
    assert "out of memory" in failed.error
    assert len(text.ids) == len(later.ids) == 3
