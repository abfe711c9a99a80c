"""A batch's requests go to the ordinary router, over a private socket, so every route answers as in a server."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from shardline_common.process.inherited import stop_signals
from shardline_common.process.logs import STANDARD_ERROR
from shardline_common.settings import Options
from shardline_launcher.commands.batch.failures import error_in
from shardline_launcher.commands.batch.identity import Identity
from shardline_launcher.commands.batch.ledger import Ledger, Line
from shardline_launcher.commands.client import Client, HttpReply, RequestFailed
from shardline_launcher.commands.request_file import BadLine, RequestLine
from shardline_launcher.config.options import settle
from shardline_launcher.processes.background import BackgroundNode
from shardline_launcher.processes.supervisor import supervising
from shardline_launcher.processes.workers import for_each

_ROOM_RETRY_SECONDS = 0.2
_BUSY = (429, 503)  # The second is LightLLM's.


class Interrupted(Exception):
    """By a signal, or by the failure of the server. No line is to blame."""


def answer_the_rest(ledger: Ledger, options: Options, environment: Mapping[str, str], allow_mixed: bool) -> None:
    node = BackgroundNode(options, environment, "socket")
    try:
        asyncio.run(_run(node, ledger, options, allow_mixed))
    except asyncio.CancelledError:
        raise Interrupted("Interrupted.") from None
    except RequestFailed as error:
        node.close()
        raise Interrupted(str(node.failure or f"Lost the router: {error}.")) from None
    finally:
        node.close()


def check_finished(ledger: Ledger, options: Options, environment: Mapping[str, str]) -> None:
    """Raise LaunchError if a complete output is another model's. That takes the model's files, but no shard."""
    options = settle(replace(options, nnodes=1, sharded=None), environment, gpus=0)
    try:
        with supervising([options], environment, gpus=0, log_descriptor=STANDARD_ERROR) as supervisor:
            (prepared,) = supervisor.download()
            ledger.check_model(asyncio.run(Identity.of(options, prepared)))
    except KeyboardInterrupt:
        raise Interrupted("Interrupted.") from None


async def _run(node: BackgroundNode, ledger: Ledger, options: Options, allow_mixed: bool) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    settings = await asyncio.wrap_future(node.ready)
    identity = await Identity.of(settings, settings)
    if not allow_mixed:
        ledger.check_model(identity)
    async with Client("http://router", socket=settings.http_socket) as client:
        await send_all(ledger, client, identity, options.max_concurrent_requests, quiet=options.json_output)


async def send_all(ledger: Ledger, client: Client, identity: Identity, concurrency: int, quiet: bool) -> None:
    """Raises RequestFailed if the server fails. What it then said of the lines in flight is not recorded."""

    async def handle(line: Line) -> None:
        if isinstance(line, BadLine):
            ledger.record(line, None, {"code": line.code, "message": line.message, "line": line.number}, identity)
        else:
            reply, error = await _send(client, line)
            body = reply.text if reply.is_stream else reply.body
            ledger.record(
                line, {"status_code": reply.status, "request_id": reply.request_id, "body": body}, error, identity
            )
        bar.set_postfix(errors=ledger.failed, refresh=False)
        bar.update()

    # Lines end in bursts, so the rate is the average of the whole run.
    bar = tqdm(total=ledger.total, initial=ledger.answered, unit="line", smoothing=0, mininterval=1, disable=quiet)
    with bar:
        await for_each(ledger.unanswered(), handle, concurrency)


async def _send(client: Client, line: RequestLine) -> tuple[HttpReply, dict[str, Any] | None]:
    """Return the reply, and the line's `error`."""
    while True:
        reply = await client.send(line.method, line.url, line.body)
        error = error_in(reply, line)
        # Each dialect spells a lost shard in its own way, and a stream does so after a status of 200.
        if error is not None and await _server_has_failed(client):
            raise RequestFailed(error["message"])
        if reply.status not in _BUSY:
            return reply, error
        await asyncio.sleep(_ROOM_RETRY_SECONDS)  # Waiting images have a limit of their own.


async def _server_has_failed(client: Client) -> bool:
    """A server that is restarting its shards fails its health check too, but loses no line."""
    health = await client.send("GET", "/health")
    return health.failed and health.body["error"] == "unhealthy"
