"""The scheduler against a fake shard that checks every slot it reads."""

import random
from collections import Counter, deque

import pytest

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.blocks import BlockPool
from shardline_router.scheduling.groups import StateGroup, WindowGroup
from shardline_router.scheduling.order import MOST_OVERTAKES
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import BlockTable, Sequence
from tests.router.fakes import FakeEngine, fake_info

VOCABULARY, EOS, POISON = 24, 0, 99


def model(admit, token_ids):
    if token_ids[0] == POISON and len(token_ids) > admit.prompt_length + 2:
        raise ValueError("poisoned")
    return hash((admit.adapter_slot, *admit.source_ids, *token_ids)) % VOCABULARY


def answer_alone(admit):
    token_ids = list(admit.token_ids)
    for _ in range(admit.limits.max_new_tokens):
        token_ids.append(model(admit, token_ids))
        if token_ids[-1] == EOS and not admit.limits.ignore_eos:
            break
    return token_ids[admit.prompt_length :]


def sequence(token_ids, max_new_tokens=8, ignore_eos=True, priority=0, tenant="", call=None, **fields):
    limits = pb.Limits(max_new_tokens=max_new_tokens, eos_token_ids=[EOS], ignore_eos=ignore_eos)
    admit = pb.Admit(token_ids=token_ids, prompt_length=len(token_ids), limits=limits, **fields)
    salts = {image.start: image.data for image in admit.media}
    if admit.adapter_slot:
        salts[0] = bytes([admit.adapter_slot]) + salts.get(0, b"")
    return Sequence(admit, salts, priority=priority, tenant=tenant, call=call)


class Rig:
    """A scheduler and a shard, with the replies held in between for as long as the test likes."""

    def __init__(self, num_blocks=256, **capacity):
        defaults = {"block_size": 4, "pool_blocks": [num_blocks], "groups": [group("full"), group("source")]}
        defaults |= {"step_rows": 64, "step_grants": 16, "max_drafts": 0}
        defaults |= {"prefill_rows_beside_decodes": 64, "steps_in_flight": 1, "prefix_caching": True}
        self.capacity = c = ShardCapacity(**defaults | capacity)
        self.scheduler = Scheduler(c)
        info = fake_info(vocab_size=100, block_size=c.block_size, pool_blocks=c.pool_blocks, cache_groups=c.groups)
        info.max_step_rows, info.max_step_grants, info.max_drafts = c.step_rows, c.step_grants, c.max_drafts
        self.engine = FakeEngine(info, model)
        self.replies, self.steps = deque(), []
        self.answers, self.scored, self.finishes = {}, {}, {}

    def add(self, added):
        self.answers[added], self.scored[added] = [], []
        self.scheduler.add(added)
        return added

    def plan(self):
        step = self.scheduler.plan()
        if step:
            self.steps.append(step)
            self.replies.append(self.engine.step(step.message))
        return step

    def confirm(self):
        for each, generation in self.scheduler.confirm(self.replies.popleft()):
            assert each not in self.finishes, "an answer went on after its end"
            self.answers[each] += generation.tokens.ids
            self.scored[each] += generation.prefill_tokens.ids
            if generation.finish:
                self.finishes[each] = generation.finish

    def end_stream(self, new_shards):
        """New shards lose the replies on their way, and the cache. A stream on the same shards ends with none left."""
        while self.replies and not new_shards:
            self.confirm()
        self.replies.clear()
        self.scheduler.end_stream()
        self.engine.sequences.clear()
        if new_shards:
            self.engine.cache.held.clear()
            self.scheduler.reset_cache(self.capacity)

    def turn(self):
        while self.plan():
            pass
        if not self.replies:
            return False
        self.confirm()
        return True

    def finish(self):
        for _ in range(20_000):
            if not self.turn():
                return
        raise AssertionError("the scheduler makes no progress")


def group(kind, **fields):
    return pb.CacheGroup(kind=f"CACHE_KIND_{kind.upper()}", **fields)


