"""The web page, in headless Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services import program


def chromium(**options):
    """Yield a browser. Keep it for one module only, since Playwright runs an event loop in this thread."""
    # A name for loopback that the browser does not trust as it does localhost.
    arguments = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP weights.test 127.0.0.1",
        "--no-proxy-server",
    ]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=arguments, **options)


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture(scope="module")
def browser_that_keeps_pages():
    """A browser with its back/forward cache on, as users have it. Playwright turns that off by default."""
    yield from chromium(ignore_default_args=["--disable-back-forward-cache"])


@pytest.fixture
def page(browser):
    """A page that must end with no error, dialog or injected image, and must have asked only one site."""
    page = browser.new_page(ignore_https_errors=True)
    faults, origins = [], set()

    def on_console(message):
        if "Content Security" in message.text:
            faults.append(message.text)

    def on_request(request):
        if request.url.startswith("http"):
            origins.add(request.url.split("/")[2])

    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", on_console)
    page.on("request", on_request)
    yield page
    assert (faults, len(origins), page.locator("main img").count()) == ([], 1, 0)
    page.close()
