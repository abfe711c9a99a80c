"""What holds on every route: bodies as people send them, limits, the key, CORS and request ids."""

import asyncio
import gzip
import json
import logging
import re
import socket
import threading
import zlib

import pytest

from shardline_common.tenants import Tenant
from shardline_router.dialects.tgi.bodies import GenerateRequest
from shardline_router.http import call
from tests.router.wire import serve

TEXT = json.dumps({"inputs": "café", "parameters": {"max_new_tokens": 2}}, ensure_ascii=False)
BODY = TEXT.encode()


@pytest.fixture
async def wire(tmp_path):
    async with serve(tmp_path, payload_limit=50_000) as wire:
        yield wire


async def in_chunks(data):
    for start in range(0, len(data), 5):
        yield data[start : start + 5]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def slots_taken(wire):
    return float(
        re.search(rb"^shardline_concurrent_requests (\S+)", wire.service.metrics.render(Tenant()), re.MULTILINE)[1]
    )


def raw_post(path, body):
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


SENT = {
    "no type": {"data": BODY, "skip_auto_headers": ["Content-Type"]},
    "curl's type": {"data": BODY, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
    "byte-order mark": {"data": TEXT.encode("utf-8-sig")},
    "utf-16": {"data": TEXT.encode("utf-16")},
    "wrong charset": {"data": BODY, "headers": {"Content-Type": "text/plain; charset=ISO-8859-1"}},
    "gzip": {"data": gzip.compress(BODY), "headers": {"Content-Encoding": "gzip"}},
    "deflate": {"data": zlib.compress(BODY), "headers": {"Content-Encoding": "deflate"}},
    "chunked": {"data": BODY, "chunked": True},
    "expect": {"data": BODY, "expect100": True},
    "whole float": {"data": BODY.replace(b"2", b"2.0")},
    "quoted number": {"data": BODY.replace(b"2", b'"2"')},
    "nulls": {"data": BODY.replace(b"2", b'2, "stop": null, "details": null, "grammar": null, "new": null')},
}


@pytest.mark.parametrize("form", SENT)
async def test_a_body_as_people_send_it_gives_the_clean_result(wire, form):
    reply = await wire.post("/generate", **SENT[form])

    assert reply.json["generated_text"] == " the light"
    assert wire.service.tokenizer.decode(wire.admitted.token_ids) == "café"
    assert "x-ignored-parameters" not in reply.headers


REFUSED = {
    "empty": (b"", {}, 400, "the body is empty"),
    "form": (b"inputs=Hello", {}, 400, "not valid JSON"),
    "trailing comma": (b'{"inputs": "a",\n}', {}, 400, "line "),
    "NaN": (b'{"inputs": "a", "parameters": {"top_p": NaN}}', {}, 400, "NaN"),
    "half a surrogate": (rb'{"inputs": "\ud83d"}', {}, 400, "surrogate"),
    "latin-1": (TEXT.encode("latin-1"), {}, 400, "not valid UTF-8: byte 0xe9"),
    "list": (b'["Hello"]', {}, 422, "must be a JSON object, not a list"),
    "no inputs": (b'{"prompt": "a"}', {}, 422, "`inputs` is required"),
    "list of inputs": (b'{"inputs": ["a"]}', {}, 422, "`inputs` should be a valid string. Given: a list"),
    "fraction": (BODY.replace(b"2", b"2.5"), {}, 422, "`parameters.max_new_tokens` should be a valid integer"),
    "boolean": (BODY.replace(b"2", b"true"), {}, 422, "should be a number, not true or false"),
    "quoted NaN": (b'{"inputs": "a", "parameters": {"top_p": "NaN"}}', {}, 422, "should be a finite number"),
    "deep": (b'{"a":' * 65 + b"1" + b"}" * 65, {}, 400, "--max-json-depth"),
    "deeper than the parser": (b"[" * 5000 + b"]" * 5000, {}, 400, "--max-json-depth"),
    "large": (b" " * 50_001, {}, 413, "--payload-limit"),
    "gzip bomb": (gzip.compress(b" " * 10**7), {"Content-Encoding": "gzip"}, 413, "once decompressed"),
    "false gzip": (BODY, {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
    "cut gzip": (gzip.compress(BODY)[:-9], {"Content-Encoding": "gzip"}, 400, "cut short"),
    "undeclared gzip": (gzip.compress(BODY), {}, 400, "name any compression in Content-Encoding"),
    "raw deflate": (zlib.compress(BODY, wbits=-15), {"Content-Encoding": "deflate"}, 400, "not valid deflate"),
    "brotli": (BODY, {"Content-Encoding": "br"}, 415, "'br' is not supported"),
}


@pytest.mark.parametrize("form", REFUSED)
async def test_a_bad_body_is_refused_with_its_cause(wire, form):
    data, headers, status, message = REFUSED[form]

    reply = await wire.post("/generate", data=data, headers=headers)

    assert (reply.status, reply.json["error_type"]) == (status, "validation")
    assert message in reply.json["error"]
    assert (await wire.generate()).status == 200


async def test_a_body_of_countless_lists_is_refused_but_a_text_of_brackets_is_not(tmp_path):
    async with serve(tmp_path) as wire:
        lists = await wire.post("/generate", {"inputs": "Hello", "padding": [[]] * 60_000})
        text = await wire.post("/generate", {"inputs": "Hello", "padding": '"[]\\' * 60_000})

    assert (lists.status, text.status) == (413, 200)


async def test_the_size_limit_holds_without_a_content_length(wire):
    assert (await wire.post("/generate", data=in_chunks(BODY))).status == 200
    assert (await wire.post("/generate", data=BODY + b" " * 50_000, chunked=True)).status == 413


async def test_unknown_parameters_are_named_in_a_header_and_once_in_the_log(wire, caplog):
    body = {"inputs": "Hello", "temperature": 2, "parameters": {"max_tokens": 1, "new\nline": 1, "api_token": "secret"}}

    replies = [await wire.post(path, body) for path in ("/generate", "/generate_stream")]

    for reply in replies:
        assert reply.status == 200
        named = "temperature, parameters.max_tokens, parameters.new%0Aline, parameters.api_token"
        assert reply.headers["x-ignored-parameters"] == named
    logged = [record.parameter for record in caplog.records if hasattr(record, "parameter")]
    assert len(logged) == len(set(logged)) == 4
    assert "secret" not in repr([vars(record) for record in caplog.records])


async def test_a_flood_of_unknown_names_fits_in_a_header(wire):
    reply = await wire.post("/generate", {"inputs": "Hello"} | {f"{index}{'é' * 10}": 1 for index in range(500)})

    assert reply.status == 200
    assert len(reply.headers["x-ignored-parameters"]) < 4096


async def test_a_request_id_is_kept_or_made_and_is_logged(wire, caplog):
    caplog.set_level(logging.INFO)
    for path in ("/generate", "/generate_stream", "/nowhere"):
        reply = await wire.post(path, {"inputs": "Hello"}, headers={"x-request-id": "abc-1"})
        assert reply.headers["x-request-id"] == "abc-1"

    assert sum(getattr(record, "request_id", "") == "abc-1" for record in caplog.records) == 3
    assert len({(await wire.get("/health")).headers["x-request-id"] for _ in range(3)}) == 3


async def test_the_key_guards_all_but_probes_info_metrics_and_pages(tmp_path):
    async with serve(tmp_path, api_key="Secret") as wire:
        paths = (await wire.get("/api-doc/openapi.json")).json["paths"]
        replies = {(method, path): await wire.request(method, path) for path in paths for method in paths[path]}
        offers = ["Bearer Secret", "bearer Secret", "Bearer secret", "Secret", "Basic Secret", "Bearer Sécret"]
        tried = [await wire.post("/generate", {"inputs": "Hi"}, headers={"Authorization": each}) for each in offers]
        pages = [await wire.get(path) for path in ("/playground", "/docs", "/static/swagger-ui-bundle.js")]
        assert (await wire.post("/lightllm/v1/completions")).status == 401

    unguarded = {key for key, reply in replies.items() if reply.status != 401}
    assert {method for method, _ in unguarded} == {"get"}
    assert {path.removeprefix("/lightllm") for _, path in unguarded} == {
        *("/", "/health", "/ping", "/live", "/info", "/metrics"),
        *("/healthz", "/liveness", "/readiness", "/get_model_name", "/api/version"),
    }
    assert unguarded == {(method, path) for method, path in replies if "security" not in paths[path][method]}
    assert [reply.status for reply in tried] == [200, 200, 401, 401, 401, 401]
    assert [page.status for page in pages] == [200] * 3


@pytest.mark.parametrize(
    ("allowed", "expected"), [([], "*"), (["https://a.example/"], "https://a.example"), (["https://b.example"], None)]
)
async def test_cors_lets_an_allowed_page_send_its_key_and_read_errors(tmp_path, allowed, expected):
    origin = {"Origin": "https://a.example"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with serve(tmp_path, cors_allow_origin=allowed, api_key="k") as wire:
        preflight = await wire.request("OPTIONS", "/v1/chat/completions", headers=origin | asked)
        refusal = await wire.post("/generate", headers=origin)
        stream = await wire.post("/generate_stream", {"inputs": "Hi"}, headers=origin | {"Authorization": "Bearer k"})

    assert (preflight.status, refusal.status, stream.status) == ((204, 401, 200) if expected else (403, 403, 403))
    assert {reply.headers.get("Access-Control-Allow-Origin") for reply in (preflight, refusal, stream)} == {expected}
    assert preflight.headers.get("Access-Control-Allow-Headers") == (expected and "authorization")


async def test_a_wrong_path_or_method_is_answered_in_json(wire):
    missing, wrong, openai = await wire.get("/generat"), await wire.get("/generate"), await wire.post("/v1/files")

    assert (missing.status, missing.json["error_type"]) == (404, "not_found")
    assert (wrong.status, wrong.headers["Allow"]) == (405, "POST")
    assert (openai.status, openai.json["error"]["type"]) == (404, "invalid_request_error")


async def test_only_a_browser_is_sent_to_the_playground(wire):
    browser = await wire.get("/", headers={"Accept": "text/html,*/*", "User-Agent": "Mozilla/5.0"})
    probe = await wire.get("/", headers={"Accept": "text/html,*/*", "User-Agent": "Java/17"})

    assert (browser.status, browser.headers["Location"]) == (302, "playground")
    assert (probe.status, probe.data) == (200, b"")


async def test_small_bodies_do_not_wait_for_the_work_on_huge_ones(wire):
    release = threading.Event()
    workers = range(wire.service.settings.validation_workers)
    huge = [asyncio.create_task(wire.service.offload(release.wait)) for _ in workers]
    bodies = {
        "/generate": {"inputs": "Hello"},
        "/tokenize": {"inputs": "Hello"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
        "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}]},
        "/v1/responses": {"input": "Hello", "tools": [{"name": "lamp"}]},
    }
    try:
        async with asyncio.timeout(20):
            assert [(await wire.post(path, body)).status for path, body in bodies.items()] == [200] * 5
    finally:
        release.set()
        await asyncio.gather(*huge)


async def test_a_bug_is_a_500_and_is_not_counted_as_the_clients_fault(wire, monkeypatch):
    monkeypatch.setattr(GenerateRequest, "to_request", lambda *_: 1 / 0)

    reply = await wire.generate()

    assert (reply.status, reply.json["error_type"]) == (500, "incomplete_generation")
    assert b'tgi_request_failure{err="incomplete"} 1.0' in wire.service.metrics.render(Tenant())


async def test_an_idle_stream_gets_comments(wire, monkeypatch):
    monkeypatch.setattr(call, "KEEP_ALIVE_SECONDS", 0.01)
    wire.shards.running.clear()
    async with wire.session.post("/generate_stream", json={"inputs": "Hello"}) as response:
        assert await response.content.readline() == b":\n"
        wire.shards.running.set()
        assert b'"finished":true' in await response.read()


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
async def test_a_client_that_leaves_frees_its_slot(wire, path):
    wire.shards.running.clear()
    _, writer = await asyncio.open_connection("127.0.0.1", wire.port)
    writer.write(raw_post(path, {"inputs": "Hello"}))
    await until(lambda: slots_taken(wire) == 1)

    writer.close()

    await until(lambda: slots_taken(wire) == 0)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"POST /generate HTTP/1.1\r\nHost: te", b""),
        (raw_post("/generate", {"inputs": "Hello"})[:-3], b"HTTP/1.1 408 Request Timeout\r\n"),
        (b"GET / HTTP/1.1\r\nno colon\r\n\r\n", b"HTTP/1.0 400 Bad Request\r\n"),
    ],
)
async def test_a_slow_or_broken_sender_is_cut_off(tmp_path, sent, answer):
    async with serve(tmp_path, client_timeout=0.1) as wire:
        reader, writer = await asyncio.open_connection("127.0.0.1", wire.port)
        writer.write(sent)

        assert await asyncio.wait_for(reader.readline(), 20) == answer
        writer.close()


async def test_neither_an_idle_connection_nor_a_slow_answer_counts_as_a_slow_client(tmp_path):
    async with serve(tmp_path, client_timeout=0.1, step_seconds=0.03) as wire:
        reader, writer = await asyncio.open_connection("127.0.0.1", wire.port)
        for _ in range(2):
            await asyncio.sleep(0.2)
            writer.write(raw_post("/generate", {"inputs": "Hello"}))
            assert b"200 OK" in await reader.readuntil(b"sleeps")
        writer.close()


async def test_a_client_that_stops_reading_is_dropped(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    parameters = {"ignore_eos": True, "top_n_tokens": 20, "return_k_alternatives": 20}
    async with serve(tmp_path, client_timeout=0.2, info={"max_positions": 8000, "max_drafts": 15}) as wire:
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", wire.port))
            client.sendall(raw_post("/generate_stream", {"inputs": "Hello", "parameters": parameters}))

            await until(lambda: "to read its reply" in caplog.text)
            await until(lambda: slots_taken(wire) == 0)


@pytest.mark.parametrize("model", [["a"], {"name": "a"}])
async def test_a_route_without_a_model_field_ignores_any_value_of_it(tmp_path, model):
    async with serve(tmp_path) as wire:
        reply = await wire.post("/generate", {"inputs": "Hello", "model": model})

    assert (reply.status, reply.headers.get("x-ignored-parameters")) == (200, "model")
