import shutil
from importlib.util import find_spec

import pytest

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser(require):
    """Not for the session: Playwright's loop counts as running until it is closed."""
    present = shutil.which("chromium") and find_spec("playwright")
    require(present, "Chromium or Playwright is missing.")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page. None may raise, break its policy, or ask for anything but its own server."""
    faults = []

    def open_tab(url):
        page = browser.new_page()  # in a window of its own, as one behind another draws slowly
        origin = "/".join(url.split("/")[:3]) + "/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
        page.goto(url)
        return page

    yield open_tab
    for context in browser.contexts:
        context.close()
    assert faults == []
