"""Draw the README's picture from the reports of the two demos. It needs Playwright, and Chromium on the path.

backthrough demo && backthrough demo memory && python scripts/draw_readme_picture.py
"""

import argparse
import base64
import shutil
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

WIDTH = 820  # A report is laid out for so many pixels.
ADVICE = "li:has-text('gradient of rnn')"
STYLE = """<!doctype html><style>
body { margin: 0; padding: 28px; display: flex; gap: 44px; width: max-content; font: 16px system-ui; background: #fff }
img { display: block; margin-bottom: 20px; zoom: 0.5 }
h2 { margin: 0 0 14px; font: 600 20px monospace; color: #1f2933 }
</style>"""


def pictures(browser: Browser, run: Path, *selectors: str) -> str:
    """Photograph parts of a run's report, without the notes under them."""
    page = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=2)
    page.goto((run / "report.html").resolve().as_uri())
    page.add_style_tag(content=".note, .source, .label, .next, .back, nav { display: none !important }")
    found = []
    for part in (page.locator(selector).first for selector in selectors):
        part.scroll_into_view_if_needed()
        if part.locator(".chart").count():
            part.locator(".main-svg").first.wait_for()
        found.append(f'<img src="data:image/png;base64,{base64.b64encode(part.screenshot()).decode()}">')
    return "".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument("--out", type=Path, default=Path("docs/figures/report.png"))
    options = parser.parse_args()
    memory, flow = options.runs / "demo-memory", "#flow-of-loss-figure"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        columns = {
            "backthrough demo": pictures(
                browser, options.runs / "demo", "#verdict", "#scores-figure", "#forecast-figure"
            ),
            "backthrough demo memory": pictures(browser, memory / "first", flow, ADVICE)
            + pictures(browser, memory / "advised", flow, "#verdict"),
        }
        page = browser.new_page(viewport={"width": 2 * WIDTH + 100, "height": 800})
        page.set_content(
            STYLE + "".join(f"<div><h2>$ {name}</h2>{html}</div>" for name, html in columns.items())
        )
        page.locator("body").screenshot(path=options.out)


if __name__ == "__main__":
    main()