def random_groups(rng, blocks):
    """Any mix of kinds, with windows in the first group's pool or in their own."""
    groups, pools = [group("window", window=7) if rng.random() < 0.2 else group("full"), group("source")], [blocks]
    for _ in range(rng.choice([0, 1, 2])):
        if rng.random() < 0.6:
            groups.append(group("window", window=rng.choice([1, 5, 8])))
            pools[0] += blocks
        else:
            groups.append(group("window", window=rng.choice([3, 16]), pool=len(pools)))
            pools.append(blocks)
    if rng.random() < 0.4:
        groups.append(group("state", pool=len(pools)))
        pools.append(rng.choice([3, 16]))
    return {"groups": groups, "pool_blocks": pools, "block_bytes": [1] * len(pools)}


def random_sequence(rng, room, prefixes, step_rows):
    fields = {"ignore_eos": rng.random() < 0.5, "adapter_slot": rng.choice([0, 0, 0, 1, 2])}
    if rng.random() < 0.15:
        fields["source_ids"] = rng.choices(range(VOCABULARY), k=rng.randint(1, room // 2))
        room -= len(fields["source_ids"])
    tail = rng.choices(range(VOCABULARY), k=rng.choice([0, 0, 1, 5, 20]))
    prompt = (rng.choice(prefixes) + tail)[: rng.randint(1, room - 1)]
    if rng.random() < 0.05:
        prompt[0] = POISON
    if rng.random() < 0.2:
        fields["scoring"] = pb.Scoring(prefill_from=rng.randint(1, len(prompt)))
    if rng.random() < 0.2:
        fields["media"] = [pb.Media(data=rng.choice([b"cat", b"dog"]), start=min(len(prompt) - 1, 5), length=1)]
    if rng.random() < 0.15:
        start = rng.randrange(len(prompt))
        fields["spans"] = [pb.Span(start=start, length=rng.randint(1, min(step_rows, len(prompt) - start)))]
    fields["priority"] = rng.choice([0, 0, 0, -1, 3])
    fields["tenant"], fields["call"] = rng.choice([("a", None), ("a", -1), ("a", -2), ("b", None), ("b", -3)])
    return sequence(prompt, rng.randint(0, room - len(prompt)), **fields)


def run_random_mix(seed):
    rng = random.Random(seed)
    rig = Rig(
        block_size=rng.choice([1, 2, 4, 8]),
        **random_groups(rng, blocks := rng.choice([12, 16, 40])),
        step_rows=rng.choice([3, 8, 32]),
        step_grants=rng.choice([2, 8]),
        prefill_rows_beside_decodes=rng.choice([2, 32]),
        max_drafts=rng.choice([0, 1, 5]),
        steps_in_flight=rng.choice([1, 2, 3]),
        stages=1 + seed % 3,
        prefix_caching=rng.random() < 0.85,
    )
    rig.engine.random = rng
    room = min((blocks - 2) * rig.capacity.block_size, 48)
    prefixes = [rng.choices(range(VOCABULARY), k=rng.randint(1, 30)) for _ in range(3)]
    cancelled = set()
    while len(rig.answers) < 20:
        action = rng.random()
        if action < 0.12:
            rig.add(random_sequence(rng, room, prefixes, rig.capacity.step_rows))
        elif action < 0.14 and rig.answers:
            cancelled.add(victim := rng.choice(list(rig.answers)))
            rig.scheduler.remove(victim)
        elif action < 0.15:
            rig.scheduler.give_back(rng.randint(1, 20))
        elif action < 0.16:
            rig.end_stream(new_shards=rng.random() < 0.5)
        elif action < 0.6:
            rig.plan()
        elif rig.replies:
            rig.confirm()
    rig.finish()
    return rig, cancelled


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 300), marks=pytest.mark.long)], ids=str)
def test_random_mixes_get_the_answers_they_would_get_alone(seeds):
    seen = Counter()
    for seed in seeds:
        rig, cancelled = run_random_mix(seed)
        for each, answer in rig.answers.items():
            admit = each.admit
            if admit.token_ids[0] == POISON:
                seen["errors"] += rig.finishes.get(each) == pb.FINISH_REASON_ERROR
            elif each in cancelled:
                assert answer == answer_alone(admit)[: len(answer)], seed
            else:
                assert each in rig.finishes, seed
                assert answer == answer_alone(admit), seed
                wanted = admit.token_ids[admit.scoring.prefill_from :] if admit.scoring.prefill_from else []
                assert rig.scored[each] == wanted, seed
        assert all(pool.used == 0 for pool in rig.scheduler.cache.pools), seed
        assert not rig.engine.sequences, "a sequence was never released"
        seen["preemptions"] += sum(step.preemptions for step in rig.steps)
        seen["hits"] += sum(admit.cached_length > 0 for admit in rig.engine.admits)
        seen["resumed from cache"] += sum(admit.cached_length > admit.prompt_length for admit in rig.engine.admits)
        hits = [admit for admit in rig.engine.admits if admit.cached_length]
        for kind in {each.kind for each in rig.capacity.groups} - {pb.CACHE_KIND_SOURCE}:
            seen["hits", kind] += len(hits)
            seen["preemptions", kind] += sum(step.preemptions for step in rig.steps)
        seen["hits beside spans"] += sum(bool(admit.spans) for admit in hits)
    assert len(seen) == 11 and min(seen.values()) >= 10, f"the mixes were too tame: {seen}"


