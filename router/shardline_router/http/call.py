"""One HTTP request as a dialect sees it: the way to the service, and the ways to reply."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from typing import TypeVar

from aiohttp import web

from shardline_common.settings import RouterSettings
from shardline_common.tenants import Tenant
from shardline_router.chat.conversation import Conversation
from shardline_router.chat.unreadable import surplus_images
from shardline_router.core.caller import Caller
from shardline_router.core.errors import InvalidRequest, Unavailable
from shardline_router.core.request import Answer, Prompt, Request, Result, Update
from shardline_router.core.workers import Offload
from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.choice import adapter_not_applied, model_for, model_named
from shardline_router.http.errors import ApiError, ErrorFormat
from shardline_router.http.headers import (
    LONGEST_NAME,
    MOST_NAMES_IN_HEADER,
    header_list,
    prompt_headers,
    timing_headers,
)
from shardline_router.http.json_reply import json_reply
from shardline_router.http.moving import CannotResume, MovableStream
from shardline_router.http.origin import Origin
from shardline_router.http.sse import KEEP_ALIVE_SECONDS, SSE, STREAM_HEADERS, Framing
from shardline_router.service.models import Models
from shardline_router.service.record import log_refusal
from shardline_router.service.served import Task, untagged
from shardline_router.service.service import Service
from shardline_router.service.stream import Stream

logger = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[!-~]{1,200}")
RETRY_AFTER_SECONDS = "1"
MOST_NAMES_LOGGED = 1024
PLACEHOLDER_MODELS = ("tgi", "dummy")
"""What TGI's examples and `huggingface_hub` send as `model` to a server that has one."""
LONGEST_LOGGED_PATH = 200
MOST_INLINE_ENTRIES = 4096
"""Tokens and alternatives that take a few milliseconds to write."""

Written = TypeVar("Written")


