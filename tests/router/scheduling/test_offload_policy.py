"""The offload policy in the scheduler, against a fake shard that checks every slot it reads."""

import random
from collections import Counter

from shardline_proto.v1 import generate_pb2 as pb
from tests.router.fakes import FakeEngine
from tests.router.scheduling.test_scheduler import (
    POISON,
    VOCABULARY,
    Rig,
    answer_alone,
    group,
    model,
    random_groups,
    random_sequence,
    scarce_window_rig,
    sequence,
)


class OffloadingEngine(FakeEngine):
    def __init__(self, info):
        super().__init__(info, model)
        self.random = random.Random(0)
        self.tier, self.fetched = {}, {}

    def slots(self, key, block):
        return [(self.info.cache_groups[key[0]].pool, block, offset) for offset in range(self.info.block_size)]

    def step(self, request):
        held = self.cache.held
        for key, block in zip(request.save.keys, request.save.ids, strict=True):
            self.tier[key] = [held.get(slot) for slot in self.slots(key, block)]
        for blocks in request.discard:
            self.cache.discard(blocks)
        for key, block in zip(request.load.keys, request.load.ids, strict=True):
            held.update(zip(self.slots(key, block), self.fetched[request.load.ticket][key], strict=True))
        rest = pb.StepRequest(step=request.step, release=request.release, admit=request.admit, grants=request.grants)
        return super().step(rest)


class OffloadingRig(Rig):
    """A call to the tiers begins at one `call` and returns at the next, so that anything can happen in between."""

    def __init__(self, batch_blocks=4, **capacity):
        super().__init__(offload=pb.OffloadInfo(block_bytes=[1] * 8, batch_bytes=batch_blocks), **capacity)
        self.engine = OffloadingEngine(self.engine.info)
        self.calls = {}

    def call(self, kind):
        """Return whether there was anything to do."""
        policy, tier = self.scheduler.cache.offload, self.engine.tier
        if kind not in self.calls:
            work = getattr(policy, f"next_to_{kind}")()
            if work:
                self.calls[kind] = work
            return bool(work)
        work = self.calls.pop(kind)
        if kind == "find":
            policy.found(work, set(tier))
        elif kind == "keep":
            policy.kept(work, [key in tier for key in work])
        else:
            self.engine.fetched[work.ticket] = {key: tier[key] for key in work.keys if key in tier}
            policy.fetched(work, [key in tier for key in work.keys])
        return True

    def end_stream(self, new_shards):
        self.calls.clear()
        super().end_stream(new_shards)

    def turn(self, kinds=("find", "fetch", "keep")):
        stepped = super().turn()
        called = [self.call(kind) for kind in kinds]
        return stepped or any(called)

    def count(self, field):
        return sum(len(getattr(step.message, field).keys) for step in self.steps)

    def run(self, *sequences):
        for each in sequences:
            self.add(each)
        self.finish()
        assert [self.answers[each] for each in sequences] == [answer_alone(each.admit) for each in sequences]
        return [each.cached_tokens for each in sequences]


def run_random_mix(seed):
    rng = random.Random(seed)
    blocks = rng.choice([12, 16, 40])
    rig = OffloadingRig(
        batch_blocks=rng.choice([1, 4, 100]),
        block_size=rng.choice([1, 2, 4]),
        **random_groups(rng, blocks),
        step_rows=rng.choice([3, 8, 32]),
        step_grants=rng.choice([2, 8]),
        max_drafts=rng.choice([0, 5]),
        steps_in_flight=rng.choice([1, 2, 3]),
    )
    rig.engine.random = rng
    room = min((blocks - 2) * rig.capacity.block_size, 48)
    prefixes = [rng.choices(range(VOCABULARY), k=rng.randint(1, 30)) for _ in range(3)]
    cancelled = set()
    while len(rig.answers) < 20:
        action = rng.random()
        if action < 0.05:
            rig.add(random_sequence(rng, room, prefixes, rig.capacity.step_rows))
        elif action < 0.06 and rig.answers:
            cancelled.add(victim := rng.choice(list(rig.answers)))
            rig.scheduler.remove(victim)
        elif action < 0.07:
            rig.scheduler.give_back(rng.randint(1, 20))
        elif action < 0.09:
            rig.end_stream(new_shards=rng.random() < 0.7)
        elif action < 0.11 and rig.engine.tier:
            del rig.engine.tier[rng.choice(list(rig.engine.tier))]
        elif action < 0.5:
            rig.call(rng.choice(["find", "fetch", "keep"]))
        elif action < 0.75:
            rig.plan()
        elif rig.replies:
            rig.confirm()
    rig.finish()
    return rig, cancelled