def test_the_fake_shard_notices_a_wrong_block():
    rig = Rig()
    rig.engine.random = random.Random(0)
    rig.add(sequence([1] * 9, adapter_slot=1))
    rig.finish()
    unsalted = sequence([1] * 9, adapter_slot=2)
    unsalted.salts = {0: b"\x01"}
    rig.add(unsalted)
    with pytest.raises(AssertionError, match="holds something else"):
        rig.finish()


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_shared_prompt_is_computed_once_and_others_do_not_wait_for_it(steps_in_flight):
    rig = Rig(steps_in_flight=steps_in_flight, step_rows=128)
    copies = [rig.add(sequence(list(range(1, 82)), 1)) for _ in range(8)]
    other = rig.add(sequence([7] * 9, 1))
    rig.finish()
    assert rig.engine.rows_computed == 81 + 7 * 1 + 9
    assert [copy.cached_tokens for copy in copies] == [0] + [80] * 7
    assert other in rig.steps[0].rows


def test_copies_go_on_when_the_one_they_wait_for_is_cancelled():
    rig = Rig(step_rows=8)
    first, second = (rig.add(sequence(list(range(1, 41)))) for _ in range(2))
    rig.turn()
    rig.scheduler.remove(first)
    rig.finish()
    assert rig.answers[second] == answer_alone(second.admit)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_decodes_are_in_every_step_and_prefills_beside_them_are_short(steps_in_flight):
    rig = Rig(prefill_rows_beside_decodes=17, max_drafts=4, steps_in_flight=steps_in_flight)
    stream = rig.add(sequence([1, 2], 300))
    rig.turn()
    long = rig.add(sequence([3] * 400, 1))
    rig.finish()
    prefills = [step for step in rig.steps if long in step.rows]
    assert [step.rows[long] for step in prefills] == [16] * 25
    assert all(step.rows[stream] == 5 for step in prefills)


def test_drafts_take_nothing_from_a_prefill_and_cause_no_preemption():
    rig = Rig(step_rows=16, max_drafts=8, num_blocks=17)
    streams = [rig.add(sequence([index + 1], 24)) for index in range(2)]
    rig.turn()
    prompt = rig.add(sequence([9] * 14, 1))
    rig.finish()
    assert rig.steps[1].rows == {streams[0]: 1, streams[1]: 1, prompt: 14}
    assert not any(step.preemptions for step in rig.steps)


