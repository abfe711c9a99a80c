"""Who runs in each step, and in which blocks. A state machine without I/O: `plan` a step, `confirm` its reply.

A step may be planned before earlier ones are answered. A sequence's position is then known only as an upper bound,
its `horizon`, which assumes that every granted row is used and accepted; blocks always reach that far.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import count

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import Capacity
from shardline_router.scheduling.blocks import BlockPool, block_hash
from shardline_router.scheduling.sequence import Sequence


@dataclass(slots=True)
class Plan:
    message: pb.StepRequest
    rows: dict[Sequence, int] = field(default_factory=dict)
    admitted: list[Sequence] = field(default_factory=list)
    preemptions: int = 0
    prefills: bool = False


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.pool = BlockPool(capacity.num_blocks)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[int, Sequence] = {}
        """By id, oldest admission first."""
        self.in_flight: deque[Plan] = deque()
        self._releases: list[int] = []
        self._promised: dict[bytes, Sequence] = {}  # prompt blocks that a running sequence is about to publish
        self._ids = count(1)
        self.confirmed = 0
        """The number of the last step that was answered."""
        self.last_release_step = 0
        """The number of the step, planned or yet to be, that carries the latest release."""

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, which must fit the cache when alone."""
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, whatever its state. Replies that are still on their way are ignored."""
        if sequence.id in self.running:
            self._release(sequence)
        else:
            self.waiting.pop(sequence, None)

    def plan(self) -> Plan | None:
        """The next step, or None while there is nothing to tell the shards or enough steps are in flight."""
        capacity = self.capacity
        if len(self.in_flight) >= capacity.steps_in_flight:
            return None
        step = Plan(pb.StepRequest())
        prefilling = self._grant_decodes(step)
        decoding = list(step.rows)
        budget = capacity.step_rows - len(decoding)
        self._grant_prefills(
            step, prefilling, min(budget, capacity.prefill_rows_beside_decodes) if decoding else budget
        )
        if capacity.max_drafts and decoding:
            self._grant_drafts(step, decoding)
        if not step.rows and not self._releases:
            return None
        self._write(step)
        self.in_flight.append(step)
        return step

    def confirm(self, reply: pb.StepResponse) -> list[tuple[Sequence, pb.Generation]]:
        """Take in the reply to the oldest step, and return the generations that are still wanted."""
        step = self.in_flight.popleft()
        if reply.step != step.message.step:
            raise ValueError(f"expected the reply to step {step.message.step}, not to step {reply.step}")
        self.confirmed = reply.step
        block_size = self.capacity.block_size
        wanted = []
        for generation in reply.generations:
            sequence = self.running.get(generation.request_id)
            if sequence is None:
                continue
            wanted.append((sequence, generation))
            finish = generation.finish
            if finish != pb.FINISH_REASON_ERROR:
                computed = generation.computed
                sequence.horizon -= step.rows[sequence] - (computed - sequence.computed)
                sequence.computed = computed
                sequence.token_ids.fromlist(generation.tokens.ids[:])  # A slice costs less than iterating.
                if sequence.unscored < sequence.prompt_length:
                    sequence.unscored += len(generation.prefill_tokens.ids)
                if computed // block_size > sequence.published:
                    self._publish(sequence)
            if finish:
                self._release(sequence)
        return wanted

    def _grant_decodes(self, step: Plan) -> list[Sequence]:
        """Give a row to each sequence that is generating, and return those that have more to catch up on."""
        block_size = self.capacity.block_size
        prefilling = []
        for sequence in list(self.running.values()):
            horizon = sequence.horizon
            if not sequence.id:
                break  # preempted just now, as were all after it
            if horizon >= sequence.row_limit:
                continue
            if horizon + 1 < len(sequence.token_ids):
                prefilling.append(sequence)
            elif horizon < len(sequence.blocks) * block_size or self._grow(step, sequence):
                step.rows[sequence] = 1
        return prefilling

    def _grow(self, step: Plan, sequence: Sequence) -> bool:
        """Find one more block, at the cost of the newest sequences. False if that includes this one."""
        while not self.pool.available:
            newest = next(reversed(self.running.values()))
            self._release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            step.preemptions += 1
            if newest is sequence:
                return False
        sequence.blocks += self.pool.allocate(1)
        return True

    def _grant_prefills(self, step: Plan, prefilling: list[Sequence], budget: int) -> None:
        """Spend `budget` on the prompts that have been started, and then on the queue, in order."""
        for sequence in prefilling:
            if budget > 0:
                budget -= self._grant_prefill(step, sequence, budget)
        if step.preemptions:
            return
        most_running = min(self.capacity.step_grants, self.capacity.step_rows)
        for sequence in self.waiting:
            if budget <= 0 or len(self.running) >= most_running:
                break
            # A source cannot be split, so one that is over the budget is all the prefill that its step gets.
            if sequence.source_length >= budget and step.prefills:
                break
            cached = self._cached_prefix(sequence)
            if cached is None:
                continue
            if not self._admit(step, sequence, cached):
                break  # Nobody may overtake it, or a stream of short requests would starve a long one.
            budget -= self._grant_prefill(step, sequence, budget) + sequence.source_length
        for sequence in step.admitted:
            del self.waiting[sequence]

    def _grant_prefill(self, step: Plan, sequence: Sequence, budget: int) -> int:
        step.prefills = True
        step.rows[sequence] = rows = min(len(sequence.token_ids) - sequence.horizon, budget)
        return rows

    def _grant_drafts(self, step: Plan, decoding: list[Sequence]) -> None:
        """Share out the rows and blocks that nothing else needs. The shards decide how many to use."""
        capacity = self.capacity
        spare_rows = capacity.step_rows - sum(step.rows.values())
        share, remainder = divmod(min(spare_rows, capacity.max_drafts * len(decoding)), len(decoding))
        for index, sequence in enumerate(decoding):
            start = sequence.horizon + 1
            # Stop short of the limit by a row for each further step in flight, so that it gets a grant in those too.
            stop = min(start + share + (index < remainder), sequence.row_limit - capacity.steps_in_flight + 1)
            room = len(sequence.blocks) * capacity.block_size
            if stop > room:
                missing = self._blocks_for(stop - room)
                if self.pool.available - missing >= len(self.running):
                    sequence.blocks += self.pool.allocate(missing)
                else:
                    stop = room
            if stop > start:
                step.rows[sequence] += stop - start

    def _cached_prefix(self, sequence: Sequence) -> list[int] | None:
        """The blocks it can start from, or None if it is better to wait for one that is being computed."""
        if not self._caches(sequence):
            return []
        # A token's logits come from computing the one before it.
        first_needed = sequence.unscored if sequence.unscored < sequence.prompt_length else len(sequence.token_ids)
        usable = (first_needed - 1) // self.capacity.block_size
        self._hash(sequence, len(sequence.token_ids) // self.capacity.block_size)
        if usable and sequence.hashes[usable - 1] in self._promised:
            return None
        cached = self.pool.match(sequence.hashes[:usable])
        return None if len(cached) < usable and sequence.hashes[len(cached)] in self._promised else cached

    def _admit(self, step: Plan, sequence: Sequence, cached: list[int]) -> bool:
        """Take blocks for all its known tokens, if that leaves every running sequence one to grow into."""
        own = self._blocks_for(len(sequence.token_ids)) - len(cached)
        source = self._blocks_for(sequence.source_length)
        if own + source + self.pool.count_idle(cached) + len(self.running) > self.pool.available:
            return False
        self.pool.share(cached)
        sequence.id = next(self._ids)
        sequence.blocks = cached + self.pool.allocate(own)
        sequence.source_blocks = self.pool.allocate(source)
        sequence.announced = sequence.published = len(cached)
        sequence.computed = sequence.horizon = len(cached) * self.capacity.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        for name in sequence.hashes[len(cached) :]:
            if not self.pool.match([name]):
                self._promised.setdefault(name, sequence)
        self.running[sequence.id] = sequence
        step.admitted.append(sequence)
        return True

    def _publish(self, sequence: Sequence) -> None:
        full = sequence.computed // self.capacity.block_size
        if self._caches(sequence):
            self._hash(sequence, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.hashes[index])
                self._promised.pop(sequence.hashes[index], None)
        sequence.published = full

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._releases.append(sequence.id)
        self.last_release_step = self._next_step
        self.pool.free(sequence.blocks + sequence.source_blocks)
        for name in sequence.hashes[sequence.published :]:
            if self._promised.get(name) is sequence:
                del self._promised[name]
        sequence.id = 0

    def _write(self, step: Plan) -> None:
        message = step.message
        message.step = self._next_step
        message.release.extend(self._releases)
        self._releases.clear()
        for sequence in step.admitted:
            admit = message.admit.add()
            admit.CopyFrom(sequence.admit)
            admit.request_id = sequence.id
            admit.sampling.seed = sequence.seed
            admit.token_ids.extend(sequence.token_ids[sequence.prompt_length :])
            admit.cached_length = sequence.computed
            admit.cached_blocks.extend(sequence.blocks[: sequence.announced])
            admit.source_blocks.extend(sequence.source_blocks)
            if sequence.unscored < sequence.prompt_length:
                admit.scoring.prefill_from = sequence.unscored
            else:
                admit.scoring.ClearField("prefill_from")
        add_grant = message.grants.add
        for sequence, rows in step.rows.items():
            grant = add_grant(request_id=sequence.id, max_rows=rows)
            sequence.horizon += rows
            if sequence.announced < len(sequence.blocks):
                grant.new_blocks.extend(sequence.blocks[sequence.announced :])
                sequence.announced = len(sequence.blocks)

    def _hash(self, sequence: Sequence, blocks: int) -> None:
        size = self.capacity.block_size
        hashes = sequence.hashes
        for start in range(len(hashes) * size, blocks * size, size):
            salt = b"".join(salt for position, salt in sequence.salts.items() if start <= position < start + size)
            parent = hashes[-1] if hashes else bytes(32)
            hashes.append(block_hash(parent, sequence.token_ids[start : start + size], salt))

    @property
    def _next_step(self) -> int:
        return self.confirmed + len(self.in_flight) + 1

    def _caches(self, sequence: Sequence) -> bool:
        # A decoder's keys depend on the source, which hardly any two requests share.
        return self.capacity.prefix_caching and not sequence.source_length

    def _blocks_for(self, rows: int) -> int:
        return -(-rows // self.capacity.block_size)
