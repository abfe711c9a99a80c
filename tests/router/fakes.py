"""The real service on a fake shard and a small offline tokenizer, without torch.

    async with fake_service(tmp_path, reply="Hello there") as service:
        (result,) = await service.generate([Request(prompt="Hi")])

The shard says its reply and then EOS, whatever the sampling and the grammar are; `shards_of(service).admits` has what
it was told. It also records what each slot of its cache holds, and fails when a sequence would read anything else.
"""

import asyncio
import json
import math
import random
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from shardline_common.settings import RouterSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.backend.shards import ShardGone
from shardline_router.service.service import Service
from shardline_router.text.tokenizer import Tokenizer
from tests.router.fake_cache import FakeCache, splits_a_span

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BOS, EOS = 1, 2
# Each of these is one token, and so is each of their beginnings. Any other text takes a token for each byte.
WORDS = ["Hello", " there", " world", " the", " light", "house", " keeper", " sleeps", " one", " two", " three", " la"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_tokenizer(directory: Path, *, add_bos: bool = False, added_tokens: Sequence[str] = (), **config) -> None:
    """A byte-level tokenizer in the manner of SmolLM2's. `config` goes into tokenizer_config.json."""
    vocabulary = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = []
    for word in (word.replace(" ", "Ġ") for word in WORDS):
        for length in range(2, len(word) + 1):
            if word[:length] not in vocabulary:
                vocabulary.append(word[:length])
                merges.append((word[: length - 1], word[length - 1]))
    model = models.BPE({token: index for index, token in enumerate(vocabulary)}, merges)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(list(added_tokens))
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", BOS)]
        )
    tokenizer.save(str(directory / "tokenizer.json"))
    defaults = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(defaults | config))


def fake_info(num_blocks: int = 1024, **fields) -> pb.InfoResponse:
    """By default the cache is one pool of `num_blocks`, for tokens and for an encoder's source."""
    defaults = {
        "protocol_version": pb.PROTOCOL_VERSION,
        "addresses": ["fake"],
        "model_type": "fake",
        "implementation": "native",
        "max_positions": 2048,
        "block_size": 16,
        "pool_blocks": [num_blocks],
        "cache_groups": [pb.CacheGroup(kind=pb.CACHE_KIND_FULL), pb.CacheGroup(kind=pb.CACHE_KIND_SOURCE)],
        "max_step_rows": 512,
        "max_step_grants": 128,
        "device": "cpu",
        "device_name": "fake",
        "dtype": "float32",
        "backend": "reference",
    }
    return pb.InfoResponse(**defaults | fields)


def logprob_of(token_id: int, seed: int = 0) -> float:
    """Exact in 32 bits."""
    return -((token_id + seed) % 7 + 1) / 8


@dataclass
class _Admitted:
    admit: pb.Admit
    token_ids: list[int]
    computed: int
    tables: dict[int, list[int | None]] = field(default_factory=dict)
    snapshots: list[pb.Snapshot] = field(default_factory=list)
    encoder_steps: int = 0
    # What a correct cache holds at each position: a digest of all that the keys there depend on.
    states: list[int] = field(default_factory=list)
    has_blocks: bool = False
    encoded: bool = False
    finished: bool = False


