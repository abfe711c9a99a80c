"""Whole steps, timed at the engine: with staging, sampling and the reply, and without the router."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_check.forms import AWQ, MXFP4, PLAIN, WITH_HEAD, Form
from benchmarks.gpu_check.timing import Run
from benchmarks.gpu_check.weights import build, configure, count_layers, random_assembly
from shardline_common.settings import ShardSettings
from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.engine.overlap import run_overlapped
from shardline_shard.server.assembly import Assembly
from tests.harness import FreeRows

HEAD_DRAFTS = 3


class Bench:
    def __init__(self, run: Run, family: str, form: Form = PLAIN, drafts: int = 0, **flags: Any) -> None:
        self.run, self.drafts, sizes = run, drafts, run.sizes
        self.batches = (1, sizes.batch, 4 * sizes.batch)
        self.most_new_tokens = 1 + sizes.tokens * (1 + drafts)
        settings = ShardSettings(
            model_path="",
            tokenizer_path="",
            speculate=drafts,
            max_total_tokens=max(sizes.long_prompt, sizes.prompt) + self.most_new_tokens,
            max_batch_prefill_tokens=max(sizes.long_prompt, sizes.prompt + 4 * sizes.batch),
            max_batch_size=4 * sizes.batch,
            **flags,
        )
        self.assembly = random_assembly(family, run, settings, form)
        self._start()

    def restart(self, **flags: Any) -> None:
        del self.engine  # two caches may not fit
        old = self.assembly
        self.assembly = Assembly(replace(old.settings, **flags), old.model, old.ops, old.group)
        self._start()

    def _start(self) -> None:
        """Each cache group gets a stretch of its pool, with the same room whatever its window."""
        sizes, most = self.run.sizes, self.batches[-1]
        blocks = most * self._blocks(sizes.prompt) + self._blocks(sizes.long_prompt)
        self._first_blocks: list[int] = []
        pool_sizes = []
        for pool in self.assembly.plan.pools:
            each = most if pool.holds_states else blocks
            pool_sizes.append(each * len(pool.groups))
            self._first_blocks += range(0, pool_sizes[-1], each)
        self.engine = self.assembly.engine_with_pools(pool_sizes, FreeRows())

    def _blocks(self, prompt: int) -> int:
        return -(-(prompt + self.most_new_tokens) // self.assembly.ops.block_size)

    def _admit(self, index: int, length: int) -> pb.StepRequest:
        """A step that reads a random prompt whole."""
        generator = torch.Generator().manual_seed(index)
        prompt = torch.randint(self.run.sizes.vocabulary, (length,), generator=generator).tolist()
        grant = pb.Grant(request_id=index, max_rows=length)
        for number, group in enumerate(self.engine.runner.cache.groups):
            blocks = 1 if group.kind == pb.CACHE_KIND_STATE else self._blocks(length)
            first = self._first_blocks[number] + index * blocks
            grant.new_blocks.add(group=number, ids=range(first, first + blocks))
        limits = pb.Limits(max_new_tokens=self.most_new_tokens)
        admit = pb.Admit(request_id=index, token_ids=prompt, prompt_length=length, limits=limits)
        return pb.StepRequest(admit=[admit], grants=[grant])

    def _begin(self, batch: int) -> pb.StepRequest:
        """Read the prompts of a batch, and return the step that decodes it."""
        each = self.engine.runner.capacity.rows // self.run.sizes.prompt
        for first in range(0, batch, each):
            prompts = pb.StepRequest()
            for index in range(first, min(first + each, batch)):
                prompts.MergeFrom(self._admit(index, self.run.sizes.prompt))
            self.engine.step(prompts)
        return pb.StepRequest(grants=[pb.Grant(request_id=index, max_rows=1 + self.drafts) for index in range(batch)])

    def _time(self, step: pb.StepRequest, times: int) -> float:
        """Run a step `times` over, and release its sequences."""
        replies: list[pb.StepResponse] = []
        seconds = self.run.seconds(lambda: replies.extend(run_overlapped(self.engine, repeat(step, times))))
        self.engine.step(pb.StepRequest(release=[grant.request_id for grant in step.grants]))
        generations = [generation for reply in replies for generation in reply.generations]
        if sum(len(generation.tokens.ids) for generation in generations) < times * len(step.grants):
            raise RuntimeError(f"some sequences ended early: {[each.error for each in generations if each.error]}")
        if self.drafts and not all(generation.drafts_proposed for generation in generations):
            raise RuntimeError("some sequences had no drafts")
        return seconds / times

    def decode_speed(self, batch: int) -> float:
        """Sequences times steps per second, which without drafts are tokens."""
        return batch / self.run.best(lambda: self._time(self._begin(batch), self.run.sizes.tokens))

    def prefill_speed(self) -> float:
        length = self.run.sizes.long_prompt
        return length / self.run.best(lambda: self._time(self._admit(0, length), 1))

    def mixed_seconds(self) -> float:
        """Of a step that reads one prompt beside a batch of decodes."""

        def trial() -> float:
            step = self._begin(self.run.sizes.batch)
            step.MergeFrom(self._admit(self.run.sizes.batch, self.run.sizes.prompt))
            return self._time(step, 1)

        return self.run.best(trial)

    def speeds(self) -> Iterator[tuple[str, float]]:
        for batch in self.batches:
            yield f"batch {batch}", self.decode_speed(batch)
        yield f"prefill of {self.run.sizes.long_prompt}", self.prefill_speed()


def bandwidth(run: Run) -> float:
    """Bytes a second: the better of reading and of copying a buffer far larger than any cache."""
    source = torch.ones(2**20 if run.rehearsal or run.device_type == "cpu" else 2**29, device=run.device)
    target = torch.empty_like(source)
    read = run.best(partial(run.seconds, lambda: [source.sum() for _ in range(10)]))
    copy = run.best(partial(run.seconds, lambda: [target.copy_(source) for _ in range(10)]))
    return 10 * source.nbytes * max(1 / read, 2 / copy)


def bytes_per_token(run: Run) -> float:
    """What a decode step of one sequence has to read: every weight but the embeddings, and its keys and values."""
    sizes, layers = run.sizes, count_layers("llama", run)
    model = build(configure("llama", sizes, layers), torch.device("meta"), run.dtype)
    weights = model.num_parameters(exclude_embeddings=True)
    keys = 2 * layers * sizes.heads.kv * sizes.heads.width * (sizes.prompt + sizes.tokens / 2)
    return float((weights + keys) * run.dtype.itemsize)


def dense(run: Run) -> Iterator[str]:
    rate, bench = bandwidth(run), Bench(run, "llama")
    for name, speed in bench.speeds():
        run.figures[name] = speed
        yield f"{name}: {speed:.1f} tokens/s"
    share = run.figures["batch 1"] * bytes_per_token(run) / rate
    yield f"batch 1 reads {share:.0%} of the measured {rate / 1e9:.0f} GB/s (target 80%)"
    yield f"a step of {run.sizes.batch} decodes and a prompt: {bench.mixed_seconds() * 1e3:.1f} ms"
    bench.restart(cuda_graphs=[1])
    yield f"the same without a graph: {bench.mixed_seconds() * 1e3:.1f} ms"


def beside_dense(run: Run, target: str = "", **flags: Any) -> Iterator[str]:
    for name, speed in Bench(run, "llama", **flags).speeds():
        ratio = f", {speed / run.figures[name]:.2f}x dense{target}" if name in run.figures else ""
        yield f"{name}: {speed:.1f} tokens/s{ratio}"


def alone(run: Run, family: str, form: Form = PLAIN) -> Iterator[str]:
    for name, speed in Bench(run, family, form).speeds():
        run.figures[f"{family}, {name}"] = speed
        yield f"{count_layers(family, run)} layers, {name}: {speed:.1f} tokens/s"


def head(run: Run) -> Iterator[str]:
    """Random weights accept no drafts, so this gives what drafts cost. They pay if a step yields more tokens."""
    bench = Bench(run, "qwen3_5_text", WITH_HEAD, HEAD_DRAFTS)
    assert bench.engine.drafter is not None
    with patch.object(bench.engine.drafter.speculator, "acceptance_probabilities", lambda _, limit: [1.0] * limit):
        for batch in bench.batches[:2]:
            speed, plain = bench.decode_speed(batch), run.figures.get(f"qwen3_5_text, batch {batch}")
            ratio = f", {plain / speed:.2f}x a step of hybrid" if plain else ""
            yield f"batch {batch}, with {HEAD_DRAFTS} drafts each: {batch / speed * 1e3:.2f} ms{ratio}"


reproducible = partial(beside_dense, target=" (target 0.95x)", reproducible=True)
int4 = partial(beside_dense, quantize="int4")
fp8 = partial(beside_dense, quantize="fp8")
awq = partial(beside_dense, form=AWQ, dtype="float16")
gpt_oss = partial(alone, family="gpt_oss", form=MXFP4)
experts = partial(alone, family="qwen3_moe")
hybrid = partial(alone, family="qwen3_5_text")


def baseline(run: Run) -> Iterator[str]:
    """Decoding by transformers' `generate`, without the time of the prompts."""
    sizes = run.sizes
    model = build(configure("llama", sizes, count_layers("llama", run)), run.device, run.dtype)
    prompts = torch.randint(1, sizes.vocabulary, (sizes.batch, sizes.prompt), device=run.device)
    generate = partial(model.generate, prompts, attention_mask=torch.ones_like(prompts), do_sample=False)

    def seconds(tokens: int) -> float:
        return run.best(partial(run.seconds, partial(generate, max_new_tokens=tokens)))

    # Not cuDNN's attention, which makes a new plan for each length of the keys, and so in each step.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        first, whole = seconds(1), seconds(1 + sizes.tokens)
    name, speed = f"batch {sizes.batch}", sizes.batch * sizes.tokens / (whole - first)
    ratio = f", and dense has {run.figures[name] / speed:.2f}x that (target 3x)" if name in run.figures else ""
    yield f"{name} in transformers: {speed:.1f} tokens/s{ratio}"
