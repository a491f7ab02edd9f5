"""The jobs that the page is for."""

import json
import re
import subprocess
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

import weightsvc
from tests.servers import serve_in_thread
from tests.values import assert_same, counting

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>'\"$(touch x)`touch x`#?%41&é"


def fill(registry):
    for step in range(1, 221):
        metrics = {
            "accuracy": step / 300,
            "auc": 0.5,
            "f1": step % 7,
            "kappa": 1,
            "loss": 1 / step,
            "epoch": step,
        }
        metrics["val_loss"] = "nan" if 100 <= step < 141 else 0.25 + abs(step - 12) / 100
        registry.save({"w": 1}, "run:prod" if step == 60 else "run", metadata=metrics)
    table, dense = np.ones((1000, 64), "f4"), np.ones(10, "f4")
    registry.save({"a/table": table, "b/dense": dense, "c/bias": 0 * dense}, "tuned:prod")
    registry.save({"w": 1}, "tuned")
    table[3] = 1.5
    values = {"a/table": table, "b/dense": 1.125 * dense, "d/bias": 0 * dense}
    parents = ["tuned:1", "javascript:alert(1)/x"]
    registry.save(values, "tuned:prod", parents=parents, files={"text/config.json": b"<b>"})
    registry.rollback("tuned", "prod")
    registry.delete("tuned:2")
    draft = registry.draft("odd", "d")
    for corner in np.ndindex(2, 2, 2):
        draft.write("cube", np.ones((1, 1, 1)), corner, (2, 2, 2))
    draft.write("near_one", np.float32([[1.00001, np.nan], [np.inf, 0.99998]]))
    draft.write("grid", np.array([[f"{row},{column}" for column in range(12)] for row in range(3)]))
    draft.write("encoder/layer_11/attention/self/query/kernel", np.ones((768, 12, 64), "float16"))
    draft.commit()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("site"), WEIGHTSVC_ROOT_PATH="/under") as server:
        registry = weightsvc.connect(server.directory)
        frozen = {"encoder/kernel": counting(100, 50), f"odd/{MARKUP}": counting(3)}
        frozen["words"] = np.array([MARKUP])
        registry.save({**frozen, "head/w": counting(4), "old": counting(5)}, "net", metadata={"loss": 0.9})
        tuned = {**frozen, "head/w": np.float32([0, 1.5, 2, np.nan]), "new": counting(5)}
        registry.save(tuned, "net:prod", metadata={"loss": 0.4, MARKUP: MARKUP})
        registry.save({f"block_{n // 100}/layer_{n % 100}/w": 0 for n in range(10_000)}, "wide")
        draft = registry.draft("sharded", "d")
        for row in range(3):
            draft.write("table", counting(2, 4), (2 * row, 0), (6, 4))
        draft.commit()
        fill(registry)
        yield f"{server.url}/under"


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def names_after(code):
    """Run Python code, and return its variables."""
    names = {}
    exec(code, names)
    return names


def test_from_the_models_to_a_variable_and_back(page, site):
    page.goto(f"{site}/")
    page.get_by_role("link", name="net", exact=True).click()
    expect(page.get_by_role("img", name="loss by version").locator("circle")).to_have_count(2)
    expect(page.get_by_role("row").nth(1)).to_contain_text(["net:2prod"])
    expect(page.get_by_role("row").nth(1)).to_contain_text("16 B <0.1%")
    page.get_by_role("table").get_by_role("link", name="net:2").click()
    page.get_by_role("link", name="kernel").click()
    for _ in ("as reached", "from its own URL"):
        expect(fact(page, "Max")).to_have_text("4,999")
        expect(page.get_by_role("img", name="Histogram").locator("rect")).to_have_count(64)
        expect(page.get_by_role("img", name="Heat map")).to_be_visible()
        page.reload()
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("net:2prod")
    page.goto(f"{site}/#/sharded/latest/variables/table")
    expect(page.get_by_role("img", name="Parts").locator("rect")).to_have_count(3)


