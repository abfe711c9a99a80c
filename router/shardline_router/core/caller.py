"""Who makes a call."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shardline_common.tenants import Tenant
from shardline_router.core.errors import RequestError


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """Whose call it is and, for its log line and its trace, where it came from."""

    tenant: Tenant = field(default_factory=Tenant)
    route: str = ""
    model: str = ""
    """On a server with several, the one that the call went to."""
    request_id: str = ""
    traceparent: str | None = None
    arrived: float = field(default_factory=time.monotonic)
    status_of: Callable[[RequestError], int] | None = None
    """Gives the HTTP status that the client gets for an error."""
