"""Long lists are encoded apart from their reply, and the client cannot tell."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from shardline_router.http import json_reply as reply_module
from shardline_router.http.encoding import BATCH_ITEMS, encoded, json_pieces, json_text
from shardline_router.http.json_reply import json_reply


def payload(count, wrap):
    items = [{"id": index, "text": 'ż\0"', "nested": wrap(range(index % 3))} for index in range(count)]
    return {"before": "\0", "joined": wrap(items) + wrap([]) + wrap([1]), "choices": [{"last": wrap(items)}]}


@pytest.mark.parametrize("count", [0, 1, BATCH_ITEMS, 3 * BATCH_ITEMS + 1])
def test_encoded_lists_read_as_plain_ones(count):
    value = payload(count, encoded)
    assert json.loads(json_text(value)) == payload(count, list)
    assert b"".join(json_pieces(value)) == json_text(value)


async def test_a_long_reply_is_written_in_parts_and_states_its_length(monkeypatch):
    monkeypatch.setattr(reply_module, "WRITE_BYTES", 5000)
    value = payload(2000, encoded)
    assert max(map(len, json_pieces(value))) < 5000 < len(json_text(value)) / 10

    async def handle(_):
        return json_reply(value, 201, {"x-request-id": "a"})

    app = web.Application()
    app.router.add_get("/", handle)
    async with TestClient(TestServer(app)) as client, client.get("/") as response:
        assert await response.json() == payload(2000, list)
        assert (response.status, response.headers["x-request-id"]) == (201, "a")
        assert response.content_length == len(json_text(value))
