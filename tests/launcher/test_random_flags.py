"""Random command lines and variables. A fuzzer can drive `check_launch` with any words."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from shardline_common.flags import OneOf, flags_of, spelling
from shardline_common.process.errors import LaunchError
from shardline_common.settings import SETTINGS_VARIABLE, Options, Prepared, RouterSettings, ShardSettings
from shardline_launcher.config import plan
from shardline_launcher.config.options import UsageError, add_flags, read_options, settle, split_words

FLAGS = flags_of(Options)
PREPARED = Prepared(model_path="/model", tokenizer_path="/model/tokenizer.json")
USUAL = ["1", "2", "4", "64", "0.5", "true", "false", "info", "a,b"]
ODD = ["", " ", "0", "-1", " 3 ", "1e3", "nan", "inf", "²", "٣", "9" * 30, "9" * 5000, ",", "=", "a=b=c", "é", "\udcff"]
ODD += ["::1", "localhost", "tcp://10.0.0.1:80", "info,h2=off", "-", "--", "--port", "%s", "a\nb"]


class Parser(argparse.ArgumentParser):
    def error(self, message):
        raise UsageError(message)


PARSER = Parser(add_help=False, allow_abbrev=False)
add_flags(PARSER)


def check_launch(words, environment):
    """Return the options, or the type of the refusal. What is accepted must reach the children as it is."""
    try:
        options, _ = read_options(PARSER.parse_args(split_words(words)), environment)
        options = settle(options, environment, gpus=0)
    except (UsageError, LaunchError) as error:
        assert str(error)
        return type(error)
    for name, flag in FLAGS.items():
        assert isinstance(getattr(options, name), list) == isinstance(flag.default, list), name
    for kind, settings in (
        (ShardSettings, plan.shard_settings(options, PREPARED)),
        (RouterSettings, plan.router_settings(options, PREPARED, Path("/run"))),
    ):
        assert kind(**json.loads(settings.to_environment()[SETTINGS_VARIABLE].encode())) == settings
    return options


def random_value(draw, flag):
    usual = flag.read.choices if isinstance(flag.read, OneOf) else USUAL
    return draw.choice(ODD if draw.random() < 0.3 else usual)


def test_any_words_are_taken_or_refused_with_a_reason():
    draw, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        words, environment = [], {}
        for name in draw.sample(list(FLAGS), draw.randint(1, 3)):
            word, value = spelling(name), random_value(draw, FLAGS[name])
            words += draw.choice([[word], [word, value], [f"{word}={value}"], [f"{word} {value}"], []])
            if draw.random() < 0.3:
                environment[draw.choice(FLAGS[name].variables(name) or ["OTHER"])] = value
        outcome = check_launch(words, environment)
        outcomes[outcome if isinstance(outcome, type) else Options] += 1

    assert all(outcomes[kind] for kind in (Options, UsageError, LaunchError))


def test_a_value_means_the_same_in_a_flag_and_in_its_variable():
    draw = random.Random(1)
    for name, flag in FLAGS.items():
        if flag.read is None or not flag.own_variable or name == "hostname":  # Containers set HOSTNAME for themselves.
            continue
        for value in (random_value(draw, flag) for _ in range(12)):
            is_set = value and not value.startswith("tcp://")
            if is_set and split_words([f"{spelling(name)}={value}"]) == [f"{spelling(name)}={value}"]:
                by_flag = check_launch([f"{spelling(name)}={value}"], {})
                assert by_flag == check_launch([], {name.upper(): value}), (name, value)
