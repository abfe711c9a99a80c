"""The playground and /docs in Chromium. Each `browse` runs in the clients' environment, where Playwright is."""

import asyncio
import json
import subprocess

import pytest

from tests import clients, programs
from tests.router.chat.chat_families import FAMILIES
from tests.router.fakes import write_tokenizer
from tests.router.http.test_several_models import stack  # noqa: F401
from tests.router.wire import SENTENCE, serve
from tests.server import launch
from tests.vision import picture, tiny_vision_checkpoint

pytestmark = pytest.mark.long


async def in_browser(browse, wire, *arguments):
    return await asyncio.to_thread(clients.run, browse, f"http://127.0.0.1:{wire.port}", *arguments)


def run_curl(command, **variables):
    # Through standard input, since a command with a picture is longer than an argument can be.
    environment = clients.environment() | variables
    shell = subprocess.run(["sh"], input=command.encode(), check=True, capture_output=True, env=environment)
    return json.loads(shell.stdout)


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
        def visit(url, path, **options):
            with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
                page, faults = context.new_page(), []
                page.on("pageerror", lambda error: faults.append(str(error)))
                page.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
                page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
                page.goto(url + path, wait_until="networkidle")
                yield page
                assert not faults, faults

        def send(page, prompt):
            """Send a prompt, and wait for the end of its answer."""
            page.get_by_label("Prompt", exact=True).fill(prompt)
            page.get_by_role("button", name="Send").click()
            expect(page.locator("#transcript")).to_have_attribute("aria-busy", "false")

        def copy(page):
            page.evaluate("navigator.clipboard.writeText('')")
            page.locator("#copy").click()
            while not (command := page.evaluate("navigator.clipboard.readText()")):
                page.wait_for_timeout(20)
            return command

        def choose(page, *files):
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Add picture").click()
            chooser.value.set_files(files)

        def stop():
            browser.close()
            playwright.stop()

        sys.modules["browsing"] = types.SimpleNamespace(visit=visit, send=send, copy=copy, choose=choose, stop=stop)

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


async def test_a_server_with_several_models_offers_those_that_generate(stack):  # noqa: F811
    def browse(url):
        from browsing import copy, send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            choice = page.get_by_label("Model")
            expect(choice.locator("option")).to_have_text(["a", "b"])
            send(page, "Hello")
            choice.select_option("b")
            send(page, "Again")
            expect(page.locator(".assistant .token").last).to_be_visible()
            page.reload()
            expect(choice).to_have_value("b")
            return copy(page)

    served = await stack({"a": {}, "b": {}, "embedder": {}}, max_loaded_models=2)
    assert '"model":"b"' in await in_browser(browse, served.wire)
    assert [len(served.sources[name].shards.admits) for name in "ab"] == [1, 1]


async def test_markup_stays_text_drafts_are_marked_and_the_key_is_asked_for(tmp_path):
    def browse(url, markup):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            page.get_by_text("Raw prompt").click()
            page.get_by_label("Prompt", exact=True).fill("<b>Hello</b>")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("alert")).to_contain_text("API key")

            page.get_by_label("API key").fill("barley")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("alert")).to_contain_text("The key was refused")

            page.get_by_label("API key").fill("sesame")
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".raw")).to_have_text(f"<b>Hello</b>{markup} there<|im_end|>")
            page.locator(".token").first.hover()
            expect(page.locator(".candidate.chosen")).to_have_text(f'"{markup}"')
            assert page.locator("img, b").count() == 0
            assert page.locator(".token.speculated").count() == 1
            expect(page.get_by_role("alert")).to_be_hidden()

            page.get_by_role("button", name="Copy as curl").click()
            expect(page.get_by_role("button", name="Copied: set $API_KEY")).to_be_visible()
            return page.evaluate("navigator.clipboard.readText()")

    markup = "<img src=x onerror=alert(1)>"
    write_tokenizer(tmp_path, added_tokens=[markup])
    async with serve(tmp_path, f"{markup} there", api_key="sesame", info={"max_drafts": 3}) as wire:
        curl = await asyncio.to_thread(clients.run, browse, f"http://127.0.0.1:{wire.port}", markup)
        reply = await asyncio.to_thread(run_curl, curl, API_KEY="sesame")

    assert reply["choices"][0]["text"].startswith(markup) and "sesame" not in curl
    with pytest.raises(subprocess.CalledProcessError) as unset:
        run_curl(curl, API_KEY="")
    assert b"set it to your API key" in unset.value.stderr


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

        examples = {"/generate": "generated_text", "/v1/chat/completions": "assistant", "/tokenize": " ferry"}
        with visit(url, "/docs") as page:
            for path, expected in examples.items():
                route = page.locator(f'.opblock:has([data-path="{path}"])')
                route.locator("[data-path]").click()
                route.locator(".try-out__btn").click()
                route.locator(".execute").click()
                expect(route.locator(".live-responses-table")).to_contain_text(expected)

    clients.run(browse, smollm.url)


