"""After "Forget token", the browser has nothing private left to show."""

import time

import pytest
from playwright.sync_api import Error, expect

import weightsvc
from tests.api.page.test_tokens import ADMIN, sign_in
from tests.servers import serve_in_thread

pytestmark = pytest.mark.slow

VALUES = "/v1/models/net/versions/latest/variables/hush%2Fw?format=json"
PRIVATE = (ADMIN, "hush", "7654321")
# All that a tab shows or has stored.
EVERYTHING = """() => JSON.stringify([
    document.documentElement.outerHTML, location.href, history.state, sessionStorage, localStorage,
    [...document.querySelectorAll("input")].map((input) => input.value),
])"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("site"), WEIGHTSVC_ADMIN_TOKEN=ADMIN) as server:
        registry = weightsvc.connect(server.directory)
        for model in ("net", "hush"):
            registry.save({"hush/w": 7654321}, model, files={"hush.txt": b"7654321"})
        yield server.url


@pytest.fixture
def tabs(browser_that_keeps_pages):
    """Tabs that share their storage and their caches."""
    context = browser_that_keeps_pages.new_context()
    # The mark proves that a page came from the back/forward cache.
    context.add_init_script("onpageshow = (event) => event.persisted && (sessionStorage.wasKept = true)")
    faults = []
    context.on("weberror", lambda error: faults.append(error.error))
    yield context
    context.close()
    assert faults == []


def signed_in(tab, site):
    tab.goto(f"{site}/#/hush/1")
    sign_in(tab, ADMIN)
    expect(tab.get_by_role("button", name="hush.txt")).to_be_visible()
    return tab


def authorized_in_docs(tab, site):
    tab.goto(f"{site}/docs")
    tab.get_by_role("button", name="Authorize", exact=True).click()
    tab.locator(".modal-ux input").fill(ADMIN)
    tab.keyboard.press("Enter")
    tab.locator(".close-modal").click()
    route = tab.locator("#operations-variables-read_variable")
    route.locator(".opblock-summary-control").click()
    route.get_by_placeholder("name", exact=True).fill("hush/w")
    route.locator("[data-param-name=format] select").select_option("json")
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text("7654321")
    return tab


def forget(tab):
    tab.get_by_role("button", name="Forget token").click()


def private_in(text):
    return [word for word in PRIVATE if word in text]


def evaluate_when(tab, condition, function):
    """Return what `function` gives once `condition` holds.

    Playwright loses track of a page that comes from the back/forward cache, so this asks Chromium itself.
    """
    session = tab.context.new_cdp_session(tab)
    for _ in range(200):
        try:
            answer = session.send("Runtime.evaluate", {"expression": f"({condition}) && ({function})()"})
        except Error:
            # The tab is between two documents.
            answer = {"result": {}}
        if found := answer["result"].get("value"):
            return found
        time.sleep(0.05)
    return pytest.fail(f"Never true: {condition}")


def test_back_to_the_api_reference_shows_nothing(tabs, site):
    tab = authorized_in_docs(tabs.new_page(), site)
    tab.get_by_role("link", name="Models").first.click()
    sign_in(tab, ADMIN)
    forget(tab)
    cached = "path => fetch(path, {cache: 'only-if-cached', mode: 'same-origin'}).then(a => a.text(), String)"
    from_cache = tab.evaluate(cached, VALUES)
    tab.evaluate("history.back()")
    is_back = "sessionStorage.wasKept && document.querySelector('.btn.authorize')"
    shown = evaluate_when(tab, is_back, EVERYTHING)
    assert (private_in(shown), private_in(from_cache)) == ([], [])
    assert "btn authorize unlocked" in shown


def test_the_screen_is_cleared_at_once_and_late_answers_are_dropped(tabs, site):
    tab = signed_in(tabs.new_page(), site)
    tab.locator("summary").click()
    tab.reload()
    held, downloads = [], []
    tab.on("download", lambda download: downloads.append(download))
    expect(tab.get_by_role("button", name="hush.txt")).to_be_visible()
    tab.route("**/v1/**", lambda route: held.append(route))
    with tab.expect_request("**/hush.txt?"):
        tab.get_by_role("button", name="hush.txt").click()
    with tab.expect_request("**/v1/models?*"):
        tab.get_by_role("link", name="Models").click()
    at_once = tab.evaluate(f"document.querySelector('#sign-out').click(), ({EVERYTHING})()")
    assert private_in(at_once) == []
    assert len(held) == 2
    for route in held:
        route.fulfill(response=route.fetch())
    tab.wait_for_timeout(200)
    assert (private_in(tab.evaluate(EVERYTHING)), downloads) == ([], [])

    tab.unroute("**/v1/**")
    sign_in(tab, ADMIN)
    expect(tab.get_by_role("link", name="hush")).to_be_visible()


def test_every_other_tab_forgets_too(tabs, site):
    docs = authorized_in_docs(tabs.new_page(), site)
    other, away, tab = (signed_in(tabs.new_page(), site) for _ in range(3))
    away.locator("summary").click()
    away.goto(f"{site}/static/icon.svg")
    forget(tab)
    expect(other.get_by_label("Token")).to_be_visible()
    expect(docs.locator(".btn.authorize.unlocked")).to_be_visible()
    for each in (docs, other, away, tab):
        assert private_in(each.evaluate(EVERYTHING)) == []
    away.evaluate("history.back()")
    shown = evaluate_when(away, "document.querySelector('[type=password]')", "() => document.body.innerText")
    assert private_in(shown) == []


def test_a_mistyped_token_leaves_other_tabs_signed_in(tabs, site):
    tab, other = signed_in(tabs.new_page(), site), tabs.new_page()
    other.goto(site)
    sign_in(other, "wrong")
    expect(other.get_by_role("alert")).to_be_visible()
    tab.reload()
    expect(tab.get_by_role("button", name="hush.txt")).to_be_visible()


def test_logout_in_the_api_reference_takes_the_last_answer_away(tabs, site):
    tab = authorized_in_docs(tabs.new_page(), site)
    tab.get_by_role("button", name="Authorize", exact=True).click()
    tab.get_by_text("Logout").click()
    expect(tab.locator(".btn.authorize.unlocked")).to_be_visible()
    assert private_in(tab.evaluate(EVERYTHING)) == []
