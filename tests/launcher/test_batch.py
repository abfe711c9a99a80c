"""`shardline batch`: its files against the real router over a scripted model, and the whole command."""

import asyncio
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from shardline_common.process.errors import LaunchError
from shardline_common.settings import Options, Prepared
from shardline_launcher.commands.batch.failures import error_in
from shardline_launcher.commands.batch.identity import Identity
from shardline_launcher.commands.batch.ledger import open_ledger
from shardline_launcher.commands.batch.sending import send_all
from shardline_launcher.commands.client import Client, HttpReply, RequestFailed
from shardline_launcher.commands.request_file import RequestLine
from tests.checkpoints import tiny_checkpoint
from tests.router.wire import serve
from tests.server import clean_environment

# Written by `shardline batch` at commit 237baf0, with a tiny Llama whose shard was killed during the line "cut".
STORED = Path(__file__).parent / "stored_batch"
IDENTITY = Identity(Options(model_id="fake/model"), {}, "f00d")


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": f"Zürich\u2028{custom_id}", "max_tokens": 4, "temperature": 0}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def answers(path):
    return [json.loads(data) for data in path.read_bytes().splitlines()]


async def answer(wire, ledger):
    async with Client(f"127.0.0.1:{wire.port}") as client:
        await send_all(ledger, client, IDENTITY, concurrency=3, quiet=True)


@pytest.fixture
async def wire(tmp_path):
    async with serve(tmp_path, "Hello there") as wire:
        yield wire


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(wire, source, target):
    async def run(text):
        source.write_bytes(text if isinstance(text, bytes) else text.encode())
        with open_ledger(source, target) as ledger:
            await answer(wire, ledger)
        return answers(target)

    return run


async def test_any_route_is_answered_in_openais_format(batch):
    chat = line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}])
    found = await batch("\n".join([chat, line("text"), line("tgi", "/generate", inputs="Hi")]))

    bodies = {each["custom_id"]: each["response"]["body"] for each in found}
    assert bodies["chat"]["choices"][0]["message"]["content"] == "Hello there"
    assert bodies["text"]["choices"][0]["text"] == bodies["tgi"]["generated_text"] == "Hello there"
    for each in found:
        assert each.keys() == {"id", "custom_id", "response", "error", "model"}
        assert (each["response"]["status_code"], each["error"]) == (200, None)
        assert each["response"]["request_id"]


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
        lambda lines: "\n \n" + "\n\n".join(lines) + "\n\t\n",
        lambda lines: "".join(f"\ufeff{each}\n" for each in reversed(lines)),
        lambda lines: "\r".join(lines),
    ],
)
async def test_a_file_that_an_editor_saved_reads_as_the_clean_one(batch, wire, save):
    lines = [line(name) for name in "abc"]
    first = await batch(save(lines))

    assert sorted((each["custom_id"], each["error"]) for each in first) == [(name, None) for name in "abc"]
    assert await batch("\n".join(lines)) == first
    assert len(wire.shards.admits) == 3


async def test_each_bad_line_gets_an_error_that_names_it_once(batch):
    bad = {
        b'{"custom_id": "cut", ': "not JSON",
        b"[": "one object a line",
        b'{"custom_id": "put", "method": "POST "}': "not 'POST '",
        b"[1]": "not a JSON object",
        b"[" * 100_000: "nested too deeply",
        line("latin").replace("\u2028", "").encode("latin-1"): "not UTF-8",
        line("good").encode(): "line 1 has the same `custom_id`",
        line(None).encode(): "`custom_id` is required",
        line("host", "http://elsewhere.invalid/v1/completions").encode(): "must be a path",
        line("route", "/v1/nothing").encode(): "nothing is served",
        line("stream", prompt="a", stream=True).encode(): "`stream`",
        line("range", prompt="a", temperature=-1).encode(): "temperature",
        b'{"custom_id": "\\ud800", "url": "/generate", "body": []}': "`body` must be",
    }
    data = b"\n".join([line("good").encode(), b"", *bad])
    found = await batch(data)

    errors = {each["error"]["line"]: each["error"]["message"] for each in found if each["error"]}
    assert len(found) == len(errors) + 1
    for number, reason in enumerate(bad.values(), start=3):
        assert errors[number].startswith(f"Line {number}: ")
        assert reason in errors[number]
    assert await batch(data) == found


