"""A batch's requests go to the ordinary router, over a private socket, so every route answers as in a server."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import aiohttp
from tqdm import tqdm

from shardline_common.process.inherited import stop_signals
from shardline_common.settings import Options
from shardline_launcher.commands.batch.ledger import Ledger, Line
from shardline_launcher.commands.request_file import BadLine, RequestLine
from shardline_launcher.processes.background import BackgroundNode
from shardline_launcher.processes.workers import for_each

_ROOM_RETRY_SECONDS = 0.2


class Interrupted(Exception):
    """By a signal, or by the failure of the server. No line is to blame."""


def answer_the_rest(ledger: Ledger, options: Options, environment: Mapping[str, str]) -> None:
    node = BackgroundNode(options, environment, "socket")
    try:
        asyncio.run(_run(node, ledger, options))
    except asyncio.CancelledError:
        raise Interrupted("Interrupted.") from None
    except aiohttp.ClientError as error:
        node.close()
        raise Interrupted(str(node.failure or f"Lost the router: {error}.")) from None
    finally:
        node.close()


async def _run(node: BackgroundNode, ledger: Ledger, options: Options) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    settings = await asyncio.wrap_future(node.ready)
    connector = aiohttp.UnixConnector(settings.http_socket, limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await send_all(ledger, session, "http://router", options.max_concurrent_requests, quiet=options.json_output)


async def send_all(ledger: Ledger, session: aiohttp.ClientSession, url: str, concurrency: int, quiet: bool) -> None:
    """Raises aiohttp's ClientError if the server fails. What it then said of the lines in flight is not recorded."""

    async def handle(line: Line) -> None:
        if isinstance(line, BadLine):
            ledger.record(line, None, {"code": line.code, "message": line.message, "line": line.number})
        else:
            response = await _send(session, url, line)
            ledger.record(line, response, _error_in(response, line))
        bar.set_postfix(errors=ledger.failed, refresh=False)
        bar.update()

    # Lines end in bursts, so the rate is the average of the whole run.
    bar = tqdm(total=ledger.total, initial=ledger.answered, unit="line", smoothing=0, mininterval=1, disable=quiet)
    with bar:
        await for_each(ledger.unanswered(), handle, concurrency)


async def _send(session: aiohttp.ClientSession, url: str, line: RequestLine) -> dict[str, Any]:
    # As short as it was in the file, for the limit on a body's size.
    text = json.dumps(line.body, ensure_ascii=False, separators=(",", ":"))
    data = None if line.body is None else text.encode(errors="backslashreplace")
    while True:
        async with session.request(line.method, url + line.url, data=data, allow_redirects=False) as response:
            content = await response.text(errors="replace")
        if response.status != 429:
            break
        await asyncio.sleep(_ROOM_RETRY_SECONDS)  # Waiting images have a limit of their own.
    if response.status >= 500 or response.status == 424:
        (await session.get(f"{url}/health", raise_for_status=True)).release()
    body = json.loads(content) if response.content_type == "application/json" else content
    return {"status_code": response.status, "request_id": response.headers.get("x-request-id", ""), "body": body}


def _error_in(response: Mapping[str, Any], line: RequestLine) -> dict[str, Any] | None:
    if response["status_code"] < 400:
        return None
    body = response["body"] if isinstance(response["body"], dict) else {}
    error = body.get("error")
    if isinstance(error, dict):
        code, message = error.get("code") or error.get("type"), error.get("message")
    else:
        code, message = body.get("error_type"), error or body.get("message")
    reason = message or f"status {response['status_code']}"
    return {"code": code or "error", "message": f"Line {line.number}: {reason}", "line": line.number}
