"""Whatever a newcomer looks for in a version is there to be found."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

import weightsvc
from tests.servers import serve_in_thread
from tests.values import counting

pytestmark = pytest.mark.slow

# Each variable, and how its values read.
SMALL = {
    "scalar": (np.float32(0.1), ["0.1"]),
    "vector": (np.float32([12345.6, -0.0, np.nan, -np.inf]), ["12,345.6", "-0", "NaN", "-Infinity"]),
    "cube": (counting(2, 2, 2), list("01234567")),
    "seed": (np.uint64([2**64 - 1, 7]), ["18,446,744,073,709,551,615", "7"]),
    "mask": (np.array([[True, False]]), ["true", "false"]),
    "complex": (np.complex64([[1 - 2j, 0.5j]]), ["1-2j", "0+0.5j"]),
    "short": (np.array([1.5], ml_dtypes.bfloat16), ["1.5"]),
    "empty": (np.zeros((0, 3)), []),
    "large": (counting(1025), []),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("site")) as server:
        registry = weightsvc.connect(server.directory)
        file = tmp_path_factory.mktemp("files") / "model.safetensors"
        keys = ["encoder.layer.0.weight", "encoder.layer.1.weight", "pooler..bias"]
        safetensors.numpy.save_file(dict.fromkeys(keys, counting(2)), file)
        registry.save(weightsvc.open(file), "bert")
        for _ in range(3):
            registry.save(
                {name: value for name, (value, _) in SMALL.items()}, "a-model-with-a-long-name:prod"
            )
        registry.rollback("a-model-with-a-long-name", "prod")
        registry.delete("a-model-with-a-long-name:1")
        yield server.url


def test_a_variable_is_found_by_its_key_with_dots_or_slashes(page, site):
    page.goto(f"{site}/#/bert/1")
    for search, found in (
        ("encoder.layer.0", ["encoder/layer/0/weight"]),
        ("Layer/1.weight", ["encoder/layer/1/weight"]),
        ("pooler..bias", ["pooler/_/bias"]),
        ("layer.2", []),
    ):
        page.get_by_role("searchbox").fill(search)
        expect(page.locator("#variables a")).to_have_text(found)
    page.goto(f"{site}/#/bert/1/variables/encoder.layer.0.weight")
    expect(page.get_by_role("heading", level=1)).to_have_text("encoder/layer/0/weight")
    expect(page.locator("dt:text-is('Key') + dd")).to_have_text("encoder.layer.0.weight")


def test_a_small_variable_shows_its_values(page, site):
    for name, (_, shown) in SMALL.items():
        page.goto(f"{site}/#/a-model-with-a-long-name/2/variables/{name}")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        expect(page.locator(".value")).to_have_text(shown)


def test_on_a_phone_the_history_shows_what_happened(page, site):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{site}/#/a-model-with-a-long-name?history")
    expect(page.get_by_text("Rolled back")).to_be_in_viewport(ratio=1)
    assert page.locator("section").first.evaluate("card => card.scrollWidth == card.clientWidth")


def test_a_view_that_could_not_reach_the_server_can_be_tried_again(page, site):
    page.route("**/v1/**", lambda route: route.abort(), times=1)
    page.goto(f"{site}/#/bert")
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("link", name="bert:1")).to_be_visible()
