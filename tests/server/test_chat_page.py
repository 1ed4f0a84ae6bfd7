"""The example's page, in headless Chromium."""

import runpy
import shutil
import threading
from importlib.util import find_spec
from pathlib import Path

import anyio.to_thread
import pytest
from serving import serving

APP = Path(__file__).parents[2] / "examples" / "chat" / "app.py"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "<img src=x onerror=document.title=1><b>Hi</b>"


@pytest.fixture
def page(require):
    require(
        shutil.which("chromium") and find_spec("playwright"), "Chromium or Playwright is missing."
    )
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser.new_page(viewport={"width": 760, "height": 620})
        browser.close()


@pytest.mark.parametrize(
    ("button", "result"), [("Approve", "Refunded 40 EUR."), ("Decline", "The refund was declined.")]
)
def test_a_chat_with_reloads_and_an_approval(page, tmp_path, button, result):
    from playwright.sync_api import expect

    go_on, errors, requests = threading.Event(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    async def before_word(word):
        if word == "find":
            await anyio.to_thread.run_sync(go_on.wait, 60, abandon_on_cancel=True)

    with serving(runpy.run_path(str(APP))["build_app"](before_word)) as url:
        page.goto(url)
        expect(page.locator("header")).to_contain_text("scripted model")
        page.get_by_label("Message").fill(MARKUP)
        page.get_by_role("button", name="Send").click()
        bubbles, half = page.locator("#log > div"), f"You wrote: {MARKUP} Let me"
        expect(bubbles).to_have_text([MARKUP, half])

        page.reload()
        expect(bubbles).to_have_text([MARKUP, half])
        go_on.set()
        expect(page.locator("#question")).to_have_text("Refund 40 EUR for order 17?")

        page.reload()
        expect(page.locator("#approval")).to_be_visible()
        page.screenshot(path=tmp_path / "approval.png")
        page.get_by_role("button", name=button).click()
        expect(bubbles).to_have_text(
            [
                MARKUP,
                f'{half} find your order. look_up {{"order":17}}',
                "Order 17 arrived broken.",
                'That calls for a refund. refund {"order":17,"amount":40}',
                result,
                f"{result} Is there anything else that I can do for you today?",
            ]
        )
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        assert page.locator("#log img, #log b").count() == 0
        assert (errors, page.locator("#problem").inner_text()) == ([], "")
        assert all(request.startswith(url) for request in requests)
        page.close()
