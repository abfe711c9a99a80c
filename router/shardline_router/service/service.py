"""What the HTTP layer sees of the router: hand in requests, read their streams."""

import asyncio
import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from shardline_common.identity import combined_digest
from shardline_common.modalities import AUDIO, IMAGE
from shardline_common.settings import RouterSettings
from shardline_common.tenants import Tenant
from shardline_proto.v1 import generate_pb2 as pb
from shardline_router.admission.products import check_lists, fit_reply
from shardline_router.admission.validation import Validated, Validator
from shardline_router.backend.adapters import AdapterPool
from shardline_router.backend.answer import AnswerWriter, CallContext
from shardline_router.backend.dispatcher import Dispatcher
from shardline_router.backend.queueing import queue_answers
from shardline_router.backend.shards import Shards
from shardline_router.backend.writer import Writer
from shardline_router.chat.conversation import Conversation
from shardline_router.chat.request import chat_request
from shardline_router.core.caller import Caller
from shardline_router.core.errors import GenerationFailed, InvalidRequest, Phrase, RequestError, Unavailable
from shardline_router.core.limits import check_replacement, derive_capacity, derive_limits
from shardline_router.core.request import PromptToken, Request, Result
from shardline_router.core.turns import TimeSlices
from shardline_router.core.workers import Offload, Workers
from shardline_router.grammar.checker import GrammarChecker
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.service.adapter_use import AdapterUse
from shardline_router.service.chat_models import ChatModels
from shardline_router.service.control import Control
from shardline_router.service.embedder import Embedder
from shardline_router.service.fingerprint import router_fingerprint
from shardline_router.service.pacer import Pacer
from shardline_router.service.permits import Permits
from shardline_router.service.record import CallRecord
from shardline_router.service.stream import Stream
from shardline_router.service.weight_updates import WeightUpdates
from shardline_router.telemetry.load import Load
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.tracing import Tracer
from shardline_router.text.tokenizer import Tokenizer

POOLED_PER_PERMIT = 256
"""This many embedding or reranking inputs count as one request against `--max-concurrent-requests`."""
SCORED_PER_PERMIT = 16
"""So do this many answers of at most one new token."""


