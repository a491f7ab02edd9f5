"""The page of a server that asks for a token, as it is deployed."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from playwright.sync_api import expect

import weightsvc
from tests import services
from tests.servers import serve_in_thread
from tests.values import counting
from weightsvc._sources import backend_for

pytestmark = pytest.mark.slow

ADMIN = "open-sesame"


@pytest.fixture
def server(registry_path):
    for step in range(3):
        weightsvc.save({"w": step}, "net")
    with serve_in_thread(
        registry_path, WEIGHTSVC_ADMIN_TOKEN=ADMIN, WEIGHTSVC_ROOT_PATH="/weights"
    ) as running:
        yield running


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")


def test_back_shows_nothing_that_is_gone_or_no_longer_allowed(page, server):
    token, secret = backend_for().upkeep.create_token("", "read", "*", None)
    page.goto(f"{server.url}/weights/#/net")
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The token is not known here.")
    sign_in(page, secret)
    expect(page.get_by_role("row")).to_have_count(4)
    assert secret not in page.content() + page.url

    def away_and_back(change):
        page.get_by_role("link", name="REST API").click()
        expect(page.get_by_role("button", name="Authorize")).to_be_visible()
        change()
        page.go_back()

    away_and_back(lambda: weightsvc.connect().delete("net:1"))
    expect(page.get_by_role("row")).to_have_count(3)
    page.get_by_role("link", name="net:2").click()
    page.get_by_role("button", name="Forget token").click()
    page.go_back()
    expect(page).to_have_url(f"{server.url}/weights/#/net")
    sign_in(page, secret)
    expect(page.get_by_role("row")).to_have_count(3)
    away_and_back(lambda: backend_for().upkeep.revoke_token(token.id))
    expect(page.get_by_role("alert")).to_contain_text("was revoked")


def test_no_answer_may_be_reused_unchecked(server):
    version = "/v1/models/net/versions/1"
    routes = (
        "",
        "/variables",
        "/variables/w",
        "/statistics/w",
        "/diff?against=net:2",
        "/files",
        "/manifest",
        "/export",
    )
    for path in (
        "/v1/models",
        "/v1/models/net/versions",
        "/v1/models/net/history",
        "/v1/tokens",
        "/absent",
        *(version + route for route in routes),
    ):
        for secret in (ADMIN, ADMIN, "wrong"):
            answer = server.get(path, authorization=f"Bearer {secret}")
            assert answer.headers.getlist("Cache-Control") in (["no-store"], ["private, no-cache"]), path


def test_a_server_with_no_token_tells_an_outsider_the_ways_in(page, registry_path):
    with serve_in_thread(registry_path) as server:
        page.goto(f"http://weights.test:{server.port}/")
        expect(page.get_by_role("alert")).to_contain_text("make tokens with `weightsvc token create`")


def test_a_token_that_matches_nothing_is_told_so(page, server):
    page.goto(f"{server.url}/weights/")
    sign_in(page, backend_for().upkeep.create_token("", "write", "team-*", None)[1])
    expect(page.locator("section").first).to_have_text(
        "This token is for the models team-*, and none matches."
    )


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_behind_nginx_the_lines_are_copied_and_run(page, server, scheme, tmp_path):
    with services.proxy(server.port, "/weights/", tmp_path if scheme == "https" else None) as port:
        page.goto(f"{scheme}://weights.test:{port}/weights/net:2")
        sign_in(page, ADMIN)
        expect(page.get_by_role("heading", level=1)).to_have_text("net:2")
        assert page.evaluate("isSecureContext") == (scheme == "https")
        page.get_by_role("button", name="Copy").first.click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        page.get_by_role("searchbox").press("Control+V")
        curl = page.locator("[data-language=curl]").inner_text()
        expect(page.get_by_role("searchbox")).to_have_value(curl)

        certificate = str(tmp_path / "certificate.pem")
        trust = {"CURL_CA_BUNDLE": certificate, "SSL_CERT_FILE": certificate} if scheme == "https" else {}
        python = page.locator("[data-language=Python]").inner_text()
        for command in (["sh", "-c", curl], [sys.executable, "-c", f"{python}\nassert arrays['w'] == 1"]):
            # Only the browser knows that name.
            command[-1] = command[-1].replace("weights.test", "127.0.0.1")
            subprocess.run(
                command, env=os.environ | trust | {"WEIGHTSVC_TOKEN": ADMIN}, cwd=tmp_path, check=True
            )
        assert weightsvc.open(tmp_path / "model.safetensors")["w"][...] == 1


@pytest.mark.skipif(not find_spec("transformers"), reason="This needs transformers: `make slow-test`.")
def test_behind_nginx_the_from_pretrained_lines_load_the_version(page, server, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 0, "n_embd": 2, "n_head": 1, "n_positions": 3, "vocab_size": 4}
    weights = {"wte/weight": counting(4, 2), "wpe/weight": counting(3, 2)}
    weights |= {"ln_f/weight": counting(2), "ln_f/bias": counting(2)}
    for architecture in ("GPT2Model", "GPT2Model; print('<img src=x>')"):
        content = json.dumps(config | {"architectures": [architecture]}).encode()
        weightsvc.connect().save(weights, "gpt", files={"config.json": content})
    card = page.locator("section", has_text="HF_ENDPOINT")

    with services.proxy(server.port, "/weights/") as port:
        page.goto(f"http://127.0.0.1:{port}/weights/gpt:1")
        sign_in(page, ADMIN)
        expect(card).to_be_visible()
        shell, python = card.locator("pre").all_inner_texts()
        assert (
            shell == f"export HF_ENDPOINT='http://127.0.0.1:{port}/weights/hub' HF_TOKEN=\"$WEIGHTSVC_TOKEN\""
        )
        script = f"{python}\nassert model.wte.weight.flatten().tolist() == list(range(8))"
        settings = {"WEIGHTSVC_TOKEN": ADMIN, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = ["sh", "-c", f'{shell}\nexec "$0" -c "$1"', sys.executable, script]
        subprocess.run(command, env=os.environ | settings, check=True, timeout=120)

        # One names no class in its config, and the other has no config.
        for ref in ("gpt:2", "net:1"):
            page.goto(f"http://127.0.0.1:{port}/weights/{ref}")
            expect(page.get_by_role("heading", level=1)).to_have_text(ref)
            expect(card).to_have_count(0)