def test_a_copied_command_repeats_a_sampled_answer_whatever_its_seed_and_stop(smollm):
    def browse(url):
        from browsing import copy, send, visit

        seen = []
        with visit(url, "/playground") as page:
            page.get_by_label("Temperature").fill("1.5")
            page.get_by_label("Max tokens").fill("12")
            for seed, stop in (("", ""), ("18446744073709551615", "e")):
                page.get_by_label("Seed").fill(seed)
                page.get_by_label("Stop at").fill(stop)
                for mode, shown in (("Chat", ".assistant"), ("Raw prompt", ".raw")):
                    page.get_by_text(mode, exact=True).click()
                    send(page, "Name a river.")
                    tokens = page.locator(shown).last.locator(".token:not(.special)")
                    seen.append(["".join(tokens.all_text_contents()), copy(page)])
        return seen

    seen = clients.run(browse, smollm.url)

    for text, command in seen:
        (choice,) = run_curl(command)["choices"]
        assert text == (choice["message"]["content"] if "message" in choice else choice["text"])
    assert all("18446744073709551615" in command for _, command in seen[2:])
    assert any(text for text, _ in seen[:2])  # Without a seed, one may end at its first token.


async def test_alternatives_open_by_key_or_by_tap_and_stay_open(tmp_path):
    def browse(url):
        from browsing import send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground", has_touch=True) as page:
            chosen = page.locator(".candidate.chosen")
            send(page, "Hello")
            page.get_by_label("Chat").focus()
            page.keyboard.press("Tab")
            expect(chosen).to_have_text('" the"')
            page.keyboard.press("ArrowRight")
            expect(chosen).to_have_text('" light"')
            page.keyboard.press("Tab")
            expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
            expect(chosen).to_be_hidden()

            page.locator(".token").last.tap()
            page.wait_for_timeout(100)
            assert chosen.is_visible() and chosen.text_content() == '" sleeps"'
            page.keyboard.press("Escape")
            expect(chosen).to_be_hidden()

    async with serve(tmp_path) as wire:
        await in_browser(browse, wire)


async def test_a_conversation_outlasts_a_change_of_mode_and_of_page_and_a_double_click_sends_once(tmp_path):
    def browse(url, answer):
        from browsing import send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            page.get_by_label("Prompt", exact=True).fill("Hello")
            page.get_by_role("button", name="Send").dblclick()
            expect(page.locator("#speed")).to_contain_text("6 tokens")
            page.get_by_text("Raw prompt").click()
            expect(page.locator(".turn")).to_have_count(0)
            page.get_by_text("Chat", exact=True).click()
            page.get_by_label("Max tokens").fill("77")
            page.get_by_role("link", name="API").click()
            page.wait_for_url("**/docs")
            page.go_back()
            expect(page.locator(".turn")).to_have_text(["Hello", answer])
            page.locator(".token").first.hover()
            expect(page.locator(".candidate")).to_have_count(5)
            send(page, "Hello there")
            page.get_by_role("button", name="Clear").click()
            page.reload()
            expect(page.locator("#model")).to_contain_text("fake")
            expect(page.locator(".turn")).to_have_count(0)

    async with serve(tmp_path, step_seconds=0.02) as wire:
        await in_browser(browse, wire, SENTENCE)
        _, second = wire.shards.admits

    assert SENTENCE in wire.service.tokenizer.decode(second.token_ids) and second.limits.max_new_tokens == 77


