"""Cross-origin access: from any origin, unless `--cors-allow-origin` names some."""

from collections.abc import Sequence

from aiohttp import web

PREFLIGHT_SECONDS = "600"


class Cors:
    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = None if not origins or "*" in origins else {origin.rstrip("/") for origin in origins}

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Runs as any reply is about to be sent, so that a page can also read errors and streams."""
        origin = request.headers.get("Origin")
        if self._origins is not None:
            response.headers.add("Vary", "Origin")
        if origin is None or (self._origins is not None and origin not in self._origins):
            return
        response.headers["Access-Control-Allow-Origin"] = "*" if self._origins is None else origin
        response.headers["Access-Control-Expose-Headers"] = "*"
        if request.method == "OPTIONS":
            # A wildcard would not cover Authorization, and OpenAI's client adds headers of its own.
            asked = request.headers.get("Access-Control-Request-Headers", "")
            allowed = asked if asked and asked.isascii() else "authorization, content-type"
            response.headers["Access-Control-Allow-Headers"] = allowed
            response.headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            response.headers["Access-Control-Max-Age"] = PREFLIGHT_SECONDS