def test_names_and_metadata_stay_text_also_in_the_snippets(page, site, tmp_path):
    page.goto(f"{site}/#/net/prod")
    expect(page.locator("dd", has_text=MARKUP)).to_have_text(MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"odd/{MARKUP}")
    curl, python = (
        page.locator(f"[data-language={language}]").inner_text() for language in ("curl", "Python")
    )
    subprocess.run(curl, shell=True, check=True, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["variable.npy"]
    for fetched in (np.load(tmp_path / "variable.npy"), names_after(python)["values"]):
        assert_same(fetched, counting(3))
    page.goto(f"{site}/#/net/1/variables/words")
    expect(page.locator("td code")).to_contain_text("<img src=x")


def test_10000_variables_are_searchable_and_mostly_not_rendered(page, site):
    page.goto(f"{site}/#/wide/1")
    expect(page.locator("#variables .row")).to_have_count(100)
    page.get_by_text("block_7/").click()
    expect(page.locator("#variables .row")).to_have_count(200)
    page.get_by_role("searchbox").fill("LAYER_4")
    expect(page.locator("#variables .row")).to_have_count(200)
    page.get_by_role("button", name="Show more (900 left)").click()
    expect(page.locator("#variables .row")).to_have_count(400)
    page.get_by_role("searchbox").fill("block_99 layer_42")
    page.reload()
    expect(page.locator("#variables a")).to_have_text(["block_99/layer_42/w"])


def test_the_difference_by_scope(page, site):
    page.goto(f"{site}/#/net")
    page.get_by_role("link", name="Compare with 1").click()
    expect(page.locator("details .row").last).to_have_text(
        "w2 of 4 values, largest 0.51 NaNoverall 0.1336changed"
    )
    expect(page.get_by_text("was old")).to_be_visible()
    assert names_after(page.locator("[data-language=Python]").inner_text())["changes"].renamed == {
        "old": "new"
    }
    page.get_by_role("textbox").fill("nett:1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'net'?")
    expect(page.get_by_role("textbox")).to_have_value("nett:1")
    page.get_by_role("textbox").fill("prod")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Every variable is the same.")).to_be_visible()


def test_which_version_is_best(page, site):
    page.goto(f"{site}/#/run")
    expect(page.get_by_role("columnheader").nth(1)).to_have_text("val_loss")
    plot = page.get_by_role("img", name="val_loss by version")
    expect(plot.locator(".broken")).to_have_count(41)
    expect(plot.locator(".label")).to_have_text("prod")
    assert plot.locator(".curve").get_attribute("d").count("M") == 2
    expect(page.get_by_text("Best: run:12, at 0.25")).to_be_visible()

    # Over all versions, though the best is not among those that were shown.
    first = page.get_by_role("row").nth(1)
    for expected in ("run:12★ 0.25", "run:2202.33"):
        page.get_by_role("button", name="val_loss").click()
        expect(first).to_contain_text(expected)
    expect(page.get_by_role("row").last).to_contain_text("NaN")

    page.get_by_label("f1", exact=True).check()
    page.get_by_label("Which f1 is the best").select_option("highest")
    page.get_by_label("loss", exact=True).uncheck()
    page.reload()
    expect(page.get_by_text("Best: run:6, at 6")).to_be_visible()
    expect(page.get_by_role("heading", level=2)).to_have_text(["val_loss", "accuracy", "f1", "Fetch this"])
    expect(first).to_contain_text("run:220")

    plot.locator(".best").hover()
    expect(page.locator(".hint").first).to_have_text("run:12 = 0.25")
    plot.locator(".best").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("run:12")


def test_what_changed_most_comes_first(page, site):
    page.goto(f"{site}/#/tuned/3")
    expect(page.get_by_label("The other version")).to_have_value("tuned:1")
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("summary")).to_have_text(
        [
            "d/new1 added",
            "b/10 of 10 valuesoverall 0.1251 changed",
            "a/64 of 64,000 valuesoverall 0.015811 changed",
            "c/1 removed",
        ]
    )
    expect(page.get_by_text("text/config.json")).to_be_visible()