async def test_the_view_follows_a_long_answer_with_a_layout_for_each_frame_and_not_each_token(tmp_path):
    def browse(url):
        from browsing import send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            devtools = page.context.new_cdp_session(page)
            devtools.send("Performance.enable")
            page.get_by_text("Raw prompt").click()
            page.get_by_label("Max tokens").fill("3000")
            send(page, "Hello\n" * 45)
            expect(page.locator("#speed")).to_contain_text("3000 tokens")
            expect(page.locator(".token").last).to_be_in_viewport()
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "LayoutCount")

    async with serve(tmp_path, " la" * 3000, info={"max_positions": 4096, "max_drafts": 15}) as wire:
        assert await in_browser(browse, wire) < 500


async def test_failures_are_told_in_plain_words(tmp_path):
    def browse(url):
        from browsing import send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            alert = page.get_by_role("alert")
            for mode in ("Chat", "Raw prompt"):
                page.get_by_text(mode, exact=True).click()
                for length in (3000, 70_000):
                    send(page, "x" * length)
                    expect(alert).to_contain_text("The prompt is too long")
                    assert "`" not in alert.text_content() and "Shorten" in alert.text_content()
                    expect(page.get_by_label("Prompt", exact=True)).to_have_value("x" * length)

            logprobs = '{"tokens": ["a"], "token_logprobs": [0], "top_logprobs": [{"a": 0}]}'
            event = f'{{"choices": [{{"text": "a", "logprobs": {logprobs}}}]}}'
            page.route("**/v1/completions", lambda route: route.fulfill(body=f"data: {event}\n\n"))
            send(page, "Hello")
            expect(alert).to_contain_text("The connection to the server was lost")
            expect(page.locator(".raw")).to_have_text("Helloa")
            expect(page.locator(".note")).to_have_text("Interrupted.")
            page.route("**/v1/completions", lambda route: route.abort())
            send(page, "Hello")
            expect(alert).to_contain_text("The server cannot be reached")

    async with serve(tmp_path) as wire:
        await in_browser(browse, wire)


async def test_reasoning_is_shown_apart_and_is_not_sent_back(tmp_path):
    def browse(url):
        from browsing import copy, send, visit

        with visit(url, "/playground") as page:
            send(page, "Hello")
            page.get_by_label("Prompt", exact=True).fill("Why?")
            texts = [
                "".join(page.locator(f"{part} .token").all_text_contents()) for part in (".reasoning", ".assistant")
            ]
            return [*texts, copy(page)]

    FAMILIES["reasoning"].write(tmp_path)
    async with serve(tmp_path, "<think>\nthink of a river\n</think>\n\nthe Vistula", info={"max_drafts": 2}) as wire:
        reasoning, answer, command = await in_browser(browse, wire)

    assert (reasoning, answer) == ("think of a river", "the Vistula")
    assert "Vistula" in command and "river" not in command


def test_a_vision_model_takes_a_photograph_that_is_larger_than_a_body_may_be(tmp_path):
    def browse(url, photograph, text):
        from browsing import choose, copy, send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            for file in (text, photograph):
                choose(page, file)
                expect(page.locator("#error" if file == text else "#pictures img")).to_be_visible()
            page.get_by_label("Max tokens").fill("8")
            send(page, "What is this?")
            expect(page.get_by_role("alert")).to_be_hidden()
            expect(page.locator(".user img")).to_have_count(1)
            return page.locator(".assistant").text_content(), copy(page)

    photograph, text = tmp_path / "photograph.bmp", tmp_path / "notes.png"
    picture().resize((2000, 1500)).save(photograph)
    text.write_text("not a picture")
    with launch(tiny_vision_checkpoint(tmp_path / "model"), "--threads", 1, "--max-batch-total-tokens", 4096) as server:
        answer, command = clients.run(browse, server.url, str(photograph), str(text))

        assert "data:image/jpeg" in command
        assert run_curl(command)["choices"][0]["message"]["content"] == answer


@pytest.fixture(scope="module")
def vision_files(tmp_path_factory):
    """A checkpoint for the scripted shard, with a picture and a file that is none beside it."""
    directory = tiny_vision_checkpoint(tmp_path_factory.mktemp("vision"))
    picture().save(directory / "good.png")
    picture(1, (300, 200)).save(directory / "large.png")
    (directory / "bad.png").write_text("not a picture")
    return directory


