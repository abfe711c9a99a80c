"""Sending a file's requests to both servers."""

import argparse
import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

import aiohttp
from tqdm import tqdm
from yarl import URL

from shardline_common.process.errors import LaunchError
from shardline_launcher.commands.compare.judge import judge
from shardline_launcher.commands.compare.replies import Reply
from shardline_launcher.commands.compare.report import Outcome, Report, Verdict
from shardline_launcher.commands.request_file import BadLine, RequestLine, no_requests, read_requests
from shardline_launcher.processes.workers import for_each

_BUSY_WAITS = (1, 2, 4, 8)
# By then it is clear that the file is in another format.
_MOST_LEADING_BAD_LINES = 1000


class NoReply(Exception):
    pass


@dataclass(frozen=True)
class Server:
    side: str
    url: str
    key: str | None = field(repr=False)

    @classmethod
    def at(cls, side: str, url: str, key: str | None) -> Self:
        try:
            is_valid = URL(url).scheme in ("http", "https") and bool(URL(url).host)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise LaunchError(f"{url!r} is not the address of a server, such as http://localhost:3000.")
        return cls(side, url.rstrip("/").removesuffix("/v1"), key)

    async def send(self, session: aiohttp.ClientSession, line: RequestLine) -> Reply:
        """A server that is busy, as the one in use may be, is asked again."""
        for wait in _BUSY_WAITS:
            if (reply := await self._send_once(session, line)).status != 429:
                return reply
            await asyncio.sleep(wait)
        raise NoReply(f"the {self.side} server kept answering 429; lower --concurrency")

    async def _send_once(self, session: aiohttp.ClientSession, line: RequestLine) -> Reply:
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        data = None if line.body is None else json.dumps(line.body)
        started = time.monotonic()
        try:
            url = self.url + line.url
            async with session.request(line.method, url, data=data, headers=headers, allow_redirects=False) as response:
                text = await response.text("utf-8", errors="replace")
        except aiohttp.ClientConnectorError as error:
            raise LaunchError(f"cannot reach the {self.side} server: {error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoReply(f"the {self.side} server did not answer: {str(error) or 'timed out'}") from None
        return Reply.of(response.status, response.content_type, text, time.monotonic() - started)


def compare_all(arguments: argparse.Namespace, old: Server, new: Server) -> Report:
    """Print each finding as it is made."""
    lines = read_requests(arguments.requests)
    bad: list[BadLine] = []
    for line in lines:
        if isinstance(line, RequestLine):
            return asyncio.run(_compare(chain(bad, [line], lines), old, new, arguments))
        bad.append(line)
        if len(bad) == _MOST_LEADING_BAD_LINES:
            break
    raise no_requests(arguments.requests, bad[0] if bad else None)


async def _compare(
    lines: Iterator[RequestLine | BadLine], old: Server, new: Server, arguments: argparse.Namespace
) -> Report:
    report = Report()

    async def verdict_on(line: RequestLine | BadLine) -> Verdict:
        if isinstance(line, BadLine):
            return Verdict(Outcome.NOT_COMPARED, [line.reason])
        servers = partial(old.send, session), partial(new.send, session)
        try:
            # In turn, since two servers on one machine would slow each other.
            before, after = await servers[0](line), await servers[1](line)
            if not before.failed and not after.failed:
                report.seconds["old"].append(before.seconds)
                report.seconds["new"].append(after.seconds)
            return await judge(line, before, after, servers, arguments.tolerance)
        except NoReply as error:
            return Verdict(Outcome.NOT_COMPARED, [str(error)])

    async def handle(line: RequestLine | BadLine) -> None:
        if finding := report.add(_title(line), await verdict_on(line)):
            bar.write(finding.encode(errors="backslashreplace").decode())
        bar.update()

    timeout = aiohttp.ClientTimeout(total=arguments.timeout)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
        with tqdm(unit=" requests", disable=None, leave=False) as bar:
            await for_each(lines, handle, arguments.concurrency)
    return report


def _title(line: RequestLine | BadLine) -> str:
    title = f"Line {line.number}"
    if line.custom_id is not None:
        title += f" ({line.custom_id})"
    return f"{title}, {line.url}" if isinstance(line, RequestLine) else title
