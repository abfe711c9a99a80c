"""Stored responses under `--state-dir`: they outlive the server, and files of earlier releases keep opening.

`stored_responses/` has one sample for each format version. Never write one again: add the next.
"""

import asyncio
import json
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from shardline_common.process.errors import LaunchError
from shardline_router.dialects.responses import store
from shardline_router.dialects.responses.store import FORMAT_VERSION, Store, StoredResponse
from shardline_router.http.errors import ApiError
from tests.router.dialects.agent_turns import RESPONSES, prompt_of, reasoner
from tests.router.dialects.test_api_keys import ACME, BULK, KEYS
from tests.router.dialects.test_responses import ASK, create, results, stream
from tests.router.wire import serve

SAMPLES = Path(__file__).parent / "stored_responses"
SMALL = StoredResponse(b"{}", b"[]", {"msg_1": b"{}"})
FILLER = dict.fromkeys("abcdefghijklmnop", "a" * 500)


def database_in(state):
    return state / "responses/responses.sqlite"


async def streamed(wire, **body):
    return (await stream(wire, **body))[-1]["response"]


@pytest.mark.parametrize("ask", [create, streamed])
async def test_a_response_is_on_disk_when_the_client_has_it(tmp_path, ask):
    state, as_killed = tmp_path / "state", tmp_path / "as-killed"
    async with reasoner(tmp_path, state_dir=str(state)) as wire:
        made = await ask(wire, **ASK)
        shutil.copytree(state, as_killed)
        follow_up = ASK | {"input": results(made), "previous_response_id": made["id"]}
        await create(wire, **follow_up)
        expected = prompt_of(wire)

    async with reasoner(tmp_path, state_dir=str(as_killed)) as wire:
        assert made["store"] and (await wire.get(f"{RESPONSES}/{made['id']}")).json == made
        await create(wire, **follow_up)
        assert prompt_of(wire) == expected
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (state, state / "responses", database_in(state))]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_the_sample_of_every_format_version_opens(tmp_path, version):
    state = tmp_path / "state"
    database_in(state).parent.mkdir(parents=True)
    shutil.copy(SAMPLES / f"{version}.sqlite", database_in(state))
    sample = json.loads((SAMPLES / f"{version}.json").read_text())
    made = sample["response"]
    (tmp_path / "keys.toml").write_text(KEYS)
    async with reasoner(tmp_path, state_dir=str(state), api_keys_file=str(tmp_path / "keys.toml")) as wire:
        assert (await wire.get(f"{RESPONSES}/{made['id']}", headers=ACME)).json == made
        assert (await wire.get(f"{RESPONSES}/{made['id']}", headers=BULK)).status == 404
        follow_up = ASK | {"input": results(made), "previous_response_id": made["id"]}
        assert (await wire.post(RESPONSES, follow_up, headers=ACME)).json["store"]
        assert prompt_of(wire) == sample["next_prompt"]
        references = {"input": [{"role": "user", "content": "Light?"}, {"id": made["output"][1]["id"]}]}
        assert (await wire.post(RESPONSES, references, headers=ACME)).status == 200


def test_a_newer_or_damaged_file_is_refused_by_name_and_left_alone(tmp_path):
    Store(10_000, str(tmp_path))
    file = database_in(tmp_path)
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    newer = f"{file} have format version {FORMAT_VERSION + 1}, and this release reads up to version {FORMAT_VERSION}"
    for contents, message in [(file.read_bytes(), newer), (b"rubbish" * 1000, f"{file}: file is not a database")]:
        file.write_bytes(contents)
        with pytest.raises(LaunchError, match=message):
            Store(10_000, str(tmp_path))
        assert file.read_bytes() == contents
    with pytest.raises(LaunchError, match="--state-dir must be a directory"):
        Store(10_000, str(file))


@pytest.mark.parametrize("ask", [create, streamed])
async def test_on_a_full_disk_the_answer_says_that_it_is_not_stored(tmp_path, monkeypatch, caplog, ask):
    state = str(tmp_path / "state")
    async with serve(tmp_path, state_dir=state) as wire:
        earlier = await ask(wire, input="Hello")
    connect = sqlite3.connect

    def connect_without_room(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")  # It stays at the file's size.
        return database

    monkeypatch.setattr(store.sqlite3, "connect", connect_without_room)
    async with serve(tmp_path, state_dir=state) as wire:
        made = await ask(wire, input="Hello", previous_response_id=earlier["id"], metadata=FILLER)
        assert (made["status"], made["store"]) == ("completed", False)
        assert (await wire.get(f"{RESPONSES}/{made['id']}")).status == 404
        assert (await wire.get(f"{RESPONSES}/{earlier['id']}")).json == earlier
    assert "could not be stored: database or disk is full" in caplog.text


async def test_replicas_share_the_file_and_its_limit(tmp_path):
    replicas = [Store(10 * SMALL.size, str(tmp_path)) for _ in range(2)]
    assert all(await asyncio.gather(*(replicas[n % 2].add("", f"resp_{n}", SMALL) for n in range(16))))
    found = await asyncio.gather(*(replicas[0].response("", f"resp_{n}") for n in range(16)), return_exceptions=True)
    assert found.count(SMALL) == 10


async def test_an_id_that_is_added_again_counts_once(tmp_path):
    responses = Store(2 * SMALL.size)
    for name in ("resp_1", "resp_2", "resp_2", "resp_2"):
        await responses.add("", name, SMALL)
    assert await responses.response("", "resp_1") == SMALL


async def test_a_response_that_is_acknowledged_is_not_the_one_to_make_room():
    responses, large = Store(3 * SMALL.size), StoredResponse(b"0" * SMALL.size, b"[]", {})
    for tenant in "ab":
        await responses.add(tenant, "resp_1", SMALL)
    assert await responses.add("c", "resp_2", large)
    assert await responses.response("c", "resp_2") == large


async def test_a_deleted_response_leaves_no_text_in_the_file(tmp_path):
    responses = Store(100_000, str(tmp_path))
    await responses.add("", "resp_1", StoredResponse(b"{}", b"a secret" * 2000, {"msg_1": b"a secret"}))
    await responses.remove("", "resp_1")
    assert b"a secret" not in database_in(tmp_path).read_bytes()
    with pytest.raises(ApiError, match="not found"):
        await responses.items("", ["msg_1"], 1000)


async def test_an_id_of_any_bytes_is_not_found(tmp_path):
    async with serve(tmp_path) as wire:
        for name in ("%ff%fe", "%ed%a0%80", "%00", "'%20OR%201=1--"):
            assert (await wire.get(f"{RESPONSES}/{name}")).status == 404
        for name in (r"\ud800", r"\u0000"):
            body = f'{{"input": "Hello", "previous_response_id": "{name}"}}'
            assert (await wire.request("POST", RESPONSES, data=body)).status in (400, 404)