def test_where_a_version_came_from(page, site):
    page.goto(f"{site}/#/tuned/3")
    expect(fact(page, "Author")).to_have_text(weightsvc.connect(site).versions("tuned")[0].author)
    expect(fact(page, "Parents")).to_contain_text("javascript:")
    expect(fact(page, "Parents").get_by_role("link")).to_have_text(["tuned:1"])
    expect(fact(page, "Stored")).to_contain_text("%")
    with page.expect_download() as download:
        page.get_by_role("button", name="text/config.json").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("config.json", b"<b>")
    page.get_by_role("link", name="tuned", exact=True).click()
    page.get_by_role("link", name="History").click()
    expect(page.locator("td:last-child").first).to_have_text("Deleted tuned:2")
    expect(page.locator("td:last-child").nth(1)).to_have_text("Rolled backprod to tuned:1, from tuned:3")


class Pasted(NamedTuple):
    """What the lines of a view have done."""

    # The Python lines' variables, and what they printed.
    names: dict
    printed: str
    # What curl wrote to its output.
    fetched: bytes


@pytest.fixture
def paste(page, site, tmp_path, capsys):
    """Return a function that runs a view's Python and curl lines, the latter in `tmp_path`."""

    def run(view):
        # If only the fragment changed, the lines of the view before could still be on the screen.
        page.goto("about:blank")
        page.goto(f"{site}/#/{view}")
        names = names_after(page.locator("[data-language=Python]").inner_text())
        curl = page.locator("[data-language=curl]").inner_text()
        return Pasted(names, capsys.readouterr().out, subprocess.check_output(curl, shell=True, cwd=tmp_path))

    return run


def test_the_lines_of_the_lists_fetch_those_lists(paste, site):
    registry = weightsvc.connect(site)
    for view, records, field, expected in (
        ("", registry.models(), "name", ["net", "odd", "run", "sharded", "tuned", "wide"]),
        ("net", registry.versions("net"), "number", [1, 2]),
        ("net?history", registry.history("net"), "action", ["tag", "save", "save"]),
    ):
        pasted = paste(view)
        assert pasted.printed == f"{records}\n"
        assert [item[field] for item in json.loads(pasted.fetched)["items"]] == expected


def test_the_lines_of_a_version_fetch_that_version(paste, site, tmp_path):
    expected = weightsvc.open(f"{site}/tuned:3").read()
    np.testing.assert_equal(paste("tuned/3").names["arrays"], expected)
    exported = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    np.testing.assert_equal({name.replace(".", "/"): value for name, value in exported.items()}, expected)

    # safetensors cannot hold this version's strings, so curl lists its variables.
    pasted, expected = paste("net/1"), weightsvc.open(f"{site}/net:1").read()
    np.testing.assert_equal(pasted.names["arrays"], expected)
    assert [item["name"] for item in json.loads(pasted.fetched)["items"]] == list(expected)


def test_the_lines_of_a_variable_of_strings_fetch_all_of_it(paste):
    pasted = paste("odd/1/variables/grid")
    expected = [[f"{row},{column}" for column in range(12)] for row in range(3)]
    assert pasted.names["values"].astype(str).tolist() == json.loads(pasted.fetched)["values"] == expected


def test_the_lines_of_a_difference_compare_from_old_to_new(paste):
    pasted = paste("tuned/3/diff?against=tuned:1")
    changes, fetched = pasted.names["changes"], json.loads(pasted.fetched)
    assert (list(changes.added), list(changes.removed)) == (["d/bias"], ["c/bias"])
    assert (fetched["added"], fetched["removed"]) == (["d/bias"], ["c/bias"])
    assert sorted(changes.changed) == sorted(fetched["changed"]) == ["a/table", "b/dense"]


