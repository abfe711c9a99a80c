"""The real engine in this process, with its ranks as threads, driven by a plain stand-in for the router.

with Shards(checkpoint, ranks=2) as shards:
    (answer,) = shards.generate([request([1, 2, 3], max_new_tokens=8)])
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import torch
from torch import distributed

from shardline_common.settings import ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_proto.v1.generate_pb2_grpc import GenerateStub
from shardline_shard.ops.reference import ReferenceOps
from shardline_shard.parallel import Group
from shardline_shard.sampling.messages import GrammarBudget
from shardline_shard.server.assembly import Assembly
from shardline_shard.server.fingerprint import rank_fingerprint
from shardline_shard.server.service import SECRET_METADATA, GenerateService, describe, make_server
from shardline_shard.server.warmup import ALL_ENCODER_ROWS
from shardline_shard.speculation.costs import Costs

PATIENT = GrammarBudget(quick_seconds=30, longest_wait=30)
"""No mask is late, so what is drafted does not depend on the clock."""


class FreeRows(Costs):
    """Drafts cost nothing, so what is drafted does not depend on the clock."""

    def __init__(self):
        super().__init__(free_rows=96)

    def seconds(self, rows):
        return np.ones(len(rows))

    def record_drafting(self, depth, rows, seconds):
        pass


def cpu_ops(dtype=torch.float32):
    from shardline_shard.ops.cpu import CpuOps

    return CpuOps(dtype, threads=1)


def reference_ops(dtype=torch.float32):
    return ReferenceOps(torch.device("cpu"), dtype)


def join_threads(store, rank, ranks, timeout=timedelta(seconds=60), stages=1):
    """Each rank's thread calls this, with one `distributed.HashStore`."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def new_group(members):
        if rank not in members:
            return None
        own_store = distributed.PrefixStore(str(members), store)
        return distributed.ProcessGroupGloo(own_store, members.index(rank), len(members), timeout)

    return Group(distributed.ProcessGroupGloo(store, rank, ranks, timeout), timeout=timeout).split(stages, new_group)


def request(token_ids, max_new_tokens=8, *, eos=(), top_n=0, prefill=False, grammar="", **fields):
    """An Admit without its id. Keywords go to whichever of Admit, Sampling, Limits, Scoring and Constraint has them."""
    parts = {
        "sampling": {},
        "limits": {"max_new_tokens": max_new_tokens, "eos_token_ids": eos},
        "scoring": {"top_n_tokens": top_n} | ({"prefill_from": 1} if prefill else {}),
        "constraint": {"grammar": grammar},
    }
    if bias := fields.pop("logit_bias", None):
        parts["sampling"]["logit_bias"] = pb.LogitBias(token_ids=list(bias), values=list(bias.values()))
    for name in list(fields):
        for part, values in parts.items():
            if name in pb.Admit.DESCRIPTOR.fields_by_name[part].message_type.fields_by_name:
                values[name] = fields.pop(name)
    return pb.Admit(token_ids=token_ids, prompt_length=len(token_ids), **parts, **fields)


def source_length(admit):
    return len(admit.source_ids) + sum(media.source_length for media in admit.media)


def block_lists(*ids):
    """A `new_blocks` with these ids in group 0, group 1 and so on."""
    return [pb.Blocks(group=group, ids=each) for group, each in enumerate(ids)]


@dataclass
class Answer:
    generations: list = field(default_factory=list)

    def _joined(self, pick):
        return [item for generation in self.generations for item in pick(generation)]

    @property
    def ids(self):
        return self._joined(lambda g: g.tokens.ids)

    @property
    def logprobs(self):
        return self._joined(lambda g: g.tokens.logprobs)

    @property
    def top(self):
        """For each token, its alternatives as (id, logprob)."""
        return self._joined(lambda g: [list(zip(t.ids, t.logprobs, strict=True)) for t in g.top_tokens])

    @property
    def prefill_logprobs(self):
        return self._joined(lambda g: g.prefill_tokens.logprobs)

    @property
    def drafts_accepted(self):
        return sum(generation.drafts_accepted for generation in self.generations)

    @property
    def finish(self):
        return self.generations[-1].finish if self.generations else pb.FINISH_REASON_UNFINISHED

    @property
    def error(self):
        return self.generations[-1].error

    @property
    def content(self):
        """All that a client could see, for comparing bit for bit."""
        return self.ids, self.logprobs, self.top, self.prefill_logprobs, self.finish


