"""Drafts from a smaller model with the target's tokenizer (`--draft-model-id`)."""

from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

from shardline_common.process.errors import LaunchError
from shardline_shard.execution.futures import Futures
from shardline_shard.execution.runner import Runner
from shardline_shard.execution.sequence import Chunk, Sequence
from shardline_shard.models.registry import load_model
from shardline_shard.parallel import Group
from shardline_shard.speculation.decoding import Wanted, decode_drafts, warm_up_decoding
from shardline_shard.speculation.interface import AcceptanceRate, LoadedSpeculator, Speculator, Target

PRIORS = (0.7,)


def load(target: Target) -> LoadedSpeculator | None:
    path = target.settings.draft_model_path
    if path is None:
        return None
    if target.model.spec.source_length:
        raise LaunchError("A speech model cannot have a draft model. Leave out --draft-model-id.")
    model = load_model(target.settings.unsharded(path), target.ops, Group(), target.loader_type)
    if model.spec.implementation == "stock":
        raise LaunchError("The draft model runs in the stock lane, where its guesses could not be undone.")
    if model.spec.is_encoder_decoder != target.model.spec.is_encoder_decoder:
        raise LaunchError("the model and the draft model must both be encoder-decoder models, or neither")

    def build(runner: Runner) -> Speculator:
        # After a fully accepted run, a sequence has two tokens to catch up on. Graphs are captured for that too.
        capacity = replace(runner.capacity, drafts=1)
        return DraftModelSpeculator(Runner(model, runner.ops, capacity, runner.cache), runner.model.spec.vocab_size)

    return LoadedSpeculator(build, tuple(model.spec.caches))


@dataclass(slots=True)
class DraftState:
    """What the draft model has of one sequence."""

    acceptance: AcceptanceRate
    computed: int = 0
    """Tokens in the draft model's KV cache."""


class DraftModelSpeculator(Speculator):
    """The draft model has its own layers in the KV cache, under the target's block ids.

    It catches up with a sequence only when drafts are wanted, so it costs no time while they are not.
    """

    name = "draft"

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is the target's. The models share a tokenizer, but may pad their vocabularies differently."""
        self.runner = runner
        self._vocab_size = vocab_size
        self._states: WeakKeyDictionary[Sequence, DraftState] = WeakKeyDictionary()

    def backlog(self, sequence: Sequence) -> int:
        state = self._states.get(sequence)
        if state is None or state.computed == 0:
            return len(sequence.tokens) - 1 + len(sequence.source.token_ids)
        return len(sequence.tokens) - 1 - state.computed

    def acceptance_probabilities(self, sequence: Sequence, limit: int) -> list[float]:
        state = self._states.get(sequence)
        if state is None:
            state = self._states[sequence] = DraftState(AcceptanceRate(PRIORS))
        max_positions = self.runner.model.spec.max_positions or sequence.max_length
        return state.acceptance.probabilities(0, min(limit, max_positions - len(sequence.tokens)))

    def draft(self, chunks: list[Chunk], counts: list[int], futures: Futures) -> list[list[int]]:
        targets = {chunk.sequence: (chunk, count) for chunk, count in zip(chunks, counts, strict=True)}
        wanted = [Wanted(*targets[sequence], own) for sequence, own in self._catch_up(list(targets)).items()]
        forward = partial(self.runner.forward, futures=futures)
        drafts = decode_drafts(self.runner, forward, wanted, self._vocab_size, futures)
        return [drafts[chunk.sequence] for chunk in chunks]

    def _catch_up(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        """Return one step's worth of the tokens that the draft model has not seen, and count them as computed.

        The smallest backlogs go first. Blocks from the prefix cache may lack the draft model's keys, so they are
        written again; where they have them, the values are the same. Images are not encoded again: the draft model
        sees the embeddings of their placeholder tokens.
        """

        def unseen(sequence: Sequence) -> int:
            return len(sequence.tokens) - self._states[sequence].computed

        chunks = {}
        rows_left = self.runner.capacity.rows
        for sequence in sorted(sequences, key=unseen):
            state = self._states[sequence]
            start = state.computed
            tokens = sequence.tokens[start : start + rows_left]
            if not tokens:
                continue
            if start == 0:
                self._encode_source(sequence)
            state.computed += len(tokens)
            caught_up = state.computed == len(sequence.tokens)
            chunks[sequence] = Chunk(sequence, start, tokens, samples=1 if caught_up else 0)
            rows_left -= len(tokens)
        return chunks

    def _encode_source(self, sequence: Sequence) -> None:
        """Run the encoder without pauses. A source counts as backlog, so only a short one gets here."""
        if sequence.source.token_ids:
            for _ in self.runner.encode(sequence.source):
                pass

    def observe(self, sequence: Sequence, drafts: list[int], tokens: list[int]) -> None:
        if not drafts:
            return
        state = self._states[sequence]
        correct = state.acceptance.record(0, drafts, tokens)
        # The last draft was never fed back, and the last token must be run again to draft from it.
        state.computed += min(correct, len(drafts) - 1, len(tokens) - 1)

    def drop_captures(self) -> None:
        self.runner.drop_captures()

    def warm_up(self, dummy: Chunk, batch_size: int) -> None:
        runner, capacity = self.runner, self.runner.capacity
        runner.capture_graphs(adapters=False)
        self._encode_source(dummy.sequence)
        # A catch-up prefill uses other attention kernels than decoding does.
        length = min(capacity.rows, capacity.length, runner.model.spec.max_positions or capacity.length)
        blocks = -(-length // runner.ops.block_size)
        prompt = Sequence(dummy.sequence.admit)
        prompt.tables = [table * blocks for table in dummy.sequence.tables]
        runner.forward([Chunk(prompt, 0, dummy.token_ids * length, samples=1)])
        warm_up_decoding(runner, dummy, capacity.rows, batch_size)
