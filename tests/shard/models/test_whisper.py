"""Whisper on the engine: transformers' logprobs, and the same bits however a request is run."""

import peft
import pytest
import torch

from shardline_common.modalities import AUDIO
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.server import warmup
from tests.harness import Shards, reference_ops, request
from tests.shard.models.test_reload import reload
from tests.speech import EOS, IDS, LANGUAGES, START, StockWhisper, shared_whisper, tiny_whisper, tones

PROMPT = [START, IDS["<|de|>"], IDS["<|transcribe|>"]]
TIMESTAMPS = pb.Timestamps(first_control_id=EOS, first_id=IDS["<|0.00|>"], max_initial=5)


@pytest.fixture(scope="module")
def stock():
    return StockWhisper(shared_whisper())


def window(features):
    return [pb.Media(modality=AUDIO, data=features[0].T.numpy().tobytes(), source_length=100)]


@torch.no_grad()
def assert_like_stock(shards, model, features, **fields):
    (answer,) = shards.generate([request(PROMPT, 20, media=window(features), **fields)])
    logits = model(input_features=features, decoder_input_ids=torch.tensor([PROMPT + answer.ids[:-1]])).logits
    best = logits[0, len(PROMPT) - 1 :].log_softmax(dim=1).max(dim=1)
    assert answer.ids == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=2e-3)
    return answer


@pytest.mark.parametrize("settings", [{}, {"make_ops": reference_ops}])
def test_logprobs_are_those_of_transformers(stock, settings):
    with Shards(shared_whisper(), **settings) as shards:
        shards.on_every_rank(warmup.run_smallest, shards.engines)
        first, second = (assert_like_stock(shards, stock.model, stock.features(tones(2, seed))) for seed in (0, 1))
    assert first.logprobs != second.logprobs


def test_drafts_chunks_preemption_and_shards_change_no_bit(stock):
    detecting = {"language_ids": [IDS[token] for token in LANGUAGES], "begin_index": 2}
    detecting["forced_tokens"] = {1: IDS["<|transcribe|>"]}
    requests = [
        request([START], 22, media=window(stock.features(tones(2, seed))), timestamps=TIMESTAMPS, **detecting, **fields)
        for seed, fields in enumerate([{}, {"temperature": 1, "seed": 3}, {"logit_bias": {40: 6.0}}])
    ]
    with Shards(shared_whisper()) as shards:
        alone = [shards.generate([each])[0] for each in requests]
        for each, answer in zip(requests, alone, strict=True):
            resumed = pb.Admit.FromString(each.SerializeToString())
            resumed.token_ids.extend(answer.ids[:11])
            (rest,) = shards.generate([resumed], chunk=5)
            assert (rest.ids, rest.logprobs) == (answer.ids[11:], answer.logprobs[11:])
    with Shards(shared_whisper(), ranks=2, speculate=4) as shards:
        together = shards.generate(requests)

    assert [answer.content for answer in together] == [answer.content for answer in alone]
    assert sum(answer.drafts_accepted for answer in together) > 0


def test_an_adapter_changes_the_encoder_and_the_decoder_as_in_peft(stock, tmp_path):
    torch.manual_seed(0)
    targets = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(StockWhisper(shared_whisper()).model, config)
    adapted.save_pretrained(tmp_path)
    with Shards(shared_whisper(), max_loaded_adapters=1) as shards:
        shards.load_adapter(1, tmp_path)
        assert_like_stock(shards, adapted, stock.features(tones(2)), adapter_slot=1)


@pytest.mark.long
def test_new_weights_can_be_loaded(tmp_path):
    other = StockWhisper(tiny_whisper(tmp_path, seed=1))
    with Shards(shared_whisper()) as shards:
        reload(shards, tmp_path)
        assert_like_stock(shards, other.model, other.features(tones(2)))


def test_a_bad_source_fails_alone(stock):
    (good,) = window(stock.features(tones(2)))
    sources = [
        {"source_ids": [1, 2]},
        {"media": [pb.Media(modality=AUDIO, data=good.data[:-4], source_length=100)]},
        {"media": [pb.Media(modality=AUDIO, data=good.data * 2, source_length=100)]},
        {"media": [good]},
    ]
    with Shards(shared_whisper()) as shards:
        answers = shards.generate([request(PROMPT, 2, **source) for source in sources])
    assert [answer.finish for answer in answers] == [pb.FINISH_REASON_ERROR] * 3 + [pb.FINISH_REASON_LENGTH]
