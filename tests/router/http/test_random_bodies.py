"""Random bodies on every route. A fuzzer can drive `check_bytes` with any bytes, and `check_route` as its `draw`."""

import codecs
import copy
import gzip
import json
import random
import zlib

import pytest

from shardline_common.settings import RouterSettings
from shardline_router.http import reading
from shardline_router.http.body_limit import BodyLimit
from shardline_router.http.errors import ApiError
from tests.router.wire import serve

SETTINGS = RouterSettings(model_path="", tokenizer_path="", payload_limit=4096)
ENCODINGS = ["", "identity", "gzip", "deflate", "br"]
# Each grammar goes to a worker process. They have a test of their own.
GRAMMARS = {"grammar", "response_format", "structured_outputs", "regular_constraint", "tools", "functions"}
VALUES = {
    "integer": [0, 1, 2, 3, 20, -1, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63), "2", 2.0],
    "number": [0, 0.5, 1, 2, -1, -0.0, 1e-320, 1e-46, 1e39, 1e308, "nan"],
    "string": [
        "",
        " ",
        "Hello",
        " the",
        "<|im_end|>",
        "\0",
        "{0}",
        "%s",
        "a\r\nb",
        "海🐢",
        "../a",
        "![](a)",
        "1",
        "{}",
    ],
    "boolean": [True, False],
    "null": [None],
}
ANY = [*(value for values in VALUES.values() for value in values), [], {}, [[]], [{}], {"1": 1}, {"type": []}]


def check_bytes(data, encoding):
    """Return the body's value, or None if it is refused. Any other outcome is a fault."""
    try:
        return reading.parse(data, encoding, SETTINGS, BodyLimit(SETTINGS))
    except ApiError as error:
        assert error.status in (400, 413, 415)
        error.message.encode()
        return None


def test_a_body_reads_the_same_in_any_wrapping_and_a_damaged_one_is_read_or_refused():
    draw, refused = random.Random(0), 0
    wrappings = {"": bytes, "gzip": gzip.compress, "deflate": zlib.compress}
    for _ in range(1000):
        value = {"inputs": draw.choices(ANY, k=4)}
        text = json.dumps(value, ensure_ascii=draw.random() < 0.5)
        encoding, wrap = draw.choice(list(wrappings.items()))
        data = wrap(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])))
        assert check_bytes(data, encoding) == value

        start = draw.randrange(len(data))
        noise = draw.choice([draw.randbytes(2), b"[" * 2000, b"\\ud800", b"1e999", codecs.BOM_UTF16_LE])
        damaged = data[:start] + noise + data[start + draw.randrange(3) :]
        refused += check_bytes(damaged, draw.choice([encoding, *ENCODINGS])) is None
    assert 500 < refused < 1000


class Bodies:
    """Changes a route's example, mostly to values of the types that the OpenAPI document gives."""

    def __init__(self, document, left_out=()):
        self._schemas, self._left_out = document["components"]["schemas"], left_out
        posts = {path: each.get("post", {}) for path, each in document["paths"].items()}
        self.routes = {
            path: post["requestBody"]["content"]["application/json"]
            for path, post in posts.items()
            if "application/json" in post.get("requestBody", {}).get("content", {})
        }

    def draw(self, path, draw):
        route = self.routes[path]
        return self._value(route["schema"], copy.deepcopy(route["example"]), draw, depth=0)

    def _value(self, schema, given, draw, depth):
        if depth > 8 or (depth and draw.random() < 0.04):
            return draw.choice(ANY)
        if "$ref" in schema:
            return self._value(self._schemas[schema["$ref"].rpartition("/")[2]], given, draw, depth)
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(draw.choice(members), given, draw, depth)
        if "enum" in schema or "const" in schema:
            return draw.choice(schema.get("enum") or [schema["const"]])
        if schema.get("type") == "array":
            items = given if isinstance(given, list) else [None] * draw.randrange(3)
            return [self._value(schema.get("items", {}), item, draw, depth + 1) for item in items]
        if fields := schema.get("properties"):
            value = dict(given) if isinstance(given, dict) else {}
            names = [name for name in fields if name not in self._left_out and not name.startswith("guided_")]
            missing = [name for name in schema.get("required", ()) if name not in value]
            nested = [name for name in names if isinstance(value.get(name), dict)]
            for name in [*missing, *nested, *(draw.choice(names) for _ in range(draw.randrange(5)))]:
                value[name] = self._value(fields[name], value.get(name), draw, depth + 1)
            return value
        return draw.choice(VALUES.get(schema.get("type"), ANY))


async def check_route(wire, bodies, draw):
    """Return whether the body was served. If not, it must have been the client's fault."""
    path = draw.choice(list(bodies.routes))
    body = bodies.draw(path, draw)
    reply = await wire.post(path, body)

    assert reply.status in (200, 400, 404, 413, 417, 422), (path, body, reply.data)
    if reply.headers["Content-Type"] == "text/event-stream":
        events = [json.loads(line[5:]) for line in reply.data.splitlines() if line.startswith((b"data:{", b"data: {"))]
        assert events and not any(event.get("error") for event in events), (path, body, reply.data)
    elif reply.headers["Content-Type"] == "application/x-ndjson":
        lines = [json.loads(line) for line in reply.data.splitlines()]
        assert lines[-1].get("done") and not any(line.get("error") for line in lines), (path, body, reply.data)
    else:
        assert reply.json is not None
    return reply.status == 200


@pytest.mark.parametrize(
    ("count", "left_out"), [(400, GRAMMARS), pytest.param(1500, (), marks=pytest.mark.long)], ids=["quick", "long"]
)
async def test_any_body_is_served_or_refused_and_nothing_is_left_behind(tmp_path, count, left_out):
    draw = random.Random(count)
    async with serve(tmp_path, max_total_tokens=96, info={"max_drafts": 7}) as wire:
        bodies = Bodies((await wire.get("/openapi.json")).json, left_out)
        served = [await check_route(wire, bodies, draw) for _ in range(count)]
        await wire.service.drain()

        assert count / 5 < sum(served) < count
        assert wire.service.failure is None and wire.service.load.cache_usage == 0