async def test_wherever_the_output_was_cut_no_line_is_lost_or_doubled(batch, target):
    text = "\n".join([line("a"), "oops", line("b"), line("c")])
    await batch(text)
    whole = target.read_bytes()
    end = whole.index(b"\n", whole.index(b"\n") + 1)

    for length, padding in [(0, 0), (1, 0), (end - 9, 0), (end, 0), (end + 1, 0), (end + 5, 0), (end + 1, 99)]:
        target.write_bytes(whole[:length] + bytes(padding))
        assert sorted(str(each["custom_id"]) for each in await batch(text)) == ["None", "a", "b", "c"]
        assert target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, length + 1) + 1])


async def test_a_file_that_is_not_this_batchs_output_is_left_alone(batch, source, target):
    await batch(line("a"))
    for content, message in [(target.read_bytes(), "has changed since"), (b"my notes", "no answer of a batch")]:
        target.write_bytes(content)
        with pytest.raises(LaunchError, match=message):
            await batch(line("a", prompt="another"))
        assert target.read_bytes() == content
    with pytest.raises(LaunchError, match="no answer of a batch"), open_ledger(source, source):
        pass


@pytest.mark.parametrize(("data", "message"), [(b"\n", "is empty"), (line("a").encode("utf-16"), "as UTF-8")])
async def test_a_file_without_requests_is_refused_whole(batch, target, data, message):
    with pytest.raises(LaunchError, match=message):
        await batch(data)
    assert not target.exists()


def test_two_batches_cannot_share_an_output(source, target):
    source.write_text(line("a"))
    with open_ledger(source, target), pytest.raises(LaunchError, match="Another batch"), open_ledger(source, target):
        pass


async def test_a_server_that_fails_is_no_lines_fault(batch, wire, target):
    await wire.service.drain()
    with pytest.raises(RequestFailed):
        await batch(line("a"))
    assert answers(target) == []


@pytest.mark.parametrize("url", ["/generate_stream", "/lightllm/generate_stream", "/lightllm/generate", "/generate/"])
async def test_a_line_during_which_the_shard_is_lost_stays_unanswered(tmp_path, source, target, url):
    source.write_text(line("a", url, **({"text": ["Hi"]} if url == "/generate/" else {"inputs": "Hi"})))

    async with serve(tmp_path, "Hello there " * 50, step_seconds=0.01) as wire:
        with open_ledger(source, target) as ledger:
            sending = asyncio.create_task(answer(wire, ledger))
            while not wire.shards.admits:
                await asyncio.sleep(0.001)
            wire.shards.kill()
            with pytest.raises(RequestFailed):
                await sending

    assert answers(target) == []


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('data: {"token": {"text": "!"}, "generated_text": "Hi!"}', None),
        ('data:{"token": {"text": "!"}, "generated_text": null, "finished": true}', None),
        ("", "stops before the end"),
        ('data: {"error": "the grammar is stuck", "error_type": "generation"}', "the grammar is stuck"),
        ('data:{"message": "the grammar is stuck"}', "the grammar is stuck"),
    ],
)
def test_only_a_stream_that_ends_has_no_error(last, message):
    reply = HttpReply.of(
        200, f'data: {{"token": {{"text": "Hi"}}, "generated_text": null}}\n\n{last}\n\n', is_stream=True
    )

    error = error_in(reply, RequestLine(3, "a", "POST", "/generate_stream", {}))

    assert error is None if message is None else message in error["message"]


