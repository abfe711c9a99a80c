"""Grammars that are slow, or that run away, cost only their own requests."""

import os
import random
import re
import signal
import sys
from dataclasses import replace

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from shardline_common.grammar.pool import Worker
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.sampling import grammar as grammar_module
from shardline_shard.sampling.messages import GrammarBudget
from tests.checkpoints import EOS, tiny_checkpoint
from tests.harness import PATIENT, Shards, request

PROMPT = [40, 41, 42, 43]
regex = LLMatcher.grammar_from_regex
RUNAWAY = f'start: /[xy]{{6}}/ e{{100000}}\ne: "{"z" * 2000}"'
"""After six letters it forces 200 MB of text."""
AMBIGUOUS = 'start: s "!"\ns: s s | "a"'
"""The work for each further "a" grows without end."""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return Tokenizer.from_file(str(checkpoint / "tokenizer.json"))


@pytest.fixture(scope="module")
def plain(checkpoint):
    with Shards(checkpoint) as shards:
        yield shards


def watch(shards, monkeypatch, look):
    """Call `look` with each Generation."""
    step = shards.step

    def watched(message):
        response = step(message)
        for generation in response.generations:
            look(generation)
        return response

    monkeypatch.setattr(shards, "step", watched)


def delay_masks(monkeypatch, is_late):
    receive = Worker.receive
    monkeypatch.setattr(Worker, "receive", lambda worker: None if is_late(worker) else receive(worker))


@pytest.mark.parametrize(
    ("grammar", "limits"),
    [
        pytest.param(RUNAWAY, {"bytes": 32 << 20, "seconds": 60}, id="memory", marks=linux_only),
        pytest.param(RUNAWAY, {"seconds": 0.1}, id="one long mask"),
        pytest.param(AMBIGUOUS, {"seconds": 0.1, "token_seconds": 0, "items": 10**9}, id="many masks"),
        pytest.param(AMBIGUOUS, {"items": 60}, id="items"),
    ],
)
def test_a_grammar_past_a_limit_fails_alone(checkpoint, plain, grammar, limits):
    requests = [request(PROMPT, 400, grammar=grammar, logit_bias={3: -50.0}), request(PROMPT, 40, grammar=regex(".*"))]
    with Shards(checkpoint, speculate=4, budget=replace(PATIENT, **limits)) as shards:
        failed, other = shards.generate(requests)
    assert other.content == plain.generate(requests[1:])[0].content
    assert failed.finish == pb.FINISH_REASON_ERROR
    assert failed.ids
    assert "too complex" in failed.error


def test_grammars_together_have_a_limit_and_slow_ones_give_way(checkpoint, monkeypatch):
    monkeypatch.setattr(grammar_module, "TOTAL_BYTES", 32 << 20)
    monkeypatch.setattr(grammar_module, "GRACE_SECONDS", -1)
    killed, kill = [], os.kill

    def record(pid, number):
        killed.append((number, os.getpriority(os.PRIO_PROCESS, pid)))
        kill(pid, number)

    monkeypatch.setattr(os, "kill", record)
    with Shards(checkpoint, budget=GrammarBudget(seconds=60)) as shards:
        answers = shards.generate([request(PROMPT, 20, grammar=RUNAWAY)] * 2)
    assert [answer.finish for answer in answers] == [pb.FINISH_REASON_ERROR] * 2
    assert killed[:2] == [(signal.SIGKILL, 19)] * 2


