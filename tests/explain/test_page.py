"""The report in Chromium."""

import csv
import dataclasses
import re
import shutil

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import crg_kernels as crg
from crg_kernels.explain import page as report
from crg_kernels.explain.page.places import place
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


def is_uncovered(locator):
    """Whether a reader can see its middle."""
    return locator.evaluate(
        """(node) => {
            const { x, y, width, height } = node.getClientRects()[0];
            const seen = document.elementFromPoint(x + width / 2, y + height / 2);
            return Boolean(seen) && (node.contains(seen) || node.previousSibling === seen);
        }"""
    )


def numbers_in(readout):
    return {
        name: float(x) for name, x in re.findall(r"(Δvis|Δtxt|VRI|VAR|\w+ gate) (-?[\d.e+-]*\d)", readout)
    }


def test_the_keyboard_chooses_tokens_and_heads_on_a_phone_and_nothing_is_out_of_sight(show, trace):
    page = show(report.render(trace))
    tokens = page.get_by_role("option")
    expect(tokens).to_have_count(40)
    assert page.locator("#answer del").count() == sum(x is not None for x in trace.replaced) > 0
    tokens.nth(0).click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#scores")).to_contain_text(f"grounding {trace.reading.grounding[1]:#.3g}")
    expect(page.locator("#before td").nth(1)).to_have_text(f"{trace.before[1][0][1]:.1%}")
    page.keyboard.press("End")
    assert is_uncovered(tokens.last)
    assert is_uncovered(page.locator("#chosen"))
    page.locator("#effects canvas").first.focus()
    for key in ("ArrowRight", "ArrowRight", *["ArrowDown"] * 5):
        page.keyboard.press(key)
    expect(page.locator("#effects .readout")).to_contain_text("Layer 2, head 5")
    assert is_uncovered(page.locator(".cursor").first)
    assert is_uncovered(page.locator("#effects .readout"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_each_readout_is_one_pass_and_equals_the_table(show, trace, tmp_path):
    trace.save(tmp_path / "trace.csv")
    rows = list(csv.DictReader((tmp_path / "trace.csv").read_text().splitlines()))
    page = show(report.render(trace))
    expect(page.get_by_role("option")).to_have_count(40)
    readouts = page.evaluate(
        """() => pieces.flatMap((_, at) => (choose(at), cells().map(([layer, head]) => {
            moveCursor(layer, head, false);
            return [...document.querySelectorAll(".readout")].map((node) => node.textContent);
        })))"""
    )
    for row, (effects, gating) in zip(rows, readouts, strict=True):
        names = {"Δvis": "visual", "Δtxt": "text", "VRI": "vri", "VAR": "attention"}
        assert numbers_in(effects) == pytest.approx({x: float(row[names[x]]) for x in names}, rel=0.006)
        if int(row["layer"]) in trace.gated_layers:
            seen = numbers_in(gating.partition('": ')[2])
            names = {"Δvis": "proposal_visual", "Δtxt": "proposal_text", "text gate": "gates"}
            assert [seen[x] for x in names] == pytest.approx(
                [float(row[x]) for x in names.values()], rel=0.006
            )
            assert ("conflict A" in gating) == (seen["Δvis"] > 0 > seen["Δtxt"]) == (row["conflicts"] == "1")
            assert (seen["text gate"] == 1) == (float(row["gates"]) == 1)


def test_marks_are_counted_and_reached_and_a_click_pins_a_head(show, trace):
    page, marked = show(report.render(trace)), [word for word in trace.reading.words if word.doubtful]
    expect(page.locator("#marks")).to_contain_text(f"{len(marked)} words are doubtful")
    page.locator("#marks button").last.click()
    expect(page.locator("#chosen")).to_contain_text(f"Token {marked[-1].tokens[0] + 1},")
    canvas, readout = page.locator("#effects canvas").first, page.locator("#effects .readout")
    canvas.click(position={"x": 200, "y": 10})
    pinned = readout.inner_text()
    canvas.hover(position={"x": 120, "y": 60})
    assert "(pinned)" in pinned
    assert readout.inner_text() == pinned


def test_a_supplied_answer_says_so_and_gives_probabilities_in_the_dark_too(show, photo):
    supplied = crg.inspect(tiny.model(), checkpoint.processor(), photo, answer="the red of the")
    page = show(report.render(supplied))
    expect(page.locator("#supplied")).to_be_visible()
    expect(page.locator("#marks")).to_have_text("No word is marked as doubtful.")
    expect(page.locator("#scores")).to_contain_text(f"Probability {100 * supplied.probabilities[0]:#.3g}%")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 27)")


@pytest.mark.parametrize(
    ("weights", "box", "said"),
    [
        ({(0, 0): 3, (5, 5): 2}, (0, 0, 1, 1), "60%, came from the top left"),
        ({(0, 0): 3, (5, 5): 2, (3, 4): 2}, (0, 0, 1, 1), "57%, came from the right third"),
        ({(0, 0): 1.1, (2, 2): 1, (5, 5): 1}, (0, 0, 1, 1), "spread over"),
        ({(0, 0): 1}, (0.4, 0, 0.6, 1), "100%, came from the top centre"),
        ({(0, 0): -1}, (0, 0, 1, 1), "No part"),
    ],
)
def test_a_place_is_named_only_if_most_came_from_it(weights, box, said):
    sources = torch.zeros(6, 6)
    for cell, weight in weights.items():
        sources[cell] = weight
    assert said in place(sources, box)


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