def test_random_mixes_get_the_answers_they_would_get_alone():
    loaded = Counter()
    for seed in range(30):
        rig, cancelled = run_random_mix(seed)
        for each, answer in rig.answers.items():
            if each not in cancelled and each.admit.token_ids[0] != POISON:
                assert each in rig.finishes and answer == answer_alone(each.admit), seed
        cache = rig.scheduler.cache
        assert all(pool.used == 0 for pool in cache.pools) and cache.offload.is_settled, seed
        assert not any(map(cache.offload.reserved, range(len(cache.pools)))), seed
        loaded.update(rig.capacity.groups[key[0]].kind for step in rig.steps for key in step.message.load.keys)
    assert len(loaded) == 3 and min(loaded.values()) >= 10, f"the mixes were too tame: {loaded}"


def test_requests_for_one_prefix_load_it_once():
    rig = OffloadingRig()
    prompt = list(range(1, 82))
    rig.run(sequence(prompt, 1))
    rig.end_stream(new_shards=True)
    assert rig.run(*(sequence(prompt, 1) for _ in range(4))) == [80] * 4
    assert rig.count("save") == rig.count("load") == 20


def test_others_run_while_the_disk_does_not_answer():
    rig = OffloadingRig()
    rig.run(sequence([1] * 41, 1))
    rig.end_stream(new_shards=True)
    loading, other = rig.add(sequence([1] * 41)), rig.add(sequence([2] * 41))
    while rig.turn(kinds=["find"]):
        pass
    assert other in rig.finishes and loading not in rig.finishes
    rig.finish()
    assert loading.cached_tokens == 40


def test_blocks_that_the_disk_had_no_time_for_are_saved_as_they_are_evicted():
    rig = OffloadingRig(batch_blocks=16, groups=[group("full"), group("state", pool=1)], pool_blocks=[12, 3])
    for token in (1, 2, 3, 4):
        rig.add(sequence([token] * 43, 1))
        while rig.turn(kinds=["find"]):
            pass
    rig.end_stream(new_shards=True)
    assert rig.run(sequence([1] * 43, 1)) == [40]


def test_what_the_disk_has_dropped_is_saved_again_when_memory_serves_it():
    rig = OffloadingRig()
    rig.run(sequence([1] * 41, 1))
    rig.engine.tier.clear()
    rig.run(sequence([1] * 41, 1))
    rig.end_stream(new_shards=True)
    assert rig.run(sequence([1] * 41, 1)) == [40]


def test_a_load_takes_only_the_last_window_and_one_snapshot():
    groups = [group("full"), group("window", window=8), group("state", pool=1)]
    rig = OffloadingRig(groups=groups, pool_blocks=[256, 8])
    rig.run(sequence([1] * 303, 1))
    rig.end_stream(new_shards=True)
    assert rig.run(sequence([1] * 303, 1)) == [300]
    assert Counter(key[0] for step in rig.steps for key in step.message.load.keys) == {0: 75, 1: 2, 2: 1}


def test_of_a_scarce_window_only_the_likely_resume_points_are_saved(monkeypatch):
    rig = scarce_window_rig(monkeypatch, OffloadingRig)
    first = sequence([1] * 800, 50)
    rig.run(first)
    saved = Counter(key[0] for key in rig.engine.tier)
    assert saved[0] == 212 and saved[1] < 70
    rig.end_stream(new_shards=True)
    assert rig.run(sequence([*first.token_ids, 2], 1)) == [848]


def test_a_snapshot_that_cannot_be_read_gives_way_to_an_earlier_one():
    rig = OffloadingRig(groups=[group("full"), group("state", pool=1)], pool_blocks=[256, 8])
    rig.run(sequence([1] * 303, 1))
    rig.end_stream(new_shards=True)
    again = rig.add(sequence([1] * 303, 1))
    while not rig.count("load"):
        rig.turn()
    del rig.engine.tier[b"\x01" + again.hashes[74]]
    rig.finish()
    assert again.cached_tokens == 256


def test_of_an_answers_snapshots_only_the_last_is_saved():
    rig = OffloadingRig(groups=[group("full"), group("state", pool=1)], pool_blocks=[256, 8])
    rig.run(sequence([1] * 3, 200))
    assert rig.engine.cache.snapshots_taken > 10
    assert sum(key[0] == 1 for key in rig.engine.tier) == 1


def test_a_parent_is_kept_while_another_sequence_waits_for_the_disk():
    rig = OffloadingRig()
    parent = sequence([1] * 9, 1)
    parent.keep = True
    rig.run(parent)
    rig.run(sequence([2] * 41, 1))
    assert parent.kept_id