async def test_a_deeply_nested_line_fails_alone(batch):
    depths = [100, *range(940, 1010, 2), 5000]
    lines = [line(str(depth), prompt="@").replace('"@"', "[" * depth + "]" * depth) for depth in depths]
    text = "\n".join([line("first"), *lines, line("last")])

    found = await batch(text)

    assert sorted(each["custom_id"] for each in found if not each["error"]) == ["first", "last"]
    assert sum("deep" in each["error"]["message"] for each in found if each["error"]) == len(depths)
    assert await batch(text) == found


async def test_an_output_of_an_earlier_release_resumes_without_its_cut_off_stream(batch, wire, target):
    *whole, cut = (STORED / "out.jsonl").read_bytes().splitlines(keepends=True)
    assert b"shard 0 is gone" in cut and json.loads(cut)["error"] is None
    target.write_bytes(b"".join([*whole[:4], cut, *whole[4:]]))
    target.chmod(0o640)

    found = await batch((STORED / "in.jsonl").read_bytes())

    assert target.read_bytes().startswith(b"".join(whole))
    added = {each["custom_id"]: each for each in found[len(whole) :]}
    assert (sorted(added), len(found), len(wire.shards.admits)) == (["cut", "left"], len(whole) + 2, 2)
    assert (added["cut"]["error"], '"finished":true' in added["cut"]["response"]["body"]) == (None, True)
    assert target.stat().st_mode & 0o777 == 0o640
    assert await batch((STORED / "in.jsonl").read_bytes()) == found


def test_the_lock_outlasts_the_removal_of_a_cut_off_stream(target):
    target.write_bytes((STORED / "out.jsonl").read_bytes())
    source = STORED / "in.jsonl"

    with open_ledger(source, target), pytest.raises(LaunchError, match="Another batch"), open_ledger(source, target):
        pass
    assert list(target.parent.iterdir()) == [target]


@pytest.fixture
def folder(tmp_path):
    """A fingerprint reads only bytes, so these need not be a model."""
    files = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}", "chat_template.jinja": "Hi"}
    for name, text in {**files, "lora/adapter_config.json": "{}", "lora/adapter_model.safetensors": "low"}.items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    return tmp_path / "model"


async def identity_of(folder, **flags):
    options = Options(model_id=str(folder), lora_adapter_dir=str(folder), **flags)
    return await Identity.of(options, Prepared(model_path=str(folder), tokenizer_path=""))


@pytest.mark.parametrize(
    ("file", "flags", "body", "is_same"),
    [
        ("README.md", {"max_total_tokens": 99, "speculate": 2, "quantize": "gptq"}, {"model": "lora"}, True),
        ("results.json", {}, {"model": "x" * 5000}, True),
        ("model.safetensors", {}, {}, False),
        ("chat_template.jinja", {}, {}, False),
        ("generation_config.json", {}, {}, False),
        ("README.md", {"quantize": "int4"}, {}, False),
        ("README.md", {"dtype": "float32"}, {}, False),
        ("README.md", {"ignore_generation_config": True}, {}, False),
        ("lora/adapter_model.safetensors", {}, {"model": "tgi"}, True),
        ("lora/adapter_model.safetensors", {}, {"model": "lora"}, False),
        ("lora/adapter_model.safetensors", {}, {"parameters": {"adapter_id": "lora"}}, False),
        ("lora/adapter_model.safetensors", {}, {"parameters": {"merged_adapters": {"ids": ["lora"]}}}, False),
    ],
)
async def test_an_output_resumes_only_with_the_model_that_began_it(folder, source, target, file, flags, body, is_same):
    source.write_text(line("a", prompt="Hi", **body))
    with open_ledger(source, target) as ledger:
        ledger.record(next(ledger.unanswered()), {"status_code": 200, "body": {}}, None, await identity_of(folder))
    moved = shutil.move(folder, folder.with_name("moved"))
    Path(moved, file).write_text("WEIGHTS")
    identity = await identity_of(Path(moved), **flags)

    with (
        open_ledger(source, target) as ledger,
        nullcontext() if is_same else pytest.raises(LaunchError, match="another"),
    ):
        ledger.check_model(identity)


