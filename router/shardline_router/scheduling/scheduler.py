"""Who runs in each step. A state machine without I/O: `plan` a step, `confirm` its reply.

A step may be planned before earlier ones are answered. A sequence's position is then known only as an upper bound,
its `horizon`, which assumes that every granted row is used and accepted; blocks always reach that far.

A sequence has a nonzero `id` exactly while it is running, so `if not sequence.id` means waiting, preempted or ended.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count

from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.core.limits import ShardCapacity
from shardline_router.scheduling.cache import CacheManager
from shardline_router.scheduling.micro_batches import micro_batch
from shardline_router.scheduling.order import Queue
from shardline_router.scheduling.repeats import Repeats
from shardline_router.scheduling.sequence import NEVER, Sequence
from shardline_router.scheduling.shares import Shares, encoder_turns

WEIGHING_STEPS = 32
"""Sequences grow slowly, so what tenants hold is brought up to date only this often."""


@dataclass(slots=True)
class Plan:
    """One step, from its planning to its reply."""

    message: pb.StepRequest
    rows: dict[Sequence, int] = field(default_factory=dict)
    """The rows granted to each sequence."""
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    prefills: bool = False
    """Whether any prompt got rows."""

    @property
    def preemptions(self) -> int:
        return len(self.preempted)


class Scheduler:
    def __init__(self, capacity: ShardCapacity) -> None:
        self.waiting = Queue(self._rows_needed)
        self.running: dict[int, Sequence] = {}
        """By id, oldest admission first."""
        self.alone: Sequence | None = None
        """If set, no other sequence is admitted."""
        self.in_flight: deque[Plan] = deque()
        self.repeats = Repeats()
        self._kept: dict[int, Sequence] = {}
        """Parents that have finished, and still hold their cache."""
        self._releases: list[int] = []
        self._ids = count(1)
        self._was_cut_short = False
        """Whether the last step left budget unused, so that a short prompt got its first token sooner."""
        self.confirmed = 0
        """The number of the last step that was answered."""
        self.last_release_step = 0
        """The number of the step, planned or yet to be, that carries the latest release."""
        self.reset_cache(capacity)

    def reset_cache(self, capacity: ShardCapacity) -> None:
        """Start with an empty cache, as on new shards. No sequence may be running."""
        self.capacity = capacity
        self.cache = CacheManager(capacity)
        self.pool = self.cache.pools[0]
        self._shares = Shares(capacity)
        self._discards: list[pb.Blocks] = []

    def end_stream(self) -> None:
        """Preempt every running sequence, and give up on the steps in flight. The shards have forgotten them all."""
        for sequence in list(self.running.values()):
            self._release(sequence)
            sequence.preemptions += 1
            self.waiting.put_back(sequence)
        self._let_parents_go()
        self._releases.clear()
        self.confirmed += len(self.in_flight)
        self.last_release_step = self.confirmed
        self.in_flight.clear()

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, which must fit the cache when alone."""
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, whatever its state. Replies that are still on their way are ignored."""
        if sequence.id in self.running:
            self._release(sequence)
        else:
            self.waiting.discard(sequence)
            self.cache.offload.forget(sequence)

    def let_go(self, parent: Sequence) -> None:
        """Stop keeping a sequence. Its children that are still waiting then start as any other sequence does."""
        parent.keep = False
        if parent.kept_id:
            del self._kept[parent.kept_id]
            self._free(parent, parent.kept_id)
            parent.kept_id = 0

    def give_back(self, wanted_bytes: int) -> None:
        """Have the shards return about this much memory to the host, at the cost of idle prefixes."""
        self._discards += self.cache.discard(wanted_bytes)

    def plan(self) -> Plan | None:
        """The next step, or None while there is nothing to tell the shards or enough steps are in flight."""
        capacity = self.capacity
        if len(self.in_flight) >= capacity.steps_in_flight:
            return None
        step = self._next_step
        plan = Plan(pb.StepRequest(step=step, repeats=self.repeats.count))
        if step % WEIGHING_STEPS == 0:
            self._shares.weigh_again()
        self.cache.offload.write_load(plan.message)
        candidates = list(self.running.values())
        if capacity.stages > 1:
            candidates = micro_batch(candidates, capacity.steps_in_flight)
        others_decode = len(candidates) < len(self.running)
        prefilling, encoding = self._grant_decodes(plan, candidates)
        decoding = list(plan.rows)
        if encoding:
            self._grant_encoders(plan, encoding)
            decoding = _still_running(decoding)
        budget = capacity.step_rows
        if decoding or others_decode:
            whole_step = capacity.prefill_rows_beside_decodes
            budget = max(whole_step - len(decoding), whole_step // 2)
        encoder_rows = budget
        if prefilling or self.waiting:
            encoder_rows = self._grant_prefills(plan, prefilling, encoding, budget)
        else:
            self._was_cut_short = False
        plan.message.encoder_rows = max(encoder_rows, 1)
        for sequence in plan.preempted:
            self.waiting.put_back(sequence)
        if plan.preempted:
            decoding = _still_running(decoding)
        spare_rows = max(capacity.max_drafts, self.repeats.count)
        if decoding and spare_rows:
            self._grant_spare_rows(plan, decoding, min(budget, spare_rows * len(decoding)))
        predicted = [sequence for sequence in decoding if sequence.has_prediction]
        if predicted and not plan.prefills:  # Predictions are read like prompts, so they get a prompt's budget.
            self._grant_spare_rows(plan, predicted, min(budget, capacity.max_predicted_drafts * len(predicted)))
        if self.waiting and not (plan.rows or plan.admitted or self.in_flight or self.cache.offload.is_awaited):
            self._let_parents_go()  # Nothing can run, and their blocks may be what is missing.
        has_copies = self.cache.offload.has_saves or plan.message.HasField("load")
        if not (plan.rows or self._releases or self._discards or has_copies):
            return None
        parents = [sequence.parent for sequence in plan.admitted if sequence.parent is not None]
        self._write(plan)
        self.in_flight.append(plan)
        for parent in parents:
            self._count_child(parent)
        return plan

    def confirm(self, reply: pb.StepResponse) -> list[tuple[Sequence, pb.Generation]]:
        """Take in the reply to the oldest step, and return the generations that are still wanted."""
        plan = self.in_flight.popleft()
        if reply.step != plan.message.step:
            raise ValueError(f"expected the reply to step {plan.message.step}, not to step {reply.step}")
        self.confirmed = reply.step
        self.repeats.observe(reply, had_more_work=bool(self.in_flight))
        block_size = self.capacity.block_size
        running, granted = self.running, plan.rows
        wanted = []
        for generation in reply.generations:
            sequence = running.get(generation.request_id)
            if sequence is None:
                continue
            wanted.append((sequence, generation))
            finish = generation.finish
            if finish != pb.FINISH_REASON_ERROR:
                computed = generation.computed
                unused_rows = granted[sequence] - (computed - sequence.computed)
                sequence.horizon -= unused_rows
                sequence.computed = computed
                sequence.token_ids.fromlist(generation.tokens.ids[:])  # A slice costs less than iterating.
                if sequence.encoding:
                    sequence.encoding = generation.encoding
                if sequence.unscored < sequence.prompt_length:
                    sequence.unscored += len(generation.prefill_tokens.ids)
                if sequence.unrouted < computed:
                    sequence.unrouted = computed
                if computed // block_size > sequence.published:
                    self.cache.advance(sequence)
            if finish:
                self._release(sequence, keep=sequence.keep and finish != pb.FINISH_REASON_ERROR)
        return wanted

    def _rows_needed(self, sequence: Sequence) -> int:
        return self.cache.rows_needed(sequence)

    def _grant_decodes(self, plan: Plan, candidates: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Give a row to each decoding sequence. Return the sequences that are in prefill, and those being encoded."""
        prefilling = []
        encoding = []
        granted = plan.rows
        for sequence in candidates:
            horizon = sequence.horizon
            if not sequence.id or horizon >= sequence.row_limit:
                continue  # It was just preempted, or has been granted all its rows.
            if sequence.encoding:
                encoding.append(sequence)
            elif horizon + 1 < len(sequence.token_ids) or sequence.computed < sequence.spans_end:
                # A span runs whole or not at all, so only `computed` tells whether it is done.
                prefilling.append(sequence)
            elif horizon < sequence.allocated or self._make_room(plan, sequence, horizon + 1):
                granted[sequence] = 1
        return prefilling, encoding

    def _grant_encoders(self, plan: Plan, encoding: list[Sequence]) -> None:
        """A grant of one row lets a sequence's encoder work in this step."""
        for sequence in encoder_turns(encoding, self._next_step):
            rows = sequence.horizon + 1
            if sequence.id and (rows <= sequence.allocated or self._make_room(plan, sequence, rows)):
                plan.rows[sequence] = 1

    def _grant_prefills(self, plan: Plan, prefilling: list[Sequence], encoding: list[Sequence], budget: int) -> int:
        """Grant rows to partly prefilled prompts and to waiting ones, in the queue's order.

        Return the encoders' part of the budget: half of it, and what prompts leave of the other half.
        """
        for_encoders = budget // 2 if encoding else 0
        budget -= for_encoders
        started = set(prefilling)
        blocked: dict[str, Sequence] = {}
        may_cut_short = self.capacity.rows_cost_time and not self._was_cut_short
        self._was_cut_short = False
        newest_served = -1  # the latest arrival among the calls whose prompts all end in this step
        for sequence in self.waiting.turns(prefilling):
            if sequence in started and not sequence.id:
                continue  # preempted in this step
            if may_cut_short and sequence.arrival < newest_served and self._is_bulk(sequence, budget):
                # End the step here, or a short query would wait for the bulk rows that it has just overtaken.
                # The next step is never cut short, so bulk work still advances.
                self._was_cut_short = True
                break
            if not sequence.id and not self._try_admission(plan, sequence, budget, blocked):
                continue
            spare_rows = self.capacity.step_rows - sum(plan.rows.values())
            spent = self._grant_prefill(plan, sequence, min(budget, spare_rows), spare_rows)
            if sequence in plan.rows:
                self.waiting.charge(sequence, spent)
                if spent == sequence.rows_left and not self.waiting.call_length(sequence):
                    newest_served = max(newest_served, sequence.arrival)
            budget -= spent
            if budget <= 0 or spent == spare_rows:
                break
        if plan.admitted:
            passed_over = [sequence for sequence in prefilling if sequence.id and sequence not in plan.rows]
            self.waiting.count_overtakes(plan.admitted, passed_over)
        if may_cut_short and any(sequence.arrival < newest_served for sequence in encoding):
            self._was_cut_short = True
        return 0 if self._was_cut_short else for_encoders + max(budget, 0)

    def _is_bulk(self, sequence: Sequence, budget: int) -> bool:
        """Whether this is a long, partly prefilled prompt, or one of many in its call."""
        if sequence.id and sequence.rows_left > budget:
            return True
        return self.waiting.call_length(sequence) > 1

    def _try_admission(self, plan: Plan, sequence: Sequence, budget: int, blocked: dict[str, Sequence]) -> bool:
        """Admit a waiting sequence, or tell the queue whom to offer next.

        `blocked` has each tenant's last sequence that did not fit in this step. Only tenants and calls that hold less
        may pass it, or a stream of short requests would starve a long one.
        """
        waiting, shares = self.waiting, self._shares
        if plan.preempted:
            waiting.stop_admitting()
            return False
        if self.alone is not None and sequence is not self.alone:
            waiting.skip(sequence)
            return False
        if blocked and not all(shares.tenant_may_pass(sequence, other) for other in blocked.values()):
            waiting.skip_tenant(sequence)
            return False
        if sequence.tenant in blocked and shares.running_in_call(sequence) >= shares.running_in_call(
            blocked[sequence.tenant]
        ):
            waiting.skip_call(sequence)
            return False
        prefix = self.cache.cached_prefix(sequence)
        if prefix is None or self.cache.awaits_offload(sequence, prefix):
            waiting.skip(sequence)
            return False
        least = self._least_rows(sequence, prefix * self.capacity.block_size)
        if least > budget and plan.prefills:
            waiting.stop_admitting()
            return False
        if not self._preempt_to_admit(plan, sequence, prefix, least):
            blocked[sequence.tenant] = sequence
            waiting.keep_first(sequence)
            if not shares.running_in_call(sequence):
                waiting.skip_tenant(sequence)  # No call holds less.
            return False
        if self.cache.offload.start_loading(sequence):
            waiting.skip(sequence)
            return False
        self._admit(plan, sequence, prefix)
        return True

    def _grant_prefill(self, plan: Plan, sequence: Sequence, budget: int, spare_rows: int) -> int:
        """Grant the next chunk of a prompt, and return how much of the budget that uses."""
        start = sequence.horizon
        if sequence.spans and sequence.computed < start:
            return 0  # Wait for the reply: only the exact position tells where a span would be cut.
        least = self._least_rows(sequence, start)
        if least > spare_rows:
            return spare_rows  # Use up the step, or later prompts might never leave room for its span.
        if sequence.encoding:
            budget = 1
        stop = min(start + budget, len(sequence.token_ids), sequence.next_snapshot)
        stop = max(sequence.cut_before_span(stop), start + least)
        if not self.cache.grow(sequence, stop):
            if not self._make_room(plan, sequence, start + least):
                return 0
            stop = sequence.cut_before_span(min(stop, sequence.allocated))
        plan.prefills = True
        plan.rows[sequence] = stop - start
        return stop - start

    def _grant_spare_rows(self, plan: Plan, decoding: list[Sequence], most_rows: int) -> None:
        """Share out rows and blocks that nothing else needs. The shards use them for drafts or for repeats."""
        capacity = self.capacity
        spare_rows = capacity.step_rows - sum(plan.rows.values())
        share, remainder = divmod(min(spare_rows, most_rows), len(decoding))
        granted, kept_back = plan.rows, capacity.steps_in_flight - 1
        for index, sequence in enumerate(decoding):
            start = sequence.horizon + granted[sequence]
            drafts = share + 1 if index < remainder else share
            # Stop short of the limit by a row for each further step in flight, so that it gets a grant in those too.
            stop = min(start + drafts, sequence.row_limit - kept_back)
            if stop > sequence.allocated and not self.cache.grow(sequence, stop, len(self.running)):
                stop = sequence.allocated
            if stop > start:
                granted[sequence] += stop - start

    def _preempt_to_admit(self, plan: Plan, sequence: Sequence, prefix: int, least_rows: int) -> bool:
        """Preempt sequences with a weaker claim until this one fits after `prefix` cached blocks, if that can be."""
        capacity = self.capacity
        while True:
            has_slot = len(self.running) < capacity.most_running
            has_rows = sum(plan.rows.values()) + least_rows <= capacity.step_rows
            if has_slot and has_rows and self.cache.can_admit(sequence, prefix, len(self.running)):
                return True
            victim = self._shares.victim_for(sequence)
            if victim is None or victim in plan.admitted:
                return False
            self._preempt(plan, victim)

    def _admit(self, plan: Plan, sequence: Sequence, prefix: int) -> None:
        self.cache.admit(sequence, prefix)
        sequence.id = next(self._ids)
        sequence.encoding = sequence.needs_encoder()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running[sequence.id] = sequence
        self.waiting.take(sequence)
        self._shares.add(sequence)
        plan.admitted.append(sequence)

    @staticmethod
    def _least_rows(sequence: Sequence, start: int) -> int:
        """The smallest chunk that can start at `start`: one row, or a whole span."""
        span = sequence.span_around(start + 1)
        return span.stop - start if span else 1

    def _make_room(self, plan: Plan, sequence: Sequence, rows: int) -> bool:
        """Allocate blocks for its first `rows` rows, preempting as needed. False if it must skip this step."""
        while not self.cache.grow(sequence, rows):
            victim = self._shares.next_victim()
            if victim in plan.admitted:
                return False  # The shards apply a step's releases before its admissions.
            if victim is sequence and sequence.horizon > sequence.computed:
                return False  # The reply that is on its way may free blocks behind its window.
            self._preempt(plan, victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, plan: Plan, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.preemptions += 1
        plan.rows.pop(sequence, None)
        plan.preempted.append(sequence)

    def _release(self, sequence: Sequence, *, keep: bool = False) -> None:
        del self.running[sequence.id]
        self._shares.remove(sequence)
        if sequence.horizon < sequence.prompt_length:
            self.waiting.withdraw(sequence)
        if keep:
            sequence.kept_id = sequence.id
            sequence.computed = min(sequence.computed, sequence.kept_length)
            self._kept[sequence.id] = sequence
        else:
            self._free(sequence, sequence.id)
        sequence.id = 0

    def _free(self, sequence: Sequence, request_id: int) -> None:
        """Free its blocks, and have the shards forget it."""
        self._releases.append(request_id)
        self.last_release_step = self._next_step
        self.cache.release(sequence)

    def _count_child(self, parent: Sequence) -> None:
        """One of its children has been admitted, and holds what it needs of the parent's blocks."""
        if parent.waiting_children is not None:
            parent.waiting_children -= 1
            if parent.waiting_children == 0:
                self.let_go(parent)

    def _let_parents_go(self) -> None:
        for parent in list(self._kept.values()):
            self.let_go(parent)

    def _write(self, plan: Plan) -> None:
        """Fill in the plan's message."""
        message = plan.message
        if self._releases:
            message.release.extend(self._releases)
            self._releases.clear()
        if self._discards:
            message.discard.extend(self._discards)
            self._discards.clear()
        for sequence in plan.admitted:
            admit = message.admit.add()
            admit.CopyFrom(sequence.admit)
            admit.request_id = sequence.id
            admit.sampling.seed = sequence.seed
            admit.token_ids.extend(sequence.token_ids[sequence.prompt_length :])
            self.cache.write_admit(sequence, admit)
            if sequence.unscored < sequence.prompt_length:
                admit.scoring.prefill_from = sequence.unscored
            else:
                admit.scoring.ClearField("prefill_from")
            if sequence.unrouted != NEVER:
                admit.scoring.routes_from = sequence.unrouted
        add_grant = message.grants.add
        for sequence, rows in plan.rows.items():
            grant = add_grant(request_id=sequence.id, max_rows=rows)
            sequence.horizon += rows
            if sequence.has_new_blocks or sequence.horizon >= sequence.next_snapshot:
                self.cache.write_grant(sequence, grant)
        self.cache.offload.write_saves(message)

    @property
    def _next_step(self) -> int:
        return self.confirmed + len(self.in_flight) + 1


def _still_running(sequences: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.id]
