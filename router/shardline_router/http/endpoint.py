"""What happens around every handler: the key, the body, and errors in the dialect's own shape."""

import hmac
from functools import cached_property
from typing import Any

from aiohttp import web
from pydantic import TypeAdapter

from shardline_router.http import reading
from shardline_router.http.body import check, unknown_fields
from shardline_router.http.call import Call
from shardline_router.http.errors import ApiError
from shardline_router.http.routes import Route
from shardline_router.service.service import Service

# Up to this size, parsing takes less time than handing the body to a thread would.
LARGEST_INLINE_BODY = 16_384


class Endpoint:
    def __init__(self, route: Route, service: Service, logged_names: set[str]) -> None:
        self._route = route
        self._service = service
        self._logged_names = logged_names

    async def handle(self, http: web.Request) -> web.StreamResponse:
        route = self._route
        call = Call(self._service, http, route.errors, self._logged_names)
        if not route.open and not _holds_key(http, call.settings.api_key):
            call.headers["WWW-Authenticate"] = "Bearer"
            return call.fail(ApiError(401, "authentication", "send the API key as `Authorization: Bearer KEY`"))
        try:
            if route.body is None:
                return await route.handler(call)
            return await route.handler(call, await self._read(call))
        except ConnectionError:
            raise
        except Exception as failure:
            return call.fail(failure, counted=route.body is not None and route.generates)

    @cached_property
    def _schema(self) -> TypeAdapter[Any]:
        # Built on first use, since most servers only ever see a few of the routes.
        return TypeAdapter(self._route.body)

    async def _read(self, call: Call) -> Any:
        data = await reading.receive(call.http, call.settings)
        encoding = call.http.headers.get("Content-Encoding", "").strip().lower()
        schema, charset = self._schema, call.http.charset

        def parse() -> tuple[Any, list[str]]:
            body = check(reading.parse(data, encoding, charset, call.settings), schema)
            return body, list(dict.fromkeys(unknown_fields(body)))

        small = len(data) <= LARGEST_INLINE_BODY and not reading.is_compressed(data, encoding)
        body, unknown = parse() if small else await self._service.offload(parse)
        if small:
            call.offload = self._service.offload_short
        call.ignore(unknown)
        return body


def _holds_key(http: web.Request, key: str | None) -> bool:
    if not key:
        return True
    scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
    offers = (bearer if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.strip().encode(errors="surrogateescape"), key.encode()) for offer in offers)
