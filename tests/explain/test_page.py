"""The report in Chromium."""

import dataclasses
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import crg_kernels as crg
from crg_kernels.explain import page as report
from tests import checkpoint, tiny

MARKUP = '</script><img src=x onerror="document.title=1"><b>$data</b>'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if not (path := shutil.which("chromium")):
            pytest.skip("needs chromium on the PATH")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def trace():
    options = {"max_new_tokens": 40, "config": crg.CRGConfig("paper"), "calibration": tiny.calibration()}
    return crg.inspect(
        tiny.model(), checkpoint.processor(), Image.effect_noise((640, 480), 60), MARKUP, **options
    )


@pytest.fixture
def show(browser, tmp_path):
    """Any error, and any request for something else, fails the test."""
    page, problems = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def load(text):
        (tmp_path / "report.html").write_text(text, encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield load
    page.close()
    assert not problems


def test_the_keyboard_chooses_tokens_and_reads_heads_on_a_phone(show, trace):
    page = show(report.render(trace))
    tokens = page.get_by_role("option")
    expect(tokens).to_have_count(40)
    assert page.locator("#answer del").count() == sum(x is not None for x in trace.replaced) > 0
    assert page.locator("#answer .doubtful").count() > 0
    tokens.nth(0).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#chosen")).to_contain_text(f"grounding {trace.reading.grounding[1]:.2f}")
    expect(page.locator("#before td").nth(1)).to_have_text(f"{trace.before[1][0][1]:.1%}")
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    text = page.locator("#cell").inner_text()
    assert text.startswith("Layer 2, head 1")
    assert float(text.split("Δvis ")[1].split(",")[0]) == pytest.approx(
        float(trace.visual[1, 2, 1]), rel=0.06
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_markup_stays_text_in_the_page_and_in_a_notebook(show, trace):
    reading = trace.reading._replace(pieces=[MARKUP] * 40)
    marked = dataclasses.replace(
        trace, name=MARKUP, reading=reading, replaced=[MARKUP] * 40, after=[[(MARKUP, 1)]] * 40
    )
    for text, inside in (
        (report.render(marked), lambda x: x),
        (marked._repr_html_(), lambda x: x.frame_locator("iframe")),
    ):
        page = inside(show('<meta charset="utf-8">' * text.startswith("<iframe") + text))
        expect(page.locator("#prompt")).to_have_text(MARKUP)
        expect(page.get_by_role("option").first).to_have_text(MARKUP * 2)
        expect(page.locator("#about")).to_contain_text(MARKUP)
        assert (page.locator("b").count(), page.locator("img").count()) == (0, 1)
