"""What all routes share: the models, the API keys, the allowed origins, and the limit on calls in progress."""

from collections.abc import Sequence
from contextlib import ExitStack

from aiohttp import web

from shardline_router.admission.media import MAX_HELD_BYTES
from shardline_router.core.turns import Quota, current_tenant
from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.call import Call
from shardline_router.http.cors import Cors
from shardline_router.http.errors import ApiError, ErrorFormat
from shardline_router.http.keys import ANONYMOUS, ApiKeys
from shardline_router.service.permits import Permits
from shardline_router.service.service import Service


class Frontend:
    def __init__(self, services: Sequence[Service]) -> None:
        """The first service answers the calls that name no other, and its settings hold until a body has been read."""
        self._default = services[0]
        self._by_name = {name: service for service in services for name in service.settings.model_names}
        media_budgets = [service.media.budget for service in services if service.media]
        self._takes_media = bool(media_budgets)
        self._image_budget = media_budgets[0] if media_budgets else Quota(MAX_HELD_BYTES)
        self.keys = ApiKeys(self._default.settings)
        self.cors = Cors(self._default.settings)
        self._logged_names: set[str] = set()

        most_calls = sum(service.settings.max_concurrent_requests for service in services)
        self._generating_calls = Permits(most_calls)
        # Counted apart, so that they are still answered when the batch is full.
        self._tokenizing_calls = Permits(most_calls)

    def begin(self, http: web.Request, errors: ErrorFormat, *, has_media: bool = False) -> Call:
        tenant = self.keys.tenant_of(http) or ANONYMOUS
        current_tenant.set(tenant.name)
        # An agent cannot take a screenshot out of its history, even if the model reads only text.
        may_hold_images = self._takes_media or has_media
        body_limit = BodyLimit(self._default.settings, self._image_budget if may_hold_images else None)
        return Call(self._default, http, tenant, errors, body_limit, self._logged_names)

    def check_access(self, call: Call, *, needs_key: bool) -> None:
        """Raise ApiError for a page that may not call, or for a caller without a valid key."""
        self.cors.check(call.http)
        if needs_key and call.tenant is ANONYMOUS:
            call.headers["WWW-Authenticate"] = "Bearer"
            raise ApiError(401, "authentication", "send the API key as `Authorization: Bearer KEY`")

    def take_permit(self, call: Call, *, generates: bool) -> ExitStack:
        """Raise Unavailable or Overloaded, or let a call's body be read. Closing the result gives the permit back."""
        if generates and self._default.draining:  # A full server that drains must not invite a retry with 429.
            self._default.check_healthy()
        permits = self._generating_calls if generates else self._tokenizing_calls
        return permits.take(call.tenant.name)

    def service_for(self, body: object) -> Service:
        """Choose by the body's `model`. `Call.adapter_of` deals with a name that is no model's."""
        name = getattr(body, "model", None)
        if not isinstance(name, str):  # A body that does not declare the field keeps whatever was sent.
            return self._default
        return self._by_name.get(name, self._default)