class FakeEngine:
    """Follows the protocol to the letter, and raises AssertionError when the router does not.

    `next_token(admit, token_ids)` stands for the model; it may raise ValueError to fail its request.
    """

    def __init__(self, info: pb.InfoResponse, next_token: Callable[[pb.Admit, list[int]], int]) -> None:
        self.info = info
        self.next_token = next_token
        self.sequences: dict[int, _Admitted] = {}
        self.admits: list[pb.Admit] = []
        self.rows_computed = 0
        self.random: random.Random | None = None
        """If set, the engine checks the cache, and its drafts and its pace are erratic."""
        self.cache = FakeCache(info)

    def step(self, request: pb.StepRequest) -> pb.StepResponse:
        for request_id in request.release:
            del self.sequences[request_id]
        for blocks in request.discard:
            self.cache.discard(blocks)
        for admit in request.admit:
            assert admit.request_id not in self.sequences
            assert admit.cached_length < len(admit.token_ids) and not splits_a_span(admit, admit.cached_length)
            assert not admit.scoring.HasField("prefill_from") or admit.scoring.prefill_from > admit.cached_length
            assert not admit.parent_id or self.sequences[admit.parent_id].computed == admit.cached_length
            self.admits.append(admit)
            sequence = self.sequences[admit.request_id] = _Admitted(admit, list(admit.token_ids), admit.cached_length)
            self.cache.open(sequence)
            if self.random and (admit.source_ids or any(i.start + i.length > admit.cached_length for i in admit.media)):
                sequence.encoder_steps = self.random.choice([0, 0, 3])
        assert len({grant.request_id for grant in request.grants}) == len(request.grants) <= self.info.max_step_grants
        assert sum(grant.max_rows for grant in request.grants) <= self.info.max_step_rows

        reply = pb.StepResponse(step=request.step, forward_ns=1000, total_ns=2000)
        for grant in request.grants:
            sequence = self.sequences[grant.request_id]
            if sequence.finished:
                continue
            self.cache.extend(sequence, grant, checking=bool(self.random))
            generation = reply.generations.add(request_id=grant.request_id, computed=sequence.computed)
            if sequence.encoder_steps:
                sequence.encoder_steps -= 1
                generation.encoding = True
                continue
            try:
                self._advance(sequence, grant.max_rows, generation)
            except ValueError as error:
                generation.finish, generation.error = pb.FINISH_REASON_ERROR, str(error)
            generation.computed = sequence.computed
            sequence.finished = bool(generation.finish)
        return reply

    def _advance(self, sequence: _Admitted, rows: int, generation: pb.Generation) -> None:
        if self.random and self.random.random() < 0.05:
            rows = self.random.randrange(rows)
        start, admit = sequence.computed, sequence.admit
        granted = rows
        snapshot = sequence.snapshots[0].length if sequence.snapshots else math.inf
        known = min(rows, len(sequence.token_ids) - start, snapshot - start)
        while splits_a_span(admit, start + known):
            known -= 1
        rows = max(known, min(rows, snapshot - 1 - start))
        sequence.computed += known
        self.rows_computed += known
        if admit.scoring.HasField("prefill_from"):
            first, stop = max(start + 1, admit.scoring.prefill_from), min(start + known + 1, admit.prompt_length)
            for token_id in sequence.token_ids[first:stop]:
                top_n = admit.scoring.prefill_top_n_tokens
                self._report(generation.prefill_tokens, generation.prefill_top_tokens, token_id, 0, top_n)
                if admit.scoring.prefill_ranks:
                    generation.prefill_tokens.ranks.append(1)
        if known and sequence.computed == len(sequence.token_ids):
            self._sample(sequence, min(rows - known, self.info.max_drafts), generation)
        if self.random:
            self.cache.check(sequence, start, start + granted)
        if sequence.computed == snapshot:
            self.cache.take_snapshot(sequence)

    def _sample(self, sequence: _Admitted, drafts: int, generation: pb.Generation) -> None:
        admit, limits = sequence.admit, sequence.admit.limits
        generation.drafts_proposed = drafts
        accepted = self.random.randint(0, drafts) if self.random else drafts
        if not limits.max_new_tokens:
            generation.finish = pb.FINISH_REASON_LENGTH
        while not generation.finish and len(generation.tokens.ids) <= accepted:
            token_id = self.next_token(admit, sequence.token_ids)
            if admit.sampling.log_softmax and admit.constraint.allowed_token_ids:  # A decision needs one of its labels.
                token_id = admit.constraint.allowed_token_ids[0]
            sequence.token_ids.append(token_id)
            sequence.computed = len(sequence.token_ids) - 1
            top_n = admit.scoring.top_n_tokens
            self._report(generation.tokens, generation.top_tokens, token_id, admit.sampling.seed, top_n)
            if len(sequence.token_ids) - admit.prompt_length == limits.max_new_tokens:
                generation.finish = pb.FINISH_REASON_LENGTH
            elif token_id in limits.eos_token_ids and not limits.ignore_eos:
                generation.finish = pb.FINISH_REASON_EOS_TOKEN
        generation.drafts_accepted = min(accepted, len(generation.tokens.ids))

    def _report(self, tokens: pb.Tokens, top_tokens, token_id: int, seed: int, top_n: int) -> None:
        """The token is its own best alternative, and the ids after it are the others."""
        logprob = logprob_of(token_id, seed)
        tokens.ids.append(token_id)
        tokens.logprobs.append(logprob)
        ranks = range(top_n)
        top_tokens.add(
            ids=[(token_id + r) % self.info.vocab_size for r in ranks], logprobs=[logprob - r for r in ranks]
        )


