"""What happens around every handler: access, the permit, the body, the choice of model, and errors."""

from functools import cached_property
from typing import Any

from aiohttp import web
from pydantic import TypeAdapter

from shardline_router.http import moving, reading
from shardline_router.http.body import Body, check, unknown_fields
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.form import parse_form
from shardline_router.http.frontend import Frontend
from shardline_router.http.routes import Route

# Up to this size, parsing takes less time than handing the body to a thread would.
LARGEST_INLINE_BODY = 16_384


class Endpoint:
    def __init__(self, route: Route, frontend: Frontend) -> None:
        self._route = route
        self._frontend = frontend

    async def handle(self, http: web.Request) -> web.StreamResponse:
        route = self._route
        call = self._frontend.begin(http, route.errors, has_media=route.has_history or route.is_form)
        try:
            self._frontend.check_access(call, needs_key=not route.open)
            if route.for_operator and call.tenant.name:
                raise ApiError(403, "permission", "this route takes the key of --api-key, and not a tenant's")
        except ApiError as refusal:
            return call.fail(refusal)
        try:
            with call.held:
                if route.body is not None:
                    return await self._handle_body(call)
                await self._choose_model(call, None)
                return await route.handler(call)
        except ConnectionError:
            raise
        except Exception as failure:
            return call.fail(failure, counted=route.body is not None and route.generates)

    async def _handle_body(self, call: Call) -> web.StreamResponse:
        """Read the body and run the handler.

        The front end's permit bounds the calls in progress over all models, and is taken before the body is read. The
        model's own permit can be taken only once the body has named the model.
        """
        route, frontend = self._route, self._frontend
        await frontend.time_slices.wait()  # Spread a burst of new calls over iterations of the event loop.
        with frontend.take_permit(call, generates=route.generates), call.body_limit:
            last_event_id = call.http.headers.get(moving.HEADER, "") if route.event else ""
            body, digest = await self._read(call, with_digest=bool(last_event_id))
            call.offload = frontend.workers.for_size(call.body_limit.size)
            await self._choose_model(call, body)
            if last_event_id:
                call.make_movable(last_event_id, digest)
            if route.generates and route.task and route.loads:
                call.permit = call.service.take_permits(call.tenant)
            with call.permit:
                return await route.handler(call, body)

    async def _choose_model(self, call: Call, body: object) -> None:
        route = self._route
        if route.task is None:
            return
        in_body = getattr(body, "model", None)
        if not isinstance(in_body, str):  # A body that does not declare the field keeps whatever was sent.
            in_body = None
        name = call.http.query.get("model") or in_body
        # A handler applies an adapter only if the name is in a field of its own.
        handler_reads_name = name == in_body and isinstance(body, Body) and "model" in type(body).model_fields
        await call.choose_model(name, route.task, may_be_adapter=handler_reads_name)
        if route.loads:
            await call.load()

    @cached_property
    def _schema(self) -> TypeAdapter[Any]:
        # Built on first use, since most servers only ever see a few of the routes.
        return TypeAdapter(self._route.body)

    async def _read(self, call: Call, with_digest: bool) -> tuple[Any, bytes]:
        """Return the body and, if asked for, the digest that ties a stream's ids to this request."""
        limit, schema = call.body_limit, self._schema
        data = await reading.receive(call.http, call.settings, limit)
        if not data and self._route.body_may_be_empty:
            data = b"{}"
        encoding = call.http.headers.get("Content-Encoding", "").strip().lower()

        def parse() -> tuple[Any, bytes, list[str]]:
            if self._route.is_form:
                value = parse_form(data, encoding, call.http.headers.get("Content-Type", ""), limit)
            else:
                value = reading.parse(data, encoding, call.settings, limit)
            digest = moving.digest_request(call.caller.route, call.tenant.name, value) if with_digest else b""
            body = check(value, schema)
            return body, digest, list(dict.fromkeys(unknown_fields(body)))

        size = limit.max_bytes if reading.is_compressed(encoding) else len(data)
        if size <= LARGEST_INLINE_BODY:
            body, digest, unknown = parse()
        else:
            body, digest, unknown = await self._frontend.workers.for_size(size)(parse)
        limit.hold(limit.size)
        # On any route, it chooses among several models.
        if call.settings.models and "model" in unknown and not call.http.query.get("model"):
            unknown.remove("model")
        call.ignore(unknown)
        return body, digest
