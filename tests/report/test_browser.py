"""The report in Chromium, offline."""

import base64
import csv
import io
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from samples import compare_sample

from backthrough.figures import Chart, load_page, palette

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
GRU_GREEN = "#009e73"
FILES = "links => Object.fromEntries(links.map(link => [link.download, link.href.split(',')[1]]))"
NEXT_COPY = "addEventListener('copy', e => window.copied = e.clipboardData.getData('text/plain'))"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def show(browser):
    """Open a report at a phone's width and fail on any error or request."""
    context = browser.new_context(viewport={"width": 390, "height": 800}, offline=True)
    context.set_default_timeout(120_000)
    page, faults = context.new_page(), []
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.message))

    def show(path):
        page.on("request", lambda request: is_fetched(request.url, path) and faults.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.evaluate(NEXT_COPY)
        return page

    yield show
    context.close()
    assert faults == []


def is_fetched(url, path):
    return url != path.as_uri() and not url.startswith(("blob:", "data:"))


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.wait_for_function("[...document.querySelectorAll('.chart')].every(chart => chart.data)")


def copied(page, name):
    """Give the rows that a spreadsheet gets from a table's Copy button."""
    page.locator(f"#{name}-figure .copy").click()
    return list(csv.reader(io.StringIO(page.evaluate("window.copied")), delimiter="\t"))


def saved(page, name):
    """Save a figure's first chart, and give the file's name and its texts."""
    with page.expect_download() as download:
        page.locator(f"#{name}-figure [data-title='Save as SVG']").first.dispatch_event("click")
    texts = ElementTree.parse(download.value.path()).iter("{http://www.w3.org/2000/svg}text")
    return download.value.suggested_filename, {"".join(each.itertext()) for each in texts}


def printed_dots(pdf, heading):
    """Count the pixels of each colour that lie amid their like, under a heading: a line has none, a dot has."""
    sheet, found = next(
        (each, box) for each in pdf if (box := each.get_textpage().search(heading).get_next())
    )
    text = sheet.get_textpage()
    top = sheet.get_height() - text.get_charbox(found[0])[1]
    bottom = sheet.get_height() - text.get_charbox(text.search("Models are in the order").get_next()[0])[3]
    pixels = sheet.render(scale=3, rev_byteorder=True).to_numpy()[round(3 * top) : round(3 * bottom), :, :3]
    colours = pixels.astype(np.int64) @ [1 << 16, 1 << 8, 1]
    squares = np.lib.stride_tricks.sliding_window_view(colours, (9, 9))[:, :, ::4, ::4]
    solid = squares.min((2, 3)) == squares.max((2, 3))
    return {f"#{colour:06x}" for colour in np.unique(squares[:, :, 0, 0][solid])}


def least_type(pdf):
    """Give the size in points of the smallest letter on paper."""
    raw, matrix = pytest.importorskip("pypdfium2.raw"), pytest.importorskip("pypdfium2.raw").FS_MATRIX()
    return min(
        raw.FPDFText_GetFontSize(text, at) * np.hypot(matrix.a, matrix.b)
        for text in (sheet.get_textpage() for sheet in pdf)
        for at in range(text.count_chars())
        if chr(raw.FPDFText_GetUnicode(text, at)).isalpha() and raw.FPDFText_GetMatrix(text, at, matrix)
    )


def cut_off(page):
    """Name the figures of which some part lies beyond their box."""
    return page.locator(".bands, .panel").evaluate_all(
        "boxes => boxes.filter(b => b.scrollWidth > b.clientWidth + 1).map(b => b.closest('[id]').id)"
    )


def check_print_and_export(run, page):
    """Each score's dot is on paper, a saved chart names its lines, and a copied table keeps its columns."""
    stored = load_page(run.path)
    figures = {figure.name: figure for section in stored.sections for figure in section.figures}
    pdf = pytest.importorskip("pypdfium2").PdfDocument(page.pdf(format="A4"))
    colours = palette.model_colours(stored.models)
    assert printed_dots(pdf, figures["scores"].title) >= set(colours.values())
    words = " ".join(" ".join(sheet.get_textpage().get_text_bounded() for sheet in pdf).split())
    assert all(pair in words for pair in figures["tests"].data["Pair"]) and "Finding" in words
    assert page.locator("details[open]").count() == 0
    assert least_type(pdf) >= 8 and "zoom" not in words.lower()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.wait_for_function("document.querySelector('#scores-figure svg').clientWidth < 390")

    name, texts = saved(page, "learning")
    assert name.startswith("learning-Stopping") and {"gru", "lstm"} <= texts
    assert any(text.startswith("Learning curves: Stopping") for text in texts)

    header, *rows = copied(page, "results")
    assert header == list(figures["results"].data) and {len(row) for row in rows} == {len(header)}
    scores = {row[0]: float(row[1]) for row in rows}
    assert scores == pytest.approx(run.scores[run.results["metrics"][0]["key"]].to_dict(), abs=1e-3)
    return figures


def blank_charts(page):
    marks = ".js-line, .point, .hm image"
    return page.locator(".chart").evaluate_all(
        "(charts, marks) => charts.filter(c => !c.querySelector(marks)).map(c => c.closest('[id]').id)", marks
    )


def test_a_tasks_report_draws_prints_and_exports_when_sent_alone(sample_run, show, tmp_path):
    run = sample_run
    page = show(shutil.copy(run.report, tmp_path / "alone.html"))
    figures, stored_headline = (
        check_print_and_export(run, page),
        load_page(run.path).verdict[0].replace("`", ""),
    )
    unfold(page)

    assert page.locator(".chart").count() >= 6
    assert blank_charts(page) == cut_off(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator(".headline").inner_text().startswith(stored_headline)
    colours = page.locator(".chart").evaluate_all(
        "charts => charts.flatMap(c => c.data).filter(t => t.name == 'gru' && t.line).map(t => t.line.color)"
    )
    assert set(colours) == {GRU_GREEN}
    assert [name for name, chart in figures.items() if isinstance(chart, Chart) and not chart.note] == []
    files = page.locator(".note a").evaluate_all(FILES)
    assert {*files} == {f"{name}.csv" for name in figures if name != "out-of-fold"}
    assert all(base64.b64decode(files[name]) == (run.path / "figures" / name).read_bytes() for name in files)

    if "confusion" in figures:
        corner, first, *_ = copied(page, "confusion")[0]
        assert corner.startswith("True ") and first.startswith("Predicted ")
    if "categories" in figures:
        header, *rows = copied(page, "categories")
        pasted = pd.DataFrame(rows, columns=header).set_index("Category")["specificity: lstm"].astype(float)
        true = figures["categories"].data.query("score == 'specificity' and model == 'lstm'")
        assert pasted.to_dict() == pytest.approx(
            dict(zip(true["category"], true["value"], strict=True)), abs=0.006
        )
        assert {"gru", "lstm", "ROC curves"} <= saved(page, "roc")[1]


def test_several_targets_at_several_leads_print_and_export(show, tmp_path):
    run = compare_sample("series", tmp_path, target=["level", "rain"], refit=False)
    page = show(run.report)
    check_print_and_export(run, page)
    assert {"Test error by lead: level", *run.results["models"]} <= saved(page, "error-by-lead")[1]
    assert {len(row) for row in copied(page, "scores-by-target")} == {10}


def test_every_kind_draws_with_users_words_as_text_and_a_working_legend(show, sample_report):
    page = show(sample_report)
    # The legend is clicked before the folded chart has been drawn.
    page.locator("#bars-figure button", has_text="gru").dispatch_event("click")
    unfold(page)
    assert page.locator("#bars-figure .trace.bars").count() == 1
    assert blank_charts(page) == []
    assert page.evaluate("window.ran") is None
    assert page.locator("main b, header b").count() == 0
    assert "<b>x</b>" in page.locator("h1").inner_text()
    assert "<b>x</b>" in page.locator("#maps-figure .yaxislayer-above").first.text_content()
    assert page.locator("#tiles-figure tbody td:visible").first.inner_text() == "–"

    lines = page.locator("#learning-figure .js-line")
    assert lines.count() == 6
    page.locator("#learning-figure button", has_text="gru").click()
    assert lines.count() == 4

    page.evaluate("Plotly.Fx.hover(document.querySelector('#learning-figure .chart'), {xval: 1})")
    assert "2.82 (2.8 to 2.84)" in page.locator("#learning-figure .hoverlayer").first.text_content()
    page.locator("#table-figure").scroll_into_view_if_needed()
    back = page.get_by_text("↑ Contents")
    assert 0 < back.bounding_box()["y"] < 800
    back.click()
    assert 0 <= page.locator("nav").bounding_box()["y"] + 1 < 800

    def shares():
        return [float(row[2]) for row in copied(page, "table")[1:]]

    first = shares()
    for expected in (sorted(first), sorted(first, reverse=True), first):
        page.evaluate("getSelection().removeAllRanges()")
        page.locator("#table-figure th:visible", has_text="share").first.click()
        assert shares() == expected
    assert [row[1] for row in copied(page, "table")].count("'=1+1") == 2

    # Two rows of one band are copied whole, and under their headings.
    whole = copied(page, "table")
    page.locator("#table-figure table:visible").last.evaluate(
        "table => getSelection().setBaseAndExtent(table.rows[2].cells[0], 0, table.rows[3].cells[0], 1)"
    )
    page.keyboard.press("Control+c")
    assert list(csv.reader(io.StringIO(page.evaluate("window.copied")), delimiter="\t")) == [
        whole[0],
        *whole[2:4],
    ]
