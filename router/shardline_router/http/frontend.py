"""What all routes share: the models, the API keys, the allowed origins, and the limit on calls in progress."""

from contextlib import ExitStack

from aiohttp import web

from shardline_router.admission.media import MAX_HELD_BYTES
from shardline_router.core.turns import Quota, TimeSlices, current_tenant
from shardline_router.core.workers import Workers
from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.call import Call
from shardline_router.http.cors import Cors
from shardline_router.http.errors import ApiError, ErrorFormat
from shardline_router.http.keys import ANONYMOUS, ApiKeys
from shardline_router.service.models import Models
from shardline_router.service.permits import Permits


class Frontend:
    def __init__(self, models: Models) -> None:
        self._models = models
        settings, service = models.settings, models.only_service
        # A body is read before it has named its model, so of several models any may take its images.
        self._takes_media = bool(settings.models)
        self._image_budget = Quota(MAX_HELD_BYTES)
        if service and service.media:
            self._takes_media, self._image_budget = True, service.media.budget
        self.keys = ApiKeys(settings)
        self.cors = Cors(settings)
        self.workers = Workers(settings.validation_workers)
        """For the work that comes before a model is chosen."""
        self.time_slices = service.time_slices if service else TimeSlices()
        self._logged_names: set[str] = set()

        most_calls = sum(model.settings.max_concurrent_requests for model in models)
        self._generating_calls = Permits(most_calls)
        # Counted apart, so that they are still answered when the batch is full.
        self._tokenizing_calls = Permits(most_calls)

    def begin(self, http: web.Request, errors: ErrorFormat, *, has_media: bool = False) -> Call:
        tenant = self.keys.tenant_of(http) or ANONYMOUS
        current_tenant.set(tenant.name)
        # An agent cannot take a screenshot out of its history, even if the model reads only text.
        may_hold_images = self._takes_media or has_media
        body_limit = BodyLimit(self._models.settings, self._image_budget if may_hold_images else None)
        return Call(self._models, http, tenant, errors, body_limit, self.workers.run, self._logged_names)

    def check_access(self, call: Call, *, needs_key: bool) -> None:
        """Raise ApiError for a page that may not call, or for a caller without a valid key."""
        self.cors.check(call.http)
        if needs_key and call.tenant is ANONYMOUS:
            call.headers["WWW-Authenticate"] = "Bearer"
            raise ApiError(401, "authentication", "send the API key as `Authorization: Bearer KEY`")

    def take_permit(self, call: Call, *, generates: bool) -> ExitStack:
        """Raise Unavailable or Overloaded, or let a call's body be read. Closing the result gives the permit back."""
        if generates:  # A full server that drains must not invite a retry with 429.
            self._models.check_accepting()
        permits = self._generating_calls if generates else self._tokenizing_calls
        return permits.take(call.tenant.name)