class Shards:
    """`make_ops` is called for each rank. Other keywords are `ShardSettings`; speculation is off unless asked for."""

    def __init__(self, model_path, ranks=1, make_ops=cpu_ops, blocks=256, states=32, budget=PATIENT, **settings):
        defaults = {"tokenizer_path": str(Path(model_path) / "tokenizer.json"), "speculate": 0, "dtype": "float32"}
        store = distributed.HashStore()
        self._threads = ThreadPoolExecutor(ranks)
        self.adapters = [None] * ranks

        def join(rank):
            return join_threads(store, rank, ranks, stages=settings.get("pipeline_parallel_size", 1))

        def start(rank):
            own = ShardSettings(model_path=str(model_path), rank=rank, world_size=ranks, **(defaults | settings))
            ops = make_ops()
            assembly = Assembly.load(own, ops, groups[rank])
            if own.max_loaded_adapters:
                from shardline_shard.execution.lora import Adapters

                self.adapters[rank] = Adapters(assembly.model, ops, own)
            if rank == 0:
                self.settings = own
            return assembly.engine(blocks, FreeRows(), states)

        groups = [Group()] if ranks == 1 else list(self._threads.map(join, range(ranks)))
        self.engines = self.on_every_rank(start, range(ranks))
        self.workers = self.engines[0].sampler.workers
        self.workers.budget = budget
        self.info = describe(self.engines[0], settings.get("max_loaded_adapters", 0))
        runner = self.engines[0].runner
        self.info.fingerprint = rank_fingerprint(runner.model, runner.ops, self.settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._threads.shutdown(wait=False)

    def on_every_rank(self, function, items):
        return list((map if len(items) == 1 else self._threads.map)(function, items))

    def load_adapter(self, slot, path):
        self.on_every_rank(lambda adapters: adapters.load(slot, Path(path).name, [(path, 1)]), self.adapters)

    def step(self, message):
        return self.on_every_rank(lambda engine: engine.step(message), self.engines)[0]

    def generate(self, requests, chunk=None):
        """Run the requests together to their ends, with at most `chunk` rows for each in a step."""
        info = self.info
        pools = [iter(reversed(range(size))) for size in info.pool_blocks]
        rows = min(chunk or info.max_step_rows, info.max_step_rows // len(requests))
        admits, answers = [pb.Admit() for _ in requests], [Answer() for _ in requests]
        for index, (admit, given) in enumerate(zip(admits, requests, strict=True)):
            admit.CopyFrom(given)
            admit.request_id = index
        computed, capacity = [0] * len(admits), [0] * len(admits)
        message = pb.StepRequest(admit=admits)
        while running := [index for index, answer in enumerate(answers) if not answer.finish]:
            for index in running:
                drafts = info.max_predicted_drafts if admits[index].prediction else info.max_drafts
                count = min(rows, max(len(admits[index].token_ids) - computed[index], 1) + drafts)
                new = range(capacity[index], computed[index] + count, info.block_size)
                grant = message.grants.add(request_id=index, max_rows=count)
                for number, group in enumerate(info.cache_groups):
                    needed = len(new)
                    if group.kind in (pb.CACHE_KIND_SOURCE, pb.CACHE_KIND_STATE) and capacity[index]:
                        needed = 0
                    elif group.kind == pb.CACHE_KIND_SOURCE:
                        needed = math.ceil(source_length(admits[index]) / info.block_size)
                    elif group.kind == pb.CACHE_KIND_STATE:
                        needed = 1
                    if needed:
                        grant.new_blocks.add(group=number, ids=[next(pools[group.pool]) for _ in range(needed)])
                capacity[index] += len(new) * info.block_size
            message.encoder_rows = ALL_ENCODER_ROWS
            for generation in self.step(message).generations:
                answers[generation.request_id].generations.append(generation)
                computed[generation.request_id] = generation.computed
            message = pb.StepRequest()
        self.step(pb.StepRequest(release=range(len(admits))))
        return answers


class ServedShards(Shards):
    """The same, with each rank behind the real gRPC service."""

    def __init__(self, model_path, secret=None, **arguments):
        super().__init__(model_path, **arguments)
        self._exits = ExitStack()
        self._outboxes = [SimpleQueue() for _ in self.engines]
        self.services = [GenerateService(engine, self.info, secret=secret) for engine in self.engines]
        self.stubs, self.streams = [], []
        for service, outbox in zip(self.services, self._outboxes, strict=True):
            server, port = make_server(service, "127.0.0.1:0")
            server.start()
            channel = self._exits.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}"))
            self._exits.callback(lambda server=server: server.stop(grace=10).wait())
            self.stubs.append(GenerateStub(channel))
            metadata = [] if secret is None else [(SECRET_METADATA, secret)]
            self.streams.append(self.stubs[-1].Step(iter(outbox.get, None), metadata=metadata))

    def __exit__(self, *details):
        for outbox in self._outboxes:
            outbox.put(pb.StepRequest(end=pb.STREAM_END_EXIT))
            outbox.put(None)
        self._exits.close()
        super().__exit__(*details)

    def step(self, message):
        for outbox in self._outboxes:
            outbox.put(message)
        return next(self.streams[0])
