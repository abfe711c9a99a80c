"""The OpenAPI document, which /docs shows."""

from tests.router.wire import serve


async def test_the_prefilled_example_of_every_route_works(tmp_path):
    async with serve(tmp_path) as wire:
        paths = (await wire.get("/openapi.json")).json["paths"]
        bodies = {path: each.get("post", {}).get("requestBody", {}).get("content", {}) for path, each in paths.items()}
        replies = {
            path: await wire.post(path, body["application/json"]["example"])
            for path, body in bodies.items()
            if "application/json" in body
        }

    assert len(replies) > 15
    # The example is sound if all that stands against it is the kind of model.
    failed = {path: reply.data for path, reply in replies.items() if reply.status != 200}
    assert {path: data for path, data in failed.items() if b"this model " not in data} == {}
    assert not [path for path, reply in replies.items() if "x-ignored-parameters" in reply.headers]