def test_a_long_request_is_not_starved_by_short_ones_that_keep_coming():
    rig = Rig(num_blocks=64, block_size=16, step_rows=256)
    shared = [5] * 40

    def keep_eight_short_ones():
        for index in range(8 - len(rig.answers) + len(rig.finishes)):
            rig.add(sequence([*shared, len(rig.answers) % VOCABULARY], 20 + 7 * index))
        rig.turn()

    for _ in range(50):
        keep_eight_short_ones()
    arrivals = len(rig.answers)
    long = rig.add(sequence([6] * 900, 8))
    while long not in rig.finishes:
        keep_eight_short_ones()
        assert len(rig.answers) - arrivals <= 16


def test_a_sequence_that_is_being_encoded_takes_one_row_and_leaves_the_rest_to_others():
    rig = Rig(step_rows=16, prefill_rows_beside_decodes=4)
    pictured = rig.add(sequence([1] * 40, media=[pb.Media(data=b"cat", start=2, length=30)]))
    other = rig.add(sequence([2] * 40))
    rig.turn()
    assert rig.steps[0].rows == {pictured: 1, other: 15}


def beside_an_encoder(prompts):
    """Return the rows of each new prompt and of the encoder, whose work never ends, in one step after another."""
    rig = Rig(prefill_rows_beside_decodes=17)
    rig.add(sequence([3], 100))
    rig.turn()
    pictured = rig.add(sequence([1] * 400, media=[pb.Media(data=b"cat", start=2, length=30)]))
    rig.turn()
    shares = []
    for length in prompts:
        pictured.encoding = True
        other = rig.add(sequence([2] * length, 1)) if length else None
        rig.turn()
        shares.append((rig.steps[-1].rows.get(other, 0), rig.steps[-1].message.encoder_rows))
    return shares


def test_decodes_encoders_and_prompts_share_one_budget():
    assert beside_an_encoder([0, 400]) == [(0, 16), (8, 8)]


def test_a_short_prompt_does_not_wait_for_an_encoder_and_does_not_starve_it():
    assert beside_an_encoder([3, 3, 3, 0, 3]) == [(3, 1), (3, 13), (3, 1), (0, 16), (3, 1)]


def test_drafts_make_a_step_no_longer_than_a_prompt_does():
    rig = Rig(prefill_rows_beside_decodes=12, max_drafts=7)
    for token in range(4):
        rig.add(sequence([token], 100))
    rig.turn()
    assert list(rig.plan().rows.values()) == [3] * 4


def test_the_fake_shard_notices_a_freed_window_block(monkeypatch):
    def run():
        rig = Rig(groups=[group("window", window=8)], prefix_caching=False)
        rig.engine.random = random.Random(0)
        rig.add(sequence([1] * 9, 40))
        rig.finish()

    run()
    right = WindowGroup._first_needed
    monkeypatch.setattr(WindowGroup, "_first_needed", lambda self, position: right(self, position + 4))
    with pytest.raises(AssertionError, match="holds something else"):
        run()


def test_the_fake_shard_notices_a_stale_state(monkeypatch):
    rig = Rig(groups=[group("full"), group("state", pool=1)], pool_blocks=[256, 8])
    rig.engine.random = random.Random(0)
    rig.add(sequence([1] * 20, 1))
    rig.finish()
    monkeypatch.setattr(StateGroup, "find", lambda self, sequence, prefix: BlockTable([7] if prefix else []))
    rig.add(sequence([1] * 20, 1))
    with pytest.raises(AssertionError, match="state is stale"):
        rig.finish()


@pytest.mark.parametrize("kind", ["window", "state"])
def test_a_chats_next_turn_resumes_near_the_end_of_the_last_answer(kind):
    rig = Rig(groups=[group("full"), group(kind, window=8, pool=1)], pool_blocks=[256, 24])
    first = rig.add(sequence(list(range(1, 23)), 90))
    rig.finish()
    second = rig.add(sequence([*first.token_ids, 1, 2, 3]))
    rig.finish()
    assert second.cached_tokens == {"window": 108, "state": 96}[kind]
    assert rig.answers[second] == answer_alone(second.admit)


