"""The HTML reports, in Chromium. Set STROP_SCREENSHOTS to a folder to keep pictures of them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import HOSTILE, strop
from playwright.sync_api import expect, sync_playwright

from strop.cli.report import profile_page, verify_page
from strop.cli.report.profile_data import describe_profile
from strop.runtime import profile
from strop.runtime.peaks import Peaks
from strop.tools.verify import Layer, Verdict
from strop.tools.verify.compare import Difference

NODES = 2000


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services reach nothing either.
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
        )


@pytest.fixture
def show(browser, tmp_path, request):
    """Opens page.html offline, and afterwards checks that it ran cleanly and asked for nothing."""
    page, problems = browser.new_page(offline=True, viewport={"width": 1400, "height": 1000}), []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda sent: sent.url.endswith("/page.html") or problems.append(sent.url))

    def show(text=None):
        if text:
            (tmp_path / "page.html").write_text(text, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    if folder := os.environ.get("STROP_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    assert problems == [] and page.locator("img").count() == 0 and page.title().startswith("strop")


def test_profile_of_a_real_model(show, shared, tmp_path):
    model = shared / "models/mobilenet_v2_224_int8.tflite"
    layers = strop("profile", model, "--threads", 1, "--json", "--html", tmp_path / "page.html").json["layers"]
    page = show()
    assert page.locator("tr.pick").count() == len(layers)
    page.locator("tr.pick").nth(4).click()
    assert layers[4]["kernel"] in page.inner_text("#kernel") and "ret" in page.inner_text("#kernel pre")


def test_verify_of_a_real_model(show, shared, tmp_path):
    models = [shared / "models" / name for name in ("tiny_vww_int8.tflite", "tiny_kws_hybrid.tflite")]
    results = strop("verify", *models, "--json", "--html", tmp_path / "page.html").json["results"]
    assert show().locator("circle").count() == sum(len(result["layers"]) for result in results) > 40


def test_a_large_profile_with_hostile_names(show):
    rng = np.random.default_rng(0)

    def layer(i):
        name, macs = f"{i} {HOSTILE}", int(rng.integers(1e4, 1e7)) * (i % 5 > 0)
        work = {"macs": macs, "bytes": 50_000, "seconds": 2e-6 + macs / rng.uniform(2e10, 9e10), "integer": i % 2 == 0}
        place = {"region": i // 1505, "reads": [i - 1, i - 1 - i % 4], "writes": [i]}
        return profile.Layer(name, [name, f"relu_{i}_"], f"kernel{i % 9}", assembly=str, **work, **place)

    layers = list(map(layer, range(NODES)))
    buffers = [profile.Block(i, i % 5 * 4096, 4000, i, min(i + 4, NODES - 1)) for i in range(NODES)]
    report = describe_profile(HOSTILE, profile.Profile(0.15, 20480, layers, buffers), Peaks(1e11, 4e11, 5e10))
    page = show(profile_page(report, [f"{HOSTILE} {layer.kernel}" for layer in layers]))
    page.fill("input", "relu_1500_")
    page.click("tr.pick:not(.unmatched)")
    assert page.text_content("#kernel h2") == f"1500 {HOSTILE}"
    assert page.text_content("#kernel pre") == f"{HOSTILE} kernel6"
    page.fill("input", "")


def test_a_large_verdict_with_hostile_names(show):
    def layer(i):
        alone = Difference(f"{i} {HOSTILE}", {1500: 40, 1900: np.inf}.get(i, i % 2), 1, "steps")
        return Layer("tflite.ADD", alone, Difference(alone.name, i // 200 + (50 if i >= 1500 else 0), 1, "steps"))

    page = show(verify_page([Verdict(HOSTILE, False, HOSTILE, layers=list(map(layer, range(NODES))))]))
    assert page.locator("circle").count() == NODES and page.locator("circle.red").count() == 2
    assert page.locator("tr.red td").first.text_content() == f"1500 {HOSTILE}"
    expect(page.locator("tr.red").first).to_be_in_viewport()