def test_back_returns_to_the_same_place(page, site):
    page.goto(f"{site}/#/wide/1")
    page.get_by_text("block_60/").click()
    page.get_by_text("layer_70/").click()
    link = page.get_by_role("link", name="w", exact=True)
    link.scroll_into_view_if_needed()
    before = link.bounding_box()
    link.click()
    expect(fact(page, "Max")).to_be_visible()
    page.go_back()
    expect(link).to_be_in_viewport()
    assert link.bounding_box() == before

    page.goto(f"{site}/#/run")
    page.get_by_role("button", name="Show more").click()
    link = page.get_by_role("link", name="run:3", exact=True)
    link.click()
    expect(fact(page, "Digest")).to_be_visible()
    page.reload()
    page.go_back()
    expect(link).to_be_in_viewport()


def test_odd_variables_hide_nothing(page, site):
    page.goto(f"{site}/#/odd/1/variables/near_one")
    expect(page.locator(".legend span")).to_have_text(
        [re.compile(r"^0\.99998"), re.compile(r"^1\.00001"), "NaN", "Infinite"]
    )
    pixels = page.get_by_role("img", name="Heat map").evaluate(
        "c => [...c.getContext('2d').getImageData(0, 0, 2, 2).data]"
    )
    assert len({tuple(pixels[at : at + 4]) for at in range(0, 16, 4)}) == 4
    page.goto(f"{site}/#/odd/1/variables/grid")
    expect(page.locator("td code")).to_have_count(30)
    expect(page.get_by_text("the first [3, 10] of [3, 12]")).to_be_visible()
    page.goto(f"{site}/#/odd/1/variables/cube")
    expect(page.get_by_text("The picture shows 4 of the parts")).to_be_visible()
    expect(page.locator("section", has_text="Saved in 8 parts").get_by_role("row")).to_have_count(9)


@pytest.mark.parametrize("view", ["", "run", "odd/1", "tuned/3/diff?against=tuned:1"])
def test_on_a_phone_names_stay_whole(page, site, view):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{site}/#/{view}")
    expect(page.locator(".name").first).to_be_visible()
    assert (
        page.locator(".name").evaluate_all("names => Math.max(...names.map(name => name.offsetHeight))") < 30
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_keyboard_alone_finds_the_best_version(page, site):
    def press_enter_on(text):
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent").startswith(text):
                return page.keyboard.press("Enter")
        return pytest.fail(f"Tab does not lead to {text}")

    page.goto(f"{site}/")
    press_enter_on("run")
    expect(page.get_by_role("heading", level=1)).to_be_focused()
    press_enter_on("val_loss")
    expect(page.get_by_role("button", name="val_loss")).to_be_focused()
    press_enter_on("run:")
    expect(page.get_by_role("heading", level=1)).to_have_text("run:12")
    press_enter_on("w")
    expect(fact(page, "Max")).to_have_text("1")


def test_the_url_of_a_version_opens_it(page, site):
    for ref in ("net:2", "net:prod", f"net@{weightsvc.open(f'{site}/net:2').digest}"):
        page.goto(f"{site}/{ref}")
        expect(page.get_by_role("heading", level=1)).to_have_text("net:2prod")


def test_the_api_reference_sends_a_request(page, site):
    page.goto(f"{site}/docs")
    route = page.locator("#operations-variables-read_variable")
    route.locator(".opblock-summary-control").click()
    route.get_by_placeholder("name", exact=True).fill("head/w")
    route.locator("[data-param-name=format] select").select_option("json")
    route.get_by_role("button", name="Execute").click()
    expect(route.locator(".curl")).to_contain_text(f"{site}/v1/models/net/versions/latest/variables/head")
    expect(route.locator(".live-responses-table")).to_contain_text("1.5")