@pytest.mark.parametrize("after", [0, 3], ids=["compiling", "within the answer"])
def test_other_sequences_go_on_while_a_mask_is_late(plain, tokenizer, monkeypatch, after):
    counts = [0, 0]

    def count(generation):
        counts[generation.request_id] += len(generation.tokens.ids)

    watch(plain, monkeypatch, count)
    budget = GrammarBudget(quick_seconds=0)

    def is_late(_=None):
        stuck = counts[0] >= after and counts[1] < 20
        monkeypatch.setattr(plain.workers, "budget", budget if stuck or counts[0] + 1 >= after else PATIENT)
        return stuck

    delay_masks(monkeypatch, is_late)
    is_late()
    constrained, other = plain.generate([request(PROMPT, grammar=regex("[a-f]{8}")), request(PROMPT, 20)])

    assert [len(generation.tokens.ids) for generation in other.generations] == [1] * 20
    assert re.fullmatch("[a-f]{8}", tokenizer.decode(constrained.ids))
    assert any(generation.grammar_wait_ns for generation in constrained.generations)


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("lfm2", 1)])
def test_late_masks_change_no_answer(tmp_path, monkeypatch, family, ranks):
    requests = [
        request(PROMPT * 3, 24, top_n=2, raw=seed % 2 == 0, seed=seed, temperature=seed / 4, frequency_penalty=0.1)
        for seed in range(6)
    ]
    for asked in requests[:4]:
        asked.constraint.grammar = regex("([H-K]{4}-){9}")
    pick, late = random.Random(0), set()

    def choose_late(_):
        late.clear()
        late.update(worker for worker in shards.workers._busy if pick.random() < 0.6)

    with Shards(tiny_checkpoint(family, tmp_path), ranks, speculate=3) as shards:
        expected = shards.generate(requests)
        shards.workers.budget = GrammarBudget(quick_seconds=0.001, longest_wait=0)
        watch(shards, monkeypatch, choose_late)
        delay_masks(monkeypatch, late.__contains__)
        answers = shards.generate(requests)

    assert [answer.content for answer in answers] == [answer.content for answer in expected]
    for answer in answers[:4]:
        assert any(generation.grammar_wait_ns for generation in answer.generations)
        emitted = 0
        for generation in answer.generations[:-1]:
            emitted += len(generation.tokens.ids)
            assert generation.computed == len(PROMPT * 3) + emitted - 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_rules_that_cannot_be_rolled_back_give_one_answer_with_any_drafts(checkpoint, plain, tokenizer, ranks):
    grammars = [
        'start: (word "-")+\nword[max_tokens=2]: /[a-c]+/',
        'start: (word "-")+\nword[stop="a"]: /[a-c]*/',
        'start: (word "-")+\nword[lazy]: /[a-c]*a/',
    ]
    prompt = tokenizer.encode("bc-ba-cba-" * 4).ids
    requests = [request(prompt, 24, grammar=grammar, temperature=t) for grammar in grammars for t in (0, 1)]
    with Shards(checkpoint, ranks, speculate=4) as shards:
        answers = shards.generate(requests)
    expected = plain.generate(requests)

    assert [(a.ids, a.finish) for a in answers] == [(a.ids, pb.FINISH_REASON_LENGTH) for a in expected]
    assert sum(answer.drafts_accepted for answer in answers) > 5


def test_a_draft_that_leads_past_a_limit_changes_nothing(checkpoint, tokenizer):
    x, a, b = map(tokenizer.token_to_id, "xab")
    grammar = f'start: "x" ("a" e{{100000}} | "bcd")\ne: "{"z" * 2000}"'
    # After x the prompt suggests a, where the bias chooses b.
    asked = request([x, a, x, a, x, a], eos=[EOS], grammar=grammar, logit_bias={b: 50.0})
    with Shards(checkpoint, speculate=4, budget=replace(PATIENT, seconds=0.2)) as shards:
        (answer,) = shards.generate([asked])
    assert (tokenizer.decode(answer.ids), answer.finish) == ("xbcd", pb.FINISH_REASON_EOS_TOKEN)
    assert answer.generations[0].drafts_proposed


def test_grammars_work_again_after_their_processes_are_killed(checkpoint, plain):
    asked = request(PROMPT, grammar=regex("[a-f]{8}"))
    with Shards(checkpoint) as shards:
        shards.generate([asked])
        (worker,) = shards.workers._idle
        parent = os.getpgid(worker._hello.pid)
        os.killpg(parent, signal.SIGKILL)
        os.waitid(os.P_PID, parent, os.WEXITED | os.WNOWAIT)
        assert shards.generate([asked])[0].content == plain.generate([asked])[0].content
