"""The chat page in headless Chromium. The model's words are scripted where they matter."""

import base64
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from api import Server
from recorded import ADAPTERS, IMAGES, MODELS, VISION
from server_process import DEFAULT_BIN, ROOT

HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> &amp; </div><b>b</b>'
CODE = "if (a < b) {\n\n  x = `${y}` + '**z**';\n}"
# The browser can reach nothing but loopback.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    os.environ["PLAYWRIGHT_BROWSERS_PATH"] = str(ROOT / ".tools/browsers")
    with sync_playwright() as playwright:
        program = shutil.which("chromium-headless-shell")
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


def start(model, *flags):
    return Server(DEFAULT_BIN, "--model", model, "--device=cpu", "--log-format=json", *flags)


def visit(page, server):
    page.goto(f"http://{server.http_address}/")
    expect(page.locator("#model option").first).to_be_attached()


def ask(page, question):
    """Sends the question, and returns the request that the page made."""
    page.get_by_label("Message").fill(question)
    with page.expect_request("**/v1/chat/completions") as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def await_answer(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator("article").last


def add_fields(page, **fields):
    """Adds what the page has no control for to its requests."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | fields),
    )


def test_html_stays_text_and_nothing_is_loaded_from_elsewhere(page, scripted_chat):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    link = "[a](javascript:window.ran=1) ![b](http://127.0.0.1:1/b.png)"
    answer = f"{HTML} {link}\n\n```<i>\n{HTML}\n```\n# {HTML}\n- **{HTML}**\n\n|{HTML}|\n|-|"
    with scripted_chat("qwen3", "--served-model-name", HTML) as chat:
        chat.say(f"<think>\n{HTML}\n</think>\n\n{answer}")
        visit(page, chat.server)
        ask(page, HTML)
        turn = await_answer(page)
    assert turn.locator(".answer p").text_content() == f"{HTML} {link}"
    for part in (".question", ".reasoning div", "pre", "h2", "strong", "th"):
        assert turn.locator(part).text_content() == HTML, part
    assert page.locator("#model").text_content() == HTML
    assert page.locator("body :is(img, script, b, i, a)").count() == 0
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(page.url) for url in requests), requests
    assert not complaints


def test_a_conversation_with_reasoning_markdown_and_speed(page, scripted_chat):
    answer = (
        "So 2*3*4 is **24**, *not* `a*b*`:\n\n3. three\n   - inner\n4. four\n\n"
        f"| x | y |\n|--|:-:|\n| 1 | a\\|b |\n\n```js\n{CODE}\n```\n````\n```\nunclosed"
    )
    with scripted_chat("qwen3") as chat:
        chat.say(f"<think>\nLet me see.\n</think>\n\n{answer}")
        visit(page, chat.server)
        ask(page, "One")
        turn = await_answer(page)
        expect(turn.get_by_text("Let me see.")).to_be_hidden()
        turn.get_by_text("Reasoning").click()
        expect(turn.get_by_text("Let me see.")).to_be_visible()
        assert turn.locator(".answer p").inner_html() == (
            "So 2*3*4 is <strong>24</strong>, <em>not</em> <code>a*b*</code>:"
        )
        assert turn.locator("ol").inner_html() == (
            '<li value="3">three<ul><li>inner</li></ul></li><li value="4">four</li>'
        )
        assert turn.locator("th, td").all_text_contents() == ["x", "y", "1", "a|b"]
        assert turn.locator("pre").all_text_contents() == [CODE, "```\nunclosed"]
        turn.get_by_role("button", name="Copy").first.click()
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        tokens = len(chat.script_file.read_text().split())
        expect(turn.locator(".speed")).to_have_text(re.compile(rf"^{tokens} tokens\b"))

        assert ask(page, "Two")["messages"] == [
            {"role": "user", "content": "One"},
            {"role": "assistant", "content": answer, "reasoning": "Let me see."},
            {"role": "user", "content": "Two"},
        ]
        await_answer(page)
        page.get_by_role("button", name="New chat").click()
        assert len(ask(page, "Three")["messages"]) == page.locator("article").count() == 1


def test_an_answer_streams_until_it_is_stopped(page, pytestconfig):
    model = pytestconfig.getoption("--smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    add_fields(page, ignore_eos=True, temperature=0)
    with start(model, "--threads=1") as server:
        visit(page, server)
        ask(page, "What is the capital of France?")
        expect(page.locator(".answer")).to_contain_text("Paris")
        page.get_by_role("button", name="Stop").click()
        speed = await_answer(page).locator(".speed")
        expect(speed).to_have_text(re.compile(r"^\d+ tokens · [\d.]+ tokens/s · stopped$"))
        assert server.events("request", 1)[0]["outcome"] == "cancelled"


def test_images_are_attached_sent_and_taken_back(page):
    def attach(*names):
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image").click()
        chooser.value.set_files([IMAGES / name for name in names])
        expect(page.locator("#attached img")).to_have_count(len(names))

    add_fields(page, max_tokens=3)
    with start(VISION / "qwen3.5") as server:
        visit(page, server)
        attach("tall.jpg", "wide.png")
        page.get_by_alt_text("tall.jpg").click()
        image, text = ask(page, "What?")["messages"][0]["content"]
        data = base64.b64encode((IMAGES / "wide.png").read_bytes()).decode()
        assert image == {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        assert text == {"type": "text", "text": "What?"}
        assert await_answer(page).locator("img").evaluate("image => image.naturalWidth") == 200
        assert server.metric("nibble_images_encoded_total") == 1

        attach("refused.gif")
        ask(page, "")
        expect(page.get_by_role("alert")).to_contain_text("in GIF format")
        expect(page.locator("#attached img")).to_have_count(1)


def test_the_key_and_the_choice_of_an_adapter(page, tmp_path):
    keys, template = tmp_path / "keys", tmp_path / "template"
    keys.write_text("right")
    template.write_text("{{ messages[-1].content }}")
    flags = ("--api-key-file", keys, "--chat-template", template)
    add_fields(page, max_tokens=3, ignore_eos=True)
    with start(MODELS / "llama-bf16", f"--lora=mine={ADAPTERS}/llama-bf16-all", *flags) as server:
        page.goto(f"http://{server.http_address}/")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("wrong")
        ask(page, "Hello")
        expect(page.get_by_label("Message")).to_have_value("Hello")
        assert page.locator("article").count() == 0

        page.get_by_label("API key").fill("right")
        page.keyboard.press("Enter")
        page.get_by_label("Model or adapter").select_option("mine")
        ask(page, "Hello")
        expect(await_answer(page)).to_contain_text("cut at the limit")
        request = server.events("request", 2)[1]
        assert (request["model"], request["key_line"], request["outcome"]) == ("mine", 1, "ok")
        assert page.evaluate("localStorage.length + sessionStorage.length") == 0
    ask(page, "Anyone?")
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach the server")


def test_a_page_of_another_origin_needs_the_flag(page):
    """That page is a second server's /live, which has no policy against calls elsewhere."""
    call = """async ([url, options]) => {
      const body = JSON.stringify({prompt: "Hello", max_tokens: 1});
      const response = await fetch(url, {method: "POST", body, ...options}).catch(() => null);
      return response?.status;
    }"""
    names = ("authorization", "x-api-key", "anthropic-version", "x-request-id")
    as_an_sdk = {"headers": dict.fromkeys(names, "1") | {"content-type": "application/json"}}
    model = MODELS / "llama-bf16"
    with start(model) as strict:
        origin = f"http://{strict.http_address}"
        with start(model, "--allow-origin", origin) as allowing:
            page.goto(f"{origin}/live")
            url = f"http://{allowing.http_address}/v1/completions"
            assert page.evaluate(call, [url, as_an_sdk]) == 200

            page.goto(f"http://{allowing.http_address}/live")
            assert page.evaluate(call, [f"{origin}/v1/completions", as_an_sdk]) is None
            page.evaluate(call, [f"{origin}/v1/completions", {"mode": "no-cors"}])
            assert strict.metric("nibble_steps_total") == 0