async def test_what_is_sent_is_what_the_composer_shows(vision_files):
    def browse(url, folder):
        from browsing import choose, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            thumbnails, box = page.locator("#pictures img"), page.get_by_label("Prompt", exact=True)
            choose(page, f"{folder}/good.png", f"{folder}/bad.png", f"{folder}/good.png")
            expect(page.get_by_role("alert")).to_contain_text("bad.png")
            expect(thumbnails).to_have_count(2)
            page.get_by_label("Remove picture").first.click()
            box.fill("Unsent")
            page.get_by_role("button", name="Clear").click()
            expect(thumbnails).to_have_count(1)
            expect(box).to_have_value("Unsent")

            # A picture that is still being read, and no text.
            page.evaluate("""() => {
                const decode = createImageBitmap;
                const released = new Promise((resolve) => (window.release = resolve));
                window.createImageBitmap = (file) => released.then(() => decode(file));
            }""")
            box.fill("")
            choose(page, f"{folder}/good.png")
            expect(page.locator("#pictures")).to_contain_text("Reading good.png")
            page.get_by_role("button", name="Send").click()
            expect(page.get_by_role("button", name="Stop")).to_be_visible()
            page.evaluate("release()")
            expect(page.locator("#transcript")).to_have_attribute("aria-busy", "false")
            expect(page.locator(".user img")).to_have_count(2)
            expect(thumbnails).to_have_count(0)

    async with serve(vision_files, info={"modalities": ["image"]}) as wire:
        await in_browser(browse, wire, str(vision_files))
        (admit,) = wire.shards.admits

    assert len(admit.media) == 2


async def test_a_request_that_is_too_large_names_its_largest_part(vision_files):
    def browse(url, photograph):
        from browsing import choose, send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            alert = page.get_by_role("alert")
            choose(page, *[photograph] * 3)
            send(page, "Hello")
            expect(alert).to_contain_text("in one request. Remove a picture.")
            for _ in range(3):
                page.get_by_label("Remove picture").first.click()
            for length, refusal in ((30_000, "in one request"), (3000, "The prompt is too long")):
                page.get_by_label("System message").fill("~" * length)
                send(page, "Hello")
                expect(alert).to_contain_text(refusal)
                expect(alert).to_contain_text("Shorten the system message")
            page.get_by_label("System message").fill("")
            send(page, "~" * 1500)
            send(page, "~" * 1000)
            expect(alert).to_contain_text("Clear the chat")

    photograph = vision_files / "large.png"
    assert 3 * photograph.stat().st_size > 20_000
    async with serve(vision_files, info={"modalities": ["image"]}, payload_limit=20_000) as wire:
        await in_browser(browse, wire, str(photograph))


async def test_waiting_is_shown_and_a_message_that_got_no_answer_comes_back(tmp_path):
    def browse(url):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            box = page.get_by_label("Prompt", exact=True)
            box.fill("Hello")
            box.press("Enter")
            expect(page.locator(".note")).to_have_text("Waiting for the model…")
            box.fill("And then")
            page.get_by_role("button", name="Stop").click()
            expect(box).to_have_value("Hello\n\nAnd then")
            expect(page.locator(".turn")).to_have_count(0)

            box.press("Enter")
            expect(page.locator(".note")).to_have_text("Waiting for the model…")
            page.reload()
            # It is in the box if the browser ended the request before it left the page.
            assert box.input_value() + "".join(page.locator(".user").all_text_contents()) == "Hello\n\nAnd then"

    async with serve(tmp_path) as wire:
        wire.shards.running.clear()
        await in_browser(browse, wire)


async def test_an_answer_that_is_not_whole_says_so_and_an_empty_one_is_not_sent_back(tmp_path):
    def browse(url):
        from browsing import copy, send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            box = page.get_by_label("Prompt", exact=True)
            send(page, "Hello")
            send(page, "Hush")
            page.get_by_label("Max tokens").fill("1")
            send(page, "Sing")
            expect(page.locator("#speed")).to_contain_text("1 token ·")
            page.get_by_label("Max tokens").fill("1000")
            for interrupt in (page.get_by_role("button", name="Stop").click, page.reload):
                box.fill("Sing")
                box.press("Enter")
                page.locator(".assistant").last.locator(".token").first.wait_for()
                interrupt()
                expect(page.get_by_role("button", name="Send")).to_be_visible()
            box.fill("More")
            return page.locator(".note").all_text_contents(), copy(page)

    def reply(prompt):
        message = prompt.rsplit("user\n", 1)[1].split("<")[0]
        return {"Hello": SENTENCE, "Hush": "", "Sing": " la" * 1000}[message]

    async with serve(tmp_path, reply, step_seconds=0.05) as wire:
        notes, command = await in_browser(browse, wire)

    cut_off = "Cut off by Max tokens, or by the end of the context."
    assert notes == ["", "The model gave no answer.", cut_off, "Stopped.", "Interrupted."]
    assert command.count('"role":"user"') == 6 and command.count('"role":"assistant"') == 4


