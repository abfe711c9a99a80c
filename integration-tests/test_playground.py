"""The playground and /docs in Chromium. Each `browse` runs in the clients' environment, where Playwright is."""

import asyncio
import json
import subprocess

import pytest

from tests import clients, programs
from tests.router.fakes import write_tokenizer
from tests.router.wire import serve


@pytest.fixture(scope="module", autouse=True)
def browser():
    """Start one browser, and leave a way to open its pages where the functions that are sent later can import it."""

    def start(chromium):
        import sys
        import types
        from contextlib import contextmanager

        from playwright.sync_api import expect, sync_playwright

        playwright = sync_playwright().start()
        browser = playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=60_000)

        @contextmanager
        def visit(url, path):
            with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
                page, faults = context.new_page(), []
                page.on("pageerror", lambda error: faults.append(str(error)))
                page.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
                page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
                page.goto(url + path, wait_until="networkidle")
                yield page
                assert not faults, faults

        sys.modules["browsing"] = types.SimpleNamespace(visit=visit, stop=lambda: (browser.close(), playwright.stop()))

    def stop():
        import browsing

        browsing.stop()

    clients.run(start, str(programs.find("chromium")))
    yield
    clients.run(stop)


def test_a_chat_streams_shows_alternatives_and_can_be_repeated_with_curl(smollm):
    def browse(url):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/") as page:
            assert page.url == f"{url}/playground"
            expect(page.locator("#model")).to_contain_text("SmolLM2-135M-Instruct")
            page.get_by_label("Temperature").fill("0")
            page.get_by_label("Max tokens").fill("6")
            for message in ("Name a river.", "What's its length?"):
                page.get_by_label("Prompt", exact=True).fill(message)
                page.keyboard.press("Enter")
                expect(page.get_by_role("button", name="Send")).to_be_visible()
            expect(page.locator("#speed")).to_contain_text("6 tokens")

            answer = page.locator(".assistant").nth(1)
            answer.locator(".token").first.hover()
            expect(page.locator("#alternatives .candidate")).to_have_count(5)
            page.get_by_role("button", name="Copy as curl").click()
            expect(page.get_by_role("button", name="Copied")).to_be_visible()
            return {
                "text": answer.text_content(),
                "colours": answer.locator(".token").evaluate_all("all => all.map(t => getComputedStyle(t).background)"),
                "curl": page.evaluate("navigator.clipboard.readText()"),
            }

    seen = clients.run(browse, smollm.url)

    repeated = subprocess.run(seen["curl"], shell=True, check=True, capture_output=True, env=clients.environment())
    assert json.loads(repeated.stdout)["choices"][0]["message"]["content"] == seen["text"]
    assert "Name a river." in seen["curl"]
    assert len(set(seen["colours"])) > 1


async def test_markup_stays_text_drafts_are_marked_and_the_key_is_asked_for(tmp_path):
    def browse(url, markup):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            page.get_by_text("Raw prompt").click()
            page.get_by_label("Prompt", exact=True).fill("<b>Hello</b>")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("alert")).to_contain_text("API key")

            page.get_by_label("API key").fill("sesame")
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".raw")).to_have_text(f"<b>Hello</b>{markup}<|im_end|>")
            page.locator(".token").first.hover()
            expect(page.locator(".candidate.chosen")).to_have_text(f'"{markup}"')
            assert page.locator("img, b").count() == 0
            assert page.locator(".token.speculated").count() == 1
            expect(page.get_by_role("alert")).to_be_hidden()

            page.get_by_role("button", name="Copy as curl").click()
            expect(page.get_by_role("button", name="Copied")).to_be_visible()
            return page.evaluate("navigator.clipboard.readText()")

    markup = "<img src=x onerror=alert(1)>"
    write_tokenizer(tmp_path, added_tokens=[markup])
    async with serve(tmp_path, markup, api_key="sesame", info={"max_drafts": 3}) as wire:
        curl = await asyncio.to_thread(clients.run, browse, f"http://127.0.0.1:{wire.port}", markup)

    assert "$API_KEY" in curl
    assert "sesame" not in curl


def test_stop_cancels_the_generation(smollm):
    def browse(url):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            page.get_by_text("Raw prompt").click()
            page.get_by_label("Temperature").fill("0")
            page.get_by_label("Max tokens").fill("5000")
            page.get_by_label("Prompt", exact=True).fill("la " * 20)
            page.get_by_role("button", name="Send").click()
            page.locator(".token").first.wait_for()
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_role("button", name="Send")).to_be_visible()
            expect(page.get_by_role("alert")).to_be_hidden()

    failures = smollm.metrics()["tgi_request_failure"]

    clients.run(browse, smollm.url)

    smollm.wait_for(lambda: smollm.metrics()["tgi_request_failure"] == failures + 1, timeout=20)


def test_the_api_documentation_renders_offline_and_its_example_works(smollm):
    def browse(url):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/docs") as page:
            page.locator('[data-path="/generate"]').click()
            page.get_by_role("button", name="Try it out").click()
            page.get_by_role("button", name="Execute").click()
            expect(page.locator(".live-responses-table")).to_contain_text("generated_text")

    clients.run(browse, smollm.url)
