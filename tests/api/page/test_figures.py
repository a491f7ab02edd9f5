"""The page's figures are right, and its comparisons lead somewhere."""

import numpy as np
import pytest
from playwright.sync_api import expect

import weightsvc
from tests.checkpoint.rankings import checked_diff
from tests.registry.test_best import MODES
from tests.servers import serve_in_thread

pytestmark = pytest.mark.slow

ODD_NAME = "no\u00a0break  twice"
ONES = np.ones(100)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("figures")) as server:
        registry = weightsvc.connect(server.directory)
        for loss, fid in ((12345.6, 30.5), (12349.1, 12.5), (0.123411, 20.5), (0.123412, 21.5)):
            registry.save({"w": 1}, "run", metadata={"loss": loss, "fid_score": fid})
        odd = {ODD_NAME: np.array(["a  b", "a b", "a\u00a0b"]), "complex": np.complex64([3 + 4j, -1])}
        registry.save(odd | {"broken": [1000.25, 1000.26, np.nan, np.inf], "ids": [2**62, 2**62 + 1]}, "odd")
        for seed in (2**63 + 1, 2**63 + 2):
            registry.save({"w": 1}, "seeded", metadata={"seed": seed, "more": {"seeds": [-seed, 0.5]}})
        base = {"body/w": ONES, "body/bias": [1e-9], "body/steps": 1, "head/w": ONES, "neck/w": ONES}
        registry.save(base | {"out/w": [1.0], "zeros/w": [0.0]}, "base")
        registry.save({"w": 1}, "tuned")
        tuned = {"body/w": 1.01 * ONES, "body/bias": [1e-3], "body/steps": 900, "head/w": 1.200002 * ONES}
        tuned |= {"neck/w": 1.200001 * ONES, "out/w": [1.0, 2.0], "zeros/w": [1.0]}
        registry.save(tuned, "tuned", parents=["base:1"])
        yield server.url


def evaluate_in(page, site, module, function, argument=None):
    """Call a JavaScript function with one of the page's modules and an argument."""
    page.goto(f"{site}/")
    call = f"async argument => ({function})(await import('./static/{module}.js'), argument)"
    return page.evaluate(call, argument)


def test_the_page_ranks_as_the_command_does(page, site):
    page.goto(f"{site}/#/tuned/2/diff?against=base:1")
    scopes = ["out/", "zeros/", "head/", "neck/", "body/"]
    expect(page.locator("summary .name")).to_have_text(scopes)
    expect(page.locator("summary b")).to_have_text(
        ["replaced", "from all zeros", "overall 0.200002", "overall 0.200001", "overall 0.01000"]
    )
    ranking = checked_diff(f"{site}/base:1", f"{site}/tuned:2").ranking
    shown = page.locator("details .name").all_inner_texts()
    assert shown == [each.name if each.name in scopes else each.name.split("/")[1] for each in ranking]


def test_compare_offers_the_parent_in_another_model(page, site):
    page.goto(f"{site}/#/tuned/2")
    expect(page.get_by_label("The other version")).to_have_value("base:1")
    for offer, heading in (("its parent base:1", "base:1 → tuned:2"), ("tuned:1", "tuned:1 → tuned:2")):
        page.get_by_role("link", name=offer).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(heading)


@pytest.mark.parametrize("failing", ["**/v1/**", "**/v1/**/diff?*"])
def test_compare_tries_again(page, site, failing):
    page.route(failing, lambda route: route.abort())
    page.goto(f"{site}/#/tuned/2/diff?against=base%3A1")
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach")
    page.unroute(failing)
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_role("heading", name="By scope")).to_be_visible()


def test_metrics_that_differ_read_differently(page, site):
    page.goto(f"{site}/#/run?metric=loss")
    expect(page.locator("td:nth-child(2)")).to_have_text(["0.123412", "★ 0.123411", "12,349.1", "12,345.6"])
    expect(page.locator(".plot title")).to_contain_text(["12,345.6", "12,349.1", "0.123412", "0.123411"])
    page.get_by_role("table").get_by_role("link", name="run:4").click()
    expect(page.locator("dt:text-is('loss') + dd")).to_have_text("0.123412")