def test_percentages_are_the_models_own_in_both_modes(smollm):
    def browse(url, prompts):
        from browsing import send, visit

        seen = []
        with visit(url, "/playground") as page:
            page.get_by_label("Max tokens").fill("1")
            for mode, temperature, top_k in (("Chat", "0", ""), ("Raw prompt", "0", ""), ("Raw prompt", "0.3", "1")):
                page.get_by_text(mode, exact=True).click()
                page.get_by_label("Temperature").fill(temperature)
                page.get_by_label("Top-k").fill(top_k)
                send(page, prompts[mode])
                page.locator(".token").first.focus()
                seen.append(page.locator("#alternatives :is(.candidate, .share)").all_text_contents())
        return seen

    question = "What is 2 + 2?"
    templated = smollm.post("/chat_tokenize", {"messages": [{"role": "user", "content": question}]})["templated_text"]

    chat, raw, filtered = clients.run(browse, smollm.url, {"Chat": question, "Raw prompt": templated})

    assert chat == raw == filtered and len(chat) == 10


@pytest.mark.parametrize("mode", ["Chat", "Raw prompt"])
async def test_every_token_can_be_tapped_on_a_phone_and_its_alternatives_fit(mode, tmp_path):
    def browse(url, mode, answer):
        from browsing import send, visit
        from playwright.sync_api import expect

        with visit(url, "/playground/", viewport={"width": 390, "height": 700}, has_touch=True) as page:
            page.get_by_text(mode, exact=True).click()
            send(page, "Hello")
            tokens = page.locator(".token:not(.special)").all()
            assert "".join(token.text_content() for token in tokens).startswith(answer)
            reached = 0
            for token in tokens:
                assert token.evaluate("token => token.getClientRects()[0].width") > 3, token.text_content()
                token.focus()
                expect(page.locator("#alternatives")).to_be_in_viewport(ratio=1)
                expect(page.locator(".share").first).to_be_in_viewport(ratio=1)
                reached += page.locator(".candidate.chosen").count()
            return reached

    rule = "=" * 120
    answer = f"Hello\n\n👩‍🚀{rule}"
    write_tokenizer(tmp_path, added_tokens=[rule])
    async with serve(tmp_path, answer) as wire:
        reached = await in_browser(browse, wire, mode, answer)

        assert reached == len(wire.service.tokenizer.encode(answer))


async def test_the_box_grows_and_only_what_can_be_sent_is_copied(tmp_path):
    def browse(url):
        from browsing import visit
        from playwright.sync_api import expect

        with visit(url, "/playground") as page:
            box = page.get_by_label("Prompt", exact=True)
            page.evaluate("navigator.clipboard.writeText('Untouched')")
            page.locator("#copy").click()
            expect(box).to_be_focused()
            box.fill("Hello")
            page.get_by_label("Max tokens").fill("0")
            page.locator("#copy").click()
            expect(page.get_by_label("Max tokens")).to_be_focused()
            assert page.evaluate("navigator.clipboard.readText()") == "Untouched"

            height = box.bounding_box()["height"]
            box.fill("Hello\n" * 6)
            assert box.bounding_box()["height"] > 2 * height
            box.fill("Hello\n" * 200)
            expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

    async with serve(tmp_path) as wire:
        await in_browser(browse, wire)


async def test_no_button_of_the_api_documentation_covers_a_reply_on_a_phone(tmp_path):
    def browse(url):
        from browsing import visit

        with visit(url, "/docs/", viewport={"width": 390, "height": 700}) as page:
            route = page.locator('.opblock:has([data-path="/generate"])')
            for control in ("[data-path]", ".try-out__btn", ".execute"):
                route.locator(control).click()
            for part in (".live-responses-table .highlight-code", ".curl-command"):
                text = route.locator(f"{part} code").bounding_box()
                for button in route.locator(part).locator(".copy-to-clipboard, .download-contents").all():
                    assert button.bounding_box()["y"] >= text["y"] + text["height"], part

    async with serve(tmp_path) as wire:
        await in_browser(browse, wire)
