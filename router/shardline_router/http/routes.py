"""How a dialect declares what it serves. The application and the OpenAPI document are both built from this."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from aiohttp import web

from shardline_router.http.errors import NATIVE_ERRORS, ErrorFormat
from shardline_router.http.sse import SSE, Framing
from shardline_router.service.served import Task


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST", "DELETE"]
    path: str
    """In aiohttp's syntax, so `{name}` and `{name:pattern}` are variables."""
    handler: Callable[..., Awaitable[web.StreamResponse]]
    """Called as `handler(call, body)`, or as `handler(call)` on a route without a body."""
    summary: str
    _: KW_ONLY
    body: Any = None
    """The type that the JSON body is checked against: a `Body`, or a union of them."""
    body_may_be_empty: bool = False
    """An empty body counts as `{}`."""
    reply: Any = None
    """The type of a successful JSON reply, which the handler's writer returns. See `encoding`."""
    event: Any = None
    """The type of each event, on a route that can stream."""
    framing: Framing = SSE
    """Of those events."""
    media_type: str | None = None
    """The type of a reply that is neither JSON nor a stream."""
    errors: ErrorFormat = NATIVE_ERRORS
    task: Task | None = "generate"
    """A call that names no model goes to the only one that has this task. None for a route about the whole server."""
    loads: bool = True
    """The call's model is loaded before the handler runs. If not, the handler may use `Call.load`."""
    open: bool = False
    """Served without the API key."""
    for_operator: bool = False
    """Takes the key of `--api-key`, and no tenant's."""
    generates: bool = True
    """A body that is refused counts as a failed request in the metrics and the log."""
    has_history: bool = False
    """The body is a conversation, whose earlier turns may hold images."""
    is_form: bool = False
    """The body is `multipart/form-data` with a file, and not JSON."""