class FakeShards:
    """Stands in for the gRPC connections. Clear `running` to hold the replies back; `kill()` loses a shard."""

    def __init__(self, engine: FakeEngine, step_seconds: float = 0.0) -> None:
        self.engine = engine
        self.info = engine.info
        self.admits = engine.admits
        self.step_seconds = step_seconds
        self.loaded_adapters: dict[int, str] = {}
        self.running = asyncio.Event()
        self.running.set()
        self._requests: asyncio.Queue[pb.StepRequest] = asyncio.Queue()
        self._killed = asyncio.Event()
        self.streaming = False

    def kill(self) -> None:
        self.running.clear()
        self._killed.set()

    def begin_stream(self) -> None:
        assert not self.streaming
        self.streaming = True

    async def end_stream(self) -> None:
        assert self.streaming and self._requests.empty()
        self.streaming = False
        self.engine.sequences.clear()

    async def send(self, request: pb.StepRequest) -> None:
        assert self.streaming
        self._requests.put_nowait(request)

    async def receive(self) -> pb.StepResponse:
        await asyncio.sleep(self.step_seconds)
        await self.running.wait()
        return self.engine.step(await self._requests.get())

    async def watch(self) -> None:
        await self._killed.wait()
        raise ShardGone(0)

    async def load_adapter(self, slot: int, name: str, parts: Sequence[tuple[Path, float]]) -> None:
        assert all(sequence.admit.adapter_slot != slot for sequence in self.engine.sequences.values())
        self.loaded_adapters[slot] = name


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


Reply = str | Sequence[int]
_SHARDS: weakref.WeakKeyDictionary[Service, FakeShards] = weakref.WeakKeyDictionary()


def shards_of(service: Service) -> FakeShards:
    return _SHARDS[service]


def scripted(tokenizer: Tokenizer, reply: Reply | Callable[[str], Reply]) -> Callable[[pb.Admit, list[int]], int]:
    """A model that says `reply` and then EOS, over and over. A callable gets the prompt's text."""
    scripts: dict[int, list[int]] = {}

    def next_token(admit: pb.Admit, token_ids: list[int]) -> int:
        if admit.request_id not in scripts:
            said = reply
            if callable(said):
                said = said(tokenizer.decode(admit.source_ids or token_ids[: admit.prompt_length], False))
            said_ids = tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said
            scripts[admit.request_id] = [*said_ids, admit.limits.eos_token_ids[0]]
        script = scripts[admit.request_id]
        return script[(len(token_ids) - admit.prompt_length) % len(script)]

    return next_token


@asynccontextmanager
async def fake_service(
    directory: Path,
    reply: Reply | Callable[[str], Reply] = "Hello there",
    *,
    info: dict | None = None,
    step_seconds: float = 0.0,
    **settings,
) -> AsyncIterator[Service]:
    """`info` overrides fields of InfoResponse (with `max_drafts`, every draft is right); the rest are settings.

    The default tokenizer is written unless `directory` already has a tokenizer.json.
    """
    if not (directory / "tokenizer.json").exists():
        write_tokenizer(directory)
    paths = {"model_path": str(directory), "tokenizer_path": str(directory / "tokenizer.json")}
    router_settings = RouterSettings(**paths | {"model_id": "fake/model", "hostname": "127.0.0.1"} | settings)
    tokenizer = Tokenizer(router_settings)
    engine = FakeEngine(fake_info(**{"vocab_size": tokenizer.size} | (info or {})), scripted(tokenizer, reply))
    shards = FakeShards(engine, step_seconds)
    async with Service(router_settings, tokenizer, shards) as service:
        _SHARDS[service] = shards
        yield service
