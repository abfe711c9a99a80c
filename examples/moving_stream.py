"""A client whose streams survive the replica that serves them: `python examples/moving_stream.py URL [URL ...]`."""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp


async def stream(
    session: aiohttp.ClientSession, urls: Sequence[str], body: object, patience: float = 120
) -> AsyncIterator[str]:
    """Yield each event's data once. `urls` are one route on each replica, or on a load balancer."""
    last_id = "0"
    deadline = time.monotonic() + patience
    for url in itertools.cycle(urls):
        try:
            async with session.post(url, json=body, headers={"Last-Event-ID": last_id}) as response:
                if 400 <= response.status < 500 and response.status != 429:
                    raise ValueError(await response.text())  # No replica will take it.
                response.raise_for_status()
                async for event in server_sent_events(response):
                    if "id" not in event:  # Only errors have none, such as that of a replica that shuts down.
                        raise ConnectionError(event["data"])
                    last_id = event["id"]
                    yield event["data"]
                    deadline = time.monotonic() + patience
                return
        except (aiohttp.ClientError, ConnectionError, TimeoutError):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)


async def server_sent_events(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, str]]:
    """Yield the fields of each event that has arrived whole. Keep-alives have no data, and are left out."""
    unfinished = b""
    async for received in response.content.iter_any():
        *events, unfinished = (unfinished + received).split(b"\n\n")
        for event in events:
            lines = (line.partition(":") for line in event.decode().split("\n"))
            fields = {name: value.strip() for name, _, value in lines}
            if "data" in fields:
                yield fields


async def main(servers: Sequence[str]) -> None:
    urls = [f"{server}/v1/chat/completions" for server in servers]
    question = {"role": "user", "content": "Tell a long story about a lighthouse."}
    body: dict[str, Any] = {"messages": [question], "max_tokens": 600, "min_tokens": 600, "stream": True}
    # A live server sends a keep-alive at least every 30 s.
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=60)
    async with aiohttp.ClientSession(timeout=timeout) as session:
        async for data in stream(session, urls, body):
            if data != "[DONE]":
                print(json.loads(data)["choices"][0]["delta"].get("content", ""), end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ["http://localhost:3000"]))