def test_large_integers_in_metadata_keep_every_digit(page, site):
    page.goto(f"{site}/#/seeded")
    expect(page.locator("td:nth-child(2)")).to_have_text([f"{2**63 + 2:,}", f"{2**63 + 1:,}"])
    page.get_by_role("table").get_by_role("link", name="seeded:1").click()
    expect(page.locator("dt:text-is('seed') + dd")).to_have_text(f"{2**63 + 1:,}")
    expect(page.locator("dt:text-is('more') + dd")).to_have_text(f'{{"seeds":[-{2**63 + 1},0.5]}}')


def test_a_figure_has_the_digits_that_it_needs_and_no_others(page, site):
    columns = [
        ([123456.78, 0.25004, float(np.float32(0.1))], ["123,456.8", "0.2500", "0.1"]),
        ([12344.99, 12345.01, 12345], ["12,344.99", "12,345.01", "12,345"]),
        ([0.999999, -1.00001, 1e-7, 2.00001e20], ["0.999999", "-1.00001", "1e-7", "2.000e+20"]),
    ]
    randoms = (
        (np.random.default_rng(0).normal(1, 1e-4, (200, 1)) * 10.0 ** np.arange(-4, 11)).ravel().tolist()
    )
    write = "(format, columns) => columns.map(column => column.map(format.figuresOf(column)))"
    *texts, many = evaluate_in(page, site, "format", write, [*(column for column, _ in columns), randoms])
    assert texts == [expected for _, expected in columns]
    assert len(set(many)) == len(randoms)


def test_a_value_is_written_in_full(page, site):
    values = [4000000.25, 1 / 3, float(np.float32(0.1))]
    texts = evaluate_in(page, site, "format", "(format, values) => values.map(format.exact)", values)
    assert texts == ["4,000,000.25", "0.3333333333333333", "0.1"]


def test_the_page_asks_where_a_name_does_not_say_which_is_best(page, site):
    for mode, goal in (("min", "lowest"), ("max", "highest"), (None, "")):
        goals = evaluate_in(
            page, site, "metrics", "(m, names) => names.map(m.usualGoal)", MODES[mode].split()
        )
        assert set(goals) == {goal}
    page.goto(f"{site}/#/run?metric=fid_score")
    expect(page.get_by_text("Is lower or higher better?")).to_be_visible()
    expect(page.locator(".best")).to_have_count(0)
    page.get_by_label("Which fid_score is the best").select_option("lowest")
    expect(page.get_by_text("Best: run:2, at 12.5")).to_be_visible()


def test_statistics_say_what_they_cover(page, site):
    page.goto(f"{site}/#/odd/1/variables/broken")
    expect(page.get_by_text("cover only the 2 finite values")).to_be_visible()
    expect(page.locator("dd")).to_contain_text(["1,000.25", "1,000.26", "1,000.255"])
    page.goto(f"{site}/#/odd/1/variables/complex")
    expect(page.get_by_text("complex values' magnitudes")).to_be_visible()
    page.goto(f"{site}/#/odd/1/variables/ids")
    expect(page.get_by_text("rounded to float64")).to_be_visible()


def test_spaces_show_and_copy_exactly(page, site):
    page.context.grant_permissions(["clipboard-read"])
    page.goto(f"{site}/#/odd/1/variables/{ODD_NAME}")
    expect(page.locator("td code")).to_have_count(3)
    assert page.locator("td code").all_inner_texts() == ['"a  b"', '"a b"', r'"a\u00a0b"']
    assert page.get_by_role("heading", level=1).inner_text() == ODD_NAME
    page.locator("[data-language=Python] + button").click()
    copied, names = page.evaluate("navigator.clipboard.readText()"), {}
    assert copied == page.locator("[data-language=Python]").text_content()
    exec(copied, names)
    assert names["values"][2].decode() == "a\u00a0b"