class Call:
    def __init__(
        self,
        models: Models,
        http: web.Request,
        tenant: Tenant,
        errors: ErrorFormat,
        body_limit: BodyLimit,
        offload: Offload,
        logged_names: set[str],
    ) -> None:
        self.models = models
        self.model = models.first
        """Until `choose_model`, only its flags for the whole server mean anything."""
        self.held = ExitStack()
        """Keeps the model loaded until the handler has returned."""
        self._service = models.only_service
        self.tenant = tenant
        self.permit = ExitStack()
        """The model's permit for the work on the prompt, until `submit` takes a permit for each answer."""
        self.fingerprint = ""
        """Of the stream that `submit` last returned."""
        self.keeps_permit = False
        """Set by a handler that submits many times, so that neither load nor a drain can refuse it halfway."""
        self.http = http
        self.body_limit = body_limit
        offered = http.headers.get("x-request-id", "")
        request_id = offered if REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
        self.caller = Caller(
            tenant=tenant,
            route=_route_of(http),
            request_id=request_id,
            traceparent=http.headers.get("traceparent"),
            status_of=lambda error: errors.spell(error).status,
        )
        self.headers = {"x-request-id": request_id}
        """Sent with the reply, also if that is an error."""
        self.errors = errors
        self.offload = offload
        """Runs work that grows with the body on a thread, in the lane for this body's size."""
        self.origin = Origin.new()
        """A reply takes its ids and times from here, so that it is the same if its stream moves."""
        self._movable: MovableStream | None = None
        self._logged_names = logged_names
        self._ignored: dict[str, None] = {}
        # A call may submit several times, and its headers describe all its requests.
        self._requests: list[Request] = []
        self._prompts: list[Prompt] = []
        self._results: list[Result] = []

    @property
    def settings(self) -> RouterSettings:
        return self.model.settings

    @property
    def service(self) -> Service:
        if self._service is None:
            raise Unavailable(f"Model is unavailable: {self.model.failure or 'its first request will load it'}")
        return self._service

    async def choose_model(self, name: str | None, task: Task, *, may_be_adapter: bool) -> None:
        """With `--models`, choose by the name or else by the task. With one model, `adapter_of` checks the name."""
        if not self.settings.models:
            return
        if name:
            self.model = await model_named(self.models, name, self.tenant)
            if not (may_be_adapter or self.model.is_named(name)):
                raise adapter_not_applied(name, self.model)
        else:
            self.model = model_for(self.models, task)
        self._service = self.model.service
        self.caller = replace(self.caller, model=self.model.name)

    async def load(self) -> None:
        """Return once the call's model is loaded."""
        self.held.enter_context(await self.models.hold(self.model))
        self._service = self.model.service
        self.offload = self.service.offload_for(self.body_limit.size)

    def ignore(self, names: Iterable[str]) -> None:
        """Report parameters that have no effect: in a header every time, and in the log the first time."""
        for name in names:
            if len(self._ignored) == MOST_NAMES_IN_HEADER:
                break
            name = name[:LONGEST_NAME]
            self._ignored[name] = None
            if name not in self._logged_names and len(self._logged_names) < MOST_NAMES_LOGGED:
                self._logged_names.add(name)
                logger.warning("Ignoring an unknown parameter", extra={"parameter": name, "route": self.http.path})
        if self._ignored:
            self.headers["x-ignored-parameters"] = header_list(self._ignored)

    def make_movable(self, last_event_id: str, request_digest: bytes) -> None:
        """Give the stream's events ids, and begin after the one that is named. Call it before the handler."""
        self._movable = MovableStream(last_event_id, request_digest)
        self.origin = self._movable.origin

    async def submit(self, requests: Sequence[Request]) -> Stream:
        """Queue requests whose updates will be streamed."""
        if self._movable is None:
            return await self._queue(requests)
        numbered = enumerate(requests, start=len(self._requests))
        stream = await self._queue([self._movable.seeded(request, position) for position, request in numbered])
        stream.lockstep = True
        return stream

    async def _queue(self, requests: Sequence[Request]) -> Stream:
        """Queue requests as `Service.submit` does, and say in headers what was made of them."""
        self._requests += requests
        if not self.keeps_permit:
            self.permit.close()  # The service takes its own before it first awaits, so no other call gets in between.
        stream = await self.service.submit(requests, self.caller, has_permit=self.keeps_permit)
        if stream.requests[0].priority != requests[0].priority:
            self.headers["x-priority"] = str(stream.requests[0].priority)
        if any(prompt.lost_media for prompt in stream.prompts):
            self.ignore(["image"])
        self.fingerprint = stream.fingerprint
        self._prompts += stream.prompts
        self.headers |= prompt_headers(self.service, self._requests, self._prompts)
        return stream

    async def generate(self, requests: Sequence[Request]) -> list[Result]:
        """Run requests to their end, and add the timing headers."""
        with await self._queue(requests) as stream:
            results = await stream.results()
        self.fingerprint = stream.fingerprint  # The weights may have changed meanwhile.
        self._results += results
        self.headers |= timing_headers(self._results)
        return results

    async def write(self, build: Callable[[], Written], parts: Iterable[Answer | Update] | None = None) -> Written:
        """Return `build()`, which formats `parts` (by default all answers), on a thread if they are long.

        This sends nothing to the client: `json` and `stream` do.
        """
        if parts is None:
            parts = (answer for result in self._results for answer in (*result.answers, *result.discarded))
        widest = max(1 + max(request.top_n_tokens, request.prompt_top_n_tokens) for request in self._requests)
        entries = widest * sum(len(part.tokens) + len(part.prefill) for part in parts)
        if entries <= MOST_INLINE_ENTRIES:
            return build()
        return await self.service.offload_for(entries)(build)

    async def chat_request(self, read: Callable[[], Conversation], base: Request) -> Request:
        """Return `base` with a chat's prompt and grammar. `read` converts the body, and runs on a thread."""
        conversation = await self.offload(read)
        if surplus_images(conversation.messages, self.service.accepts_images):
            self.ignore(["image"])
        if self._movable:  # Many templates write the date, and a stream may move after midnight.
            conversation = replace(conversation, now=datetime.fromtimestamp(self.origin.created))
        return await self.service.chat_request(conversation, base, self.offload, self.tenant)

    async def adapter_of(self, model: str | None) -> str | None:
        """The adapter that a body's `model` names, or None for the base model."""
        if not model or self.model.is_named(model):
            return None
        if await self.service.adapters.knows(untagged(model), self.tenant):
            return untagged(model)
        # Where there are adapters, another name is most likely a misspelt one.
        may_be_misspelt = self.service.adapters.enabled and model not in PLACEHOLDER_MODELS
        if self.settings.served_model_name or may_be_misspelt:
            raise unknown_model(model)
        return None

    def check_batch_size(self, name: str, size: int) -> None:
        """Refuse a list of prompts that is empty or too long."""
        if size == 0:
            raise InvalidRequest(f"`{name}` cannot be empty", name)
        most = self.settings.max_client_batch_size
        if size > most:
            raise InvalidRequest(
                f"`{name}` supports up to {most} entries (--max-client-batch-size). Given: {size}", name
            )

    def json(self, payload: object, status: int = 200) -> web.Response:
        return json_reply(payload, status, self.headers)

    def fail(self, failure: Exception, *, counted: bool = False) -> web.Response:
        """Reply with an error and log it. If `counted`, it also goes into the metrics.

        The service has done both already if the call got as far as `submit`.
        """
        error = self.errors.spell(failure)
        if not self._requests:
            caller = replace(self.caller, status_of=lambda _: error.status)
            cause = error.cause or InvalidRequest(error.message, error.param)
            if counted and self._service:
                self._service.refuse(cause, caller)
            elif error.error_type != "healthcheck":
                log_refusal(cause, caller)
        if error.status in (429, 503):
            self.headers["Retry-After"] = RETRY_AFTER_SECONDS
        return self.json(self.errors.body(error), error.status)

    async def stream(
        self,
        chunks: AsyncIterable[bytes],
        epilogue: bytes = b"",
        on_error: Callable[[ApiError], bytes] | None = None,
        framing: Framing = SSE,
    ) -> web.StreamResponse:
        """Reply with a stream of events: one write for each chunk, an error event if `chunks` raises, the epilogue.

        `on_error` writes that event, where it is not just the dialect's error body. A stream that has moved here sends
        its status only with its first new event or keep-alive, so that until then it can still be refused.
        """
        response = web.StreamResponse(headers={**self.headers, **STREAM_HEADERS, "Content-Type": framing.content_type})
        ending = epilogue
        if self._movable:
            self._movable.use_fingerprint(self.fingerprint)
            chunks, ending = self._movable.rest(chunks, epilogue, framing), b""
        last_write = time.monotonic()

        # A task of its own, because a timeout around every wait for tokens would cost more than the write.
        async def keep_alive() -> None:
            with suppress(ConnectionError):
                while True:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS)
                    if time.monotonic() - last_write >= KEEP_ALIVE_SECONDS / 2:
                        await response.prepare(self.http)
                        await response.write(framing.keep_alive)

        # A client that has left is no error: leaving the handler cancels its generation.
        with suppress(ConnectionError):
            if not (self._movable and self._movable.is_catching_up):
                await response.prepare(self.http)
            keeper = asyncio.create_task(keep_alive())
            try:
                async for chunk in chunks:
                    if chunk:
                        await response.prepare(self.http)  # It does nothing the second time.
                        await response.write(chunk)
                        last_write = time.monotonic()
            except ConnectionError:
                raise
            except Exception as failure:
                if isinstance(failure, CannotResume) and not response.prepared:
                    raise
                error = self.errors.spell(failure)
                error_event = on_error(error) if on_error else framing.encode(self.errors.body(error))
                ending = error_event + epilogue
            finally:
                keeper.cancel()
            await response.prepare(self.http)
            await response.write_eof(ending)
        return response


def unknown_model(name: str) -> ApiError:
    return ApiError(404, "not_found", f"There is no model {name[:200]!r} here; /v1/models lists them", "model")


def _route_of(http: web.Request) -> str:
    """The path, but without the id of a stored response."""
    resource = http.match_info.route.resource
    return resource.canonical if resource else http.rel_url.raw_path[:LONGEST_LOGGED_PATH]