async def test_a_model_in_the_hubs_cache_has_the_fingerprint_of_its_copy_without_being_read(folder, tmp_path):
    expected = (await identity_of(folder)).base
    blob = tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest()
    blob.parent.mkdir()
    blob.write_text("never read")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to(blob)

    assert (await identity_of(folder)).base == expected


def test_an_output_without_fingerprints_is_checked_by_the_name_in_its_replies(target):
    target.write_bytes((STORED / "out.jsonl").read_bytes())

    with open_ledger(STORED / "in.jsonl", target) as ledger:
        for flags in ({"model_id": "/moved/tiny-llama/"}, {"model_id": "a/b", "served_model_name": ["tiny-llama"]}):
            ledger.check_model(Identity(Options(**flags), {}, "f00d"))
        with pytest.raises(LaunchError, match="another model: tiny-llama, and this run has a/b"):
            ledger.check_model(Identity(Options(model_id="a/b"), {}, "f00d"))


@pytest.mark.long
def test_the_command_resumes_a_stored_output_and_stops_for_another_model(tmp_path, target):
    model = tiny_checkpoint("llama", tmp_path / "tiny-llama")
    target.write_bytes((STORED / "out.jsonl").read_bytes())
    command = [sys.executable, "-m", "shardline_launcher", "batch", STORED / "in.jsonl", "-o", target, "--threads", "1"]

    def run(*flags):
        result = subprocess.run([*command, "--model-id", model, *flags], env=clean_environment(), capture_output=True)
        return result.returncode, b"answers of another model" in result.stderr

    assert run() == (0, False)
    complete = target.read_bytes()
    assert len(answers(target)) == 11
    assert run() == (0, False)

    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert run() == (1, True)
    assert run("--allow-mixed-models") == (0, False)
    assert target.read_bytes() == complete
    partial = b"".join(complete.splitlines(keepends=True)[:-1])
    target.write_bytes(partial)
    assert (run(), target.read_bytes()) == ((1, True), partial)


@pytest.mark.long
def test_the_command_goes_on_after_a_kill_a_lost_shard_and_ctrl_c(tmp_path, source, target):
    body = {"max_tokens": 40, "ignore_eos": True, "n": 3}  # More answers than --max-concurrent-requests.
    source.write_text("".join(line(str(index), prompt=str(index), **body) + "\n" for index in range(300)))
    flags = ["--model-id", tiny_checkpoint("llama", tmp_path / "model"), "--max-concurrent-requests", "4"]
    command = ["env", "--default-signal=INT", sys.executable, "-m", "shardline_launcher", "batch", source, "-o", target]
    environment = clean_environment() | {"API_KEY": "for the server", "TMPDIR": str(tmp_path), "THREADS": "1"}
    environment["MAX_SHARD_RESTARTS"] = "0"

    def run(interrupt):
        written = target.stat().st_size if target.exists() else 0
        with subprocess.Popen([*command, *flags], env=environment, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and (not target.exists() or target.stat().st_size <= written):
                time.sleep(0.01)
            interrupt(psutil.Process(process.pid))
            log = process.communicate()[1]  # It ends only when the children have gone too.
        assert "Traceback" not in log
        return process.returncode, log

    def kill_shard(launcher):
        next(child for child in launcher.children() if child.cmdline()[-1] == "shardline_shard").kill()

    assert run(psutil.Process.kill)[0] == -signal.SIGKILL
    for interrupt in (kill_shard, lambda launcher: launcher.send_signal(signal.SIGINT)):
        status, log = run(interrupt)
        assert status == 1
        assert "the same command goes on from there" in log
    status, log = run(lambda _: None)

    assert (status, "300/300" in log) == (0, True)
    found = answers(target)
    assert sorted(int(each["custom_id"]) for each in found) == list(range(300))
    assert {each["response"]["body"]["usage"]["completion_tokens"] for each in found} == {120}
