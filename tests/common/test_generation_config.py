"""Every key of a generation config is obeyed, harmless, reported or refused."""

import json

import pytest
import transformers

from shardline_common import generation_config as reader
from shardline_common.generation_config import GenerationConfig, read_generation_config
from shardline_common.process.errors import LaunchError


def read(directory, generation=None, **model):
    (directory / "config.json").write_text(json.dumps({"vocab_size": 100} | model))
    if generation is not None:
        (directory / "generation_config.json").write_text(json.dumps(generation))
    return read_generation_config(directory)


def test_each_field_of_transformers_is_in_exactly_one_list():
    lists = [GenerationConfig.model_fields, reader.READ_ELSEWHERE, reader.HARMLESS, reader.SEARCHES]
    listed = [key for keys in (*lists, reader.REFUSED, reader.REFUSED_WITH_SAMPLING) for key in keys]
    assert set(transformers.GenerationConfig().to_dict()) - set(listed) == set()
    assert len(listed) == len(set(listed))


def test_the_defaults_of_transformers_written_out_are_no_cause_for_a_word(tmp_path):
    assert read(tmp_path, transformers.GenerationConfig._get_default_generation_params())[1] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"guidance_scale": 3.0},
        {"encoder_repetition_penalty": 1.2},
        {"exponential_decay_length_penalty": (10, 1.5)},
        {"token_healing": True},
        {"watermarking_config": transformers.WatermarkingConfig()},
        {"eta_cutoff": 0.001, "do_sample": True},
        {"sequence_bias": [[[5, 6], 2.0]]},
        {"forced_bos_token_id": 100},
        {"suppress_tokens": ["a"]},
        {"bad_words_ids": [[]]},
        {"repetition_penalty": -1.0},
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(tmp_path, settings):
    transformers.GenerationConfig(**settings).save_pretrained(tmp_path)
    with pytest.raises(LaunchError, match=f"`{next(iter(settings))}`.*--ignore-generation-config"):
        read(tmp_path)


def test_a_filter_without_sampling_is_idle(tmp_path):
    assert read(tmp_path, {"eta_cutoff": 0.001}) == (GenerationConfig(), [])


def test_searches_that_are_not_applied_and_stray_keys_are_reported(tmp_path):
    assert read(tmp_path, {"num_beams": 4}) == (GenerationConfig(num_beams=4, do_sample=False), [])
    _, (sampled,) = read(tmp_path, {"num_beams": 4, "do_sample": True})
    assert "asks to sample beams, which is not applied" in sampled
    config, (groups, stray) = read(tmp_path, {"num_beams": 4, "num_beam_groups": 2, "chat_format": "chatml"})
    assert config.do_sample is False
    assert "diverse beam search (`num_beam_groups`: 2), which is not applied" in groups
    assert stray.endswith("have no effect: chat_format.")


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    old = {"top_k": 50, "do_sample": False, "max_length": 20, "num_beams": 1, "min_length": 5, "bad_words_ids": None}
    old |= {"task_specific_params": {"summarization": {"num_beams": 4}}}
    old |= {"decoder": {"min_length": 9, "no_repeat_ngram_size": 3}}
    assert read(tmp_path, **old) == (GenerationConfig(min_length=5, no_repeat_ngram_size=3), [])
    assert read(tmp_path, {"eos_token_id": 2}, **old) == (GenerationConfig(), [])