def test_a_long_prompt_does_not_flush_the_windows_where_others_resume():
    rig = Rig(groups=[group("full"), group("window", window=8, pool=1)], pool_blocks=[512, 48], step_rows=16)

    def cached_tokens(prompt, max_new_tokens=1):
        asked = rig.add(sequence(prompt, max_new_tokens))
        rig.finish()
        return asked.cached_tokens

    system, first_turn = [5] * 40, [5] * 40 + [1] * 24
    cached_tokens(first_turn, max_new_tokens=30)
    cached_tokens([6] * 400)
    cached_tokens(system + [2] * 24)  # It shows where prompts part.
    cached_tokens([7] * 400)
    assert cached_tokens(system + [3] * 24) == 40
    assert cached_tokens(first_turn + [23] * 9) == 64


def scarce_window_rig(monkeypatch, rig=Rig):
    monkeypatch.setattr("shardline_router.scheduling.groups.WINDOW_SPACING", 8)
    return rig(groups=[group("full"), group("window", window=8, pool=1)], pool_blocks=[1024, 100], step_rows=16)


@pytest.mark.parametrize("answer_length", range(60, 64))
def test_a_long_prompt_does_not_evict_the_windows_that_other_chats_resume_from(monkeypatch, answer_length):
    rig = scarce_window_rig(monkeypatch)
    first = rig.add(sequence([1] * 110, answer_length))
    rig.finish()
    rig.add(sequence([2] * 480, 1))  # 120 blocks, in a pool of 100
    rig.finish()

    hits = []
    for prompt in (first.token_ids, first.token_ids[:-6], [1] * 107, [1] * 64):
        again = rig.add(sequence([*prompt, 23, 23], 1))
        rig.finish()
        assert rig.answers[again] == answer_alone(again.admit)
        hits.append(again.cached_tokens)
    length = len(first.token_ids)
    assert hits == [(length - 1) // 4 * 4, (length - 6) // 4 * 4, 104, 64]


def test_a_scarce_window_is_kept_where_prompts_part(monkeypatch):
    rig = scarce_window_rig(monkeypatch)
    hits = []
    for question in (1, 2, 3):
        asked = rig.add(sequence([5] * 84 + [question] * 330, 1))
        rig.finish()
        hits.append(asked.cached_tokens)
    assert hits[2] == 84


def test_a_state_is_kept_where_prompts_part():
    rig = Rig(groups=[group("full"), group("state", pool=1)], pool_blocks=[256, 8])
    hits = []
    for question in (1, 2, 3):
        asked = rig.add(sequence([5] * 40 + [question] * 12, 1))
        rig.finish()
        hits.append(asked.cached_tokens)
    assert hits == [0, 0, 40]


@pytest.mark.parametrize("limit", [{"step_grants": 4}, {"num_blocks": 24}, {"prefill_rows_beside_decodes": 8}])
def test_an_urgent_request_passes_the_queue_and_takes_the_place_of_a_running_one(limit):
    rig = Rig(**limit)
    others = [rig.add(sequence([index % 20 + 1] * 30, 30)) for index in range(100)]
    for _ in range(5):
        rig.turn()
    urgent = rig.add(sequence([23] * 8, priority=-1))
    for _ in range(3):
        rig.turn()
    assert rig.answers[urgent]
    rig.finish()
    assert all(rig.answers[each] == answer_alone(each.admit) for each in [urgent, *others])


def test_urgent_requests_that_keep_coming_starve_nobody():
    rig = Rig(step_grants=1)
    patient = rig.add(sequence([1, 2], priority=10**9))
    while patient not in rig.finishes:
        if len(rig.scheduler.waiting) < 3:
            rig.add(sequence([3], 2))
        rig.turn()
        assert len(rig.answers) < MOST_OVERTAKES + 10
    assert len(rig.answers) > MOST_OVERTAKES


def test_used_blocks_are_taken_before_fresh_ones_and_prefixes_are_evicted_last_from_their_end():
    pool = BlockPool(5)
    first, second, partial = pool.allocate(3)
    pool.publish(first, b"a")
    pool.publish(second, b"ab")
    pool.free([first, second, partial])
    assert pool.allocate(4) == [partial, 3, 4, second]
    assert pool.match([b"a", b"ab"]) == [first]
