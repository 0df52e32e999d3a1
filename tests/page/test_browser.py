"""The status page in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.checkpoints import SMALL_MODEL
from support.cluster import wait_for
from support.fake_worker import FakeWorker

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script> &lt; **é**\u2028한글 🙂'

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, cluster):
    """Fails the test if the page raises, breaks its own policy, or asks anything of another origin."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{cluster.url}/") or faults.append(request.url))
        page.goto(cluster.url)
        yield page
    assert faults == []


def enter(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def log_in(page, key="alice"):
    expect(page.get_by_label("API key")).to_be_focused()
    enter(page, key)
    expect(page.get_by_role("status")).to_have_text("Ready")
    page.get_by_label("Message").focus()


def test_a_key_opens_the_page_and_takes_its_chat_along_when_it_goes(page):
    expect(page.get_by_label("API key")).to_be_focused()
    enter(page, "mallory")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    assert SMALL_MODEL not in page.content()
    log_in(page)
    page.reload()
    expect(page.locator("#model")).to_have_text(SMALL_MODEL)
    page.get_by_label("Message").focus()
    enter(page, "Alice's secret")
    expect(page.locator(".timeline")).to_be_visible()

    page.get_by_role("button", name="Forget key").click()
    log_in(page, "bob")
    assert "secret" not in page.content()


def test_a_chat_by_keyboard_keeps_text_as_text_and_shows_each_timeline(page, cluster):
    worker = cluster.worker
    worker.text = MARKUP
    log_in(page)
    page.keyboard.press("Shift+Enter")
    enter(page, MARKUP)
    expect(page.locator(".timeline .transfer dd")).to_have_text("30 ms")
    expect(page.locator(".timeline .prefill dd")).to_have_text("20 ms")
    expect(page.locator(".tokens")).to_contain_text(f"16 of {len(worker.submits[-1].request.prompt)} prompt tokens")
    assert page.locator("article > p").all_text_contents() == [f"\n{MARKUP}", "", MARKUP, ""]
    assert page.locator("article > p *").count() == 0
    assert page.title() == "splitserve"

    worker.text, worker.hold_at = "One two three four", 2
    page.get_by_label("Temperature").fill("0.7")
    page.get_by_label("Message").focus()
    enter(page, "Count.")
    expect(page.locator(".answer").last).to_have_text("One two")
    assert worker.last_prompt.count(MARKUP) == 2
    assert worker.submits[-1].request.sampling.temperature == 0.7
    page.keyboard.press("Escape")
    expect(page.locator(".tokens").last).to_contain_text(re.compile("2 generated.*stopped"))
    wait_for(lambda: not worker.live)

    enter(page, "Again.")
    expect(page.locator(".answer").nth(2)).to_have_text("One two")
    worker.give_up(MARKUP)
    expect(page.locator("article .error").last).to_have_text(MARKUP)

    enter(page, "Far too long. " * 1000)
    expect(page.locator("article .error").last).to_contain_text("2048")

    page.get_by_role("log").focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")  # on New chat, which hands the focus back to the message
    enter(page, "Afresh.")
    expect(page.locator(".answer")).to_have_text(["One two"])
    assert "Count." not in worker.last_prompt


def test_the_browser_itself_refuses_markup(browser, cluster):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(cluster.url)
        attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.message } }"
        assert "TrustedHTML" in page.evaluate(attempt)


def test_plots_and_workers_follow_the_router_and_fit_a_phone(page, cluster):
    page.set_viewport_size({"width": 340, "height": 700})
    log_in(page)
    hits, throughput = (page.get_by_role("figure").filter(has_text=title) for title in ("Cache hits", "Throughput"))
    expect(hits).to_contain_text("nothing measured yet")
    cluster.worker.text, cluster.worker.hold_at = "W" * 400, 3
    with FakeWorker(cluster.router_address, cluster.checkpoint, "prefill") as prefill:
        events = cluster.stream(list(range(100, 164)))
        next(events)
        expect(hits.locator(".latest")).to_have_text("25%")
        expect(hits.locator("path")).to_have_attribute("d", re.compile(r"^M[\d.]+ 1V0\.75H[\d.]+V1z$"))
        expect(throughput.locator(".peak")).not_to_have_text("peak 0 tok/s")
        expect(page.locator("#workers .id")).to_have_text([prefill.id, cluster.worker.id])
        expect(page.locator("#workers .running")).to_have_text(["0", "1"])
        prefill.draining = True
        expect(page.locator("#workers .role")).to_have_text(["prefill, draining", "decode"])
        events.close()
    cluster.worker.hold_at = None
    enter(page, "W" * 400)
    expect(page.locator(".timeline")).to_be_visible()
    for scroller in ("html", "#log", "#workers"):
        assert page.locator(scroller).evaluate("element => element.scrollWidth <= element.clientWidth"), scroller
    expect(page.locator("#workers .id")).to_have_text([cluster.worker.id])

    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_have_text("The router is not answering")
    page.context.set_offline(False)
    expect(page.get_by_role("status")).to_have_text("Ready")
