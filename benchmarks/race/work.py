"""The workloads. Each returns tokens per second. Prompts are new every time, so no round profits from another."""

import asyncio
import base64
import io
import random
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import aiohttp
from PIL import Image

# Each is one token in SmolLM2's vocabulary, so a prompt of n words has n tokens.
WORDS = (  # noqa: SIM905
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work night point "
    "home water room mother area money story fact month lot right study book eye job word business "
    "issue side kind head house service friend father power hour game line end member law car city"
).split()
SAMPLED = {"temperature": 1.0, "top_p": 0.95}
CROWD = [32, 96, 160, 224] * 4
REFERENCE = " ".join(" ".join(dict.fromkeys(topics.values())).split())
"""The Python language reference, which has about 4.1 characters to a token."""
AGENT_TURNS, AGENT_TURN_CHARACTERS = 6, 4000
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}},
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 10}  # too long to end within the answer
AS_PEOPLE = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, seed: int) -> None:
        self.http, self.url, self.random = http, url, random.Random(seed)
        self.history = ""
        """What `deep` has had the server cache."""

    def words(self, count: int) -> str:
        return "".join(" " + word for word in self.random.choices(WORDS, k=count))

    def post(self, prompt: str, new_tokens: int, **options: Any) -> Any:
        body = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
        return self.http.post(f"{self.url}/v1/completions", json=body | options, raise_for_status=True)

    async def complete(self, prompt: str, new_tokens: int, **options: Any) -> str:
        """A short answer is an error, not a win."""
        async with self.post(prompt, new_tokens, **options) as response:
            reply = await response.json()
        if (made := reply["usage"]["completion_tokens"]) != new_tokens:
            raise RuntimeError(f"{self.url} made {made} tokens of {new_tokens}")
        return str(reply["choices"][0]["text"])

    async def seconds(self, *prompts: str, new_tokens: int, **options: Any) -> float:
        """Send all prompts at once and time them."""
        start = time.perf_counter()
        await asyncio.gather(*(self.complete(prompt, new_tokens, **options) for prompt in prompts))
        return time.perf_counter() - start


async def solo(client: Client) -> float:
    """One user, 16 tokens in and 128 sampled tokens out."""
    return 128 / await client.seconds(client.words(16), new_tokens=128, **SAMPLED)


async def crowd(client: Client, **options: Any) -> float:
    """16 users, 32 to 224 tokens in and 64 sampled tokens out."""
    return 16 * 64 / await client.seconds(*map(client.words, CROWD), new_tokens=64, **SAMPLED, **options)


async def long(client: Client) -> float:
    """One prompt of 2,048 tokens, up to the first output token. This one counts prompt tokens."""
    return 2048 / await client.seconds(client.words(2048), new_tokens=1)


async def warm(client: Client) -> float:
    """8 users ask about one document of 1,024 tokens seen before, 32 tokens out."""
    document = client.words(1024)
    await client.seconds(document, new_tokens=1)
    return 8 * 32 / await client.seconds(*(document + client.words(16) for _ in range(8)), new_tokens=32)


async def copy(client: Client) -> float:
    """One user whose answer repeats the prompt, as edits and quotes do."""
    return 128 / await client.seconds(client.words(40) * 3, new_tokens=128)


async def deep(client: Client) -> float:
    """One user, 64 sampled tokens out after 6,144 that are cached."""
    if not client.history:
        client.history = client.words(6144)
        await client.seconds(client.history, new_tokens=1)
    return 64 / await client.seconds(client.history + client.words(2), new_tokens=64, **SAMPLED)


async def edit(client: Client) -> float:
    """One user has the typos in a 300-word text fixed, until the model stops."""
    request = f"Fix the typos in this text. Reply with the whole corrected text.\n\n{TYPOS}"
    messages = [{"role": "system", "content": f"You are editor number {client.random.randrange(10**6)}."}]
    body = {"messages": [*messages, {"role": "user", "content": request}], "max_tokens": 450, "temperature": 0}
    start = time.perf_counter()
    async with client.http.post(f"{client.url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
        made: int = (await reply.json())["usage"]["completion_tokens"]
    return made / (time.perf_counter() - start)


async def agent(client: Client) -> float:
    """4 users, each with a history that grows to 6,000 tokens of real text in 6 turns, 32 sampled tokens out a turn."""

    async def converse(history: str, start: int) -> None:
        for turn in range(AGENT_TURNS):
            history += REFERENCE[start + turn * AGENT_TURN_CHARACTERS :][:AGENT_TURN_CHARACTERS]
            history += await client.complete(history, 32, **SAMPLED)

    starts = client.random.sample(range(len(REFERENCE) - AGENT_TURNS * AGENT_TURN_CHARACTERS), 4)
    began = time.perf_counter()
    await asyncio.gather(*(converse(client.words(8), start) for start in starts))
    return len(starts) * AGENT_TURNS * 32 / (time.perf_counter() - began)


async def picture(client: Client) -> float:
    """One picture of 1,024 by 256 pixels, which is five tiles, up to the first token. This one counts prompt tokens."""
    file = io.BytesIO()
    Image.frombytes("RGB", (1024, 256), client.random.randbytes(1024 * 256 * 3)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    start = time.perf_counter()
    async with client.http.post(f"{client.url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
        read: int = (await reply.json())["usage"]["prompt_tokens"]
    return read / (time.perf_counter() - start)


async def schema_costs(client: Client, pairs: int) -> list[float]:
    """Return the share of time that a JSON schema adds to `crowd`. Runs are paired, as speed drifts by more than it."""
    await client.seconds(client.words(8), new_tokens=8, response_format=AS_PEOPLE)  # loads the grammars' vocabulary
    return [await crowd(client) / await crowd(client, response_format=AS_PEOPLE) - 1 for _ in range(pairs)]


async def stream_gap(client: Client) -> tuple[float, float]:
    """Return the longest gap in a stream while 2,048 tokens are prefilled, and that prompt's time to first token."""
    async with client.post(client.words(16), 1000, stream=True, **SAMPLED) as stream:
        await stream.content.readline()
        prefill = asyncio.create_task(client.seconds(client.words(2048), new_tokens=1))
        arrivals = [time.perf_counter()]
        async for _ in stream.content:
            arrivals.append(time.perf_counter())
            if prefill.done():
                break
    return max(later - earlier for earlier, later in pairwise(arrivals)), await prefill


TYPOS = Path(__file__).with_name("typos.txt").read_text()
WORK: dict[str, Callable[[Client], Awaitable[float]]] = {
    work.__name__: work for work in (solo, crowd, long, warm, copy, deep, edit, agent, picture)
}