class Service:
    """An asynchronous context manager; the step loop runs while it is entered."""

    def __init__(self, settings: RouterSettings, tokenizer: Tokenizer, shards: Shards) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.shards = shards
        self.info = info = shards.info
        self.is_encoder_decoder = info.HasField("decoder_start_token_id")
        self.limits = derive_limits(settings, info)
        self.adapters = AdapterPool(settings, info.adapter_slots, self._load_adapter)
        self.draining = False
        self._router_fingerprint = router_fingerprint(settings)

        self._workers = Workers(settings.validation_workers)
        self.offload = self._workers.run
        """Run a blocking function, such as a template or the tokenizer, off the event loop."""
        self.offload_for = self._workers.for_size
        self.time_slices = TimeSlices()
        self.accepts_images = IMAGE in info.modalities
        self.media = None
        if self.accepts_images:
            from shardline_router.service.media import media_loader  # A text model need not import Pillow.

            self.media = media_loader(settings, tokenizer, info, self._expand, self.offload)
        self.embedder = Embedder(settings, info, self.limits, tokenizer, self._workers)
        self.transcriber = None
        if AUDIO in info.modalities:
            from shardline_router.service.transcriber import Transcriber  # Other models need not load FFmpeg.

            self.transcriber = Transcriber(settings, info, self.limits, tokenizer, self._workers)
        self._chat_models = ChatModels(settings, tokenizer, self.accepts_images)
        self.grammars = GrammarChecker(settings, info.vocab_size)
        self._validator = Validator(settings, info, self.limits, tokenizer, self._workers, self.grammars, self.media)

        scheduler = Scheduler(derive_capacity(settings, info))
        self.load = Load(scheduler, self.adapters, settings.model_names[0])
        self.metrics = Metrics(self.limits, self.load)
        self._tracer = None
        if settings.otlp_endpoint:
            self._tracer = Tracer(settings.otlp_endpoint, settings.otlp_service_name)
        self.dispatcher = Dispatcher(shards, scheduler, self.metrics, self._tracer, settings.step_timeout)
        self.control = Control(self)
        self.weights = WeightUpdates(self)
        self._pacer = Pacer()
        self._permits = Permits(settings.max_concurrent_requests)
        self.metrics.requests.permits.set_function(lambda: self._permits.taken)
        self._streams: set[Stream] = set()

    async def __aenter__(self) -> Self:
        await self.adapters.preload()
        self._steps = asyncio.create_task(self.dispatcher.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._steps.cancel()
        await asyncio.wait([self._steps])
        await self.grammars.close()
        self._workers.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    async def chat_request(
        self, conversation: Conversation, base: Request, offload: Offload, tenant: Tenant
    ) -> Request:
        """Give `base` the conversation's prompt. Its grammar applies to an answer that is not a tool call."""
        self._validator.check_generates()
        adapter = await self.adapters.find(base.adapter_id, tenant) if base.adapter_id else None
        model = await offload(self._chat_models.get, adapter)
        return await chat_request(model, conversation, base, self.grammars, offload, self.settings)

    @property
    def fingerprint(self) -> str:
        """Servers with equal fingerprints give equal answers. It follows `info.fingerprint`, which weights change."""
        return combined_digest([self.info.fingerprint, self._router_fingerprint])

    @property
    def failure(self) -> str | None:
        """Why nothing can be generated any more."""
        return self.dispatcher.failure

    @property
    def healthy(self) -> bool:
        """Whether new requests are taken. Overload is not ill health."""
        return not self.draining and self.failure is None

    def check_healthy(self) -> None:
        if not self.healthy:
            raise Unavailable(f"Model is unavailable: {self.failure or 'the server is shutting down'}")

    def take_permits(self, tenant: Tenant, count: int = 1) -> ExitStack:
        """Raise Overloaded or Unavailable, or return what gives the permits back when it is closed."""
        self.check_healthy()
        return self._permits.take(tenant.name, count)

    async def submit(
        self, requests: Sequence[Request], caller: Caller | None = None, *, has_permit: bool = False
    ) -> Stream:
        """Queue all the requests of one call, or raise a RequestError and queue none.

        A caller that `has_permit` holds one from `take_permits` until the stream is closed, and no more are taken.
        """
        caller = caller or Caller()
        record = CallRecord(caller, self.metrics.requests, self._tracer)
        try:
            # `permits` is closed when the call ends. `held` has its adapter and media, and is closed only once the
            # shards have released its sequences too.
            permits = ExitStack() if has_permit else self.take_permits(caller.tenant, self._permits_for(requests))
            with permits, ExitStack() as held:
                check_lists(requests, self.settings.most_answers())
                in_slices = self.time_slices.each(requests)
                validated = [await self._validate(request, caller.tenant, held) async for request in in_slices]
                validated = fit_reply(validated, self.settings.max_reply_tokens)
                record.grammar_time = sum(each.grammar_time for each in validated)
                adapter = await self._lease_adapter(validated, caller.tenant, held, record)
                await self.control.queue_is_open.wait()
                return await self._enqueue(validated, caller, record, adapter, permits, held)
        except RequestError as error:
            record.refused(error)
            raise
        except BaseException as error:
            record.abandoned("dropped" if isinstance(error, asyncio.CancelledError) else "incomplete")
            raise

    async def generate(self, requests: Sequence[Request], caller: Caller | None = None) -> list[Result]:
        with await self.submit(requests, caller) as stream:
            return await stream.results()

    def refuse(self, error: RequestError, caller: Caller) -> None:
        """Count and log a call that was refused before it came to `submit`."""
        CallRecord(caller, self.metrics.requests, self._tracer).refused(error)

    async def use_shards(self, shards: Shards) -> None:
        """Move to new shards, while the dispatcher is paused or recovering. The caller closes the old ones."""
        await self.weights.restore(shards)
        check_replacement(self.settings, self.info, shards.info)
        await self.adapters.reload(shards.load_adapter)
        self.dispatcher.use_shards(shards, derive_capacity(self.settings, shards.info))
        self.shards = shards

    def note_new_weights(self, shards_fingerprint: str) -> None:
        self.info.fingerprint = self.shards.info.fingerprint = shards_fingerprint
        for stream in self._streams:
            if not stream.complete:
                stream.use_fingerprint(self.fingerprint)

    async def drain(self) -> None:
        """Refuse new calls, and return when those that were accepted have ended and the shards are idle."""
        self.draining = True
        ending = asyncio.create_task(self.control.end_stranded_requests())
        try:
            await self.wait_for_calls()
        finally:
            ending.cancel()
        await self.dispatcher.save_prefixes()
        self.dispatcher.stop()
        await self.stopped()

    async def wait_for_calls(self) -> None:
        """Return when no call has a permit."""
        await self._permits.all_free()

    def cut_off(self) -> None:
        """End the answers that a drain has no more time for."""
        cause = "the server shut down before the answer was complete (--graceful-termination-timeout); try again"
        for stream in self._streams:
            stream.fail(GenerationFailed(cause))

    async def stopped(self) -> None:
        """Wait for the step loop to end, by a drain or a failure."""
        await asyncio.wait([self._steps])

    async def _load_adapter(self, slot: int, name: str, parts: Sequence[tuple[Path, float]]) -> None:
        await self.dispatcher.call(lambda shards: shards.load_adapter(slot, name, parts))

    async def _expand(self, media: list[pb.Media]) -> pb.ExpandResponse:
        return await self.dispatcher.call(lambda shards: shards.expand(media))

    def _permits_for(self, requests: Sequence[Request]) -> int:
        """One for each answer, but a call with more answers than there are permits can still have the server alone."""
        if not requests:
            raise InvalidRequest(Phrase("{prompt} cannot be empty"), "prompt")
        if requests[0].pooled:
            # Such inputs are done in one pass each, and clients send them by the thousand.
            needed = math.ceil(len(requests) / POOLED_PER_PERMIT)
        else:
            needed = 0
            for request in requests:
                # An invalid count takes one permit, so that the client gets validation's error and not a 429.
                is_valid = 0 < request.sequences <= self.settings.most_answers()
                needed += request.sequences if is_valid else 1
            if all(each.max_new_tokens in (0, 1) for each in requests):
                # These also end after one pass, and lm-eval sends several batches of them at once.
                needed = math.ceil(needed / SCORED_PER_PERMIT)
        return min(needed, self._permits.limit)

    async def _validate(self, request: Request, tenant: Tenant, held: ExitStack) -> Validated:
        priority = tenant.bound_priority(request.priority)
        if priority != request.priority:
            request = replace(request, priority=priority)
        validated = await self._validator.validate(request, held)
        if tenant.name:
            # Each tenant has a private prefix cache. BLAKE2's `person` keeps any `cache_salt` from giving this digest.
            validated.salt(hashlib.blake2s(tenant.name.encode(), person=b"key").digest())
        return validated

    async def _lease_adapter(
        self, validated: Sequence[Validated], tenant: Tenant, held: ExitStack, record: CallRecord
    ) -> AdapterUse | None:
        names = {name for each in validated if (name := each.request.merge or each.request.adapter_id)}
        if not names:
            return None
        if len(names) > 1:
            # Calls that each held one adapter while waiting for a slot for the next could wait for ever.
            raise InvalidRequest(f"one call can use only one adapter. Given: {sorted(map(str, names))}", "adapter_id")
        priority = min(each.request.priority for each in validated)
        with record.waiting_for_adapter():
            lease = await self.adapters.acquire(names.pop(), tenant, priority)
        use = AdapterUse(self.adapters, self.dispatcher, lease)
        held.callback(use.release)
        for each in validated:
            if each.request.merge or each.request.adapter_id:
                each.use_adapter(lease.slot, lease.found.contents.encode())
        return use

    async def _enqueue(
        self,
        validated: Sequence[Validated],
        caller: Caller,
        record: CallRecord,
        adapter: AdapterUse | None,
        permits: ExitStack,
        held: ExitStack,
    ) -> Stream:
        """Queue a sequence for each answer, and return the stream of their updates.

        From then on, closing the stream is what closes `permits` and `held`.
        """
        writers: list[AnswerWriter] = []
        queued: list[Writer] = []

        def on_close(stream: Stream) -> None:
            self._streams.remove(stream)
            if adapter:
                adapter.stop()
            self.dispatcher.remove(queued)
            record.closed(stream, writers)
            writers.clear()  # They refer to the stream, and should not have to wait for the cycle collector.
            queued.clear()
            self.dispatcher.after_releases(held.close)
            permits.close()

        requests, prompts = [each.request for each in validated], [each.prompt for each in validated]
        stream = Stream(requests, prompts, self._pacer, on_close)
        stream.adapter_contents = adapter.contents if adapter else ""
        stream.use_fingerprint(self.fingerprint)
        metrics = self.metrics.requests
        context = CallContext(
            tenant=caller.tenant.name,
            request_id=caller.request_id,
            weight_version=lambda: adapter.version if adapter else self.weights.version,
            tokenizer=self.tokenizer,
            metrics=metrics,
            deliver=stream.deliver,
            fail=stream.fail,
            arrived=caller.arrived,
            queued=time.monotonic(),
            span=record.span,
        )
        async for position, each in self.time_slices.each(list(enumerate(validated))):
            metrics.input_length.observe(len(each.prompt.token_ids))
            metrics.max_new_tokens.observe(each.prompt.max_new_tokens)
            prefill: list[PromptToken] = []
            writers += [
                AnswerWriter(each, position, index, context, prefill) for index in range(each.request.candidates)
            ]
        if self.failure:
            raise Unavailable(f"Model is unavailable: {self.failure}")
        permits, held = permits.pop_all(), held.pop_all()
        self._streams.add(stream)
        queued += queue_answers(validated, writers, self.dispatcher)
        if adapter:
            adapter.start(queued)
        return stream
