"""Finished responses, in an SQLite database: a file under `--state-dir`, or else in the router's memory."""

import asyncio
import hashlib
import logging
import sqlite3
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from shardline_common.process.errors import LaunchError
from shardline_common.state_dir import RESPONSES, private_folder
from shardline_router.http.errors import ApiError

logger = logging.getLogger(__name__)

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

FILE_NAME = "responses.sqlite"
FORMAT_VERSION = 1
"""SQLite's `user_version`. It covers the tables and the JSON in them. Files of every earlier version must open."""
OVERHEAD = 256
"""About what one text's row and its index entries take, in bytes."""
LOCK_SECONDS = 10
"""How long to wait for another replica's transaction."""

_SCHEMA = (
    """CREATE TABLE responses (
        number INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, size INTEGER NOT NULL,
        used_ns INTEGER NOT NULL, UNIQUE (tenant, id)
    )""",
    "CREATE INDEX responses_by_use ON responses (tenant, used_ns)",
    # Apart from `responses`, because SQLite rewrites a whole row to update `used_ns`.
    """CREATE TABLE bodies (
        number INTEGER PRIMARY KEY REFERENCES responses ON DELETE CASCADE, response BLOB NOT NULL, history BLOB NOT NULL
    )""",
    """CREATE TABLE items (
        number INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE, position INTEGER NOT NULL, id TEXT NOT NULL,
        item BLOB NOT NULL, PRIMARY KEY (number, position)
    )""",
    "CREATE INDEX items_by_id ON items (id)",
    "CREATE TABLE tenants (name TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    """CREATE TRIGGER count_added AFTER INSERT ON responses BEGIN
        INSERT INTO tenants VALUES (new.tenant, new.size) ON CONFLICT (name) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER count_removed AFTER DELETE ON responses BEGIN
        UPDATE tenants SET size = size - old.size WHERE name = old.tenant;
    END""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """Its parts are JSON text."""

    response: bytes
    history: bytes
    """All the messages that led to it, so that it outlives the responses before it."""
    output: Mapping[str, bytes]
    """Its items by their ids."""

    @property
    def size(self) -> int:
        return sum(len(text) + OVERHEAD for text in (self.response, self.history, *self.output.values()))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Call ids reach tools and their logs, so no id reveals that of its response or of another item."""
    digest = hashlib.blake2s(f"{response_id} {prefix} {index}".encode(), digest_size=16)
    return f"{prefix}_{digest.hexdigest()}"


class Store:
    """A tenant finds only its own responses. All queries run on one thread of the store's own.

    Past the capacity, the tenant that holds the most loses its least recently used response. So one that stores a
    great deal evicts its own, and the others keep an equal share.
    """

    def __init__(self, capacity: int, state_dir: str | None = None) -> None:
        """Raises LaunchError for a file that this release cannot read, and leaves that file as it is."""
        self.capacity = capacity
        self._thread = ThreadPoolExecutor(1, "stored-responses")
        self._read_at: dict[tuple[str, str], int] = {}
        """By tenant and id. These go into the database with the next response, so that reading never writes."""
        path = ":memory:"
        try:
            if state_dir:
                file = private_folder(state_dir, RESPONSES) / FILE_NAME
                file.touch(mode=0o600)  # SQLite gives its journal the same mode.
                path = str(file)
            self._database = sqlite3.connect(path, LOCK_SECONDS, isolation_level=None, check_same_thread=False)
            weakref.finalize(self, self._database.close)
            self._prepare(path)
        except (OSError, sqlite3.Error) as error:
            raise LaunchError(
                f"Cannot open the stored responses in {path}: {error}. To start without them, move that file away."
            ) from None

    async def add(self, tenant: str, response_id: str, stored: StoredResponse) -> bool:
        """Return whether the response was stored. If it was, it is on disk by now."""
        if stored.size > self.capacity:
            return False
        try:
            await self._run(self._add, tenant, response_id, stored)
        except sqlite3.Error as error:
            logger.error("A response could not be stored: %s", error)
            return False
        return True

    async def remove(self, tenant: str, response_id: str) -> None:
        await self._run(self._remove, tenant, response_id)

    async def response(self, tenant: str, response_id: str, param: str | None = None) -> StoredResponse:
        return await self._run(self._response, tenant, response_id, param)

    async def items(self, tenant: str, ids: Iterable[str], max_bytes: int) -> dict[str, bytes]:
        """Return items by their ids. Reading stops once they are larger than `max_bytes` together."""
        return await self._run(self._items, tenant, ids, max_bytes)

    async def _run(self, query: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, query, *arguments)

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
        with self._database:  # commits, or rolls back
            yield

    def _prepare(self, path: str) -> None:
        # The default rollback journal stays: a write-ahead log needs all replicas that share the file on one host.
        for pragma in ("synchronous = EXTRA", "foreign_keys = ON", "secure_delete = ON"):
            self._database.execute(f"PRAGMA {pragma}")
        with self._transaction(writes=True):
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise LaunchError(
                    f"The stored responses in {path} have format version {version}, and this release reads up to "
                    f"version {FORMAT_VERSION}. Run the newer release that wrote them, or use another --state-dir."
                )
            if version == 0:
                for statement in _SCHEMA:
                    self._database.execute(statement)

    def _add(self, tenant: str, response_id: str, stored: StoredResponse) -> None:
        database = self._database
        with self._transaction(writes=True):
            reads = [(used_ns, *key) for key, used_ns in self._read_at.items()]
            database.executemany("UPDATE responses SET used_ns = ? WHERE tenant = ? AND id = ?", reads)
            database.execute("DELETE FROM responses WHERE tenant = ? AND id = ?", (tenant, response_id))
            row = (tenant, response_id, stored.size, time.time_ns())
            number = database.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            database.execute("INSERT INTO bodies VALUES (?, ?, ?)", (number, stored.response, stored.history))
            items = [(number, position, *item) for position, item in enumerate(stored.output.items())]
            database.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", items)
            self._evict(keep=number)
        self._read_at.clear()

    def _evict(self, keep: int | None) -> None:
        """Drop responses until the rest fit. `keep` is about to be acknowledged, so it stays."""
        database = self._database
        oldest = "SELECT number FROM responses WHERE tenant = ? AND number != ? ORDER BY used_ns LIMIT 1"
        while database.execute("SELECT sum(size) FROM tenants").fetchone()[0] > self.capacity:
            for (tenant,) in database.execute("SELECT name FROM tenants ORDER BY size DESC").fetchall():
                if database.execute(f"DELETE FROM responses WHERE number = ({oldest})", (tenant, keep)).rowcount:
                    break

    def _remove(self, tenant: str, response_id: str) -> None:
        with self._transaction(writes=True):
            number = self._number_of(tenant, response_id, None)
            self._database.execute("DELETE FROM responses WHERE number = ?", (number,))

    def _response(self, tenant: str, response_id: str, param: str | None) -> StoredResponse:
        database = self._database
        with self._transaction(writes=False):
            number = self._number_of(tenant, response_id, param)
            body = database.execute("SELECT response, history FROM bodies WHERE number = ?", (number,))
            response, history = body.fetchone()
            output = dict(database.execute("SELECT id, item FROM items WHERE number = ? ORDER BY position", (number,)))
        self._read_at[tenant, response_id] = time.time_ns()
        return StoredResponse(response, history, output)

    def _number_of(self, tenant: str, response_id: str, param: str | None) -> int:
        query = "SELECT number FROM responses WHERE tenant = ? AND id = ?"
        row = self._database.execute(query, (tenant, response_id)).fetchone()
        if row is None:
            raise _not_stored("response", response_id, param)
        return int(row[0])

    def _items(self, tenant: str, ids: Iterable[str], max_bytes: int) -> dict[str, bytes]:
        query = "SELECT responses.id, item FROM items JOIN responses USING (number) WHERE tenant = ? AND items.id = ?"
        items = {}
        size = 0
        with self._transaction(writes=False):
            for name in dict.fromkeys(ids):
                row = self._database.execute(query, (tenant, name)).fetchone()
                if row is None:
                    raise _not_stored("item", name, "input")
                response_id, items[name] = row
                self._read_at[tenant, response_id] = time.time_ns()
                size += len(items[name])
                if size > max_bytes:
                    break
        return items


def _not_stored(kind: str, name: str, param: str | None) -> ApiError:
    causes = "it was never stored on this server, was deleted, or made room for others (--max-stored-response-bytes)"
    # The id is all that guards a response among the holders of one key, so it comes where the log leaves it out.
    return ApiError(404, "not_found", f"The {kind} was not found: {causes}. Given: {name[:100]!r}", param)
